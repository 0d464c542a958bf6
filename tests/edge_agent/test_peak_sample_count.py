"""Tests the held-out fraction, across restarts, of a device whose data has shrunk."""

import numpy as np
import pytest

from edge_agent.config.options import AgentOptions
from edge_agent.data.dataset_watcher import DatasetWatcher
from edge_agent.storage.state_store import AgentStateStore
from model_runtime.data_config import DataConfig


def load_split(directory, sample_count, run_id):
    """Return the split of the numbers below `sample_count`, as a new agent has it at its first job of `run_id`."""
    np.savez(directory / "data.npz", x=np.arange(sample_count), y=np.zeros(sample_count))
    peak = AgentStateStore(directory / "state").load_peak_count()
    watcher = DatasetWatcher(
        directory / "data.npz", AgentOptions(), DataConfig(held_out_fraction=0.2).to_bytes(), peak_sample_count=peak
    )
    watcher.reload_if_due()
    watcher.begin_run(run_id)
    return watcher.reload_if_due().split


def test_restart_after_deleting_data_holds_out_no_trained_sample(tmp_path):
    trained = load_split(tmp_path, 40_000, "a").training.x
    held_out = load_split(tmp_path, 5000, "a").held_out.x
    assert not np.isin(held_out, trained).any()


def test_new_run_restores_full_held_out_fraction(tmp_path):
    load_split(tmp_path, 40_000, "a")
    assert len(load_split(tmp_path, 5000, "b").held_out) == pytest.approx(1000, rel=0.1)
