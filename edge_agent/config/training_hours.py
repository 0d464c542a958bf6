"""Defines the hours in which a device may train, and checks whether its clock is reliable."""

import re
from dataclasses import dataclass
from datetime import datetime, time
from pathlib import Path

_EARLIEST_YEAR = 2026
"""No release of Covey is older than this year."""
_MAX_CLOCK_SKEW_S = 300
_RANGE_PATTERN = re.compile(r"(\d\d?):(\d\d)\s*-\s*(\d\d?):(\d\d)")


@dataclass(frozen=True)
class TrainingHours:
    """A daily range of local time, which may cross midnight."""

    start: time
    end: time

    @classmethod
    def from_string(cls, text: str) -> "TrainingHours":
        if not (match := _RANGE_PATTERN.fullmatch(text.strip())):
            raise ValueError(f"{text!r} is not a time range; expected a form like 22:00-06:00")
        try:
            start, end = (
                _create_time_of_day(*map(int, match.group(group_index, group_index + 1))) for group_index in (1, 3)
            )
        except ValueError:
            raise ValueError(f"{text!r} contains an invalid time of day; expected a form like 22:00-06:00") from None
        if start == end:
            raise ValueError(f"{text!r} has equal start and end times; to train at any hour, omit the option")
        return cls(start, end)

    def __str__(self) -> str:
        return f"{self.start:%H:%M}-{self.end:%H:%M}"

    def get_unavailable_reason(self, now: datetime, *, is_clock_set: bool) -> str | None:
        """Return why the device may not train at `now`, or None. An unset clock cannot guarantee the owner's hours."""
        if not is_clock_set:
            return f"its clock is not set, so it cannot enforce its hours, {self}"
        has_begun = now.time() >= self.start
        has_ended = now.time() >= self.end
        is_inside = has_begun and not has_ended if self.start < self.end else has_begun or not has_ended
        return None if is_inside else f"it is outside its hours, {self} {now.tzname()}"


def get_local_time() -> datetime:
    return datetime.now().astimezone()


def is_clock_plausible(now: datetime, min_timestamp: int, sysfs_root: Path) -> bool:
    """Return whether `now` can be trusted. `min_timestamp` is a Unix time that is known to have passed."""
    if now.year < _EARLIEST_YEAR or now.timestamp() < min_timestamp - _MAX_CLOCK_SKEW_S:
        return False
    # Without a hardware clock a board resumes the date of its last shutdown, which is plausible but wrong.
    timesync_directory = sysfs_root.parent / "run/systemd/timesync"
    awaits_network_time = timesync_directory.is_dir() and not (timesync_directory / "synchronized").exists()
    return not awaits_network_time or (sysfs_root / "class/rtc/rtc0").exists()


def _create_time_of_day(hour: int, minute: int) -> time:
    return time(0 if (hour, minute) == (24, 0) else hour, minute)
