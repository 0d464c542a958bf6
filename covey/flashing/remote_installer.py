"""Installs the agent on one running board over SSH."""

import dataclasses
import io
import logging
import tarfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import IO

from packaging.requirements import Requirement
from pydantic import Field, ValidationError

from covey.flashing.flash_request import FlashRequest, FlashResult
from covey.flashing.installer_payload import BUNDLE_PATH, InstallerFiles, InstallerPayload, get_package_list_name
from covey.flashing.platforms import BoardPlatform
from covey.flashing.requirements import get_canonical_name, get_required_packages, merge_extras
from covey.flashing.ssh import SshConnection
from fleet_protocol.data_model import DataModel
from fleet_protocol.errors import CoveyError

logger = logging.getLogger("covey")

_SEARCH_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_COMMAND_NOT_FOUND_EXIT_CODE = 127
_VENDOR_PACKAGES = frozenset({"onnxruntime", "torch"})
# /var/tmp is on disk, whereas /tmp may be a small tmpfs.
_INSTALL_SCRIPT = (
    "payload=$(mktemp -d /var/tmp/covey.XXXXXX) || exit; trap 'rm -rf $payload' EXIT; trap 'exit 1' HUP INT PIPE TERM; "
    "tar --extract --touch --directory $payload && sh $payload/install.sh"
)


class HostFacts(DataModel):
    """The output of `probe.py`."""

    host_name: str
    machine: str
    pointer_bits: int
    python_version: str
    glibc_version: str
    has_systemd: bool
    library_versions: dict[str, str]
    bundle_text: str = Field(repr=False)
    enrolled_name: str | None
    extras: list[str]
    installed_package_list: str

    def to_platform(self) -> BoardPlatform:
        machine = self.machine if self.pointer_bits == 64 else f"{self.pointer_bits}-bit ({self.machine})"
        vendor_packages = _VENDOR_PACKAGES & set(self.library_versions)
        has_numpy_1 = self.library_versions.get("numpy", "").startswith("1.")
        return BoardPlatform(machine, self.python_version, self.glibc_version, vendor_packages, has_numpy_1)


class RemoteInstaller:
    """Flashes one host. Call `plan_installation`, `collect_files` and `install_agent` in that order."""

    def __init__(self, connection: SshConnection, request: FlashRequest) -> None:
        """Probe the board without modifying it. `connection` must have root access."""
        self._connection = connection
        self._request = request
        self._facts = self._probe_host(as_root=True)
        self._platform = self._facts.to_platform()
        if not self._facts.has_systemd:
            raise CoveyError(
                "The service needs systemd, which the host lacks.", hint="Use `covey enroll` and the agent's container."
            )
        extras = merge_extras(request.service_config.extras, self._facts.extras)
        self._warn_about_vendor_packages(extras)
        self._payload = InstallerPayload(request.service_config, [self._platform], extras)
        self._files: InstallerFiles = {}

    def plan_installation(self) -> FlashResult:
        """Choose the board's identity. Call this for one host at a time, so that no two hosts get the same name."""
        enroller = self._request.enroller
        host_name = self._facts.host_name.partition(".")[0]
        self._identity = enroller.choose_identity(
            host_name, self._facts.bundle_text, is_running=True, enrolled_name=self._facts.enrolled_name
        )
        changes = [*self._request.project_changes, *enroller.describe_changes(self._identity)]
        if self._facts.bundle_text and not self._identity.retained_bundle:
            changes.append("clear its state except its privacy ledger, so that a key holder must approve it again")
        changes += self._payload.describe_changes()
        return FlashResult(str(self._connection.host), self._identity.name, self._identity.is_fleet, "ssh", changes)

    def collect_files(self, temporary_directory: Path) -> None:
        """Build the files to upload, omitting the wheels if the board has already installed the same set."""
        self._files = self._payload.build_files(temporary_directory)
        if self._files[get_package_list_name(self._platform)] == self._facts.installed_package_list.encode():
            self._files = {name: file for name, file in self._files.items() if not name.startswith("wheels/")}

    def install_agent(self) -> None:
        logger.info("installing on %s", self._connection.host)
        with self._request.enroller.enrol_with_rollback(self._identity) as bundle:
            files = self._files | {BUNDLE_PATH: bundle}
            result = self._connection.run_script(_INSTALL_SCRIPT, partial(_write_tar_stream, files), as_root=True)
            if result.exit_code:
                raise CoveyError(f"The installer failed: {result.error_summary}.")
        for line in result.stdout.splitlines():
            logger.warning("%s: %s", self._connection.host, line)

    def _probe_host(self, *, as_root: bool) -> HostFacts:
        python = f"python{self._request.python_version or 3}"
        source = Path(__file__).with_name("probe.py").read_bytes()
        # -I hides root's user site-packages, which the service cannot import either.
        arguments = "-I -" if as_root else "-"
        script = f"PATH={_SEARCH_PATH}; cd /; {python} {arguments}"
        result = self._connection.run_script(script, lambda stream: stream.write(source), as_root=as_root)
        if result.exit_code == _COMMAND_NOT_FOUND_EXIT_CODE:
            raise CoveyError(f"The host has no {python}.", hint="Install a Python from 3.10 to 3.14 on it.")
        try:
            return HostFacts.model_validate_json(result.stdout.strip().rpartition("\n")[2])
        except ValidationError:
            raise CoveyError(
                f"The probe failed on the host's {python} ({result.error_summary}).",
                hint="The agent needs Python 3.10 or later on Linux: upgrade the system, or use the agent's container.",
            ) from None

    def _warn_about_vendor_packages(self, extras: Sequence[Requirement]) -> None:
        """Warn about vendor packages that the service cannot import, or whose versions violate a requirement."""
        host = self._connection.host
        versions = self._facts.library_versions
        user_versions = self._probe_host(as_root=False).library_versions
        for name in sorted(_VENDOR_PACKAGES & (user_versions.keys() - versions.keys())):
            logger.warning(
                "%s: %s is installed for one user only, so the agent cannot use it; install it with sudo, or pass its "
                "wheel to --extra",
                host,
                name,
            )
        generic_platform = dataclasses.replace(self._platform, vendor_packages=frozenset())
        for requirement in get_required_packages(generic_platform, extras):
            name = get_canonical_name(requirement)
            is_vendor_package = name in self._platform.vendor_packages
            if is_vendor_package and not requirement.specifier.contains(versions[name], prereleases=True):
                logger.warning("%s: keeping %s %s, but the agent requires %s", host, name, versions[name], requirement)


def _write_tar_stream(files: InstallerFiles, stream: IO[bytes]) -> None:
    with tarfile.open(fileobj=stream, mode="w|") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content) if isinstance(content, bytes) else content.stat().st_size
            with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
                archive.addfile(entry, file)
