"""Describes the machine, the commit and the libraries that a result was measured with."""

import os
import platform
import subprocess
from importlib.metadata import version
from pathlib import Path

import psutil

from scripts.benchmarks.paths import PAGE_FILE, REPOSITORY_ROOT, RESULTS_DIRECTORY

_LIBRARIES = ("covey", "onnxruntime", "numpy", "paho-mqtt", "torch")


def describe_machine(work_directory: Path) -> str:
    """Return the processor, memory, kernel and load average, and the file system that holds `work_directory`."""
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    cpu_names = (line.partition(":")[2].strip() for line in lines if line.startswith(("model name", "Model")))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if work_directory.is_relative_to(mount.mountpoint)]
    file_system = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype
    return (
        f"{os.process_cpu_count()} {platform.machine()} cores ({next(cpu_names, 'unnamed')}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()} {platform.release()}, "
        f"files on {file_system}, load average {os.getloadavg()[0]:.1f} at the start"
    )


def describe_commit() -> str:
    """Return the abbreviated hash of HEAD, with `-dirty` if a tracked file other than the results has changed."""
    git = ["git", "-C", REPOSITORY_ROOT]
    commit = subprocess.run([*git, "rev-parse", "--short", "HEAD"], capture_output=True, text=True).stdout.strip()
    if not commit:
        return "unknown"
    exclusions = [f":!{path.relative_to(REPOSITORY_ROOT)}" for path in (PAGE_FILE, RESULTS_DIRECTORY)]
    has_changes = subprocess.run([*git, "diff", "--quiet", "HEAD", "--", *exclusions]).returncode
    return f"{commit}-dirty" if has_changes else commit


def get_library_versions() -> dict[str, str]:
    # Imported late, because a suite may have to set OPENBLAS_NUM_THREADS before anything imports NumPy.
    from coordinator.broker.mosquitto import find_mosquitto

    versions = {"Python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
    if mosquitto := find_mosquitto():
        banner = subprocess.run([mosquitto, "-h"], capture_output=True, text=True).stdout
        versions["Mosquitto"] = banner.split()[2]
    return versions
