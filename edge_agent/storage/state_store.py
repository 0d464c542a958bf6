"""Persists the agent's graphs, data configuration and job checkpoints. Each file name includes a format version."""

import contextlib
import hashlib
import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from edge_agent.config.options import DEFAULT_WRITE_BUDGET_MB
from edge_agent.core.events import JobCheckpoint, PendingUpdate, TrainingRequest
from edge_agent.data.change_detector import DataChangeDetector
from edge_agent.data.peak_sample_count import PeakSampleCount
from edge_agent.data.training_history import TrainingHistory
from edge_agent.storage import job_checkpoint
from edge_agent.storage.served_model_store import ServedModelStore
from edge_agent.training.client_state import ClientState
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import acquire_directory_lock, remove_temporary_files, write_atomically
from fleet_protocol.messages import ModelSnapshot
from fleet_protocol.token_bucket import TokenBucket
from fleet_protocol.transfer import Blob

logger = logging.getLogger("covey.agent")

_GRAPH_FILE = "graph.v1"
_SCORER_FILE = "scorer.v1"
"""The graph that evaluates snapshots."""
_BACKBONE_FILE = "backbone.v1"
_DATA_CONFIG_FILE = "brief.v1"
_PEAK_COUNT_FILE = "peak-count.v1"
_HISTORY_FILE = "training-history.v1"
_CLIENT_STATE_FILE = "kept.v1"
_ERAS_FILE = "eras.v1"
"""The state of the `DataChangeDetector`."""
_BLOCK_OVERHEAD_BYTES = 16_384
"""The bytes that each write counts in addition to its size, for the blocks that the file system rewrites with it."""


class WriteBudget:
    """Limits the writes in any hour to `bytes_per_hour`: a quarter as a burst, and the rest at a constant rate."""

    def __init__(self, bytes_per_hour: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._bucket = TokenBucket(capacity=bytes_per_hour / 4, refill_per_s=bytes_per_hour * 0.75 / 3600)
        self._clock = clock

    def try_consume(self, size_bytes: int, *, reserve_fraction: float) -> bool:
        """Deduct `size_bytes` if `reserve_fraction` of the capacity would remain. Return whether it was deducted."""
        reserve_bytes = reserve_fraction * self._bucket.capacity
        return self._bucket.try_consume(size_bytes + _BLOCK_OVERHEAD_BYTES, self._clock(), reserve_bytes)


class AgentStateStore:
    def __init__(self, state_directory: Path, write_budget_mb: float = DEFAULT_WRITE_BUDGET_MB) -> None:
        self._directory = state_directory
        self._checkpoint_path = state_directory / "work.v1"
        self._previous_checkpoint_path = state_directory / "earlier.v1"
        self._unsaved_files: dict[str, bytes] = {}
        self._budget = WriteBudget(write_budget_mb * 1e6)
        self._write_lock = threading.Lock()
        self._may_have_checkpoint = True
        self._has_write_failed = False
        try:
            state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise CoveyError(
                f"Cannot store the agent's state in {state_directory}: {error.strerror}.",
                hint="Choose another directory with --state.",
            ) from None
        self.lock = acquire_directory_lock(
            state_directory, f"Another agent is already running with its state in {state_directory}. Stop it first."
        )

    def compute_graph_digest(self) -> str | None:
        """Hash the saved graph, so that a corrupt file is downloaded again."""
        return hashlib.sha256(graph).hexdigest() if (graph := self.load_graph()) else None

    def load_graph(self) -> bytes:
        return self._load_file(_GRAPH_FILE)

    def save_graph(self, graph: Blob) -> None:
        self._save_file(_GRAPH_FILE, bytes(graph.data))

    def compute_snapshot_graph_digests(self) -> list[str]:
        return [hashlib.sha256(self._load_file(name)).hexdigest() for name in (_SCORER_FILE, _BACKBONE_FILE)]

    def load_snapshot_graphs(self, snapshot: ModelSnapshot) -> list[bytes]:
        """Return the graphs of `snapshot`. If the device trains the whole model, the backbone is its training graph."""
        if snapshot.backbone is None:
            return [self._load_file(_SCORER_FILE)]
        graph = self.load_graph()
        is_shared = hashlib.sha256(graph).hexdigest() == snapshot.backbone.digest
        return [self._load_file(_SCORER_FILE), graph if is_shared else self._load_file(_BACKBONE_FILE)]

    def save_snapshot_graph(self, snapshot: ModelSnapshot, graph: Blob) -> None:
        if graph.ref in snapshot.graphs:
            self._save_file(_SCORER_FILE if graph.ref == snapshot.graph else _BACKBONE_FILE, bytes(graph.data))

    def save_data_config(self, data_config_bytes: bytes) -> None:
        """Save the configuration. A corrupt copy has a different digest, so the coordinator sends it again."""
        self._save_file(_DATA_CONFIG_FILE, data_config_bytes)

    def try_consume_write_budget(self, size_bytes: int) -> bool:
        """Deduct an optional write of `size_bytes` from the budget. Return whether the write is allowed."""
        with self._write_lock:
            return self._budget.try_consume(size_bytes, reserve_fraction=0.25)

    def load_client_state(self) -> ClientState:
        write_state = partial(self._write_within_budget, _CLIENT_STATE_FILE, reserve_fraction=0.5)
        return ClientState(self._load_file(_CLIENT_STATE_FILE), write_state)

    def load_change_detector(self) -> DataChangeDetector:
        return DataChangeDetector(self._load_file(_ERAS_FILE), partial(self._save_file, _ERAS_FILE))

    def load_peak_count(self) -> PeakSampleCount:
        return PeakSampleCount(self._load_file(_PEAK_COUNT_FILE), partial(self._save_file, _PEAK_COUNT_FILE))

    def load_training_history(self, served_model_store: ServedModelStore) -> TrainingHistory:
        """Return the stored history. An agent that has a graph but no history has trained on unknown samples."""

        def write_history(content: bytes, is_required: bool) -> bool:
            return self._write_within_budget(
                _HISTORY_FILE, len(content), lambda: content, is_required, reserve_fraction=0.25
            )

        history = TrainingHistory(self._load_file(_HISTORY_FILE), write_history)
        if history.is_restored:
            return history
        if not self.load_graph():
            history.reset(None)
        elif checkpoint := job_checkpoint.decode_job_checkpoint(_read_or_empty(self._checkpoint_path)):
            history.reset(checkpoint.job.id.run_id, is_complete=False)
        else:
            snapshot = served_model_store.load_snapshot()
            history.reset(snapshot.run_id if snapshot else None, is_complete=False)
        return history

    def load_job_checkpoint(self) -> JobCheckpoint | None:
        """Return the newest valid checkpoint, or None if there is none."""
        remove_temporary_files(self._checkpoint_path.parent)
        if latest_checkpoint := job_checkpoint.decode_job_checkpoint(_read_or_empty(self._checkpoint_path)):
            return latest_checkpoint
        if previous := job_checkpoint.decode_job_checkpoint(_read_or_empty(self._previous_checkpoint_path)):
            step_count = (
                previous.result.step_count if isinstance(previous, PendingUpdate) else previous.completed_step_count
            )
            logger.warning(
                "%s is corrupt or missing; any work after step %d of its job is lost", self._checkpoint_path, step_count
            )
            # Otherwise the next checkpoint would make the corrupt file the fallback.
            with contextlib.suppress(OSError):
                self._checkpoint_path.unlink()
        elif self._checkpoint_path.exists() or self._previous_checkpoint_path.exists():
            logger.warning("%s is corrupt; the progress of its job is lost", self._checkpoint_path)
        return previous

    def save_job_checkpoint(self, checkpoint: JobCheckpoint, *, ignore_budget: bool = False) -> None:
        """Save `checkpoint` if the write budget allows. This method is thread-safe.

        The checkpoint of a job in progress must leave part of the budget for saving the job's update.
        """
        if isinstance(checkpoint, TrainingRequest):
            size_bytes = 2 * len(checkpoint.weights) + sum(map(len, checkpoint.attachments.values()))
            reserve_fraction = 0.25
        else:
            size_bytes = len(checkpoint.result.payload.data)
            reserve_fraction = 0.0
        with self._write_lock:
            if self._budget.try_consume(size_bytes, reserve_fraction=reserve_fraction) or ignore_budget:
                self._may_have_checkpoint = True
                with contextlib.suppress(OSError):
                    self._checkpoint_path.replace(self._previous_checkpoint_path)
                self._try_write(self._checkpoint_path, job_checkpoint.encode_job_checkpoint(checkpoint))

    def delete_job_checkpoint(self) -> None:
        with self._write_lock:
            if self._may_have_checkpoint:
                self._may_have_checkpoint = False
                for path in (self._previous_checkpoint_path, self._checkpoint_path):
                    with contextlib.suppress(OSError):
                        path.unlink()

    def _load_file(self, name: str) -> bytes:
        return self._unsaved_files.get(name) or _read_or_empty(self._directory / name)

    def _save_file(self, name: str, content: bytes) -> None:
        """Write the file `name`, or hold `content` in memory if that fails."""
        self._unsaved_files[name] = b"" if self._try_write(self._directory / name, content) else content

    def _write_within_budget(
        self, name: str, size_bytes: int, encode: Callable[[], bytes], is_required: bool, *, reserve_fraction: float
    ) -> bool:
        """Write `encode()` to the file `name` if `is_required` or the budget allows. Return whether it was written."""
        with self._write_lock:
            is_allowed = self._budget.try_consume(size_bytes, reserve_fraction=reserve_fraction) or is_required
            return is_allowed and self._try_write(self._directory / name, encode())

    def _try_write(self, path: Path, content: bytes) -> bool:
        """Return whether the write succeeded.

        A failure only affects recovery after a restart, so training continues.
        """
        try:
            write_atomically(path, content)
        except OSError as error:
            if not self._has_write_failed:
                logger.warning("cannot write %s (%s); a restart would lose the current job", path, error.strerror)
            self._has_write_failed = True
        else:
            self._has_write_failed = False
        return not self._has_write_failed


def read_saved_graph(state_directory: Path) -> bytes:
    """Return the saved graph, or empty bytes. This takes no lock and creates no directory."""
    return _read_or_empty(state_directory / _GRAPH_FILE)


def read_saved_data_config(state_directory: Path) -> bytes:
    return _read_or_empty(state_directory / _DATA_CONFIG_FILE)


def _read_or_empty(path: Path) -> bytes:
    """Return empty bytes if `path` is unreadable, since failing storage must not stop the agent at every start."""
    try:
        return path.read_bytes()
    except OSError:
        return b""
