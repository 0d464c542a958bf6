"""Passes an operator's pause, resume and rollback commands to a running coordinator.

Each command is a file in the run directory, so submitting one requires write access to that directory.
"""

import contextlib
import time
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from coordinator.core.events import RollBackModel, SetPaused
from coordinator.state.checkpoint import EvaluationRecord, RunState
from coordinator.storage.run_store import RunStore
from fleet_protocol.data_model import DataModel
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import is_directory_locked, write_atomically
from fleet_protocol.keys import generate_id

_REPLY_TIMEOUT_S = 60
_COMMAND_SUFFIX = ".order"
_REPLY_SUFFIX = ".answer"


class ControlCommand(DataModel):
    kind: Literal["pause", "resume", "rollback"]
    version: int | None = None

    def to_event(self, store: RunStore) -> SetPaused | RollBackModel:
        """Return this command's `CoordinatorCore` event, or raise `CoveyError` if the stored run does not allow it."""
        if self.kind == "rollback":
            return _create_rollback_event(store, self.version)
        if store.read_state().stop_reason:
            raise CoveyError(f"Run {store.label.number} is finished, so it cannot be paused or resumed.")
        return SetPaused(self.kind == "pause")


def _create_rollback_event(store: RunStore, version: int | None) -> RollBackModel:
    """Return the event that restores the rollback point of `version`, or the best one if `version` is `None`."""
    state = store.read_state()
    if state.uses_local_models:
        raise CoveyError(
            f"In run {store.label.number} each device trains a local model, and keeps no earlier one.",
            hint="Start a new run with `covey run --fresh`.",
        )
    points = {point.evaluation.version: point for point in store.read_manifest().rollback_points}
    hint = f"Choose with --to from: {', '.join(map(str, points))}." if points else "No version has been served yet."
    if version is None:
        evaluations = [point.evaluation for point in points.values()]
        if all(evaluation.loss is None for evaluation in evaluations):
            raise CoveyError("No served version was evaluated, so there is no best version.", hint=hint)
        version = _find_best_version(evaluations, state)
    if version not in points:
        raise CoveyError(f"Version {version} is not a rollback point.", hint=hint)
    weights = store.blob_store.read_array(points[version].digest)
    if weights is None:
        raise CoveyError(f"The file of version {version} is corrupt.", hint=hint)
    return RollBackModel(weights, points[version].evaluation)


def _find_best_version(evaluations: list[EvaluationRecord], state: RunState) -> int:
    """Return the version with the highest selection metric.

    Versions that were evaluated on the test set or after the quorum was reached take priority, because a metric from a
    minority of the devices is not comparable.
    """
    # Step counts are compared instead of versions, because a restore from backup moves `stop_origin.version`.
    comparable_evaluations = [
        evaluation
        for evaluation in evaluations
        if evaluation.loss is not None
        and (evaluation.samples is None or evaluation.steps > state.stop_origin.step_count)
    ]
    return max(
        reversed(comparable_evaluations or evaluations), key=lambda evaluation: evaluation.selection_metric
    ).version


def submit_command(command: ControlCommand, run_directory: Path) -> None:
    """Send `command` to the running coordinator, and wait until it has applied the command and saved a checkpoint."""
    command_path = run_directory / f"{generate_id()}{_COMMAND_SUFFIX}"
    reply_path = command_path.with_suffix(_REPLY_SUFFIX)
    deadline = time.monotonic() + _REPLY_TIMEOUT_S
    try:
        write_atomically(command_path, command.model_dump_json().encode())
        while not reply_path.exists():
            # The second check for a reply covers a coordinator that replied and then exited.
            if time.monotonic() > deadline or not (is_directory_locked(run_directory) or reply_path.exists()):
                raise CoveyError("The coordinator did not reply.", hint="See `covey status`, and try again.")
            time.sleep(0.05)
        if rejection_reason := reply_path.read_text(encoding="utf-8"):
            raise CoveyError(rejection_reason)
    finally:
        command_path.unlink(missing_ok=True)
        reply_path.unlink(missing_ok=True)


def drain_commands(run_directory: Path) -> dict[Path, ControlCommand]:
    """Delete the pending command files, and return their commands by path."""
    commands = {}
    for command_path in run_directory.glob(f"*{_COMMAND_SUFFIX}"):
        # The sender may have just timed out and deleted the file. A corrupt file must not stop the run at every start.
        with contextlib.suppress(FileNotFoundError, ValidationError):
            content = command_path.read_bytes()
            command_path.unlink()
            commands[command_path] = ControlCommand.model_validate_json(content)
    return commands


def write_reply(command_path: Path, rejection_reason: str = "") -> None:
    """Reply to the command that was at `command_path`. An empty `rejection_reason` means success."""
    write_atomically(command_path.with_suffix(_REPLY_SUFFIX), rejection_reason.encode())
