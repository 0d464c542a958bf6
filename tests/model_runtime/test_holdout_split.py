"""Tests the assignment of samples to the training and held-out parts."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from model_runtime.data import Samples
from model_runtime.layout import Layout
from model_runtime.readers import DataSource, read_samples
from model_runtime.scaling import FeatureScaling
from model_runtime.spec import DataSpec
from tests.support.data_files import TABLE_LAYOUT, append_to_file, make_csv_log, make_csv_rows, write_backdated_file


def read_log(path, start, stop, layout=TABLE_LAYOUT):
    return read_samples(write_backdated_file(path, make_csv_log(start, stop)), layout)


def get_row_ids(part):
    return set() if part is None else set(np.asarray(part.x)[:, 0].ravel().tolist())


@pytest.mark.parametrize("count", [100, 1000, 9000])
def test_held_out_count_is_within_three_standard_deviations_of_fraction(tmp_path, count):
    training, held_out = read_log(tmp_path / "log.csv", count, 2 * count).split_held_out(0.2)
    assert abs(len(held_out) - 0.2 * count) < 3 * (0.2 * 0.8 * count) ** 0.5
    assert len(get_row_ids(training) | get_row_ids(held_out)) == len(training) + len(held_out) == count


def test_assignment_does_not_depend_on_other_samples(tmp_path):
    training, _ = read_log(tmp_path / "log.csv", 0, 10).split_held_out(0.5)
    single_sample_parts = [read_log(tmp_path / "log.csv", row, row + 1).split_held_out(0.5)[0] for row in range(10)]
    assert 0 < len(training) < 10
    assert set().union(*map(get_row_ids, single_sample_parts)) == get_row_ids(training)


@given(
    steps=st.lists(st.tuples(st.sampled_from(["append", "rotate", "delete", "trim"]), st.integers(1, 90)), max_size=6),
    window=st.sampled_from([None, 2, 5]),
    stride=st.integers(1, 3),
)
def test_trained_row_is_never_held_out_after_log_changes(tmp_path_factory, steps, window, stride):
    directory = tmp_path_factory.mktemp("logs")
    row_count = 120
    trained = set()
    log_path = write_backdated_file(directory / "log.csv", make_csv_log(0, row_count))
    source = DataSource(directory, TABLE_LAYOUT.copy_with(window=window, stride=window and stride))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("model_runtime.holdout.MAX_HELD_OUT_COUNT", 30)
        for step_index, (step, count) in enumerate([("append", 0), *steps]):
            if step == "rotate":
                log_path.rename(directory / f"log.csv.{9 - step_index}")
                write_backdated_file(log_path, make_csv_log(row_count, row_count + 120))
                row_count += 120
            elif step == "delete":
                max(directory.glob("log.csv.*"), default=directory / "nothing").unlink(missing_ok=True)
            elif step == "trim":
                header, *lines = log_path.read_text().splitlines(keepends=True)
                write_backdated_file(log_path, "".join([header, *lines[count:]]))
            append_to_file(log_path, make_csv_rows(row_count, row_count + count))
            row_count += count
            training, held_out = source.read().split_held_out(0.2)
            trained |= get_row_ids(training)
            assert trained.isdisjoint(get_row_ids(held_out))


def test_fraction_of_windows_lost_to_overlap_is_as_derived(tmp_path):
    samples = read_samples(
        write_backdated_file(tmp_path / "log.csv", make_csv_log(0, 200_000)),
        TABLE_LAYOUT.copy_with(window=40, stride=20),
    )
    training, held_out = samples.split_held_out(0.2)
    # A segment of 4 window lengths contains windows that start within 3 and overlaps those within 5: 0.8 ** (5 / 3).
    assert (len(held_out) / len(samples), len(training) / len(samples)) == pytest.approx((0.2, 0.69), abs=0.03)


def test_large_dataset_holds_out_about_2000_without_copying():
    x = np.arange(400_000 * 50, dtype=np.int32).reshape(-1, 50)
    samples = Samples(x, x[:, 0].copy())
    tracemalloc.start()
    training, held_out = samples.split_held_out(0.2)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < x.nbytes / 4
    assert abs(len(held_out) - 2000) < 3 * 2000**0.5
    assert np.array_equal(training.x[:, 0], training.y)
    assert np.array_equal(held_out.x[::-1][:, 0], held_out.y[::-1])
    assert np.array_equal(np.sort(np.concatenate([training.y, held_out.y])), samples.y)


def test_input_as_target_survives_split_and_scaling(tmp_path):
    samples = read_samples(write_backdated_file(tmp_path / "log.csv", make_csv_log(0, 50)), Layout(columns=("a",)))
    spec = DataSpec(input_shape=(1,), input_type="float32", target_shape=(1,), target_type="float32")
    for part in samples.apply_scaling(FeatureScaling(mean=(10,), std=(2,))).split_held_out(0.2):
        x, y = part.get_batch(slice(3), spec)
        assert part.y is part.x
        assert x.tolist() == y.tolist() == ((part.x[:3] - 10) / 2).tolist()


def split_log(path, start, stop, layout):
    """Return the row numbers that are trained on, and those held out, in a log of rows `start` to `stop`."""
    return tuple(map(get_row_ids, read_log(path, start, stop, layout).split_held_out(0.2)))


@pytest.mark.parametrize("window", [{}, {"window": 10}, {"window": 10, "stride": 1}, {"window": 10, "stride": 13}])
def test_rolling_log_never_holds_out_a_trained_row(tmp_path, window):
    trained = set()
    held_out = set()
    for start in [*range(8), *range(8, 900, 37)]:
        current_trained, current_held_out = split_log(
            tmp_path / "log.csv", start, start + 1000, TABLE_LAYOUT.copy_with(**window)
        )
        trained |= current_trained
        held_out |= current_held_out
    assert len(held_out) > 100
    assert trained.isdisjoint(held_out)


@pytest.mark.parametrize("boundary", range(500, 600, 20))
def test_splitting_or_merging_logs_moves_no_row_across_the_boundary(tmp_path, boundary):
    layout = TABLE_LAYOUT.copy_with(window=10, stride=3)
    splits = [split_log(tmp_path / "log.csv", *rows, layout) for rows in ((0, 1200), (0, boundary), (boundary, 1200))]
    trained, held_out = (set().union(*parts) for parts in zip(*splits, strict=True))
    assert held_out
    assert trained.isdisjoint(held_out)


def test_short_recordings_are_held_out_whole(tmp_path):
    for index in range(100):
        write_backdated_file(tmp_path / f"{index}.csv", make_csv_log(12 * index, 12 * index + 12))
    training, held_out = read_samples(tmp_path, TABLE_LAYOUT.copy_with(window=10, stride=1)).split_held_out(0.2)
    held_out_files = {row // 12 for row in get_row_ids(held_out)}
    assert 8 < len(held_out_files) < 32
    assert (len(held_out), len(training)) == (3 * len(held_out_files), 3 * (100 - len(held_out_files)))


def test_constant_sensor_is_held_out_by_timestamps(tmp_path):
    path = write_backdated_file(tmp_path / "log.csv", "t,a\n" + "".join(f"{second},0\n" for second in range(10_000)))
    samples = read_samples(path, Layout(columns=("a",), time="t", window=4))
    assert len(samples.split_held_out(0.2)[1]) / len(samples) == pytest.approx(0.2, abs=0.05)


def save_npy_pair(directory, x):
    np.save(directory / "x.npy", x)
    np.save(directory / "y.npy", np.zeros(len(x)))


@pytest.mark.parametrize(
    "save",
    [
        lambda directory, x: np.savez(directory / "a.npz", x=x[1:], y=np.zeros(len(x) - 1)),
        lambda directory, x: np.savez_compressed(directory / "a.npz", x=x[::-1], y=np.ones(len(x))),
        lambda directory, x: np.savez(directory / "a.npz", x=np.tile(x, (2, 1)), y=np.zeros(2 * len(x))),
        lambda directory, x: save_npy_pair(directory, x[1:].astype(">f8")),
        lambda directory, x: save_npy_pair(directory, np.asfortranarray(x.astype(np.int16))),
    ],
    ids=["trimmed", "reversed and relabelled", "duplicated", "big-endian npy", "integer Fortran npy"],
)
def test_array_saved_again_holds_out_the_same_samples(tmp_path, save):
    x = np.arange(900, dtype=np.float32).reshape(-1, 3)
    _, expected = Samples(x, np.zeros(len(x))).split_held_out(0.2)
    save(tmp_path, x)
    training, held_out = read_samples(tmp_path).split_held_out(0.2)
    assert get_row_ids(held_out) - {0} == get_row_ids(expected) - {0}
    assert get_row_ids(training).isdisjoint(get_row_ids(expected))


def test_sparse_npy_holds_out_the_same_samples_as_in_memory(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (3000, 1000))
    x[2000:2100, 0] = np.arange(1, 101)
    x.flush()
    _, held_out = read_samples(tmp_path, Layout(own_target=True)).split_held_out(0.2)
    assert get_row_ids(held_out) == get_row_ids(Samples(np.array(x), np.zeros(3000)).split_held_out(0.2)[1])


def test_image_format_does_not_affect_assignment(tmp_path, monkeypatch):
    for grey_level in range(40):
        for suffix, name in (("png", grey_level), ("bmp", 99 - grey_level)):
            (tmp_path / suffix).mkdir(exist_ok=True)
            Image.new("L", (2, 2), grey_level).save(tmp_path / suffix / f"{name}.{suffix}")
    layout = Layout(image_size=(2, 2), image_mode="grey")
    expected = get_row_ids(read_samples(tmp_path / "png", layout).split_held_out(0.2)[1])
    monkeypatch.setattr("model_runtime.readers.images.MAX_IMAGE_CACHE_BYTES", 40)
    assert get_row_ids(read_samples(tmp_path / "bmp", layout).split_held_out(0.2)[1]) == expected != set()


def test_every_value_of_a_discrete_feature_is_in_both_parts():
    x = np.arange(1000).reshape(-1, 1) % 4
    training, held_out = Samples(x, x[:, 0] % 2).split_held_out(0.2)
    assert np.bincount(held_out.x[:, 0]).tolist() == pytest.approx([50] * 4, abs=2)
    assert get_row_ids(training) == {0, 1, 2, 3}


def test_assignment_is_the_same_in_every_release():
    x = np.arange(20).reshape(-1, 1)
    assert Samples(x, x).split_held_out(0.2)[1].x[:, 0].tolist() == [9, 16]
