"""The event log's tables in `run.db`. They are append-only and have no index, so a save usually writes one page."""

import itertools
import sqlite3
from dataclasses import dataclass
from typing import Any

from coordinator.state.event_log import (
    MAX_EVENT_COUNTS,
    Contribution,
    JobClosedEvent,
    LogEntry,
    LogEvent,
    OfflineEvent,
    RejectionEvent,
    TemperatureEvent,
    TrafficEvent,
)

_TRIM_INTERVAL_ROWS = 100
"""The number of inserted rows between deletions of old rows.

Deleting at every save would write a table's first page as often as its last.
"""
_TABLE_BY_EVENT_TYPE: dict[type[LogEvent], str] = {
    JobClosedEvent: "jobs",
    OfflineEvent: "absences",
    RejectionEvent: "refusals",
    TemperatureEvent: "temperatures",
    TrafficEvent: "traffic",
}

# The table `credits` stores each device's `Contribution.weight` in its column `steps`.
SCHEMA = "CREATE TABLE credits (device TEXT PRIMARY KEY, steps REAL NOT NULL) WITHOUT ROWID;" + "".join(
    f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, {', '.join(event_type._fields)});"
    for event_type, table in _TABLE_BY_EVENT_TYPE.items()
)
_ADD_CONTRIBUTION_SQL = (
    "INSERT INTO credits VALUES (?, ?) ON CONFLICT (device) DO UPDATE SET steps = steps + excluded.steps"
)


@dataclass(frozen=True)
class EventHistory:
    """The stored events, oldest first. Each field has the name of its table."""

    jobs: list[JobClosedEvent]
    absences: list[OfflineEvent]
    refusals: list[RejectionEvent]
    temperatures: list[TemperatureEvent]
    traffic: list[TrafficEvent]


def insert_entries(database: sqlite3.Connection, entries: list[LogEntry]) -> None:
    """Insert `entries` within the caller's transaction, and delete rows beyond `MAX_EVENT_COUNTS`."""
    for event_type, group in itertools.groupby(entries, key=type):
        rows = list(group)
        if event_type is Contribution:
            database.executemany(_ADD_CONTRIBUTION_SQL, rows)
            continue
        table = _TABLE_BY_EVENT_TYPE[event_type]
        database.executemany(f"INSERT INTO {table} VALUES (NULL{', ?' * len(rows[0])})", rows)
        last_row_id = database.execute("SELECT last_insert_rowid()").fetchone()[0]
        if last_row_id % _TRIM_INTERVAL_ROWS < len(rows):
            database.execute(f"DELETE FROM {table} WHERE id <= ?", [last_row_id - MAX_EVENT_COUNTS[event_type]])


def read_history(database: sqlite3.Connection) -> EventHistory:
    events_by_table: dict[str, Any] = {}
    for event_type, table in _TABLE_BY_EVENT_TYPE.items():
        rows = database.execute(f"SELECT {', '.join(event_type._fields)} FROM {table} ORDER BY id")
        events_by_table[table] = list(map(event_type._make, rows))
    return EventHistory(**events_by_table)


def read_contribution_shares(database: sqlite3.Connection) -> dict[str, float]:
    """Return each device's fraction of the total aggregation weight of all versions."""
    return dict(database.execute("SELECT device, steps / (SELECT sum(steps) FROM credits) FROM credits"))
