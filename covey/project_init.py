"""Creates a project, either as a copy of a built-in task or generated from a sample of the user's data."""

import os
import re
import runpy
import shlex
import shutil
import tempfile
from pathlib import Path

import covey_tasks

from coordinator.project import SETTINGS_FILE, SettingOverrides, read_settings, suggest_closest_name, write_settings
from covey.starter import generate_project
from covey.starter.device_detection import has_multiple_devices
from fleet_protocol.errors import CoveyError
from model_runtime.readers.files import detect_data_format, list_files

DEFAULT_TASK = "digits"

_TASKS_DIRECTORY = Path(covey_tasks.__file__).parent
_PREPARE_SCRIPT = "prepare.py"
_GITIGNORE_PATTERNS = (".covey/", "*.bundle", "*.bundle.state/", "*.img", "*.img.xz")


def list_task_names() -> list[str]:
    return sorted(path.parent.name for path in _TASKS_DIRECTORY.glob(f"*/{SETTINGS_FILE}"))


def init(
    folder: str | Path,
    task: str | None = None,
    *,
    download: bool = False,
    sample: str | Path | None = None,
    label: str | None = None,
    unlabelled: bool = False,
    window: int | None = None,
    overrides: SettingOverrides | None = None,
) -> Path:
    """Create a project in `folder`, with `overrides` written to its settings. No file is overwritten.

    Without `sample`, the project is a copy of `task` (default: digits), whose data is downloaded only if `download` is
    set. With `sample`, the project is generated from that data: `label` and `window` are inferred unless given, and
    `unlabelled` selects an autoencoder. Assumptions are logged to the logger `covey`.
    """
    if sample is not None and (task or download):
        raise CoveyError(
            "A project is created from either a built-in task or a sample.",
            hint="Pass --from or --from-data, not both.",
        )
    if sample is None and (label or unlabelled or window):
        raise CoveyError("--label, --no-label and --window require a sample.", hint="Pass one with --from-data.")
    if task and task not in list_task_names():
        raise CoveyError(f"There is no built-in task {task!r}.", hint=suggest_closest_name(task, list_task_names()))
    folder = Path(folder)
    ignore_patterns = list(_GITIGNORE_PATTERNS)
    # Fail before a long download or data scan. The task's other file names are known only afterwards.
    _check_no_overwrite(folder, [SETTINGS_FILE, "model.py"])
    with tempfile.TemporaryDirectory(prefix="covey-") as temporary_directory:
        staging_directory = Path(temporary_directory)
        if sample is None:
            _stage_task(staging_directory, task or DEFAULT_TASK, download, overrides or {})
        else:
            generate_project(staging_directory, folder, Path(sample), label, window, unlabelled, overrides or {})
            write_settings(staging_directory, overrides or {})
            ignore_patterns += _build_ignore_patterns(Path(sample).resolve(), folder.resolve())
        entries = sorted(staging_directory.iterdir())
        _check_no_overwrite(folder, [entry.name for entry in entries])
        folder.mkdir(parents=True, exist_ok=True)
        for entry in entries:
            copy_entry = shutil.copytree if entry.is_dir() else shutil.copyfile
            copy_entry(entry, folder / entry.name)
    with (folder / ".gitignore").open("a", encoding="utf-8") as gitignore:
        separator = "\n" if gitignore.tell() else ""
        gitignore.write(separator + "".join(f"{pattern}\n" for pattern in ignore_patterns))
    return folder


def suggest_next_commands(project_directory: Path, sample_path: Path | None) -> list[str]:
    """Return the shell commands to suggest for a new project."""
    train_path = sample_path or Path(os.path.normpath(project_directory / read_settings(project_directory).data.train))
    emulate_command = shlex.join(["covey", "emulate", str(project_directory)])
    commands = [shlex.join(["covey", "check", str(project_directory)]), emulate_command]
    if has_multiple_devices(train_path):
        commands.append(
            f"{emulate_command} --data-dir {shlex.quote(str(train_path))}  # a device for each file or directory in it"
        )
    return commands


def _check_no_overwrite(directory: Path, names: list[str]) -> None:
    if existing_names := [name for name in names if os.path.lexists(directory / name)]:
        raise CoveyError(
            f"{directory} already contains {', '.join(existing_names)}.",
            hint="Choose another directory; nothing was changed.",
        )


def _stage_task(staging_directory: Path, task: str, download: bool, overrides: SettingOverrides) -> None:
    for file in (_TASKS_DIRECTORY / task).iterdir():
        if file.is_file() and file.name != _PREPARE_SCRIPT:
            shutil.copyfile(file, staging_directory / file.name)
    if overrides:
        write_settings(staging_directory, overrides)
    runpy.run_path(str(_TASKS_DIRECTORY / task / _PREPARE_SCRIPT))["prepare"](staging_directory, download)


def _build_ignore_patterns(sample_path: Path, project_directory: Path) -> list[str]:
    """Return .gitignore patterns for a sample inside the project, which would otherwise be committed."""
    if not sample_path.is_relative_to(project_directory):
        return []
    paths = {Path(file) for file in list_files(sample_path) if detect_data_format(file)} | {sample_path}
    if sample_path == project_directory:
        relative_paths = sorted({path.relative_to(project_directory).parts[0] for path in paths - {sample_path}})
    else:
        relative_paths = sorted(
            path.relative_to(project_directory).as_posix()
            for path in ({sample_path} if sample_path.is_dir() else paths)
        )
    return ["/" + re.sub(r"[\r\n]", "?", re.sub(r"([\\*?\[ ])", r"\\\1", name)) for name in relative_paths]
