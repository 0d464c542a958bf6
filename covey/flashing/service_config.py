"""Configures the agent's service on the board: its data path, copied files, extras and limits."""

import contextlib
import os
import re
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from packaging.requirements import Requirement

from coordinator.project import Project
from covey.flashing.options import AgentServiceOptions
from covey.flashing.requirements import parse_extra
from edge_agent.config.options import FLASHED_SERVED_DIRECTORY
from edge_agent.config.training_hours import TrainingHours
from edge_agent.training.privacy_requirements import PrivacyRequirements
from fleet_protocol.disclosures import DISCLOSURE_NAMES
from fleet_protocol.errors import CoveyError
from model_runtime.readers import list_data_files
from model_runtime.readers.files import detect_data_format

BOARD_DATA_DIRECTORY = PurePosixPath("/srv/covey")
SERVICE_USER = "covey-agent"

_RESET_KEYWORD = "nothing"
"""The value of `--share` or `--require` that clears the board's previous setting."""
_STATE_DIRECTORY = PurePosixPath("/var/lib/covey")
_EXCLUDED_PATTERNS = (".covey", "*.bundle", "*.bundle.state", "__pycache__")
"""These are never copied, because a project directory contains the coordinator's keys and often other devices' keys."""


@dataclass(frozen=True)
class AgentServiceConfig:
    data_path: str | None = None
    """A path on the board. A relative path starts at `BOARD_DATA_DIRECTORY`."""
    copy_paths: Sequence[Path] = ()
    extras: Sequence[Requirement] = ()
    thread_count: int | None = None
    max_memory_mb: int | None = None
    max_weight_count: int | None = None
    min_sample_count: int | None = None
    training_hours: str | None = None
    torch_model_path: Path | None = None
    """A local file, which is copied with `copy_paths`."""
    disclosures: Sequence[str] = ()
    privacy_requirements: PrivacyRequirements = field(default_factory=PrivacyRequirements)
    clears_privacy_requirements: bool = False

    def __post_init__(self) -> None:
        for flag, value, maximum in (
            ("--threads", self.thread_count, 256),
            ("--max-memory-mb", self.max_memory_mb, 2**24),
            ("--max-weights", self.max_weight_count, 2**32),
            ("--min-samples", self.min_sample_count, 2**32),
        ):
            if value is not None and not 1 <= value <= maximum:
                raise CoveyError(f"{flag} is {value}; expected 1 to {maximum}.")
        try:
            if self.training_hours is not None:
                TrainingHours.from_string(self.training_hours)
        except ValueError as error:
            raise CoveyError(f"In --hours, {error}.") from None
        if unknown_names := set(self.disclosures) - {*DISCLOSURE_NAMES, _RESET_KEYWORD}:
            raise CoveyError(
                f"--share is {min(unknown_names)!r}; expected {', '.join(DISCLOSURE_NAMES)} or {_RESET_KEYWORD}."
            )
        self.privacy_requirements.check_disclosures(set(self.disclosures) - {_RESET_KEYWORD})
        self._validate_paths()

    @classmethod
    def from_options(cls, options: AgentServiceOptions, project: Project) -> AgentServiceConfig:
        """Return the configuration for `options`, plus the reader file and the extra that `project`'s data needs."""
        copy_paths = [_make_absolute(path) for path in options.get("copy", ())]
        extras = list(options.get("extras", ()))
        layout = project.settings.data.get_layout()
        with contextlib.suppress(CoveyError):  # The data may exist only on the boards.
            layout = project.infer_layout()
        reader = layout.reader
        if reader and reader not in {path.name for path in copy_paths} and project.path(reader).exists():
            copy_paths.append(project.path(reader))
        if layout.data_format == "images" and "images" not in extras:
            extras.append("images")
        _reject_broker_credentials(project, copy_paths)
        torch_model = options.get("torch_model")
        protections = set(options.get("require", ()))
        return cls(
            data_path=options.get("data"),
            copy_paths=copy_paths,
            extras=[parse_extra(extra) for extra in extras],
            thread_count=options.get("threads"),
            max_memory_mb=options.get("max_memory_mb"),
            max_weight_count=options.get("max_weights"),
            min_sample_count=options.get("min_samples"),
            training_hours=options.get("hours"),
            torch_model_path=_locate_model_file(torch_model, project) if torch_model else None,
            disclosures=options.get("share", ()),
            privacy_requirements=PrivacyRequirements(
                protections - {_RESET_KEYWORD}, options.get("keyholder"), options.get("epsilon"), options.get("delta")
            ),
            clears_privacy_requirements=_RESET_KEYWORD in protections,
        )

    @property
    def archived_paths(self) -> list[Path]:
        return list(dict.fromkeys([*self.copy_paths, *filter(None, [self.torch_model_path])]))

    def build_environment_files(self) -> dict[str, bytes]:
        """Return `default.env` and `given.env`. The board's existing settings override only the first."""
        defaults = {
            "COVEY_BUNDLE": "/etc/covey/device.bundle",
            "COVEY_CODE": str(BOARD_DATA_DIRECTORY),
            "COVEY_DATA": str(BOARD_DATA_DIRECTORY),
            "COVEY_SERVED": FLASHED_SERVED_DIRECTORY,
            "COVEY_STATE": str(_STATE_DIRECTORY),
        }
        return {
            "default.env": _render_environment_file(defaults),
            "given.env": _render_environment_file(self._get_explicit_variables()),
        }

    def write_archive(self, archive_path: Path) -> None:
        """Write `archived_paths` as one tar file, because FAT ignores the case of file names and rejects some names."""
        with tarfile.open(archive_path, "w", dereference=True) as archive:
            for path in self.archived_paths:
                archive.add(path, path.name, filter=_filter_tar_entry)

    def describe_changes(self) -> list[str]:
        return [
            *(f"copy {path} to {BOARD_DATA_DIRECTORY / path.name}" for path in self.archived_paths),
            *(f"set {name}={value} in /etc/covey/agent.env" for name, value in self._get_explicit_variables().items()),
        ]

    def _validate_paths(self) -> None:
        names = [path.name for path in self.archived_paths]
        for path in self.archived_paths:
            if not path.exists() or not path.name:
                raise CoveyError(f"There is no file or directory {path} to copy to the board.", hint="Check the path.")
            if _is_excluded(path.name):
                raise CoveyError(f"{path} is named like a project's keys, which are never copied.", hint="Rename it.")
            if names.count(path.name) > 1:
                raise CoveyError(
                    f"Two paths would be copied to {BOARD_DATA_DIRECTORY / path.name}.", hint="Rename one."
                )
        for value in self._get_explicit_variables().values():
            if not value.isprintable():
                raise CoveyError(f"The path {value!r} contains a non-printable character.", hint="Choose another path.")
        data_path = self._resolve_data_path()
        if data_path and any(map(data_path.is_relative_to, ("/tmp", "/var/tmp", str(_STATE_DIRECTORY)))):
            raise CoveyError(
                f"--data is {data_path}, in a directory that the service reserves for temporary files or state.",
                hint=f"Choose a path in {BOARD_DATA_DIRECTORY}.",
            )
        if self.data_path is not None and self.data_path.startswith("~"):
            raise CoveyError(
                f"--data is {self.data_path}, but ~ is not expanded in a path on the board.",
                hint="Write the home directory in full.",
            )

    def _get_explicit_variables(self) -> dict[str, str]:
        """Return the environment variables that override the board's existing settings."""
        privacy = self.privacy_requirements
        shared_names = sorted(set(self.disclosures) - {_RESET_KEYWORD})
        # New privacy requirements replace all previous ones, because the agent would not start with a mixture.
        unset_value = "" if privacy.required_protections or self.clears_privacy_requirements else None
        variables = {
            "COVEY_DATA": self._resolve_data_path(),
            "COVEY_THREADS": self.thread_count,
            "COVEY_MAX_MEMORY_MB": self.max_memory_mb,
            "COVEY_MAX_WEIGHTS": self.max_weight_count,
            "COVEY_MIN_SAMPLES": self.min_sample_count,
            "COVEY_HOURS": self.training_hours,
            "COVEY_REQUIRE": " ".join(sorted(set(privacy.required_protections))) or unset_value,
            "COVEY_KEYHOLDER": privacy.keyholder_key,
            "COVEY_EPSILON": privacy.epsilon or unset_value,
            "COVEY_DELTA": privacy.delta or unset_value,
            "COVEY_SHARE": " ".join(shared_names) if self.disclosures or privacy.required_protections else None,
            "COVEY_TORCH_MODEL": self.torch_model_path and BOARD_DATA_DIRECTORY / self.torch_model_path.name,
        }
        return {name: str(value) for name, value in variables.items() if value is not None}

    def _resolve_data_path(self) -> PurePosixPath | None:
        """Return the board's data path: `data_path` if set, or else the only one of `copy_paths` that contains data."""
        if self.data_path is not None:
            return BOARD_DATA_DIRECTORY / self.data_path
        candidates = [path for path in self.copy_paths if _contains_data(path)]
        return BOARD_DATA_DIRECTORY / candidates[0].name if len(candidates) == 1 else None


def _make_absolute(path: str | Path) -> Path:
    """Normalise `path` without resolving symbolic links, so that its copy keeps the name that the user gave."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def _locate_model_file(path: str | Path, project: Project) -> Path:
    """Resolve `path` against the working directory, or against the project directory if it exists only there."""
    is_project_relative = not _make_absolute(path).exists() and (project.directory / path).exists()
    return _make_absolute(project.directory / path if is_project_relative else path)


def _reject_broker_credentials(project: Project, copy_paths: list[Path]) -> None:
    """Raise `CoveyError` if `copy_paths` include a file with which the coordinator logs in to the broker."""
    login = project.settings.broker.login
    for name in filter(None, [login.password_file, login.key_file] if login else []):
        secret_path = (project.directory / Path(name).expanduser()).resolve()
        for path in copy_paths:
            if secret_path.is_relative_to(path.resolve()):
                raise CoveyError(
                    f"--copy {path} includes {name}, which is the coordinator's broker credential.",
                    hint="Copy only the files that the board needs.",
                )


def _contains_data(path: Path) -> bool:
    return bool(list_data_files(path)) if path.is_dir() else detect_data_format(path) is not None


def _render_environment_file(variables: dict[str, str]) -> bytes:
    """Render `variables` with double quotes, which systemd and a shell parse identically."""
    escaped = {name: re.sub(r'([\\"$`])', r"\\\1", value) for name, value in variables.items()}
    return "".join(f'{name}="{value}"\n' for name, value in escaped.items()).encode()


def _is_excluded(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _EXCLUDED_PATTERNS)


def _filter_tar_entry(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Drop excluded and special files, and make the others accessible to the service's group."""
    if _is_excluded(PurePosixPath(entry.name).name) or not (entry.isdir() or entry.isfile()):
        return None
    return entry.replace(
        uid=0, gid=0, uname="root", gname=SERVICE_USER, mode=0o2770 if entry.isdir() else 0o640, deep=False
    )
