"""Defines the result of reading one file, and the reasons for skipping data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from model_runtime.data import Array, DataError
from model_runtime.event_stats import EventStats


class SkipReason(str, Enum):
    """The keys of `skipped`. The values are wire values, JSON keys and metric labels, so they must not change."""

    MISSING_CELLS = "missing cells"
    INVALID_CELLS = "unreadable cells"
    UNKNOWN_LABELS = "unknown labels"
    IGNORED_LABELS = "ignored labels"
    CORRUPT_LINES = "damaged lines"
    TRUNCATED_LINES = "half-written lines"
    ROWS_OUTSIDE_WINDOWS = "rows in too short a run"
    SHORT_EVENTS = "events of a class with no window"
    UNLABELLED_IMAGES = "unlabelled images"
    UNREADABLE_IMAGES = "unreadable images"
    UNREADABLE_FILES = "unreadable files"
    INCOMPLETE_FILES = "half-written files"
    OTHER_FORMAT_FILES = "files of other kinds"
    ALREADY_TRAINED = "not scored, trained on earlier in this run"
    HISTORY_UNKNOWN = "not scored until a new run: upgraded or history lost"
    TOO_FEW_HELD_OUT = "held out, too few to score"

    # A member prints as its value, so a count looks the same before and after it is sent.
    __str__ = str.__str__
    __repr__ = str.__repr__


MAX_UNKNOWN_LABEL_COUNT = 100
"""The number of distinct unknown labels that are recorded by name for one file."""
FLOAT32_MAX = 3.4028234663852886e38


@dataclass(frozen=True, eq=False, slots=True)
class FileSamples:
    x: Array | None = None
    """The inputs, or `None` if the file has no sample."""
    y: Array | None = None
    file_id: float = 0
    """The result of `compute_file_id`."""
    skipped: Mapping[str, int] = field(default_factory=dict)
    line_numbers: Array | None = None
    """For a table, the line on which each sample ends."""
    no_samples_error: DataError | None = None
    """The error to raise if no other file has a sample either."""
    unknown_label_counts: Mapping[str, int] | None = None
    event_stats: Mapping[int, EventStats] | None = None
    """This field and `unknown_label_counts` have the same meaning as in `Samples`."""
    holdout_keys: Array | None = None
    """The holdout keys that an `.npz` stores, if any."""
