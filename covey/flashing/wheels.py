"""Downloads a board's wheels with pip, and caches them so that `covey flash` later works offline."""

import hashlib
import importlib.util
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from covey.flashing.platforms import BoardPlatform
from covey.flashing.requirements import (
    filter_by_markers,
    get_canonical_name,
    get_provided_package_names,
    get_required_packages,
)
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import acquire_directory_lock

logger = logging.getLogger("covey")

_CACHE_REFRESH_INTERVAL_S = 14 * 86_400
_MAX_CACHE_ENTRIES = 20


def fetch_wheels(platform: BoardPlatform, extras: Sequence[Requirement], agent_wheel: Path) -> list[Path]:
    """Return the wheels of the dependencies of `agent_wheel`, of `extras`, and of pip, which installs the others."""
    requirements = [*get_required_packages(platform, extras), Requirement("pip")]
    provided_names = get_provided_package_names(platform, extras)
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "covey" / "wheels"
    cache_directory.mkdir(parents=True, exist_ok=True)
    cache_key = repr([platform.glibc_version, sorted(provided_names), sorted(map(_get_fingerprint, requirements))])
    key_digest = hashlib.sha256(cache_key.encode()).hexdigest()[:12]
    wheel_directory = cache_directory / f"{platform.machine}-{platform.python_version}-{key_digest}"
    with acquire_directory_lock(
        cache_directory, f"Another command holds the lock on {cache_directory}. Stop it, and try again.", timeout_s=1800
    ):
        if not wheel_directory.is_dir() or time.time() - wheel_directory.stat().st_mtime > _CACHE_REFRESH_INTERVAL_S:
            logger.info("downloading the wheels for %s", platform)
            try:
                _download_wheels(wheel_directory, platform, requirements, provided_names, agent_wheel)
            except CoveyError:
                if not wheel_directory.is_dir():
                    raise
                logger.warning("could not check for newer wheels; using those in %s", wheel_directory)
            entries = sorted(cache_directory.glob("*-*-*"), key=lambda path: path.stat().st_mtime)
            for old_entry in entries[:-_MAX_CACHE_ENTRIES]:
                if old_entry != wheel_directory:
                    shutil.rmtree(old_entry)
        return sorted(wheel_directory.glob("*.whl"))


def _get_fingerprint(requirement: Requirement) -> str:
    """Return `requirement` as text, with the modification time of the local file that it refers to, if any."""
    url = urlsplit(requirement.url or "")
    path = Path(url2pathname(url.path))
    return f"{requirement} {path.stat().st_mtime_ns if url.scheme == 'file' and path.exists() else ''}"


def _download_wheels(
    output_directory: Path,
    platform: BoardPlatform,
    requirements: list[Requirement],
    provided_names: set[str],
    agent_wheel: Path,
) -> None:
    """Replace `output_directory` with the wheels of `requirements` and their transitive dependencies.

    pip evaluates the markers of dependencies for the local machine, so it is rerun for board-only dependencies.
    """
    requested = list(requirements)
    while True:
        with tempfile.TemporaryDirectory(dir=output_directory.parent) as download_directory:
            wheels = _run_pip_download(Path(download_directory), platform, requested, agent_wheel)
            needed_wheels, missing = _resolve_dependencies(requirements, wheels, platform, provided_names)
            if not missing:
                staging_directory = Path(download_directory, "selected")
                staging_directory.mkdir()
                for wheel in needed_wheels:
                    wheel.rename(staging_directory / wheel.name)
                shutil.rmtree(output_directory, ignore_errors=True)
                staging_directory.rename(output_directory)
                return
        if set(missing) <= set(requested):
            raise CoveyError(
                f"{missing[0]} is not a wheel.", hint=f"Build one for {platform}, and pass its path to --extra."
            )
        requested += missing


def _run_pip_download(
    output_directory: Path, platform: BoardPlatform, requirements: list[Requirement], agent_wheel: Path
) -> list[Path]:
    if importlib.util.find_spec("pip") is None:
        raise CoveyError(
            "Downloading a board's wheels needs pip, which is not installed.",
            hint=f"Run `{sys.executable} -m ensurepip`.",
        )
    # An extra that depends on Covey must resolve to `agent_wheel`, not to the unrelated project on the index.
    (output_directory / "constraints.txt").write_text(f"covey @ {agent_wheel.as_uri()}\n")
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--no-input"]
    command += ["--only-binary=:all:", "--implementation=cp", f"--python-version={platform.python_version}"]
    command += [f"--platform={tag}" for tag in platform.wheel_tags]
    command += ["--constraint=constraints.txt", f"--dest={output_directory}", *map(str, requirements)]
    result = subprocess.run(command, cwd=output_directory, capture_output=True, text=True, errors="replace")
    if result.returncode:
        errors = [line.removeprefix("ERROR: ") for line in result.stderr.splitlines() if line.startswith("ERROR")]
        last_error = errors[-1] if errors else result.stderr
        raise CoveyError(
            f"Cannot download the wheels for {platform}: {last_error[-300:]}.",
            hint="Check that this machine reaches its package index, and that each --extra has a wheel for the board.",
        )
    return list(output_directory.glob("*.whl"))


def _resolve_dependencies(
    requirements: list[Requirement], wheels: list[Path], platform: BoardPlatform, provided_names: set[str]
) -> tuple[set[Path], list[Requirement]]:
    """Return the `wheels` that `requirements` need transitively on `platform`, and the unsatisfied requirements."""
    wheels_by_name = {str(parse_wheel_filename(wheel.name)[0]): wheel for wheel in wheels}
    needed_wheels = set()
    missing = []
    visited = set()
    pending = list(requirements)
    while pending:
        requirement = pending.pop()
        if requirement in visited or get_canonical_name(requirement) in provided_names:
            continue
        visited.add(requirement)
        wheel = wheels_by_name.get(get_canonical_name(requirement))
        if wheel and requirement.specifier.contains(parse_wheel_filename(wheel.name)[1], prereleases=True):
            needed_wheels.add(wheel)
            pending += filter_by_markers(_read_dependencies(wheel), platform, requirement.extras)
        else:
            missing.append(requirement)
    return needed_wheels, missing


def _read_dependencies(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        dist_info = next(entry for entry in zipfile.Path(archive).iterdir() if entry.name.endswith(".dist-info"))
        return metadata.PathDistribution(dist_info).requires or []
