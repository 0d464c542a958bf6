"""Loads the device's data with the run's data configuration, and reloads it between jobs."""

import logging
import os
import time
from pathlib import Path

from edge_agent.config.options import AgentOptions
from edge_agent.core.events import DatasetLoaded
from edge_agent.data.change_detector import DataChangeDetector
from edge_agent.data.peak_sample_count import PeakSampleCount
from edge_agent.data.preparation import PreparedDataset, create_unavailable_dataset, prepare_dataset
from edge_agent.data.training_history import TrainingHistory
from fleet_protocol.transfer import Blob
from model_runtime.data import DataError, Samples
from model_runtime.data_config import DataConfig
from model_runtime.readers import DataSource
from model_runtime.spec import DataSpec

logger = logging.getLogger("covey.agent")

_RELOAD_INTERVAL_S = 2.0
_PAUSE_TO_SCAN_RATIO = 20
"""Scanning a large directory is slow, so the pause after a scan is at least this multiple of its duration."""


class DatasetWatcher:
    """Holds the current dataset. This class is not thread-safe."""

    def __init__(
        self,
        data_path: Path,
        options: AgentOptions,
        data_config_bytes: bytes,
        change_detector: DataChangeDetector | None = None,
        peak_sample_count: PeakSampleCount | None = None,
        history: TrainingHistory | None = None,
    ) -> None:
        self.dataset = PreparedDataset(DatasetLoaded(0))
        self.load_error: DataError | None = None
        self.has_ever_loaded = False
        self._path = data_path
        self._options = options
        self._change_detector = change_detector or DataChangeDetector()
        self._graph_spec: DataSpec | None = None
        self._peak_sample_count = peak_sample_count or PeakSampleCount()
        self.history = history or TrainingHistory()
        self.set_data_config(data_config_bytes)

    def set_data_config(self, data_config_bytes: bytes) -> None:
        """Apply `data_config_bytes` at the next reload.

        With an empty configuration, only preprocessed arrays are read.
        """
        self.data_config_bytes = data_config_bytes
        self._data_config_tag = Blob.from_bytes(data_config_bytes).ref.short_digest if data_config_bytes else None
        self._source: DataSource | None = None
        self._samples: Samples | None = None
        self.next_reload_at = 0.0

    def set_graph_spec(self, spec: DataSpec) -> bool:
        """Use the ignored labels of `spec` if the run sends no data configuration. Return whether a reload is due."""
        if self.data_config_bytes or spec == self._graph_spec:
            return False
        self._graph_spec = spec
        self._samples = None
        self.next_reload_at = 0.0
        return True

    def begin_run(self, run_id: str) -> None:
        """Schedule a reload if an earlier run's peak sample count or training history limits the held-out part."""
        is_history_discarded = self.history.begin_run(run_id)
        if self._peak_sample_count.begin_run(run_id, len(self._samples or ())) or is_history_discarded:
            self.set_data_config(self.data_config_bytes)

    def reload_if_due(self) -> PreparedDataset:
        started_at = time.monotonic()
        if started_at >= self.next_reload_at:
            is_first_load = self._source is None
            try:
                self._load_dataset()
            except DataError as error:
                self._mark_unavailable(error)
            except MemoryError:
                self._mark_unavailable(
                    DataError("The data does not fit in memory.", hint="Reduce the data, or save it as .npy files.")
                )
            except Exception as error:  # Unreadable data must not stop the agent.
                logger.debug("reading failed", exc_info=True)
                self._mark_unavailable(DataError(f"Reading {self._path} raised {error!r}.", hint="Check the files."))
            duration_s = 0.0 if is_first_load else time.monotonic() - started_at
            self.next_reload_at = time.monotonic() + max(_RELOAD_INTERVAL_S, _PAUSE_TO_SCAN_RATIO * duration_s)
        return self.dataset

    def _load_dataset(self) -> None:
        data_config = DataConfig.from_bytes(self.data_config_bytes)
        self._source = self._source or DataSource(
            self._path, data_config.layout, self._options.code, self._peak_sample_count.count
        )
        if (samples := self._source.read()) is not self._samples:
            if data_config.data_spec:
                samples.validate(data_config.data_spec)
            else:
                data_config = data_config.model_copy(update={"data_spec": self._graph_spec})
            self._peak_sample_count.record_sample_count(len(samples))
            era = self._change_detector.update_era(samples, data_config.layout.model_dump_json(exclude_defaults=True))
            filtered_samples = (
                self.history.exclude_trained(samples, data_config.held_out_fraction)
                if data_config.held_out_fraction
                else samples
            )
            self.dataset = prepare_dataset(
                filtered_samples,
                data_config,
                self._data_config_tag,
                self._options.share,
                era,
                self._options.min_samples,
            )
            self._samples = samples
            self.load_error = None
            self.has_ever_loaded = True

    def _mark_unavailable(self, error: DataError) -> None:
        self._samples = None
        self.load_error = error
        self.dataset = create_unavailable_dataset(error, self._data_config_tag, self._change_detector.era)


def has_non_array_files(path: Path) -> bool:
    """Return whether `path` is, or contains, anything other than NumPy array files."""
    entries = path.iterdir() if os.access(path, os.R_OK) and path.is_dir() else filter(os.path.exists, [path])
    return any(entry.suffix.lower() not in (".npz", ".npy") and not entry.name.startswith(".") for entry in entries)
