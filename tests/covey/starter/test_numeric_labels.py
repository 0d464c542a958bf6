"""Tests of which numeric labels `covey init --from-data` treats as classes, and of how devices read them."""

import numpy as np
import pytest

import covey
from coordinator.project import Project
from covey.fleet.cast import build_fleet
from model_runtime.data import DataError
from model_runtime.layout import Layout
from model_runtime.readers import read_samples
from tests.support.processes import build_set_arguments, run_command, run_json_command
from tests.support.sample_datasets import load_model_globals, write_table

ROW_COUNT = 420
NOISE = np.random.default_rng(0).normal(size=(ROW_COUNT, 2))


def save_arrays(directory, y):
    """Save `y` with features from which it is easy to learn."""
    ranks = np.unique(y, axis=0, return_inverse=True)[1].reshape(-1, 1)
    np.savez(directory / "sample.npz", x=NOISE[: len(y)] + 10 * ranks, y=y)
    return directory / "sample.npz"


def save_table(directory, y):
    return write_table(directory / "sample.csv", ["a", "b", "target"], zip(*NOISE.T, y.tolist(), strict=True))


def init_project(directory, sample, **options):
    return Project.load(covey.init(directory / "project", sample=sample, **options))


def read_labels(project, path):
    layout = project.settings.data.get_layout()
    return [layout.get_label(index) for index in project.read(path).y.tolist() if index >= 0]


parametrize_formats = pytest.mark.parametrize("save", [save_arrays, save_table])


@parametrize_formats
@pytest.mark.parametrize(
    "labels", [(-1, 1), (-1.0, 1.0), (10, 20, 50), (-1, 0, 1), (2, 4, 6, 8, 10), (0, 255), (-100, 0, 100)], ids=str
)
def test_codes_are_classes(tmp_path, save, labels):
    y = np.resize(labels, ROW_COUNT)
    sample = save(tmp_path, y)
    project = init_project(tmp_path, sample)
    assert project.settings.data.classes == tuple(str(int(label)) for label in labels)
    assert list(map(int, read_labels(project, sample))) == y.tolist()


@parametrize_formats
@pytest.mark.parametrize("labels", [(-100, 0), (-100, 0, 50)], ids=str)
def test_ignore_index_among_codes_is_a_class(tmp_path, save, labels):
    y = np.resize(labels, ROW_COUNT)
    sample = save(tmp_path, y)
    project = init_project(tmp_path, sample)
    assert list(map(int, read_labels(project, sample))) == y.tolist()


@parametrize_formats
@pytest.mark.parametrize("ignored_label", [-100, 255])
def test_ignored_label_is_not_a_class(tmp_path, save, ignored_label):
    sample = save(tmp_path, np.resize([0, 1, 2, ignored_label], ROW_COUNT))
    project = init_project(tmp_path, sample)
    assert load_model_globals(project.directory)["build"]().layers[-1].out_features == 3
    assert list(map(int, read_labels(project, sample))) == [0, 1, 2] * (ROW_COUNT // 4)


@pytest.mark.parametrize(
    ("save", "values"),
    [
        (save_arrays, range(18, 25)),
        (save_arrays, range(-3, 4)),
        (save_arrays, range(0, 100, 5)),
        (save_arrays, range(-100, 300, 7)),
        (save_arrays, range(18, 81)),
        (save_table, range(18, 81)),
        (save_table, range(-100, 300, 7)),
    ],
)
def test_integer_quantity_is_regression(tmp_path, save, values):
    project = init_project(tmp_path, save(tmp_path, np.resize(values, ROW_COUNT)))
    assert "TARGET_MEAN" in load_model_globals(project.directory)


def test_empty_classes_make_codes_regression_targets(tmp_path):
    sample = save_arrays(tmp_path, np.resize([10, 20, 50], ROW_COUNT))
    assert "TARGET_MEAN" in load_model_globals(init_project(tmp_path, sample, overrides={"data.classes": []}).directory)


def test_explicit_codes_may_include_classes_absent_from_sample(tmp_path):
    sample = save_arrays(tmp_path, np.array([20, 50] * 5))
    project = init_project(tmp_path, sample, overrides={"data.classes": [10, 20, 50]})
    assert project.read(sample).y.tolist() == [1, 2] * 5


def test_device_with_some_codes_maps_them_as_the_fleet_does(tmp_path):
    layout = Layout(classes=(10, 20, 50), label_encoding="value")
    samples = read_samples(save_arrays(tmp_path, np.array([50, 70, 20])), layout)
    assert (samples.y.tolist(), len(samples.x), samples.unknown_label_counts) == ([2, 1], 2, {"70": 1})


def test_named_classes_of_arrays_without_an_encoding_are_indices(tmp_path):
    assert read_samples(save_arrays(tmp_path, np.array([1, 0])), Layout(classes=(1, 2))).y.tolist() == [1, 0]


def test_emulated_device_file_round_trips_labels(tmp_path):
    project = init_project(tmp_path, save_arrays(tmp_path, np.resize([-1, 0, 1], ROW_COUNT)))
    for device in build_fleet(project).devices:
        assert project.read(device.ensure_data_file(tmp_path)).y.tolist() == device.load_targets().tolist()


def test_one_hot_rows_are_classes(tmp_path):
    labels = np.arange(ROW_COUNT) % 3
    sample = save_arrays(tmp_path, np.eye(3, dtype=np.float32)[labels])
    project = init_project(tmp_path, sample)
    assert read_labels(project, sample) == labels.tolist()


def test_multi_hot_rows_are_not_classes(tmp_path):
    project = init_project(tmp_path, save_arrays(tmp_path, (NOISE > 0).astype(int)))
    assert "TARGET_MEAN" in load_model_globals(project.directory)


@pytest.mark.parametrize("y", [np.eye(2), np.ones((2, 3))], ids=["column-lacking", "multi-hot"])
def test_rows_that_are_not_one_hot_over_all_classes_are_rejected(tmp_path, y):
    with pytest.raises(DataError, match="not one-hot over the project's 3 classes"):
        read_samples(save_arrays(tmp_path, y), Layout(classes=(0, 1, 2), label_encoding="one-hot"))


def save_one_hot_table(path, classes, labels):
    rows = [[NOISE[row, 0], *(label == name for name in classes)] for row, label in enumerate(labels)]
    return write_table(path, ["weight", *(f"species_{name}" for name in classes)], rows)


@pytest.mark.parametrize("label", [None, "species"])
def test_one_hot_columns_are_one_label(tmp_path, label):
    classes = ["cat", "dog", "red_fox"]
    project = init_project(tmp_path, save_one_hot_table(tmp_path / "1.csv", classes, classes * 9), label=label)
    other_device = save_one_hot_table(tmp_path / "2.csv", ["red_fox", "owl", "cat"], ["cat", "owl", "red_fox", "none"])
    assert read_labels(project, other_device) == ["cat", "red_fox"]
    assert project.read(other_device).skipped == {"unknown labels": 1, "missing cells": 1}
    assert project.read(other_device).unknown_label_counts == {"owl": 1}


def test_last_one_hot_row_needs_no_line_break(tmp_path):
    (tmp_path / "log.csv").write_text("a,y_cat,y_dog\n0.5,1,0\n1.5,0,1")
    layout = Layout(columns=("a",), label="y", classes=("cat", "dog"), label_encoding="one-hot")
    assert read_samples(tmp_path / "log.csv", layout).y.tolist() == [0, 1]


def test_other_one_hot_columns_of_the_label_are_not_features(tmp_path):
    sample = save_one_hot_table(tmp_path / "1.csv", ["cat", "dog"], ["cat", "dog"] * 9)
    assert init_project(tmp_path, sample, label="species_cat").settings.data.columns == ("weight",)


def test_empty_arrays_hold_no_samples(tmp_path):
    np.savez(tmp_path / "empty.npz", x=np.zeros((0, 4)), y=np.zeros(0))
    with pytest.raises(DataError, match="holds no samples"):
        covey.init(tmp_path / "project", sample=tmp_path / "empty.npz")


@pytest.mark.full
def test_board_predicts_the_original_labels(tmp_path, start):
    y = np.resize([-1, 1], ROW_COUNT)
    sample = save_arrays(tmp_path, y)
    project = init_project(tmp_path, sample)
    bundle = covey.enroll(project.directory, "pi", tmp_path / "pi.bundle")
    start("run", bundle, "--data", sample, "--stay", program="covey-agent")
    assert run_json_command("run", project.directory, *build_set_arguments(stop__versions=20))["accuracy"] == 1
    lines = run_command("predict", bundle, "--data", sample, program="covey-agent").stdout.splitlines()[1:]
    assert [line.split(",")[1] for line in lines] == list(map(str, y))
