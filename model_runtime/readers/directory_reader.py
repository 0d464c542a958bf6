"""Reads each file under a path with the reader for its format, and rereads a file only if it has changed."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fleet_protocol.reasons import Reason
from model_runtime.data import DataError, NoDataError
from model_runtime.event_stats import EventStats, merge_event_stats
from model_runtime.layout import DataFormat, Layout
from model_runtime.readers import images
from model_runtime.readers.array_labels import convert_to_class_indices
from model_runtime.readers.arrays import is_xy_array_file, read_arrays
from model_runtime.readers.custom_reader import CustomReader, locate_reader_file
from model_runtime.readers.file_samples import FileSamples, SkipReason
from model_runtime.readers.files import (
    FileStat,
    abbreviate_file_name,
    create_data_changed_error,
    create_empty_file_error,
    detect_data_format,
    find_inputs_path,
    get_targets_path,
    list_files,
)

if TYPE_CHECKING:
    from model_runtime.readers.table import TableReader

MAX_TABLE_BYTES = 1 << 30
_MAX_LAZY_NPZ_COUNT = 8
"""With more files than this, no `.npz` is read lazily.

Each lazy `.npz` stays open, and each additional file slows the reading of a batch.
"""
_IGNORED_SUFFIXES = (".py", ".md", ".toml", ".bundle")
_NO_FILES_MESSAGES = {
    "arrays": ("no .npz file", "Save the samples there with numpy.savez(file, x=..., y=...)."),
    "table": ("no .csv or .tsv file", "Put the tables there."),
    "images": ("no images", "Put them there, in one directory for each class."),
    "reader": ("no file in which the reader finds samples", "Put the data there."),
}


@dataclass(frozen=True)
class DirectoryListing:
    file_stats: dict[str, FileStat]
    recently_modified_files: frozenset[str]
    """Files that may still be being written. They are checked again when they leave this set."""
    reader_file: tuple[Path, FileStat] | None


@dataclass(frozen=True)
class DirectoryReadResult:
    samples_by_file: dict[str, FileSamples]
    """The files that have samples. There is at least one, and all their samples have the same shape."""
    skipped: dict[str, int]
    file_errors: tuple[DataError, ...]
    unknown_label_counts: dict[str, int]
    event_stats: dict[int, EventStats]


@dataclass(slots=True)
class _CachedFile:
    version: object
    result: FileSamples | DataError
    table_reader: "TableReader | None" = None


class DirectoryReader:
    """Reads a directory, or a single file as a directory that contains only that file."""

    def __init__(
        self, path: Path, layout: Layout, code_directory: Path | None, *, with_targets: bool, low_memory: bool = False
    ) -> None:
        """With `low_memory`, large `.npz` files are read from disk on demand, as `.npy` files always are."""
        self._low_memory = low_memory
        self._path = path.absolute()
        self._layout = layout
        self._code_directory = code_directory
        self._data_format = layout.data_format
        self._with_targets = with_targets and not layout.has_input_as_target
        # Windows for prediction do not depend on labels.
        unlabelled_layout = layout.model_copy(update={"label": None, "classes": ()})
        self._table_layout = layout if self._with_targets else unlabelled_layout
        self._cached_files: dict[str, _CachedFile] = {}
        self._npy_pair_stats: dict[str, dict[str, FileStat]] = {}
        """For each `.npy` inputs file, its `FileStat` and that of its targets file when they last yielded samples."""
        self._custom_reader: tuple[object, CustomReader] | None = None
        self._image_reader: images.ImageReader | None = None
        self._cached_image_bytes = 0

    def scan_files(self) -> DirectoryListing:
        reader_file = locate_reader_file(self._layout.reader, self._code_directory) if self._layout.reader else None
        file_stats = list_files(self._path)
        return DirectoryListing(
            file_stats,
            frozenset(file for file, file_stat in file_stats.items() if file_stat.is_recently_modified),
            reader_file,
        )

    def read(self, listing: DirectoryListing, *, skip_invalid: bool) -> DirectoryReadResult:
        """Read the files in `listing`.

        With `skip_invalid`, an invalid file raises `DataError` only if no other file has samples.
        """
        formats_by_file = {file: self._select_format(file) for file in listing.file_stats if not self._is_ignored(file)}
        self._prepare_readers(listing, formats_by_file)
        samples_by_file = {}
        errors_by_file = {}
        no_samples_errors = []
        skipped: Counter[str] = Counter({SkipReason.OTHER_FORMAT_FILES: list(formats_by_file.values()).count(None)})
        unknown_labels: Counter[str] = Counter()
        event_stats = []
        for file, data_format in formats_by_file.items():
            result = self._get_or_read_file(file, data_format, listing) if data_format else FileSamples()
            if isinstance(result, DataError):
                if not skip_invalid:
                    raise result.with_traceback(None)
                errors_by_file[file] = result
                continue
            if result.skipped:
                is_incomplete = (
                    skip_invalid
                    and file in listing.recently_modified_files
                    and SkipReason.UNREADABLE_IMAGES in result.skipped
                )
                skipped.update({SkipReason.INCOMPLETE_FILES: 1} if is_incomplete else result.skipped)
            if result.unknown_label_counts:
                unknown_labels.update(result.unknown_label_counts)
            if result.event_stats:
                event_stats.append(result.event_stats)
            if result.x is not None:
                samples_by_file[file] = result
            elif result.no_samples_error:
                no_samples_errors.append(result.no_samples_error)
        errors_by_file |= _drop_mismatched_shapes(samples_by_file)
        if not samples_by_file or (errors_by_file and not skip_invalid):
            errors = [*errors_by_file.values(), *no_samples_errors] or [self._create_no_files_error(listing)]
            error = min(errors, key=lambda candidate: isinstance(candidate, NoDataError))
            error.unknown_label_count = skipped[SkipReason.UNKNOWN_LABELS]
            raise error.with_traceback(None)
        permanent_errors = tuple(
            error
            for file, error in errors_by_file.items()
            if not self._may_be_incomplete(file, formats_by_file[file], listing)
        )
        skipped[SkipReason.UNREADABLE_FILES] += len(permanent_errors)
        skipped[SkipReason.INCOMPLETE_FILES] += len(errors_by_file) - len(permanent_errors)
        return DirectoryReadResult(
            samples_by_file, dict(+skipped), permanent_errors, dict(unknown_labels), merge_event_stats(event_stats)
        )

    def _is_ignored(self, file: str) -> bool:
        if file == str(self._path):
            return False
        return file.endswith(_IGNORED_SUFFIXES) or (
            file.lower().endswith(".npy") and find_inputs_path(Path(file)) is not None
        )

    def _select_format(self, file: str) -> DataFormat | None:
        data_format = detect_data_format(file)
        if self._data_format == "reader" or data_format == self._data_format:
            return self._data_format
        if data_format == "arrays":
            return data_format
        # A file that was named explicitly is read regardless of its extension.
        return self._data_format if data_format is None and file == str(self._path) else None

    def _may_be_incomplete(self, file: str, data_format: DataFormat | None, listing: DirectoryListing) -> bool:
        """Return whether `file` may be invalid because it is partly written.

        A table is read up to its last complete line.
        """
        return data_format != "table" and (
            file in listing.recently_modified_files
            or str(get_targets_path(Path(file))) in listing.recently_modified_files
        )

    def _prepare_readers(self, listing: DirectoryListing, formats_by_file: dict[str, DataFormat | None]) -> None:
        """Evict the cache entries of deleted files, validate the tables' total size, and create the readers."""
        self._cached_files = {file: cached for file, cached in self._cached_files.items() if file in formats_by_file}
        self._npy_pair_stats = {
            file: pair_stats for file, pair_stats in self._npy_pair_stats.items() if file in formats_by_file
        }
        if table_files := [file for file, data_format in formats_by_file.items() if data_format == "table"]:
            if not self._layout.columns:
                raise _create_missing_layout_error(Path(table_files[0]), "table")
            if sum(listing.file_stats[file].size for file in table_files) > MAX_TABLE_BYTES:
                raise DataError(
                    f"{self._path} has over 1 GiB of tables, which would be loaded into memory.",
                    "its tables are over 1 GiB",
                    hint="Delete old ones, or save the data as .npy files.",
                )
        if "images" in formats_by_file.values():
            self._image_reader = self._image_reader or images.ImageReader(
                self._path, self._layout, with_targets=self._with_targets
            )
            cached_inputs = (
                cached.result.x for cached in self._cached_files.values() if isinstance(cached.result, FileSamples)
            )
            self._cached_image_bytes = sum(x.nbytes for x in cached_inputs if isinstance(x, np.ndarray))
        if listing.reader_file and (self._custom_reader is None or self._custom_reader[0] != listing.reader_file):
            self._custom_reader = (listing.reader_file, CustomReader(listing.reader_file[0]))
            self._cached_files = {}

    def _get_or_read_file(
        self, file: str, data_format: DataFormat, listing: DirectoryListing
    ) -> FileSamples | DataError:
        version: object = listing.file_stats[file]
        if data_format == "table":
            version = version, file in listing.recently_modified_files
        elif file.lower().endswith(".npy"):
            names = (file, str(get_targets_path(Path(file))))
            pair_stats = {name: listing.file_stats[name] for name in names if name in listing.file_stats}
            if self._is_partly_rewritten(file, pair_stats, listing):
                return create_data_changed_error(Path(file))
            version = pair_stats
        cached = self._cached_files.get(file)
        if cached is None or cached.version != version:
            table_reader = (
                (cached and cached.table_reader) or self._create_table_reader(file) if data_format == "table" else None
            )
            try:
                cached = _CachedFile(
                    version,
                    table_reader.read() if table_reader else self._read_file(file, data_format, listing),
                    table_reader,
                )
            except DataError as error:
                cached = _CachedFile(version, error.with_traceback(None))
            self._cached_files[file] = cached
            if isinstance(version, dict) and isinstance(cached.result, FileSamples) and cached.result.x is not None:
                self._npy_pair_stats[file] = version
        return cached.result

    def _is_partly_rewritten(self, file: str, pair_stats: dict[str, FileStat], listing: DirectoryListing) -> bool:
        """Return whether only one `.npy` file of `pair_stats` was rewritten, so recently that the other may be next.

        New inputs must not be paired with old targets.
        """
        previous = self._npy_pair_stats.get(file, {})
        modified = [
            name for name, file_stat in pair_stats.items() if file_stat.is_modified_since(previous.get(name, file_stat))
        ]
        return len(pair_stats) == 2 and len(modified) == 1 and modified[0] in listing.recently_modified_files

    def _create_table_reader(self, file: str) -> "TableReader":
        from model_runtime.readers.table import TableReader  # A device without tables does not load the parser.

        return TableReader(Path(file), self._table_layout)

    def _read_file(self, file: str, data_format: DataFormat, listing: DirectoryListing) -> FileSamples:
        if data_format == "images" and self._image_reader:
            file_samples = self._image_reader.read(
                file, keep_in_memory=self._cached_image_bytes < images.MAX_IMAGE_CACHE_BYTES
            )
            self._cached_image_bytes += file_samples.x.nbytes if isinstance(file_samples.x, np.ndarray) else 0
            return file_samples
        path = Path(file)
        if not listing.file_stats[file].size:
            return FileSamples(no_samples_error=create_empty_file_error(path))
        try:
            file_samples = self._read_arrays(path, listing)
        except NoDataError as error:
            return FileSamples(no_samples_error=error)
        return convert_to_class_indices(path, file_samples, self._layout)

    def _read_arrays(self, path: Path, listing: DirectoryListing) -> FileSamples:
        if self._custom_reader and not (detect_data_format(str(path)) == "arrays" and is_xy_array_file(path)):
            return self._custom_reader[1].read(path, with_targets=self._with_targets)
        low_memory = self._low_memory and len(listing.file_stats) <= _MAX_LAZY_NPZ_COUNT
        file_samples = read_arrays(path, with_targets=self._with_targets, low_memory=low_memory)
        # `_is_partly_rewritten` checked the files only at the time of the listing.
        if path.suffix.lower() == ".npy":
            for name, file_stat in list_files(path).items():
                if file_stat.is_modified_since(listing.file_stats.get(name, file_stat)):
                    raise create_data_changed_error(Path(name))
        return file_samples

    def _create_no_files_error(self, listing: DirectoryListing) -> DataError:
        for file in listing.file_stats:
            data_format = detect_data_format(file)
            if data_format in ("table", "images") and self._data_format not in (data_format, "reader"):
                return _create_missing_layout_error(Path(file), data_format)
        missing, hint = _NO_FILES_MESSAGES[self._data_format]
        return NoDataError(f"{self._path} contains {missing}.", Reason.NO_DATA_FILES.value, hint=hint)


def _create_missing_layout_error(file: Path, data_format: DataFormat | None) -> DataError:
    noun, settings = (
        ("a table", "columns and label") if data_format == "table" else ("an image", "image_size and classes")
    )
    return DataError(
        f"{file} is {noun}, but the project has no layout for that format.",
        f"its data is {noun}, but the project sets no {settings.split()[0]}",
        hint=f"Set [data] {settings}, or give the coordinator a sample as [data] test.",
    )


def _drop_mismatched_shapes(samples_by_file: dict[str, FileSamples]) -> dict[str, DataError]:
    """Remove the files whose sample shape is not the most common one, and return an error for each."""
    shapes = {
        file: [array.shape[1:] for array in (file_samples.x, file_samples.y) if array is not None]
        for file, file_samples in samples_by_file.items()
    }
    counts = Counter(map(tuple, shapes.values()))
    if len(counts) < 2:
        return {}
    common_shape = list(counts.most_common(1)[0][0])
    example_file = next(file for file, shape in shapes.items() if shape == common_shape)
    errors_by_file = {}
    for file in (file for file, shape in shapes.items() if shape != common_shape):
        del samples_by_file[file]
        errors_by_file[file] = DataError(
            f"{file} and {example_file} contain samples of different shapes.",
            f"{abbreviate_file_name(Path(file))} holds samples of another shape",
            hint="Remove one of them.",
        )
    return errors_by_file
