"""Tests that an agent is never scored on rows that it trained on in the same run."""

from types import SimpleNamespace

import numpy as np
import pytest

from edge_agent.config.options import AgentOptions
from edge_agent.data.dataset_watcher import DatasetWatcher
from edge_agent.storage.state_store import AgentStateStore
from model_runtime.data_config import DataConfig
from model_runtime.layout import Layout
from model_runtime.readers.file_samples import SkipReason


def start_agent(directory, logs, run_id="a", served_run_id=None):
    """Return the trained rows, the scored rows and the skipped counts of an agent that starts on `logs`."""
    (directory / "data").mkdir(exist_ok=True)
    for path in (directory / "data").iterdir():
        path.unlink()
    for index, rows in enumerate(logs):
        (directory / f"data/{index}.csv").write_text("row,y\n" + "".join(f"{row},0\n" for row in rows))
    served_model_store = SimpleNamespace(load_snapshot=lambda: served_run_id and SimpleNamespace(run_id=served_run_id))
    history = AgentStateStore(directory / "state").load_training_history(served_model_store)
    data_config = DataConfig(layout=Layout(columns=("row",), label="y", window=20, stride=2), held_out_fraction=0.2)
    watcher = DatasetWatcher(directory / "data", AgentOptions(min_samples=1), data_config.to_bytes(), history=history)
    watcher.reload_if_due()
    watcher.begin_run(run_id)
    dataset = watcher.reload_if_due()
    parts = dataset.split.training, dataset.split.held_out
    trained, scored = (set(np.unique(part.x[:]).tolist()) if part else set() for part in parts)
    return trained, scored, dataset.status.dataset_stats.skipped


ROWS = np.arange(12_000)
SHORT_LOGS = ROWS[:6000].reshape(-1, 60)
EDITS = {
    "delete": ([ROWS], [ROWS[ROWS % 50 > 2]]),
    "reorder": ([ROWS], [np.random.default_rng(0).permutation(ROWS.reshape(-1, 10)).ravel()]),
    "join": (SHORT_LOGS, [SHORT_LOGS.ravel()]),
    "trim": (SHORT_LOGS, SHORT_LOGS[:, 7:]),
    "delete_from_sampled": ([np.arange(200_000)], [np.flatnonzero(np.arange(200_000) % 50 > 2)]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edited_log_is_not_scored_on_trained_rows(tmp_path, edit):
    original_logs, edited_logs = EDITS[edit]
    trained, _, _ = start_agent(tmp_path, original_logs)
    _, scored, skipped = start_agent(tmp_path, edited_logs)
    assert trained.isdisjoint(scored)
    assert skipped[SkipReason.ALREADY_TRAINED] > 0
    assert (tmp_path / "state/training-history.v1").stat().st_size < 1025 * 1024
    assert SkipReason.ALREADY_TRAINED not in start_agent(tmp_path, edited_logs, "b")[2]


def test_appending_and_trimming_exclude_nothing(tmp_path):
    start_agent(tmp_path, [ROWS[:8000]])
    _, scored, skipped = start_agent(tmp_path, [ROWS[3000:]])
    assert scored
    assert SkipReason.ALREADY_TRAINED not in skipped


@pytest.mark.parametrize("served_run_id", ["a", None])
def test_upgraded_agent_trains_but_is_not_scored_until_the_next_run(tmp_path, served_run_id):
    (tmp_path / "state").mkdir()
    (tmp_path / "state/graph.v1").write_bytes(b"graph")
    for _ in range(2):
        trained, scored, skipped = start_agent(tmp_path, [ROWS], "a", served_run_id)
        assert trained
        assert not scored
        assert skipped[SkipReason.HISTORY_UNKNOWN] > 0
    assert start_agent(tmp_path, [ROWS], "b")[1]


def test_agent_upgraded_between_runs_is_scored(tmp_path):
    (tmp_path / "state").mkdir()
    (tmp_path / "state/graph.v1").write_bytes(b"graph")
    assert start_agent(tmp_path, [ROWS], "b", served_run_id="a")[1]
