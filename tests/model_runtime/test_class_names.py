"""Tests which spellings of a label are the same class."""

import pytest
from PIL import Image

import covey
from coordinator.project import Project
from model_runtime.data import DataError
from model_runtime.layout import Layout
from model_runtime.readers import infer_layout, read_samples, survey
from tests.support.data_files import write_backdated_file


def write_labels(path, labels):
    return write_backdated_file(
        path, "a,label\n" + "".join(f"{row % 7}.5,{label}\n" for row, label in enumerate(labels))
    )


def read_labels(path, layout):
    return [layout.classes[index] for index in read_samples(path, layout).y]


@pytest.mark.parametrize(
    "labels",
    [
        ["a", "A", "b", "B", "Na"] * 10,
        ["a", "A"] * 10 + ["b"] * 100 + ["B"],
        ["Na", "K", "Nan", "Null", "None"] * 3,
        ["+", "-", "0"] * 3,
    ],
    ids=["letters", "rare-letter", "capitalized-markers", "signs"],
)
def test_each_spelling_is_a_class(tmp_path, labels):
    path = write_labels(tmp_path / "log.csv", labels)
    assert read_labels(path, infer_layout(path)) == labels


@pytest.mark.parametrize(
    "labels",
    [
        ["Fall"] + ["fall", "walk"] * 5,
        ["fall", "walk"] * 100 + ["FALL"] * 5,
        ["y", "n"] * 10 + ["Y"],
        ["true"] * 9 + ["TRUE", "false"] * 5,
    ],
    ids=["first-row", "five-percent", "letter", "boolean"],
)
def test_case_typo_maps_to_most_frequent_spelling(tmp_path, labels):
    path = write_labels(tmp_path / "log.csv", labels)
    assert read_labels(path, infer_layout(path)) == [label.lower() for label in labels]


@pytest.mark.parametrize(("positive", "negative"), [("y", "n"), ("t", "f"), ("yes", "no")])
def test_boolean_labels_are_two_classes_in_any_case(tmp_path, positive, negative):
    labels = [positive, negative] * 10 + [positive.title(), negative.title()] * 5
    path = write_labels(tmp_path / "log.csv", labels)
    assert read_labels(path, infer_layout(path)) == [positive, negative] * 15


@pytest.mark.parametrize(("classes", "marker"), [(["Na", "K"], "NA"), (["Na", "K"], "nan"), (["-1", "1"], "Null")])
def test_missing_marker_is_not_a_class(tmp_path, classes, marker):
    path = write_labels(tmp_path / "log.csv", [marker] * 5 + classes * 5)
    layout = infer_layout(path)
    assert read_labels(path, layout) == classes * 5
    assert read_samples(path, layout).skipped == {"missing cells": 5}


def test_label_that_matches_two_classes_only_without_case_is_unknown(tmp_path):
    layout = Layout(columns=("a",), label="label", classes=("Co", "CO"))
    assert read_samples(write_labels(tmp_path / "log.csv", ["co", "CO"]), layout).skipped == {"unknown labels": 1}


def test_two_frequent_spellings_of_a_word_are_rejected(tmp_path):
    with pytest.raises(DataError, match=r"'Co' and 'CO'.*one class or two.*data\.classes"):
        infer_layout(write_labels(tmp_path / "log.csv", ["Co", "CO", "Fe"] * 10))


def test_letters_whose_case_differs_between_files_are_rejected(tmp_path):
    paths = [write_labels(tmp_path / "1.csv", "ab" * 5), write_labels(tmp_path / "2.csv", "AB" * 5)]
    with pytest.raises(DataError, match=r"'a' and 'A' in .*1\.csv and .*2\.csv"):
        survey(paths, Layout(label="label"))


@pytest.mark.parametrize(
    ("classes", "expected"), [(["Co", "CO", "Fe"], ["Co", "CO", "Fe"]), (["Co", "Fe"], ["Co", "Co", "Fe"])]
)
def test_configured_classes_resolve_ambiguous_spellings(tmp_path, classes, expected):
    path = write_labels(tmp_path / "log.csv", ["Co", "CO", "Fe"] * 10)
    project = Project.load(covey.init(tmp_path / "project", sample=path, overrides={"data.classes": classes}))
    assert read_labels(path, project.settings.data.get_layout()) == expected * 10


def test_image_directories_that_differ_by_case_are_classes(tmp_path):
    for name in ("a", "A", "NA"):
        (tmp_path / name).mkdir()
        for index in range(3):
            Image.new("L", (4, 4), index).save(tmp_path / name / f"{index}.png")
    assert sorted(read_labels(tmp_path, infer_layout(tmp_path))) == ["A"] * 3 + ["NA"] * 3 + ["a"] * 3
