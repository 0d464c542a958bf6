"""Assembles the installer directory: scripts, wheels and settings. Cards and SSH hosts receive the same layout."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from covey.flashing.agent_wheel import build_agent_wheel
from covey.flashing.platforms import BoardPlatform
from covey.flashing.requirements import get_canonical_name, get_required_packages
from covey.flashing.service_config import BOARD_DATA_DIRECTORY, SERVICE_USER, AgentServiceConfig
from covey.flashing.wheels import fetch_wheels
from fleet_protocol.errors import CoveyError

InstallerFiles = dict[str, Path | bytes]
"""Maps each path in the installer directory to a local file or to its content."""

BUNDLE_PATH = "secrets/device.bundle"
BOARD_FILES_DIRECTORY = Path(__file__).with_name("board")


@dataclass(frozen=True)
class InstallerPayload:
    service_config: AgentServiceConfig
    platforms: Sequence[BoardPlatform]
    extras: Sequence[Requirement]

    def __post_init__(self) -> None:
        for platform in self.platforms:
            names = {*platform.vendor_packages, *map(get_canonical_name, get_required_packages(platform, self.extras))}
            if self.service_config.torch_model_path and "torch" not in names:
                raise CoveyError(
                    "--torch-model needs torch, which the board's system lacks.", hint="Add --extra torch."
                )

    def describe_changes(self) -> list[str]:
        """Return the changes that the installer makes on the board."""
        return [
            *map(self._describe_packages, self.platforms),
            f"add the system user {SERVICE_USER}, and create /etc/covey, /var/lib/covey and {BOARD_DATA_DIRECTORY}",
            *self.service_config.describe_changes(),
            "add /usr/local/bin/covey-agent, and enable and start /etc/systemd/system/covey-agent.service",
        ]

    def build_files(self, temporary_directory: Path) -> InstallerFiles:
        """Return every installer file except the secrets.

        `temporary_directory` must outlive the result. Payloads with the same `service_config` may share it.
        """
        files: InstallerFiles = {
            name: BOARD_FILES_DIRECTORY / name for name in ("install.sh", "covey-agent", "covey-agent.service")
        }
        files |= self.service_config.build_environment_files()
        files["extras.txt"] = "".join(f"{extra}\n" for extra in self.extras).encode()
        if self.service_config.archived_paths:
            archive_path = temporary_directory / "files.tar"
            if not archive_path.exists():
                self.service_config.write_archive(archive_path)
            files["files.tar"] = archive_path
        agent_wheel = build_agent_wheel(temporary_directory)
        pip_wheel = None
        for platform in self.platforms:
            wheels = [agent_wheel, *fetch_wheels(platform, self.extras, agent_wheel)]
            # install.sh expects exactly one pip wheel, whatever the number of platforms.
            pip_wheel = pip_wheel or next(wheel for wheel in wheels if wheel.name.startswith("pip-"))
            wheels = [wheel for wheel in wheels if not wheel.name.startswith("pip-")]
            files |= {f"wheels/{wheel.name}": wheel for wheel in (*wheels, pip_wheel)}
            files[get_package_list_name(platform)] = _render_package_list(platform, wheels)
        return files

    def _describe_packages(self, platform: BoardPlatform) -> str:
        packages = ", ".join(map(str, get_required_packages(platform, self.extras)))
        description = f"for {platform}, install in /opt/covey the agent and {packages}"
        if platform.vendor_packages:
            description += f", keeping the board's {' and '.join(sorted(platform.vendor_packages))}"
        return description


def get_package_list_name(platform: BoardPlatform) -> str:
    return f"packages-{platform.python_version}.txt"


def compute_total_bytes(files: InstallerFiles) -> int:
    return sum(len(file) if isinstance(file, bytes) else file.stat().st_size for file in files.values())


def _render_package_list(platform: BoardPlatform, wheels: list[Path]) -> bytes:
    """Return a pip requirements file with hashes, so that a wheel corrupted on the card is never installed."""
    lines = [f"# {platform}", *(["# system-site-packages"] if platform.vendor_packages else [])]
    lines += [f"./wheels/{wheel.name} --hash=sha256:{_hash_file(wheel, wheel.stat().st_mtime_ns)}" for wheel in wheels]
    return "".join(f"{line}\n" for line in lines).encode()


@functools.lru_cache(maxsize=512)
def _hash_file(path: Path, _mtime_ns: int) -> str:
    """Return the SHA-256 of `path`. `_mtime_ns` is only part of the cache key."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
