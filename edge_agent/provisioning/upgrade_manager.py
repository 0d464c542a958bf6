"""Stores agent upgrades on the device, and selects the release to run at each start.

The installed agent is never modified. It starts first and executes a newer release, which Python imports directly from
its wheel. A new wheel first runs on trial as a child process, so that no defect in it can prevent a rollback.
"""

import contextlib
import hashlib
import logging
import os
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Literal, NoReturn

from pydantic import Field, ValidationError

from edge_agent.system.systemd import notify_systemd
from fleet_protocol.bundle import read_bundle
from fleet_protocol.filesystem import is_directory_locked, write_atomically
from fleet_protocol.provisioning_messages import AgentRelease
from fleet_protocol.reasons import Reason, decode_reason
from fleet_protocol.wire_types import WireModel

logger = logging.getLogger("covey.agent")

RUNNING_RELEASE_ENV_VAR = "COVEY_RELEASE"
"""The environment variable that passes an upgraded agent its release number."""

_TRIAL_TIMEOUT_S = 180.0
"""The text of `Reason.UPGRADE_TIMEOUT` quotes this value."""
_MAX_TRIAL_COUNT = 3
_STOP_TIMEOUT_S = 20.0
_MAX_CRASH_COUNT = 4
_BOOTSTRAP_CODE = (
    "import sys; sys.path[0] = sys.argv.pop(1); from edge_agent.cli import main; main(prog_name='covey-agent')"
)


class UpgradeLedger(WireModel):
    """The stored upgrade state. The installed agent and all its upgrades read it, so its keys must not change."""

    format: Literal[1] = 1
    release_key: str
    installation_digest: str = Field(default="", alias="installation")
    """Identifies the installed agent. Flashing a different one supersedes these upgrades."""
    command: tuple[str, ...] = ()
    """The command line that starts the installed agent."""
    newest_release_number: int = Field(default=0, alias="newest")
    current_release: AgentRelease | None = Field(default=None, alias="current")
    trial_release: AgentRelease | None = Field(default=None, alias="trial")
    trial_count: int = Field(default=0, alias="trials")
    crash_count: int = Field(default=0, alias="short_lives")
    """The number of consecutive starts of `current_release` that neither became stable nor stopped cleanly."""
    failed_release_number: int = Field(default=0, alias="failed")
    failure_reason: str | None = Field(default=None, alias="failure")


class UpgradeManager:
    def __init__(self, state_directory: Path, release_key: str) -> None:
        self._directory = state_directory.resolve() / "releases.v1"
        self._release_key = release_key
        self._ledger_path = self._directory / "ledger.json"
        self._pass_marker_path = self._directory / "passed"
        self.running_release_number = int(os.environ.get(RUNNING_RELEASE_ENV_VAR, 0))
        self.ledger = UpgradeLedger(release_key=release_key)
        with contextlib.suppress(OSError, ValidationError):
            saved_ledger = UpgradeLedger.model_validate_json(self._ledger_path.read_bytes())
            self.ledger = saved_ledger if saved_ledger.release_key == release_key else self.ledger

    @property
    def is_on_trial(self) -> bool:
        return (
            self.ledger.trial_release is not None
            and self.ledger.trial_release.sequence_number == self.running_release_number
        )

    def stage_release(self, release: AgentRelease, wheel: bytes) -> None:
        self._directory.mkdir(exist_ok=True)
        write_atomically(self._get_wheel_path(release), wheel)
        if not self.running_release_number:
            self._update_ledger(installation_digest=_compute_installation_digest(), command=tuple(sys.orig_argv))
        self._update_ledger(trial_release=release, trial_count=0, newest_release_number=release.sequence_number)

    def mark_release_failed(self, release: AgentRelease, reason: str) -> None:
        logger.warning("the upgrade to %s failed, so the previous agent keeps running: %s", release.version, reason)
        self._update_ledger(trial_release=None, failed_release_number=release.sequence_number, failure_reason=reason)

    def mark_trial_passed(self) -> None:
        self._pass_marker_path.touch()

    def reset_crash_count(self) -> None:
        if self.running_release_number and not self.is_on_trial:
            self._update_ledger(crash_count=0)

    def clear_timeout_failure(self) -> None:
        """Clear a trial failure that was a timeout.

        Call this if no coordinator responds, since the timeout was then inconclusive.
        """
        if decode_reason(self.ledger.failure_reason) is Reason.UPGRADE_TIMEOUT and not self.is_on_trial:
            self._update_ledger(failed_release_number=0, failure_reason=None)

    def exec_installed_agent(self) -> NoReturn:
        """Replace this process with the installed agent, which runs the trial of the staged release."""
        self.reset_crash_count()
        os.environ.pop(RUNNING_RELEASE_ENV_VAR, None)
        os.execv(sys.executable, [sys.executable, *self.ledger.command[1:]])

    def exec_latest_release(self) -> None:
        if self.running_release_number or not (self.ledger.current_release or self.ledger.trial_release):
            return
        if self.ledger.installation_digest != _compute_installation_digest():
            self._update_ledger(
                current_release=None, trial_release=None, newest_release_number=self.ledger.newest_release_number + 1
            )
        self._update_ledger(command=tuple(sys.orig_argv))
        if trial := self.ledger.trial_release:
            if failure := self._run_trial(trial):
                self.mark_release_failed(trial, failure)
            else:
                self._update_ledger(current_release=trial, trial_release=None, crash_count=0)
        if self.ledger.current_release and self.ledger.crash_count >= _MAX_CRASH_COUNT:
            self.mark_release_failed(
                self.ledger.current_release, "the new agent kept ending soon after its start; the device's log says why"
            )
            self._update_ledger(current_release=None)
        current = self.ledger.current_release
        for wheel in self._directory.glob("*.whl"):
            if not current or wheel != self._get_wheel_path(current):
                with contextlib.suppress(OSError):
                    wheel.unlink()
        if current and self._has_valid_wheel(current):
            self._update_ledger(crash_count=self.ledger.crash_count + 1)
            os.execve(sys.executable, *self._build_command(current))
        elif current:
            logger.warning("the upgrade to %s is corrupt; running the installed agent", current.version)

    def _run_trial(self, release: AgentRelease) -> str | None:
        """Run `release` as a child process. Return the reason for its failure, or None if it passes."""
        if self.ledger.trial_count >= _MAX_TRIAL_COUNT or not self._has_valid_wheel(release):
            return (
                "the board restarted during each of its trials" if self.ledger.trial_count else "its wheel is corrupt"
            )
        self._update_ledger(trial_count=self.ledger.trial_count + 1)
        self._pass_marker_path.unlink(missing_ok=True)
        logger.info("trying the upgrade to %s", release.version)
        command, environment = self._build_command(release)
        environment.pop("NOTIFY_SOCKET", None)
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        child = subprocess.Popen(command, env=environment)
        deadline = time.monotonic() + _TRIAL_TIMEOUT_S
        try:
            while not self._pass_marker_path.exists():
                notify_systemd("READY=1\nWATCHDOG=1")
                if child.poll() is not None:
                    return f"the new agent ended with status {child.returncode}; the device's log says why"
                if time.monotonic() > deadline:
                    return Reason.UPGRADE_TIMEOUT.value
                time.sleep(0.2)
        except KeyboardInterrupt:
            self._update_ledger(trial_count=self.ledger.trial_count - 1)
            sys.exit(0)
        finally:
            _stop_process(child)
            signal.signal(signal.SIGTERM, previous_handler)
        return f"the new agent ended with status {child.returncode} when it was stopped" if child.returncode else None

    def _build_command(self, release: AgentRelease) -> tuple[list[str], dict[str, str]]:
        arguments = [sys.executable, "-c", _BOOTSTRAP_CODE, str(self._get_wheel_path(release)), *sys.argv[1:]]
        return arguments, os.environ | {RUNNING_RELEASE_ENV_VAR: str(release.sequence_number)}

    def _get_wheel_path(self, release: AgentRelease) -> Path:
        return self._directory / f"{release.wheel.digest}.whl"

    def _has_valid_wheel(self, release: AgentRelease) -> bool:
        with contextlib.suppress(OSError):
            return hashlib.sha256(self._get_wheel_path(release).read_bytes()).hexdigest() == release.wheel.digest
        return False

    def _update_ledger(self, **changes: object) -> None:
        previous_ledger = self.ledger
        self.ledger = previous_ledger.model_copy(update=changes)
        if self.ledger != previous_ledger:
            # A full disk must not prevent the agent from starting.
            with contextlib.suppress(OSError):
                self._directory.mkdir(exist_ok=True)
                write_atomically(self._ledger_path, self.ledger.model_dump_json().encode())


def exec_latest_release(bundle_path: Path, state_directory: Path) -> None:
    """Execute the latest release. Return only if this process must run as the agent, or another agent is running."""
    if (release_key := read_bundle(bundle_path).release_key) and not is_directory_locked(state_directory):
        UpgradeManager(state_directory, release_key).exec_latest_release()


def _compute_installation_digest() -> str:
    return hashlib.sha256((metadata.distribution("covey").read_text("RECORD") or "").encode()).hexdigest()


def _stop_process(child: "subprocess.Popen[bytes]") -> None:
    child.terminate()
    try:
        child.wait(_STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()
