"""Reads all samples at a path, either once or repeatedly as its files change."""

import logging
from pathlib import Path

import numpy as np

from model_runtime.data import DataError, Samples
from model_runtime.file_index import FileIndex
from model_runtime.layout import Layout
from model_runtime.lazy_array import Array, concatenate_rows
from model_runtime.readers.directory_reader import DirectoryListing, DirectoryReader, DirectoryReadResult
from model_runtime.readers.file_samples import FileSamples

logger = logging.getLogger("covey")

_DEFAULT_LAYOUT = Layout()


def read_samples(path: Path, layout: Layout = _DEFAULT_LAYOUT, code_directory: Path | None = None) -> Samples:
    """Return the samples at `path`.

    Raise `DataError` if any file is unreadable, since a user is present to correct it.
    """
    reader = DirectoryReader(path, layout, code_directory, with_targets=True)
    return _combine_file_samples(path, layout, reader.read(reader.scan_files(), skip_invalid=False))


class DataSource:
    """A file or directory that may change or appear while the agent runs. An invalid file is skipped."""

    def __init__(
        self, path: Path, layout: Layout, code_directory: Path | None = None, peak_sample_count: int = 0
    ) -> None:
        """`peak_sample_count` is the largest number of samples that `path` is known to have contained."""
        self._path = path
        self._layout = layout
        self._reader = DirectoryReader(path, layout, code_directory, with_targets=True, low_memory=True)
        self._last_read: tuple[DirectoryListing, Samples | DataError] | None = None
        self._last_successful_read: tuple[DirectoryReadResult, Samples] | None = None
        self._peak_sample_count = peak_sample_count

    def read(self) -> Samples:
        """Return the current samples. The same object is returned until a file changes."""
        listing = self._reader.scan_files()
        if self._last_read is None or self._last_read[0] != listing:
            try:
                self._last_read = listing, self._update_samples(self._reader.read(listing, skip_invalid=True))
            except DataError as error:
                self._last_read = (listing, error)
                self._last_successful_read = None
        result = self._last_read[1]
        if isinstance(result, DataError):
            raise result.with_traceback(None)
        return result

    def _update_samples(self, read_result: DirectoryReadResult) -> Samples:
        messages = [str(error) for error in read_result.file_errors]
        previous_messages = (
            [str(error) for error in self._last_successful_read[0].file_errors] if self._last_successful_read else []
        )
        # A listing also changes when a file is no longer recently modified, which may leave its samples unchanged.
        if self._last_successful_read and messages == previous_messages:
            previous_result, samples = self._last_successful_read
            if (read_result.samples_by_file, read_result.skipped) == (
                previous_result.samples_by_file,
                previous_result.skipped,
            ):
                return samples
        for error in sorted(set(messages) - set(previous_messages)):
            logger.warning("skipping an unreadable file: %s", error)
        samples = _combine_file_samples(self._path, self._layout, read_result, self._peak_sample_count)
        self._last_successful_read = (read_result, samples)
        self._peak_sample_count = max(self._peak_sample_count, len(samples))
        return samples


def _combine_file_samples(
    path: Path, layout: Layout, read_result: DirectoryReadResult, peak_sample_count: int = 0
) -> Samples:
    parts = list(read_result.samples_by_file.values())
    inputs = [part.x for part in parts if part.x is not None]
    x = y = concatenate_rows(inputs)
    if not layout.has_input_as_target and any(part.y is not part.x for part in parts):
        targets = [part.y for part in parts if part.y is not None]
        y = np.concatenate(targets) if len(targets) > 1 and targets[0].ndim == 1 else concatenate_rows(targets)
    file_index = FileIndex(
        np.array([len(file_inputs) for file_inputs in inputs]), np.array([part.file_id for part in parts])
    )
    keys = _join_stored_keys(parts, file_index)
    return Samples(
        x,
        y,
        str(path),
        read_result.skipped,
        file_errors=read_result.file_errors,
        file_index=file_index,
        peak_sample_count=peak_sample_count,
        holdout_keys=keys,
        unknown_label_counts=read_result.unknown_label_counts,
        event_stats=read_result.event_stats,
    )


def _join_stored_keys(parts: list[FileSamples], file_index: FileIndex) -> Array | None:
    """Return the stored holdout keys of `parts`, with NaN for a file that stores none, or `None` if no file does."""
    if all(part.holdout_keys is None for part in parts):
        return None
    pairs = zip(parts, file_index.sample_counts.tolist(), strict=True)
    return np.concatenate(
        [
            np.full((count, 2), np.nan, np.float32) if part.holdout_keys is None else part.holdout_keys
            for part, count in pairs
        ]
    )
