"""Defines `Samples` and the data errors, and validates samples against a model's `DataSpec`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fleet_protocol.errors import CoveyError
from model_runtime.event_stats import EventStats
from model_runtime.file_index import FileIndex
from model_runtime.holdout import compute_holdout_keys, limit_held_out_fraction
from model_runtime.lazy_array import Array, delete_rows, iterate_chunks, load_into_memory, take_rows
from model_runtime.scaling import FeatureScaling
from model_runtime.spec import DataSpec

__all__ = [
    "NO_LABELLED_SAMPLES_SUMMARY",
    "Array",
    "DataError",
    "MissingSampleError",
    "NoDataError",
    "PredictionInputs",
    "Samples",
    "count_classes",
]

NO_LABELLED_SAMPLES_SUMMARY = "it has no labelled sample to train on"
_MAX_SUMMARY_LENGTH = 80
_LABEL_RANGE_HINT = (
    ' Or list the labels in [data] classes, with label_encoding = "value" for arrays. If a value marks unlabelled '
    "data, define a loss with that ignore_index."
)


class DataError(CoveyError):
    """A data file is malformed or does not fit the model. The message may quote the data, so it stays on the device."""

    def __init__(self, message: str, summary: str = "its data cannot be used", *, hint: str | None = None) -> None:
        super().__init__(message, hint=hint)
        summary = "".join(character if character.isprintable() else "?" for character in summary)
        self.summary = summary if len(summary) <= _MAX_SUMMARY_LENGTH else summary[: _MAX_SUMMARY_LENGTH - 3] + "..."
        """The description that may be sent to the coordinator. It never contains a value from the data."""
        self.unknown_label_count = 0
        """If no file yielded a sample, the number of rows whose label is not a class."""


class NoDataError(DataError):
    """There are no samples yet."""

    def __init__(self, message: str, summary: str = "no data yet", *, hint: str | None = None) -> None:
        super().__init__(message, summary, hint=hint)


class MissingSampleError(DataError):
    """The file of one sample was deleted or became unreadable after it was listed."""


@dataclass(frozen=True)
class PredictionInputs:
    """Model inputs without targets."""

    x: Array
    source_locations: Sequence[str]
    """The origin of each input, such as `log.csv:17`."""
    skipped: Mapping[str, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.x)


@dataclass(frozen=True)
class Samples:
    """Inputs and targets in their stored dtypes, because a board has too little memory for images as floats.

    `x` and `y` may each be a `LazyArray`, whose rows are read only when they are indexed.
    """

    x: Array
    y: Array
    source: str = "the data"
    skipped: Mapping[str, int] = field(default_factory=dict)
    """The number of items that the reader skipped, by reason. A reason never quotes the data."""
    scaling: FeatureScaling | None = None
    file_errors: tuple[DataError, ...] = field(default=(), repr=False)
    """The error of each file that could not be read."""
    unknown_label_counts: Mapping[str, int] = field(default_factory=dict, repr=False)
    """The number of skipped rows for each label that is not a class. The labels stay on the device."""
    event_stats: Mapping[int, EventStats] = field(default_factory=dict, repr=False)
    """For windows with integer labels, the statistics of each label's events in the files that were read."""
    file_index: FileIndex | None = field(default=None, repr=False)
    peak_sample_count: int = field(default=0, repr=False)
    """The source's largest sample count so far.

    It prevents the held-out fraction from increasing, which would hold out samples that were trained on.
    """
    holdout_keys: Array | None = field(default=None, repr=False)
    """Holdout keys from before these samples were partitioned or modified. A NaN key is recomputed from `x`."""

    def __len__(self) -> int:
        return len(self.x)

    def get_batch(self, row_indices: Array | slice, spec: DataSpec) -> tuple[Array, Array]:
        """Return the inputs and targets of `row_indices` in the dtypes and shapes of `spec`. Call `validate` first."""
        try:
            stored_x = self.x[row_indices]
        except MissingSampleError:
            # A camera may delete old frames during a job. Other rows of the batch replace them.
            requested_rows = range(len(self))[row_indices] if isinstance(row_indices, slice) else row_indices.tolist()
            readable_rows = [row for row in requested_rows if self._is_readable(row)] or self._find_substitute_row(
                requested_rows[0]
            )
            if not readable_rows:
                raise
            return self.get_batch(np.resize(readable_rows, len(requested_rows)), spec)
        x = np.ascontiguousarray(stored_x, dtype=spec.input_type).reshape(len(stored_x), *spec.input_shape)
        x = x if self.scaling is None else self.scaling.apply(x)
        y = np.ascontiguousarray(x if self.y is self.x else self.y[row_indices], dtype=spec.target_type)
        return x, y.reshape(len(y), *spec.target_shape)

    def apply_scaling(self, scaling: FeatureScaling | None) -> "Samples":
        return replace(self, scaling=scaling)

    def select_rows(self, row_indices: Array | slice) -> "Samples":
        """Return an in-memory copy of `row_indices`."""
        return self._map_arrays(lambda array: array[row_indices])

    def load_into_memory(self) -> "Samples":
        """Return samples that do not depend on any file."""
        return replace(self._map_arrays(load_into_memory), file_index=self.file_index)

    def split_held_out(self, held_out_fraction: float) -> tuple["Samples", "Samples | None"]:
        """Return the training part, which may be empty, and the held-out part, or `None` if that is empty."""
        if not held_out_fraction:
            return self, None
        threshold = limit_held_out_fraction(held_out_fraction, max(len(self), self.peak_sample_count))
        is_below_threshold = self.get_holdout_keys() < threshold
        held_out_rows = np.flatnonzero(is_below_threshold[:, 0])
        excluded_rows = np.flatnonzero(is_below_threshold[:, 0] | is_below_threshold[:, 1])
        training = self._map_arrays(lambda array: delete_rows(array, excluded_rows))
        return training, self._map_arrays(lambda array: take_rows(array, held_out_rows)) if len(held_out_rows) else None

    def find_classes_without_windows(self) -> dict[int, EventStats]:
        """Return the event statistics of each label that has rows but no sample."""
        sampled_labels = set(np.unique(self.y).tolist()) if self.event_stats else set()
        return {label: stats for label, stats in self.event_stats.items() if label not in sampled_labels}

    def get_holdout_keys(self) -> Array:
        """Return each sample's holdout keys, as `model_runtime.holdout` defines them."""
        if self.holdout_keys is None:
            return compute_holdout_keys(self.x, self.y)
        keys = np.asarray(self.holdout_keys)
        return np.where(np.isnan(keys), compute_holdout_keys(self.x, self.y), keys) if np.isnan(keys).any() else keys

    def pin_holdout_keys(self) -> "Samples":
        """Return these samples with stored holdout keys, which persist when rows are selected, modified or saved."""
        return replace(self, holdout_keys=np.ascontiguousarray(self.get_holdout_keys()))

    def drop_unlabelled(self, spec: DataSpec) -> "Samples":
        """Return the samples that have a label outside `spec.ignored_labels`. The result may be empty."""
        if not spec.class_count or not len(self):
            return self
        masks = [spec.compute_labelled_mask(chunk).reshape(len(chunk), -1).any(1) for chunk in iterate_chunks(self.y)]
        unlabelled_rows = np.flatnonzero(~np.concatenate(masks))
        return self._map_arrays(lambda array: delete_rows(array, unlabelled_rows)) if len(unlabelled_rows) else self

    def require_labelled(self, spec: DataSpec) -> "Samples":
        """Return `drop_unlabelled(spec)`, or raise `DataError` if that is empty."""
        labelled = self.drop_unlabelled(spec)
        if not len(labelled):
            raise DataError(
                f"{self.source} has no labelled sample: every label is one that the loss ignores "
                f"({', '.join(map(str, spec.ignored_labels))}).",
                NO_LABELLED_SAMPLES_SUMMARY,
                hint="Add labelled samples.",
            )
        return labelled

    def validate(self, spec: DataSpec) -> None:
        """Raise `DataError` unless the model can train on every sample."""
        for name, array, shape in (("x", self.x, spec.input_shape), ("y", self.y, spec.target_shape)):
            # Axes of length 1 do not affect the element order, so (28, 28) is accepted for (1, 28, 28).
            if [size for size in array.shape[1:] if size != 1] != [size for size in shape if size != 1]:
                raise DataError(
                    f"{self.source} does not fit the model: each sample's {name} has shape {array.shape[1:]}, but the "
                    f"model expects {shape}.",
                    f"its data does not fit the model, whose {name} has shape {shape}",
                    hint="Save the data in that shape, or change the model.",
                )
        if spec.input_type == "int64":
            self._validate_indices("x", self.x, spec.vocabulary_size, "tokens", ())
        if spec.target_type == "int64":
            self._validate_indices("y", self.y, spec.class_count, "labels", spec.ignored_labels)

    def _validate_indices(
        self, name: str, array: Array, limit: int | None, plural_noun: str, ignored_labels: Sequence[int]
    ) -> None:
        if array.dtype.kind == "f" and any((chunk != np.rint(chunk)).any() for chunk in iterate_chunks(array)):
            raise DataError(
                f"{self.source} has fractions in {name}, but the model expects integers as {plural_noun}.",
                f"its data does not fit the model, which takes whole numbers as {plural_noun}",
                hint=f"Save {name} as integers.",
            )
        if limit is None or 0 <= array.min() <= array.max() < limit:
            return
        if not all(
            np.isin(chunk[(chunk < 0) | (chunk >= limit)], ignored_labels).all() for chunk in iterate_chunks(array)
        ):
            label_hint = _LABEL_RANGE_HINT if name == "y" else ""
            raise DataError(
                f"{self.source} does not fit the model: {name} contains {plural_noun} from {int(array.min())} to "
                f"{int(array.max())}, but the model expects 0 to {limit - 1}.",
                f"its data does not fit the model, which knows {plural_noun} 0 to {limit - 1}",
                hint=f"Renumber them, or increase the model's size to cover them.{label_hint}",
            )

    def _map_arrays(self, transform: Callable[[Array], Array]) -> "Samples":
        """Return a copy with `transform` applied to `x`, `y` and `holdout_keys`."""
        x = transform(self.x)
        keys = None if self.holdout_keys is None else transform(self.holdout_keys)
        return replace(self, x=x, y=x if self.y is self.x else transform(self.y), file_index=None, holdout_keys=keys)

    def _is_readable(self, row: int) -> bool:
        try:
            self.x[row]
        except MissingSampleError:
            return False
        return True

    def _find_substitute_row(self, missing_row: int) -> list[int]:
        """Return one readable row at a power-of-two offset from `missing_row`, or an empty list."""
        candidates = ((missing_row + 2**power) % len(self) for power in range(len(self).bit_length()))
        return next(([row] for row in candidates if self._is_readable(row)), [])


def count_classes(labels: Array, spec: DataSpec) -> Array:
    """Return how often each class of `spec` occurs in `labels`, without the ignored labels."""
    counts = np.zeros(spec.class_count or 0, np.int64)
    for chunk in iterate_chunks(labels) if spec.class_count else ():
        counts += np.bincount(chunk[spec.compute_labelled_mask(chunk)].astype(np.int64), minlength=len(counts))
    return counts
