"""Flashes running boards concurrently over SSH. A host that fails does not stop the others."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from covey.flashing.flash_request import FlashRequest, FlashResult
from covey.flashing.options import FlashOptions
from covey.flashing.os_config import BoardOsConfig
from covey.flashing.remote_installer import RemoteInstaller
from covey.flashing.ssh import SshConnection, SshHost, SshLoginError
from fleet_protocol.errors import CoveyError

_MAX_CONCURRENT_HOSTS = 16


class PartialFlashError(CoveyError):
    """Some hosts failed. `failures` maps their URLs to error messages, and `flashed` has the other hosts' results."""

    def __init__(self, failures: dict[str, str], flashed: list[FlashResult]) -> None:
        message = " ".join(f"{host}: {reason}" for host, reason in failures.items())
        host_count = len(failures) + len(flashed)
        if host_count > 1:
            message = f"{len(failures)} of {host_count} hosts failed; it is safe to run this again. {message}"
        super().__init__(message)
        self.failures = failures
        self.flashed = flashed


def read_hosts(path: Path) -> list[str]:
    """Return the URLs in `path`, which has one host on each line. `ssh://` is optional, and `#` begins a comment."""
    try:
        lines = [line.partition("#")[0].strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "it is not UTF-8 text")
        raise CoveyError(f"Cannot read --hosts {path}: {reason}.", hint="Write one USER@HOST on each line.") from None
    return [f"ssh://{line.removeprefix('ssh://')}" for line in lines if line]


def flash_hosts(hosts: Sequence[SshHost], project_directory: Path, options: FlashOptions) -> list[FlashResult]:
    """Install the agent on each of `hosts`. Raise `PartialFlashError` if any of them fails."""
    _validate_host_options(options, len(hosts))
    request = FlashRequest(project_directory, options)
    if not shutil.which("ssh"):
        raise CoveyError("ssh is not on the PATH.", hint="Install the OpenSSH client: `apt install openssh-client`.")
    ssh_options = options.get("ssh_options", ())
    with tempfile.TemporaryDirectory(prefix="covey-") as directory, contextlib.ExitStack() as stack:
        batch = _HostBatch(
            [SshConnection(host, ssh_options, Path(directory, str(index))) for index, host in enumerate(hosts)]
        )
        for connection in batch.connections:
            stack.callback(connection.close)
        _log_in(batch, options)
        installers = batch.run_concurrently(lambda connection: RemoteInstaller(connection, request))
        results = batch.run_sequentially(lambda connection: installers[connection].plan_installation())
        if not request.dry_run:
            batch.run_sequentially(lambda connection: installers[connection].collect_files(Path(directory)))
            if batch.connections:
                request.set_broker_network_address()
            batch.run_concurrently(lambda connection: installers[connection].install_agent())
    successful_results = [results[connection] for connection in batch.connections]
    if batch.failures:
        raise PartialFlashError(batch.failures, successful_results)
    return successful_results


def _validate_host_options(options: FlashOptions, host_count: int) -> None:
    if BoardOsConfig.from_options(options) != BoardOsConfig():
        raise CoveyError("--hostname, --wifi and --ssh-key apply only to cards and images, not to a running board.")
    if options.get("fleet"):
        raise CoveyError("--fleet applies only to cards and images. Over SSH, each board receives its own keys.")
    if host_count > 1 and options.get("name"):
        raise CoveyError(
            f"--name applies to one device, but {host_count} hosts were given.",
            hint="Omit it to name each board after its host name.",
        )


class _HostBatch:
    """Runs each step on the hosts that passed all previous steps, and records the errors of the others."""

    def __init__(self, connections: list[SshConnection]) -> None:
        self.connections = connections
        self.failures: dict[str, str] = {}

    def run_sequentially[T](self, step: Callable[[SshConnection], T]) -> dict[SshConnection, T]:
        """Run `step` on the calling thread, and return its result for each host where it succeeded."""
        results = {}
        for connection in self.connections:
            try:
                results[connection] = step(connection)
            except CoveyError as error:
                self.failures[str(connection.host)] = str(error)
        self.connections = list(results)
        return results

    def run_concurrently[T](self, step: Callable[[SshConnection], T]) -> dict[SshConnection, T]:
        """Run `step` on a thread pool, and return its result for each host where it succeeded."""
        pool = ThreadPoolExecutor(_MAX_CONCURRENT_HOSTS)
        try:
            futures = {connection: pool.submit(step, connection) for connection in self.connections}
            return self.run_sequentially(lambda connection: futures[connection].result())
        finally:
            # After an interrupt, the hosts that are still queued must not start.
            pool.shutdown(cancel_futures=True)


def _log_in(batch: _HostBatch, options: FlashOptions) -> None:
    """Acquire root access on each host: first concurrently without prompts, then sequentially with prompts."""
    password_option = options.get("sudo_password")
    accepted_passwords: list[str] = []

    def log_in_without_prompts(connection: SshConnection) -> tuple[bool, bool]:
        """Return whether the connection is open, and whether it has root access."""
        try:
            connection.open(interactive=False)
        except SshLoginError:
            if not (sys.stdin and sys.stdin.isatty()):
                raise
            return False, False
        return True, connection.acquire_root_access()

    def log_in_with_prompts(connection: SshConnection) -> None:
        is_open, is_root = login_states[connection]
        if not is_open:
            connection.open(interactive=True)
            is_root = connection.acquire_root_access()
        # The boards of a fleet often share a password.
        if is_root or (accepted_passwords and connection.acquire_root_access(accepted_passwords[-1])):
            return
        password = password_option(str(connection.host)) if callable(password_option) else password_option
        if password is None:
            raise CoveyError("sudo requires a password.", hint="Run this in a terminal, or set COVEY_SUDO_PASSWORD.")
        if not connection.acquire_root_access(password):
            raise CoveyError("sudo denied access.", hint="Check the password, and that this user may use sudo.")
        accepted_passwords.append(password)

    login_states = batch.run_concurrently(log_in_without_prompts)
    batch.run_sequentially(log_in_with_prompts)
