"""Stores one run: `run.db` (SQLite), `weights/` (safetensors, named by digest) and `model/` (the export).

A save writes and syncs any new weight files, commits one transaction that refers to them, and only then deletes the
unreferenced files. A crash at any point therefore leaves the last checkpoint intact. To survive later corruption, a
copy of the database is retained as `backup-VERSION.db`, together with the files that it refers to.

SQLite silently treats a corrupt write-ahead log as a shorter one. To detect that, the save count is also stored where
corruption of file content cannot affect it: in the name of an empty marker file, `saved-SAVES-UPDATES`.
"""

import math
import sqlite3
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal
from weakref import WeakValueDictionary

from pydantic import ValidationError

from coordinator.state.checkpoint import SERVED_KEY, Checkpoint, EvaluationRecord, RunState
from coordinator.state.fleet import Device
from coordinator.state.summary import RunLabel
from coordinator.storage import event_tables
from coordinator.storage.blob_store import BlobManifest, RollbackPoint, WeightBlobStore
from fleet_protocol.data_model import DataModel
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import write_atomically
from model_runtime.data import Array

SCHEMA_VERSION = 1
DATABASE_FILE = "run.db"
MAX_EVALUATION_COUNT = 2000
BACKUP_INTERVAL_VERSIONS = 100
"""The largest number of versions between two backups, so that recovery can skip every lost version number."""
_BACKUP_INTERVAL_S = 30
_SAVE_MARKER_PATTERN = "saved-*[0-9]-*[0-9]"
_FAILURE_FILE = "failure"
_MAX_FAILURE_LENGTH = 2000

RunKind = Literal["fleet", "emulated", "simulated"]

_SCHEMA = f"""
PRAGMA user_version = {SCHEMA_VERSION};
CREATE TABLE run (info TEXT NOT NULL, state TEXT, files TEXT);
CREATE TABLE devices (name TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE scores (version INTEGER PRIMARY KEY, seconds REAL NOT NULL, record TEXT NOT NULL);
{event_tables.SCHEMA}
"""
# Unlike REPLACE, an upsert does not rewrite the index, which saves one page write per checkpoint.
_UPSERT_DEVICE_SQL = "INSERT INTO devices VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET record = excluded.record"
# This retains the last evaluation of each equal time interval, so that a chart still covers the whole run.
# Evaluations on devices' held-out samples take priority, because they are rare if there is a test set.
_DOWNSAMPLE_EVALUATIONS_SQL = f"""
DELETE FROM scores WHERE version < (SELECT max(version) FROM scores) AND version NOT IN (
    SELECT version FROM (
        SELECT version, max(version + 1e12 * (json_extract(record, '$.samples') IS NOT NULL)) FROM scores
        GROUP BY CAST(seconds * {MAX_EVALUATION_COUNT // 2} / (SELECT max(seconds) FROM scores) AS INTEGER)
    )
)
"""


class RunInfo(DataModel):
    kind: RunKind
    method: str
    model_digest: str
    """The result of `compute_model_digest` when the run was created."""
    export_digests: dict[str, str] = {}
    dependency_digests: dict[str, str] = {}
    """The digests, by path, of `[data] reader` and of the files that it or a model uses. Older runs have none."""
    part_digests: dict[str, str] = {}
    """The digests, by path, of the custom parts' source files when the run last started or resumed."""
    settings: dict[str, Any]


class CorruptDatabaseError(CoveyError):
    """A run's database is missing or has invalid content."""


def _indicates_corruption(error: sqlite3.Error) -> bool:
    """Return whether `error` is about the database's content, and not about access to it or about resources."""
    if not hasattr(error, "sqlite_errorcode"):
        # Python raises this itself for a text cell that is not UTF-8.
        return isinstance(error, sqlite3.OperationalError)
    # SQLITE_ERROR is "no such table", as in a file that was truncated to zero bytes.
    return error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def parse_run_number(run_directory: Path) -> int:
    """Return the number of a run, whose directory is named `NUMBER-KIND`."""
    return int(run_directory.name.partition("-")[0])


def read_save_marker(run_directory: Path) -> tuple[int, int]:
    """Return the save count and the update count in the marker file's name.

    After a power failure the marker may be behind the database, but it is never ahead.
    """
    marker_fields = (path.name.split("-") for path in run_directory.glob(_SAVE_MARKER_PATTERN))
    return max(((int(save_count), int(update_count)) for _, save_count, update_count in marker_fields), default=(0, 0))


def list_backups(run_directory: Path) -> dict[int, Path]:
    """Return the backup paths by version. There are two only while one replaces the other.

    The version is in the file name, so that it survives corruption of the content.
    """
    return dict(sorted((int(path.stem.partition("-")[2]), path) for path in run_directory.glob("backup-*.db")))


@contextmanager
def record_failure_on_error(run_directory: Path) -> Iterator[None]:
    """Record an exception that leaves this context. A separate file is used, because the database may be the cause."""
    path = run_directory / _FAILURE_FILE
    path.unlink(missing_ok=True)
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, CoveyError) else f"{type(error).__name__}: {error}"
        with suppress(OSError):
            path.write_text(cause[:_MAX_FAILURE_LENGTH], encoding="utf-8", errors="replace")
        raise


class RunStore(AbstractContextManager["RunStore"]):
    def __init__(self, run_directory: Path, database_name: str = DATABASE_FILE) -> None:
        self.run_directory = run_directory
        self.model_directory = run_directory / "model"
        self.blob_store = WeightBlobStore(run_directory / "weights")
        self._manifest = BlobManifest()
        self._backup_manifest = BlobManifest()
        self._saved_arrays: WeakValueDictionary[str, Array] = WeakValueDictionary()
        self._last_backup_at = -math.inf
        self._backup_version = 0
        self._marker_path: Path | None = None
        try:
            (run_directory / database_name).stat()
        except FileNotFoundError:
            raise self._create_corruption_error(f"{database_name} is missing") from None
        with self._translate_read_errors():
            self._db = sqlite3.connect(f"{(run_directory / database_name).as_uri()}?mode=rw", uri=True)
        with ExitStack() as on_failure, self._translate_read_errors():
            on_failure.callback(self._db.close)
            if self._db.execute("PRAGMA user_version").fetchone()[0] > SCHEMA_VERSION:
                raise CoveyError(
                    f"The run in {run_directory} was stored by a newer Covey.", hint="Upgrade Covey to open it."
                )
            self.info = RunInfo.model_validate_json(self._read_run_column("info"))
            on_failure.pop_all()

    @classmethod
    def create_run(cls, run_directory: Path, info: RunInfo, initial_checkpoint: Checkpoint) -> None:
        (run_directory / "weights").mkdir()
        with closing(sqlite3.connect(run_directory / DATABASE_FILE)) as database, database:
            database.executescript(f"BEGIN; {_SCHEMA}")
            database.execute("INSERT INTO run VALUES (?, NULL, '{}')", [info.model_dump_json()])
        with cls(run_directory) as store:
            store.enable_writes()
            store.save_checkpoint(initial_checkpoint)

    @property
    def label(self) -> RunLabel:
        classes = tuple(self.info.settings.get("data", {}).get("classes", ()))
        return RunLabel(parse_run_number(self.run_directory), self.info.kind, self.info.method, classes)

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def read_state(self) -> RunState:
        with self._translate_read_errors():
            return RunState.model_validate_json(self._read_run_column("state"))

    def read_failure(self) -> str | None:
        """Return the error that last ended the run, if any. On a full disk, the file may have been left empty."""
        try:
            cause = (self.run_directory / _FAILURE_FILE).read_text(encoding="utf-8", errors="replace")
        except OSError:
            return None
        return cause or "The cause could not be recorded. Check that the disk has free space."

    def read_devices(self) -> list[Device]:
        with self._translate_read_errors():
            return [Device.model_validate_json(row[0]) for row in self._db.execute("SELECT record FROM devices")]

    def read_evaluations(self) -> list[EvaluationRecord]:
        with self._translate_read_errors():
            rows = self._db.execute("SELECT record FROM scores ORDER BY version")
            return [EvaluationRecord.model_validate_json(row[0]) for row in rows]

    def read_history(self) -> event_tables.EventHistory:
        with self._translate_read_errors():
            return event_tables.read_history(self._db)

    def read_contribution_shares(self) -> dict[str, float]:
        with self._translate_read_errors():
            return event_tables.read_contribution_shares(self._db)

    @contextmanager
    def begin_read_transaction(self) -> Iterator[None]:
        """Make all reads in this context see the same checkpoint, even if a running coordinator saves another."""
        with self._translate_read_errors(), self._db:
            self._db.execute("BEGIN")
            yield

    def read_manifest(self) -> BlobManifest:
        with self._translate_read_errors():
            return BlobManifest.model_validate_json(self._read_run_column("files"))

    def check_integrity(self, min_save_count: int) -> None:
        """Raise `CorruptDatabaseError` unless the database is readable and has at least `min_save_count` saves."""
        with self._translate_read_errors():
            check_result = self._db.execute("PRAGMA quick_check(1)").fetchone()[0]
            if check_result != "ok":
                raise self._create_corruption_error(check_result)
            if self.read_manifest().save_count < min_save_count:
                raise self._create_corruption_error("its newest records are missing")
        self.read_state()
        self.read_devices()

    def read_served_weights(self) -> Array:
        """Return the served weights. Retry if a running coordinator replaces them after the manifest is read."""
        while True:
            digest = self.read_manifest().array_digests[SERVED_KEY]
            if (weights := self.blob_store.read_array(digest)) is not None:
                return weights
            if digest == self.read_manifest().array_digests[SERVED_KEY]:
                raise CoveyError(
                    f"The served model's file in {self.run_directory} is corrupt.",
                    hint="`covey rollback` can serve an earlier model.",
                )

    def read_served_model(self) -> tuple[RunState, Array]:
        """Return the served weights with a state that has their scaling, which a running coordinator may replace."""
        while True:
            state = self.read_state()
            weights = self.read_served_weights()
            if self.read_state().scaling == state.scaling:
                return state, weights

    def enable_writes(self) -> None:
        """Prepare to save checkpoints, which only one process may do. The next save also writes a backup."""
        with self._translate_write_errors():
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            self._manifest = self.read_manifest()
            self._saved_arrays = WeakValueDictionary()
            self._last_backup_at = -math.inf

    def save_info(self, info: RunInfo) -> None:
        with self._translate_write_errors(), self._db:
            self._db.execute("UPDATE run SET info = ?", [info.model_dump_json()])
        self.info = info

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        with self._translate_write_errors():
            manifest = self._write_blobs(checkpoint)
            with self._db:
                self._db.execute(
                    "UPDATE run SET state = ?, files = ?", [state.model_dump_json(), manifest.model_dump_json()]
                )
                device_rows = [(device.name, device.model_dump_json()) for device in checkpoint.devices]
                self._db.executemany(_UPSERT_DEVICE_SQL, device_rows)
                self._insert_evaluations(checkpoint.evaluations)
                event_tables.insert_entries(self._db, checkpoint.log_entries)
            self._manifest = manifest
            self._saved_arrays = WeakValueDictionary(checkpoint.arrays)
            self._update_save_marker(f"saved-{manifest.save_count}-{state.update_count}")
            is_backup_due = (
                time.monotonic() >= self._last_backup_at + _BACKUP_INTERVAL_S
                or state.version >= self._backup_version + BACKUP_INTERVAL_VERSIONS
            )
            if is_backup_due or state.stop_reason:
                self._write_backup(state.version)
            self.blob_store.prune_blobs(manifest.collect_digests() | self._backup_manifest.collect_digests())

    def _write_blobs(self, checkpoint: Checkpoint) -> BlobManifest:
        version_digests = {version: self.blob_store.write_blob(blob) for version, blob in checkpoint.versions.items()}
        # Arrays are replaced and never mutated, so an array that was saved before need not be hashed again.
        digest_by_id = {id(array): self._manifest.array_digests[key] for key, array in self._saved_arrays.items()}
        for array in checkpoint.arrays.values():
            if id(array) not in digest_by_id:
                digest_by_id[id(array)] = self.blob_store.write_array(array)
        array_digests = {key: digest_by_id[id(array)] for key, array in checkpoint.arrays.items()}
        array_digests |= self.blob_store.write_spillable_vectors(checkpoint.per_device_vectors)
        self.blob_store.sync()
        manifest = BlobManifest(
            save_count=self._manifest.save_count + 1,
            version_digests=version_digests,
            array_digests=array_digests,
            rollback_points=[
                point
                for point in self._manifest.rollback_points
                if point.evaluation.version >= checkpoint.state.initial_version
            ],
        )
        if evaluation := checkpoint.state.served_evaluation:
            return manifest.with_rollback_point(RollbackPoint(digest=array_digests[SERVED_KEY], evaluation=evaluation))
        return manifest

    def _insert_evaluations(self, evaluations: list[EvaluationRecord]) -> None:
        if evaluations:
            rows = [(record.version, record.seconds, record.model_dump_json()) for record in evaluations]
            self._db.executemany("REPLACE INTO scores VALUES (?, ?, ?)", rows)
            if self._db.execute("SELECT count(*) FROM scores").fetchone()[0] > MAX_EVALUATION_COUNT:
                self._db.execute(_DOWNSAMPLE_EVALUATIONS_SQL)

    def _update_save_marker(self, name: str) -> None:
        previous_path = self._marker_path or next(self.run_directory.glob(_SAVE_MARKER_PATTERN), None)
        self._marker_path = self.run_directory / name
        try:
            (previous_path or self._marker_path).rename(self._marker_path)
        except FileNotFoundError:
            self._marker_path.touch()

    def _write_backup(self, version: int) -> None:
        temporary_path = self.run_directory / "draft.db"
        older_backups = list_backups(self.run_directory)
        temporary_path.unlink(missing_ok=True)
        self._db.execute("VACUUM INTO ?", [str(temporary_path)])
        write_atomically(self.run_directory / f"backup-{version}.db", temporary_path.read_bytes())
        older_backups.pop(version, None)
        for path in (temporary_path, *older_backups.values()):
            path.unlink()
        self._backup_manifest = self._manifest
        self._backup_version = version
        self._last_backup_at = time.monotonic()

    def _read_run_column(self, column: str) -> str:
        row = self._db.execute(f"SELECT {column} FROM run").fetchone()
        return str(row[0]) if row else ""

    @contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        try:
            yield
        except ValidationError:
            raise self._create_corruption_error("its records are malformed") from None
        except sqlite3.Error as error:
            if _indicates_corruption(error):
                raise self._create_corruption_error(error) from None
            raise CoveyError(
                f"The run in {self.run_directory} cannot be read: {error}.",
                hint="Nothing is lost: check that this user may read and write its files and that the disk has free "
                "space, and try again.",
            ) from None

    def _create_corruption_error(self, cause: object) -> CorruptDatabaseError:
        return CorruptDatabaseError(
            f"The run in {self.run_directory} cannot be read: {cause}.",
            hint="Check the disk, or start a new run with `covey run --fresh`.",
        )

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise CoveyError(
                f"The run in {self.run_directory} cannot be saved: {getattr(error, 'strerror', error)}.",
                hint="Nothing acknowledged is lost: free some disk space or let this user write there, and run again "
                "to resume.",
            ) from None
