"""Describes which wheels a board can run, given its architecture, C library, Python version and vendor packages."""

import re
from dataclasses import dataclass

from fleet_protocol.errors import CoveyError

_SUPPORTED_MACHINES = ("aarch64", "x86_64")
_MIN_PYTHON_MINOR = 10
_MAX_PYTHON_MINOR = 14
_MIN_GLIBC_MINOR = 28
_MIN_MANYLINUX_MINOR = 17


@dataclass(frozen=True)
class BoardPlatform:
    """A supported platform. Construction raises `CoveyError` if the agent cannot run on it."""

    machine: str
    python_version: str
    """The major and minor version, such as `3.11`."""
    glibc_version: str
    vendor_packages: frozenset[str] = frozenset()
    """The packages that are already installed as a hardware vendor's build. No wheel may shadow them."""
    has_numpy_1: bool = False

    def __post_init__(self) -> None:
        if self.machine not in _SUPPORTED_MACHINES:
            raise CoveyError(
                f"The architecture is {self.machine}, for which onnxruntime has no build.",
                hint=f"Use a 64-bit system on {' or '.join(_SUPPORTED_MACHINES)}.",
            )
        if _parse_minor_version(self.python_version, major=3) < _MIN_PYTHON_MINOR:
            raise CoveyError(
                f"The agent needs Python 3.{_MIN_PYTHON_MINOR} or later, not {self.python_version}.",
                hint="Upgrade the system (on a Jetson, to JetPack 6), select a newer installed Python as in "
                "--python 3.11, or use the agent's container.",
            )
        if _parse_minor_version(self.python_version, major=3) > _MAX_PYTHON_MINOR:
            raise CoveyError(
                f"onnxruntime has no build for Python {self.python_version}.",
                hint=f"Install Python 3.{_MAX_PYTHON_MINOR} on the board and pass --python 3.{_MAX_PYTHON_MINOR}, or "
                "use the agent's container.",
            )
        if _parse_minor_version(self.glibc_version, major=2) < _MIN_GLIBC_MINOR:
            raise CoveyError(
                f"onnxruntime needs glibc 2.{_MIN_GLIBC_MINOR} or later, and the system has "
                f"{self.glibc_version or 'none'}.",
                hint="Use Debian 12, Ubuntu 22.04 or later, or the agent's container.",
            )

    def __str__(self) -> str:
        return f"Python {self.python_version} on {self.machine}"

    @property
    def wheel_tags(self) -> list[str]:
        """All compatible platform tags, newest first. pip does not infer the older tags from a newer one."""
        minor_versions = range(_parse_minor_version(self.glibc_version, major=2), _MIN_MANYLINUX_MINOR - 1, -1)
        prefixes = [*(f"manylinux_2_{minor}" for minor in minor_versions), "manylinux2014", "linux"]
        return [f"{prefix}_{self.machine}" for prefix in prefixes]

    @property
    def marker_environment(self) -> dict[str, str]:
        """The values of the PEP 508 environment markers on the board."""
        return {
            "implementation_name": "cpython",
            "implementation_version": f"{self.python_version}.0",
            "os_name": "posix",
            "platform_machine": self.machine,
            "platform_python_implementation": "CPython",
            "platform_system": "Linux",
            "python_full_version": f"{self.python_version}.0",
            "python_version": self.python_version,
            "sys_platform": "linux",
        }


def _parse_minor_version(version: str, *, major: int) -> int:
    """Return N if `version` has the form `major.N`, and -1 otherwise."""
    match = re.fullmatch(rf"{major}\.([0-9]{{1,2}})", version)
    return int(match[1]) if match else -1
