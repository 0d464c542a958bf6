"""The key holder's state, in one SQLite file, so that the private key cannot outlive the record of used seeds."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from fleet_protocol import masking
from fleet_protocol.errors import CoveyError, ProtocolError
from fleet_protocol.masking import MIN_BUFFER_SIZE, UnmaskPolicy

MAX_SEEDS_PER_EPOCH = 100_000
"""The epoch advances after this many mask seeds. Only the current and the previous epoch's seeds are accepted."""

_SCHEMA = """
PRAGMA synchronous = EXTRA;
CREATE TABLE IF NOT EXISTS own (key TEXT NOT NULL, epoch INTEGER NOT NULL, used INTEGER NOT NULL, minimum INTEGER);
CREATE TABLE IF NOT EXISTS approved (device TEXT PRIMARY KEY, fingerprint TEXT NOT NULL UNIQUE);
CREATE TABLE IF NOT EXISTS seeds (seed BLOB PRIMARY KEY, epoch INTEGER NOT NULL, request BLOB NOT NULL) WITHOUT ROWID;
"""


class KeyholderStore:
    def __init__(self, path: Path | None = None) -> None:
        """Open or create the database at `path`. Without `path` it is in memory, for simulations."""
        self._path = path
        if path:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(0o600)
        self._db = sqlite3.connect(path or ":memory:", timeout=10, isolation_level=None)
        with self._wrap_database_errors():
            self._db.executescript(_SCHEMA)
        with self._begin_transaction():
            if (check_result := self._db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(check_result)
            if self._db.execute("SELECT 1 FROM own").fetchone() is None:
                self._db.execute(
                    "INSERT INTO own VALUES (?, 0, 0, ?)", [masking.generate_encapsulation_key(), MIN_BUFFER_SIZE]
                )
            self.decapsulation_key: str = self._db.execute("SELECT key FROM own").fetchone()[0]

    def __enter__(self) -> "KeyholderStore":
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def load_policy(self) -> UnmaskPolicy:
        """Read the unmasking policy from the database, so that an approval affects a running key holder immediately."""
        with self._wrap_database_errors():
            epoch, minimum = self._db.execute("SELECT epoch, minimum FROM own").fetchone()
            approved = dict(self._db.execute("SELECT device, fingerprint FROM approved ORDER BY device"))
        return UnmaskPolicy(
            key=masking.derive_encapsulation_public_key(self.decapsulation_key),
            epoch=epoch,
            minimum=minimum,
            approved=approved,
        )

    def approve_devices(self, fingerprints: Mapping[str, str]) -> None:
        with self._begin_transaction():
            for device_name, fingerprint in fingerprints.items():
                row = self._db.execute("SELECT device FROM approved WHERE fingerprint = ?", [fingerprint]).fetchone()
                if row and row[0] != device_name:
                    raise CoveyError(
                        f"Fingerprint {fingerprint} is already approved for {row[0]}, and must not count twice.",
                        hint="Withdraw that name first.",
                    )
                self._db.execute("REPLACE INTO approved VALUES (?, ?)", [device_name, fingerprint])

    def withdraw_approval(self, device_name: str) -> None:
        with self._begin_transaction():
            if not self._db.execute("DELETE FROM approved WHERE device = ?", [device_name]).rowcount:
                raise CoveyError(
                    f"{device_name} is not approved.", hint="`covey keyholder show` lists the approved devices."
                )

    def set_min_device_count(self, min_device_count: int) -> None:
        with self._begin_transaction():
            self._db.execute("UPDATE own SET minimum = ?", [min_device_count])

    def record_used_seeds(self, seeds: Sequence[tuple[bytes, int]], request_digest: bytes) -> None:
        """Durably record the (digest, epoch) pairs in `seeds`. Raise `ProtocolError` if another request used one."""
        with self._begin_transaction():
            initial_change_count = self._db.total_changes
            for seed_digest, epoch in seeds:
                self._db.execute("INSERT OR IGNORE INTO seeds VALUES (?, ?, ?)", [seed_digest, epoch, request_digest])
                row = self._db.execute("SELECT request FROM seeds WHERE seed = ?", [seed_digest]).fetchone()
                if row[0] != request_digest:
                    raise ProtocolError("a seed in the request has been used in another sum")
            if new_seed_count := self._db.total_changes - initial_change_count:
                self._db.execute("UPDATE own SET used = used + ?", [new_seed_count])
            # A seed's record is deleted only after its epoch has expired.
            cursor = self._db.execute(
                "UPDATE own SET epoch = epoch + 1, used = 0 WHERE used >= ?", [MAX_SEEDS_PER_EPOCH]
            )
            if cursor.rowcount:
                self._db.execute("DELETE FROM seeds WHERE epoch < (SELECT epoch - 1 FROM own)")

    @contextmanager
    def _begin_transaction(self) -> Iterator[None]:
        with self._wrap_database_errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _wrap_database_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise CoveyError(
                f"The key holder cannot use {self._path}: {error}.",
                hint="Check the disk. Never restore a copy, which would let seeds be used twice: delete the file, "
                "and give devices the new key.",
            ) from None
