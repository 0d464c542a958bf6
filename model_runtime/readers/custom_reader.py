"""Runs a project's custom `read(path)` function, which is loaded from a local directory and never from the network."""

from pathlib import Path

import numpy as np

from model_runtime.data import DataError
from model_runtime.module_loading import find_error_line, load_user_module
from model_runtime.readers.arrays import create_validated_file_samples
from model_runtime.readers.file_samples import FileSamples
from model_runtime.readers.files import FileStat, abbreviate_file_name


def locate_reader_file(name: str, code_directory: Path | None) -> tuple[Path, FileStat]:
    if code_directory is None or Path(name).name != name or not (code_directory / name).is_file():
        cause = f"it is not in {code_directory}" if code_directory else "this device has no code directory"
        raise DataError(
            f"The project reads its data with {name}, but {cause}.",
            f"it lacks the reader {name}",
            hint="Code is never sent to a device, so copy the file there, as `covey flash --copy` does.",
        )
    return code_directory / name, FileStat.from_file(code_directory / name)


class CustomReader:
    def __init__(self, reader_path: Path) -> None:
        self._reader_path = reader_path
        try:
            self._read = vars(load_user_module("covey_reader", reader_path)).get("read")
        except (Exception, SystemExit) as error:
            raise self._wrap_user_error(error, "it was loaded", "to load") from None
        if not callable(self._read):
            raise DataError(
                f"{reader_path} defines no function named read.",
                f"{reader_path.name} has no function read",
                hint="Define read(path), which returns (x, y) for one data file.",
            )

    def read(self, path: Path, *, with_targets: bool) -> FileSamples:
        assert self._read is not None
        try:
            result = self._read(path)
        except (Exception, SystemExit) as error:
            raise self._wrap_user_error(error, f"it read {path}", f"on {abbreviate_file_name(path)}") from None
        if result is None:
            return FileSamples()
        hint = f"Make read in {self._reader_path.name} return (x, y), two arrays of numbers with a row for each sample."
        try:
            if not isinstance(result, tuple) or len(result) != 2 or (with_targets and result[1] is None):
                raise TypeError("expected a tuple of two arrays")
            # The arrays are copied, because a reader may reuse the same buffer for the next file.
            x = np.array(result[0])
            y = None if not with_targets else x if result[1] is result[0] else np.array(result[1])
        except (TypeError, ValueError, RuntimeError) as error:
            raise DataError(
                f"The result of {self._reader_path.name} for {path} is invalid: {error}.",
                f"{self._reader_path.name} did not return (x, y) for {abbreviate_file_name(path)}",
                hint=hint,
            ) from None
        return FileSamples() if x.shape[:1] == (0,) else create_validated_file_samples(path, x, y, hint)

    def _wrap_user_error(self, error: BaseException, context: str, summary_context: str) -> DataError:
        line_number = find_error_line(error, self._reader_path)
        location = f", line {line_number}," if line_number else ""
        return DataError(
            f"{self._reader_path}{location} raised {type(error).__name__} when {context}: {error}.",
            f"{self._reader_path.name}{location} failed {summary_context}",
            hint="Correct the reader, or make it return None for a file that contains no samples.",
        )
