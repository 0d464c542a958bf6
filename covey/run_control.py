"""Applies an operator's control commands to a live or stopped run."""

from pathlib import Path

from coordinator.core.offline_commands import apply_offline_command
from coordinator.project import SettingOverrides
from coordinator.server.control_commands import ControlCommand, submit_command
from coordinator.state.summary import RunSummary
from coordinator.storage import recovery
from covey.stored_runs import open_workspace, status
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import is_directory_locked


def rollback(
    folder: str | Path, to: int | None = None, *, run: int | None = None, overrides: SettingOverrides | None = None
) -> RunSummary:
    """Publish and serve an earlier version's weights as a new version. `to` defaults to the best-scoring version."""
    return _execute_command(folder, ControlCommand(kind="rollback", version=to), run, overrides)


def pause(folder: str | Path, *, run: int | None = None, overrides: SettingOverrides | None = None) -> RunSummary:
    """Stop dispatching jobs, and stop the run's clock, until `resume`. Running jobs' updates are still accepted."""
    return _execute_command(folder, ControlCommand(kind="pause"), run, overrides)


def resume(folder: str | Path, *, run: int | None = None, overrides: SettingOverrides | None = None) -> RunSummary:
    """Dispatch jobs again after `pause`."""
    return _execute_command(folder, ControlCommand(kind="resume"), run, overrides)


def _execute_command(
    project_directory: str | Path,
    command: ControlCommand,
    run_number: int | None,
    overrides: SettingOverrides | None,
) -> RunSummary:
    workspace = open_workspace(project_directory, overrides)
    with workspace.open_run(run_number) as store:
        run_directory = store.run_directory
        label = store.label
    if not is_directory_locked(run_directory):
        for number, path in workspace.list_runs().items():
            if is_directory_locked(path):
                raise CoveyError(
                    f"Run {label.number} ({label.kind}) cannot be changed while run {number} is live.",
                    hint=f"Stop that run first, or pass --run {number} to act on it.",
                )
        with workspace.acquire_lock(), workspace.open_run_exclusively(run_directory) as store:
            checkpoint = recovery.recover_checkpoint(store)
            store.save_checkpoint(apply_offline_command(checkpoint, command.to_event(store)))
    elif label.kind == "simulated":
        raise CoveyError(
            f"Run {label.number} is a live simulation, which accepts no commands.", hint="Stop it with Ctrl-C first."
        )
    else:
        submit_command(command, run_directory)
    return status(project_directory, run=label.number)
