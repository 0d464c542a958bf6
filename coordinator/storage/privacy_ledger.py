"""Stores the spent privacy budget outside the run, so that neither a restored backup nor `--fresh` resets it."""

import logging
from pathlib import Path

from coordinator.state.checkpoint import RunState
from coordinator.state.privacy_budget import PrivacyState
from coordinator.storage.run_store import RunStore
from fleet_protocol.errors import CoveyError
from fleet_protocol.ledger_file import PrivacyLedgerFile, merge_by_maximum

logger = logging.getLogger("covey")

LEDGER_FILE = "privacy-ledger"


class FleetPrivacyLedger:
    def __init__(self, path: Path, state: RunState) -> None:
        """Open the ledger at `path`. Raise each device's spent budget in `state` to at least the recorded value."""
        self._file = PrivacyLedgerFile(path)
        self._state = state.privacy or PrivacyState()
        state.privacy = self._state
        recorded_spend = self._file.read()
        if recorded_spend is None and (self._state.spent_by_device or state.version):
            raise CoveyError(
                f"The privacy ledger {path} is missing, so what has been spent is unknown.",
                hint="Restore the file or, only if the budget may be reset, use `covey run --fresh`.",
            )
        if recorded_spend and not self._state.spent_by_device:
            logger.warning(
                "the privacy budget that earlier runs spent counts in this one; raise epsilon to train longer"
            )
        self._state.spent_by_device = merge_by_maximum(self._state.spent_by_device, recorded_spend or {})
        self._saved_spend: dict[str, float] | None = None
        self.save_if_changed()

    @classmethod
    def from_store(cls, store: RunStore, state: RunState) -> FleetPrivacyLedger:
        """Open the workspace's ledger for a real fleet, or the run's for emulated devices, which exist for one run."""
        if store.info.kind != "fleet":
            return cls(store.run_directory / LEDGER_FILE, state)
        path = store.run_directory.parent.parent / LEDGER_FILE
        is_new = not path.exists()
        ledger = cls(path, state)
        if is_new and not ledger._state.spent_by_device:
            logger.warning("created the privacy ledger %s; it does not account for any earlier training", path)
        return ledger

    def save_if_changed(self) -> None:
        """Write the ledger. Call this after each checkpoint, and before anything is sent or released."""
        if self._state.spent_by_device != self._saved_spend:
            self._file.write(self._state.spent_by_device)
            self._saved_spend = dict(self._state.spent_by_device)
