"""Parses a log's time column into seconds. Only differences between the results are meaningful."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, timezone

import numpy as np

from model_runtime.data import Array
from model_runtime.readers.number_parsing import AmbiguousCellError, InvalidCellError

_TIMESTAMP_PATTERN = re.compile(
    r"(?:(?P<first>\d{1,4})(?P<separator>[-/.])(?P<middle>\d\d?)(?P=separator)(?P<last>\d{1,4}))?[T ,_]{0,3}"
    r"(?:(?<!\d)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))? ?(?P<meridiem>[AP]M)?)?"
    r" ?(?:Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?",
    re.ASCII | re.IGNORECASE,
)
_ISO_LINES = re.compile(r"(?:\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,9})?)?)?\n)+", re.ASCII)
_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()
_TIME_FORMAT_HINT = 'Write times as 2024-01-31 23:59:59, or set [data] time_format, such as "%d/%m/%Y %H:%M:%S".'


def is_timestamp(cell: str) -> bool:
    match = _TIMESTAMP_PATTERN.fullmatch(cell.strip())
    return bool(match and (match["hour"] or 4 in (len(match["first"] or ""), len(match["last"] or ""))))


def parse_iso_timestamps(cells: Sequence[str]) -> Array | None:
    """Return the seconds of all `cells`, or `None` unless all are ISO 8601 in UTC or without a time zone."""
    text = ("\n".join(cells) + "\n").replace("Z\n", "\n").replace("+00:00\n", "\n")
    if text.count("\n") == len(cells) and _ISO_LINES.fullmatch(text):
        with suppress(ValueError):
            return np.array(text.split("\n")[:-1], "datetime64[us]").astype(np.int64) / 1e6
    return None


def parse_formatted_timestamp(cell: str, time_format: str) -> float | None:
    try:
        timestamp = datetime.strptime(cell.strip(), time_format)
    except (ValueError, re.error):
        return None
    return timestamp.replace(tzinfo=timestamp.tzinfo or timezone.utc).timestamp()


def parse_timestamp(cell: str) -> float:
    match = _TIMESTAMP_PATTERN.fullmatch(cell.strip())
    if not match or not (match["first"] or match["hour"]):
        raise InvalidCellError
    hour = int(match["hour"] or 0)
    if match["meridiem"]:
        hour = hour % 12 + 12 * (match["meridiem"].upper() == "PM")
    minutes = hour * 60 + int(match["minute"] or 0)
    if match["sign"]:
        minutes -= int(f"{match['sign']}1") * (int(match["zone_hour"]) * 60 + int(match["zone_minute"] or 0))
    return _count_days_since_epoch(match) * 86_400 + minutes * 60 + float((match["second"] or "0").replace(",", "."))


def _count_days_since_epoch(match: re.Match[str]) -> int:
    if not match["first"]:
        return 0
    if len(match["first"]) == 4:
        year = match["first"]
        day = match["last"]
    elif match["separator"] == "." and len(match["last"]) == 4:
        year = match["last"]
        day = match["first"]
    elif match["hour"] or len(match["last"]) == 4:
        raise AmbiguousCellError("has an ambiguous order of day and month.", hint=_TIME_FORMAT_HINT)
    else:
        raise InvalidCellError
    try:
        return date(int(year), int(match["middle"]), int(day)).toordinal() - _EPOCH_ORDINAL
    except ValueError:
        raise InvalidCellError from None
