"""Detects whether a sample contains the data of several devices."""

import re
from pathlib import Path

from model_runtime.readers.files import detect_data_format, list_files


def has_multiple_devices(sample_path: Path) -> bool:
    """Return whether `--data-dir sample_path` would create more than one device."""
    files = _list_data_files(sample_path)
    if any(detect_data_format(file) == "images" for file in files):
        return bool(find_device_image_directories(sample_path))
    # Two `.npy` files may be one device's x and y.
    return len({file.parts[0] for file in files if file.suffix != ".npy" or len(file.parts) > 1}) > 1


def find_device_image_directories(sample_path: Path) -> list[Path]:
    """Return the subdirectories of `sample_path` that each hold one device's images, or an empty list.

    Image directories are classes, unless their names differ only in digits and they have subdirectories, as in
    `pi-2/cat`.
    """
    files = _list_data_files(sample_path)
    if not all(detect_data_format(file) == "images" and len(file.parts) > 2 for file in files):
        return []
    names = sorted({file.parts[0] for file in files})
    names_without_digits = {re.sub(r"\d+", "", name) for name in names}
    return (
        [sample_path / name for name in names]
        if len(names) > 1 and len(names_without_digits) == 1 and names_without_digits != {""}
        else []
    )


def _list_data_files(sample_path: Path) -> list[Path]:
    if not sample_path.is_dir():
        return []
    return [Path(file).relative_to(sample_path) for file in list_files(sample_path) if detect_data_format(file)]
