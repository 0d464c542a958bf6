"""Defines the context object that the runner passes to every suite."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import covey

FIRST_SEED = 200
"""No default setting was tuned on this seed or a later one."""


@dataclass
class SuiteContext:
    work_directory: Path
    seeds: range = range(FIRST_SEED, FIRST_SEED + 1)
    case_patterns: tuple[str, ...] = ()
    keep_files: bool = False
    failures: list[str] = field(default_factory=list)
    """A suite appends its non-fatal failures here. They are recorded, and the command exits with 1."""
    versions: dict[str, str] = field(default_factory=dict)
    """A suite adds the versions of the libraries that it uses from other environments."""

    def select_cases(self, names: Iterable[str]) -> list[str]:
        """Return the `names` that match any of `case_patterns`, or all of them if there are no patterns."""
        names = list(names)
        for pattern in self.case_patterns:
            if not any(fnmatchcase(name, pattern) for name in names):
                raise ValueError(f"--case {pattern!r} matches no case; expected one of {names}.")
        patterns = self.case_patterns or ("*",)
        return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]

    def create_project(self, task: str = "fashion-mnist") -> Path:
        """Return a new project directory for the built-in `task`."""
        directory = tempfile.mkdtemp(prefix=f"{task}-", dir=self.work_directory)
        return covey.init(directory, task, download=task == "spoken-digits")

    @contextmanager
    def create_directory(self, prefix: str, parent: Path | None = None) -> Iterator[Path]:
        """Yield a new directory, and delete it afterwards. After an exception it remains, with its logs."""
        directory = Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=parent or self.work_directory))
        yield directory
        if not self.keep_files:
            shutil.rmtree(directory)
