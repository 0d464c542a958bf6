"""The files through which `covey upgrade` submits a release and the coordinator reports its progress.

Each file has one writer.
"""

import contextlib
import shutil
from pathlib import Path

from pydantic import ValidationError

from coordinator.provisioning.rollout import Rollout
from fleet_protocol.filesystem import write_atomically
from fleet_protocol.transfer import Blob


class RolloutStore:
    def __init__(self, workspace_directory: Path) -> None:
        self._directory = workspace_directory / "upgrade"
        self._plan_path = self._directory / "plan.json"
        self._progress_path = workspace_directory / "upgrade-progress.json"

    def start_rollout(self, rollout: Rollout, wheel: Blob) -> None:
        self.cancel_rollout()
        self._directory.mkdir()
        write_atomically(self._directory / wheel.ref.digest, wheel.data)
        write_atomically(self._plan_path, rollout.model_dump_json().encode())

    def cancel_rollout(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    def read_plan(self) -> Rollout | None:
        return _read_rollout_file(self._plan_path)

    def read_rollout(self) -> Rollout | None:
        """Return the saved progress if it belongs to the planned release, and otherwise the plan."""
        plan = self.read_plan()
        progress = _read_rollout_file(self._progress_path)
        return progress if plan and progress and progress.release == plan.release else plan

    def save_progress(self, rollout: Rollout) -> None:
        write_atomically(self._progress_path, rollout.model_dump_json().encode())

    def read_wheel(self, rollout: Rollout) -> Blob | None:
        with contextlib.suppress(FileNotFoundError):
            wheel = Blob.from_bytes((self._directory / rollout.release.wheel.digest).read_bytes())
            return wheel if wheel.ref == rollout.release.wheel else None
        return None


def _read_rollout_file(path: Path) -> Rollout | None:
    with contextlib.suppress(FileNotFoundError, ValidationError):
        return Rollout.model_validate_json(path.read_bytes())
    return None
