"""Splits the training data, and saves one file for each device."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from coordinator.project import Project, SettingOverrides
from covey.fleet.cast import build_fleet
from fleet_protocol.errors import CoveyError


@dataclass(frozen=True)
class DeviceFile:
    name: str
    file: Path
    samples: int


def partition(folder: str | Path, output: str | Path, *, overrides: SettingOverrides | None = None) -> list[DeviceFile]:
    """Split `[data] train` as `emulate` and `simulate` do, and write one file per device to `output`.

    `output` must be a new or empty directory. It can then be passed as `data_dir`.
    """
    project = Project.load(folder, overrides)
    output = Path(output)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise CoveyError(
            f"{output} already exists and is not an empty directory.", hint="Pass a new directory with -o."
        )
    devices = build_fleet(project).devices
    output.mkdir(parents=True, exist_ok=True)
    # A partial set of files would be read as a smaller fleet, so they stay in a hidden directory until all exist.
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=output) as staging_directory:
        staged_files = [device.ensure_data_file(Path(staging_directory)) for device in devices]
        files = [Path(shutil.move(path, output)) for path in staged_files]
    return [DeviceFile(device.name, file, len(device.data)) for device, file in zip(devices, files, strict=True)]
