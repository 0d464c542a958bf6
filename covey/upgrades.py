"""Signs an agent wheel, and rolls it out to the fleet."""

import email
import io
import logging
import tempfile
import time
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from pydantic import ValidationError

from coordinator.project import Project, SettingOverrides
from coordinator.provisioning import release_key
from coordinator.provisioning.identity import ProjectIdentity
from coordinator.provisioning.release_key import ReleaseKey
from coordinator.provisioning.rollout import DeviceUpgrade, Rollout
from coordinator.provisioning.rollout_store import RolloutStore
from coordinator.server.launcher import CoordinatorLauncher
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace.project_workspace import Workspace
from covey.enrolment import load_identity_and_endpoint
from covey.flashing.agent_wheel import build_agent_wheel
from fleet_protocol.data_model import DataModel
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import write_atomically
from fleet_protocol.provisioning_messages import MAX_WHEEL_BYTES, AgentRelease
from fleet_protocol.transfer import Blob

logger = logging.getLogger("covey")

_POLL_INTERVAL_S = 0.25
_RECONNECT_GRACE_S = 12.0
"""A waiting agent reconnects to a newly started broker well within this time."""


class UpgradeReport(DataModel):
    version: str
    devices: dict[str, DeviceUpgrade]
    unheard: list[str]
    """The devices that have not reported. They are offered the release when they reconnect, unless it has failed."""
    has_failed: bool


def sign(wheel: str | Path, key: str | Path) -> Path:
    """Write the signature `WHEEL.release`, so that `upgrade` needs no key. Signing needs no project or network."""
    signature_path = _get_signature_path(Path(wheel))
    content, version = _read_wheel(Path(wheel))
    release = _create_signed_release(content, version, Path(key), 0)
    write_atomically(signature_path, release.model_dump_json(indent=2).encode())
    return signature_path


def upgrade(
    folder: str | Path,
    wheel: str | Path | None = None,
    *,
    key: str | Path | None = None,
    first: int = 2,
    wait_seconds: float = 900,
    overrides: SettingOverrides | None = None,
) -> UpgradeReport:
    """Roll `wheel` out to `first` canary devices, and to the rest once those have upgraded.

    `wheel` defaults to this installation's agent. A running coordinator distributes it, and continues after
    `wait_seconds`. If none is running, this call starts a provisioning service for its own duration.
    """
    identity, _ = load_identity_and_endpoint(folder, overrides)
    public_key = release_key.read_public_key(identity.workspace_directory)
    rollout_store = RolloutStore(identity.workspace_directory)
    if public_key is None:
        raise CoveyError(
            "No device of this project accepts upgrades.", hint="Flash or enrol them with --allow-upgrades."
        )
    if first < 1:
        raise CoveyError(f"first is {first}; an upgrade needs at least one canary device.")
    with tempfile.TemporaryDirectory(prefix="covey-") as build_directory:
        path = Path(wheel) if wheel else build_agent_wheel(Path(build_directory))
        content, version = _read_wheel(path)
        previous_plan = rollout_store.read_plan()
        last_sequence_number = previous_plan.release.sequence_number if previous_plan else 0
        if key is None and _get_signature_path(path).exists():
            release = _read_signature(_get_signature_path(path), content)
        else:
            key_path = Path(key or release_key.get_default_key_path(identity.project_id))
            release = _create_signed_release(content, version, key_path, last_sequence_number)
    if release.project != identity.project_id or not release.is_signed_by(public_key):
        raise CoveyError(
            "The release is not signed with this project's release key, so devices would reject it.",
            hint="Use the project's key.",
        )
    if last_sequence_number > release.sequence_number:
        raise CoveyError(
            "The signature is older than the last upgrade's, so devices would reject it.", hint="Sign the wheel again."
        )
    rollout_store.start_rollout(Rollout(release=release, canary_count=first), content)
    rollout = _wait_for_rollout(
        Project.load(folder, overrides), identity, rollout_store, time.monotonic() + wait_seconds
    )
    unreported_names = [name for name in identity.registry.list_names() if name not in rollout.devices]
    return UpgradeReport(
        version=version,
        devices=dict(sorted(rollout.devices.items())),
        unheard=unreported_names,
        has_failed=rollout.is_halted,
    )


def cancel_upgrade(folder: str | Path, *, overrides: SettingOverrides | None = None) -> None:
    """Stop offering the last upgrade. Devices that have already upgraded keep it."""
    identity, _ = load_identity_and_endpoint(folder, overrides)
    RolloutStore(identity.workspace_directory).cancel_rollout()


def _wait_for_rollout(
    project: Project, identity: ProjectIdentity, rollout_store: RolloutStore, deadline: float
) -> Rollout:
    """Return the rollout once it is complete or `deadline` has passed, serving it while no coordinator is running."""
    workspace = Workspace(project.directory)
    previous_devices = None
    changed_at = time.monotonic()
    run_iteration: Callable[[], None] | None = None
    with ExitStack() as stack:
        while rollout := rollout_store.read_rollout():
            now = time.monotonic()
            if run_iteration is None and not workspace.is_locked():
                run_iteration = _start_provisioning(project, identity, stack)
                changed_at = now
            if rollout.devices != previous_devices:
                previous_devices = rollout.devices
                changed_at = now
            has_all_reports = (
                len(rollout.devices) >= len(identity.registry.list_names()) or now > changed_at + _RECONNECT_GRACE_S
            )
            if now > deadline or (has_all_reports and not rollout.pending_device_names):
                return rollout
            if run_iteration:
                run_iteration()
            else:
                time.sleep(_POLL_INTERVAL_S)
    raise CoveyError("The upgrade has been cancelled.")


def _start_provisioning(project: Project, identity: ProjectIdentity, stack: ExitStack) -> Callable[[], None]:
    """Start the broker and the provisioning service, and return a function that runs them for one poll interval."""
    workspace = Workspace(project.directory)
    stack.enter_context(workspace.acquire_lock())
    launcher = CoordinatorLauncher(project, workspace, identity, stack.enter_context(ProcessGroup()))
    transport = launcher.create_transport(with_provisioning=True)
    stack.callback(transport.connection.close)

    def run_iteration() -> None:
        launcher.supervise_broker()
        transport.poll_revocations()
        deadline = time.monotonic() + _POLL_INTERVAL_S
        while (remaining_s := deadline - time.monotonic()) > 0:
            # Training events are discarded. Devices resend them once a run starts.
            list(transport.poll_events(remaining_s))

    return run_iteration


def _read_wheel(path: Path) -> tuple[Blob, str]:
    """Return the wheel's content and its version."""
    hint = "Build one in Covey's source with `pip wheel --no-deps .`, or omit the wheel to send this installation's."
    if path.stat().st_size > MAX_WHEEL_BYTES:
        raise CoveyError(f"{path} is over {MAX_WHEEL_BYTES >> 20} MiB, which is too large for an agent.", hint=hint)
    content = path.read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            archive.getinfo("edge_agent/cli.py")
            (name,) = (name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
            with archive.open(name) as file:
                return Blob.from_bytes(content), str(email.message_from_bytes(file.read(2**16))["Version"])
    except zipfile.BadZipFile, KeyError, ValueError:
        raise CoveyError(f"{path} is not a wheel of Covey's agent.", hint=hint) from None


def _create_signed_release(wheel: Blob, version: str, key_path: Path, last_sequence_number: int) -> AgentRelease:
    key = ReleaseKey.read(key_path)
    sequence_number = max(last_sequence_number + 1, time.time_ns() // 10**6)
    release = AgentRelease(project=key.project_id, sequence_number=sequence_number, version=version, wheel=wheel.ref)
    return release.sign_with_key(key.private_key)


def _get_signature_path(wheel: Path) -> Path:
    return wheel.with_name(f"{wheel.name}.release")


def _read_signature(path: Path, wheel: Blob) -> AgentRelease:
    try:
        release = AgentRelease.model_validate_json(path.read_bytes())
    except ValidationError:
        raise CoveyError(f"{path} is corrupt.", hint="Sign the wheel again with `covey sign`.") from None
    if release.wheel != wheel.ref:
        raise CoveyError(f"{path} is the signature of another wheel.", hint="Sign this one with `covey sign`.")
    return release
