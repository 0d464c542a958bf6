"""Prints a running board's `HostFacts` as JSON.

This file is sent over SSH. It must parse on Python 3.6, so that such a host is rejected with its version in the error.
"""

import contextlib
import importlib.util
import json
import os
import platform
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path


def _read_text(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8")
    except (OSError, ValueError):
        return ""


def _get_version(module: str, *distributions: str) -> str:
    """Return the version of the first installed of `distributions`, or "" if none is or `module` is missing."""
    from importlib import metadata

    for name in distributions:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(name) if importlib.util.find_spec(module) else ""
    return ""


def _get_library_versions() -> "dict[str, str]":
    """Return the versions of the vendor packages and NumPy. They are not imported, as a broken build can crash."""
    spec = importlib.util.find_spec("onnxruntime")
    has_cuda = spec and spec.origin and any(Path(spec.origin).parent.glob("capi/*providers_cuda*"))
    runtime_distributions = ["onnxruntime-gpu", "onnxruntime"] if has_cuda else ["onnxruntime-gpu"]
    versions = {
        "onnxruntime": _get_version("onnxruntime", *runtime_distributions),
        "torch": _get_version("torch", "torch"),
        "numpy": _get_version("numpy", "numpy"),
    }
    return {name: version for name, version in versions.items() if version}


def _read_enrolled_name() -> "str | None":
    """Return the name that the board received by redeeming a token. The keys in the same file are never sent."""
    for file_name in ("credentials.v1", "credentials-copy.v1"):
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return str(json.loads(_read_text("/var/lib/covey/" + file_name))["device"] or "") or None
    return None


def _read_installed_package_list() -> str:
    """Return the package list of the installed agent, or "" if that agent cannot be imported."""
    package_list = _read_text("/opt/covey/current/packages.txt")
    command = ["/opt/covey/current/bin/python", "-I", "-c", "import edge_agent.service"]
    is_working = package_list and shutil.which(command[0]) and subprocess.call(command, stderr=subprocess.DEVNULL) == 0
    return package_list if is_working else ""


def main() -> None:
    facts = {
        "host_name": socket.gethostname(),
        "machine": platform.machine(),
        "pointer_bits": 8 * struct.calcsize("P"),
        "python_version": f"{sys.version_info[0]}.{sys.version_info[1]}",
        "glibc_version": platform.libc_ver()[1] if platform.libc_ver()[0] == "glibc" else "",
        "has_systemd": bool(shutil.which("systemctl")),
        "library_versions": _get_library_versions() if importlib.util.find_spec("importlib.metadata") else {},
        "bundle_text": _read_text("/etc/covey/device.bundle"),
        "enrolled_name": _read_enrolled_name(),
        "extras": _read_text("/etc/covey/extras.txt").splitlines(),
        "installed_package_list": _read_installed_package_list() if os.geteuid() == 0 else "",
    }
    # A login script may have printed text without a trailing newline.
    print("\n" + json.dumps(facts))


if __name__ == "__main__":
    main()
