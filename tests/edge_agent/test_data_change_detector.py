"""Tests that a device distinguishes replaced data from data that has grown, moved or been reloaded."""

import logging

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_agent.config.options import AgentOptions
from edge_agent.core.events import DatasetLoaded
from edge_agent.data.change_detector import DataChangeDetector
from edge_agent.data.dataset_watcher import DatasetWatcher
from edge_agent.status_log import DatasetStatusLog
from edge_agent.storage.state_store import AgentStateStore
from fleet_protocol.messages import DatasetStats
from model_runtime.data import Samples
from model_runtime.data_config import DataConfig
from model_runtime.layout import Layout
from model_runtime.lazy_array import LazyArray

SIZES = st.integers(1, 3000)


def make_samples(numbers):
    numbers = np.asarray(numbers)
    return Samples(np.stack([numbers, numbers % 7], 1), numbers % 3)


def compute_eras(*datasets):
    detector = DataChangeDetector()
    return [detector.update_era(make_samples(dataset)) for dataset in datasets]


@given(st.lists(SIZES, min_size=2, max_size=6))
def test_appending_or_only_deleting_the_end_begins_no_era(sizes):
    assert set(compute_eras(*(range(size) for size in sorted(sizes)))) == {0}
    assert compute_eras(range(10 * sizes[0]), range(sizes[0])) == [0, 0]


@given(SIZES, st.integers(0, 99))
def test_the_same_samples_in_any_order_begin_no_era(size, seed):
    assert compute_eras(range(size), range(size), np.random.default_rng(seed).permutation(size)) == [0, 0, 0]


@given(st.lists(SIZES, min_size=2, max_size=5))
def test_each_replacement_begins_one_era(sizes):
    datasets = (range(10_000 * number, 10_000 * number + size) for number, size in enumerate(sizes))
    assert compute_eras(*datasets) == list(range(len(sizes)))


@settings(max_examples=25)
@given(st.integers(100, 400), st.integers(15, 30))
def test_rolling_window_begins_an_era_when_half_is_replaced(size, stride):
    era_sequence = compute_eras(*(range(start, start + size) for start in range(0, 2 * size, stride)))
    gaps = np.diff([0, *np.flatnonzero(np.diff(era_sequence)) + 1]) * stride
    # The fingerprints are 1/64 of the window apart.
    assert len(gaps) >= 2
    assert all(size / 2 < gap <= size / 2 + size / 64 + stride for gap in gaps)


def test_replacing_appended_samples_begins_an_era():
    assert compute_eras(range(100), range(1000), [*range(100), *range(5000, 5900)]) == [0, 0, 1]


def test_temporarily_missing_data_begins_no_era():
    assert compute_eras(range(1000), range(200), range(1000)) == [0, 0, 0]


def test_new_labels_begin_an_era():
    detector = DataChangeDetector()
    samples = make_samples(range(500))
    detector.update_era(samples)
    assert detector.update_era(Samples(samples.x, samples.y + 1)) == 1


def test_wider_dtype_begins_no_era():
    detector = DataChangeDetector()
    samples = make_samples(range(500))
    detector.update_era(samples)
    assert detector.update_era(Samples(samples.x.astype(float), samples.y)) == 0


def test_check_of_grown_data_reads_only_fingerprinted_samples():
    class CountingArray(LazyArray):
        read_count = 0

        def fetch_rows(self, row_indices):
            CountingArray.read_count += len(row_indices)
            return row_indices[:, None]

    detector = DataChangeDetector()
    for size in (1_000_000, 1_100_000):
        assert detector.update_era(Samples(CountingArray((size, 1), np.dtype(np.int64)), np.zeros(size))) == 0
    assert CountingArray.read_count == 2 * 64


def save_samples(path, numbers):
    samples = make_samples(numbers)
    np.savez(path, x=samples.x, y=samples.y)


def reload_era(watcher):
    watcher.next_reload_at = 0
    return watcher.reload_if_due().status.era


def test_rotating_files_begin_an_era_once_most_are_new(tmp_path):
    for number in range(8):
        save_samples(tmp_path / f"{number}.npz", range(100 * number, 100 * number + 100))
    watcher = DatasetWatcher(tmp_path, AgentOptions(), b"")
    eras = [reload_era(watcher)]
    for number in range(8, 14):
        (tmp_path / f"{number - 8}.npz").unlink()
        save_samples(tmp_path / f"{number}.npz", range(100 * number, 100 * number + 100))
        eras.append(reload_era(watcher))
    assert eras == [0, 0, 0, 0, 0, 1, 1]


def test_new_data_config_begins_no_era(tmp_path):
    log_path = tmp_path / "log.csv"
    log_path.write_text("a,b,y\n" + "".join(f"{n},{-n},{n % 2}\n" for n in range(200)))
    watcher = DatasetWatcher(log_path, AgentOptions(), b"")
    for columns, held_out in ((("a",), 0), (("a",), 0.5), (("b",), 0)):
        watcher.set_data_config(
            DataConfig(layout=Layout(columns=columns, label="y"), held_out_fraction=held_out).to_bytes()
        )
        assert reload_era(watcher) == 0
        assert watcher.dataset.split


def test_era_persists_across_restart_and_missing_data(tmp_path):
    def start_watcher():
        return DatasetWatcher(
            data_path, AgentOptions(), b"", AgentStateStore(tmp_path / "state").load_change_detector()
        )

    data_path = tmp_path / "data.npz"
    save_samples(data_path, range(100))
    assert reload_era(start_watcher()) == 0
    save_samples(data_path, range(100, 300))
    assert reload_era(start_watcher()) == 1
    watcher = start_watcher()
    assert reload_era(watcher) == 1
    data_path.unlink()
    assert reload_era(watcher) == 1
    assert not watcher.dataset.split
    save_samples(data_path, range(300, 350))
    assert reload_era(watcher) == 2


def test_new_era_is_logged_once(tmp_path, caplog):
    watcher = DatasetWatcher(tmp_path, AgentOptions(), b"")
    with caplog.at_level(logging.INFO):
        status_log = DatasetStatusLog(watcher, "pi", 1, retry_forever=True)
        for _ in range(2):
            status_log.log_dataset_status(DatasetLoaded(0, dataset_stats=DatasetStats(era=2)))
    assert caplog.text.count("its era 2 begins") == 1


@pytest.mark.parametrize("corrupt", [lambda saved: saved[:-9], lambda saved: saved[:5] + b"7" + saved[6:]])
def test_corrupt_state_resets_era(corrupt):
    saved = []
    detector = DataChangeDetector(save_state=saved.append)
    assert [detector.update_era(make_samples(dataset)) for dataset in (range(9), range(9), range(9, 18))] == [0, 0, 1]
    assert len(saved) == 2
    assert DataChangeDetector(saved[-1]).era == 1
    assert DataChangeDetector(corrupt(saved[-1])).update_era(make_samples(range(9, 18))) == 0
