"""Tests of `covey partition` and `covey skew`."""

import numpy as np
import pytest
from matplotlib.image import imread

from coordinator.project import Project
from covey import CoveyError
from covey.fleet.cast import build_fleet
from covey.partitioning import partition
from covey.skew_analysis import skew
from covey.splits.skew_plot import render_skew_plot
from covey.splits.skew_tables import print_skew_report
from tests.support.processes import build_set_arguments, run_command, run_failing_command, run_json_command

METRIC_NAMES = ("emd", "total_variation", "wasserstein", "gamma", "weight_divergence")


@pytest.fixture(scope="module")
def iid_report(digits_template):
    """The report of an IID split. The project's `alpha` remains set."""
    return skew(digits_template, output=None, overrides={"split.kind": "iid", "fleet.devices": 10})


def test_partition_files_match_automatic_split(digits, tmp_path):
    settings = {"fleet.devices": 12, "split.noise": 2, "split.concept_shift": "rotation", "split.shared": 0.1}
    result = run_json_command("partition", digits, "-o", tmp_path / "out", *build_set_arguments(**settings))
    project = Project.load(digits, settings)
    split_devices = build_fleet(project).devices
    loaded_devices = build_fleet(project, tmp_path / "out").devices
    assert sorted(map(str, (tmp_path / "out").iterdir())) == [device["file"] for device in result["devices"]]
    for device, expected, loaded in zip(result["devices"], split_devices, loaded_devices, strict=True):
        assert device["name"] == expected.name == loaded.name and device["samples"] == len(expected.data)
        assert np.array_equal(expected.data.load_samples().x, loaded.data.load_samples().x)
        assert np.array_equal(expected.data.load_samples().y, loaded.data.load_samples().y)


def test_partition_rejects_non_empty_directory(digits):
    before = sorted(digits.iterdir())
    assert "not an empty directory" in run_failing_command("partition", digits, "-o", digits)
    assert sorted(digits.iterdir()) == before


def test_rejected_split_creates_no_output_directory(digits, tmp_path):
    assert "Set that, or remove" in run_failing_command(
        "partition", digits, "-o", tmp_path / "out", *build_set_arguments(split__groups=3)
    )
    with pytest.raises(CoveyError, match="too few for 2000 devices"):
        partition(digits, tmp_path / "out", overrides={"fleet.devices": 2000})
    assert not (tmp_path / "out").exists()


def test_any_device_id_gets_a_distinct_file_in_output_directory(digits, tmp_path):
    writers = ["../up", "a b", "a/b", "", ".hidden", "日本"]
    np.savez(digits / "train.npz", x=np.zeros((6, 1)), y=np.zeros(6), writer=writers)
    files = partition(digits, tmp_path / "out", overrides={"split.kind": "natural", "split.column": "writer"})
    assert len(build_fleet(Project.load(digits), tmp_path / "out").devices) == 6
    assert {device.file for device in files} == set((tmp_path / "out").iterdir())


def test_every_metric_distinguishes_one_class_split_from_iid(digits, tmp_path, iid_report):
    one_class = {"split.kind": "classes", "split.classes_per_device": 1, "fleet.devices": 10}
    partition(digits, tmp_path / "out", overrides=one_class)
    report = run_json_command("skew", digits, "--data-dir", tmp_path / "out", "-o", tmp_path / "new" / "skew.png")
    assert report["emd"] == pytest.approx(1.8, abs=0.01) and report["total_variation"] == report["emd"] / 2
    for name in METRIC_NAMES:
        assert report[name] > 3 * max(getattr(iid_report, name), report["if_shuffled"][name]), name
    assert set(report["weight_divergence_by_layer"]) == {f"layers.{n}.{t}" for n in (1, 3) for t in ("weight", "bias")}
    assert sum(sum(device["class_counts"]) for device in report["devices"]) == report["samples"] == 1437
    assert imread(report["picture"]).std() > 0
    assert not (digits / ".covey").exists()


def test_regression_skips_label_metrics(tmp_path):
    (tmp_path / "covey.toml").write_text("[fleet]\ndevices = 50\n")
    (tmp_path / "model.py").write_text(
        "from torch import nn\nloss = nn.functional.mse_loss\ndef build():\n    return nn.Linear(3, 1)\n"
    )
    x = np.random.default_rng(0).normal(size=(1000, 3))
    np.savez(tmp_path / "train.npz", x=x, y=x.sum(axis=1, keepdims=True))
    result = run_command("skew", ".", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    lines = {line.split("  ")[0]: line for line in result.stdout.splitlines()}
    assert "not classes" in lines["EMD"] and "not classes" in lines["total variation"]
    assert all(" - " not in lines[title] for title in ("1-Wasserstein", "Gamma", "weight divergence"))
    assert "400 random samples from 20 devices" in result.stdout and (tmp_path / "skew.png").exists()


def test_device_names_are_not_parsed_as_markup(iid_report, capsys):
    names = [r"$\nonsense{$", "[/bold]", ":smile:", "日本"]
    devices = [iid_report.devices[0].model_copy(update={"name": name}) for name in names]
    report = iid_report.model_copy(update={"devices": devices})
    assert render_skew_plot(report).startswith(b"\x89PNG")
    print_skew_report(report)
    output = capsys.readouterr().out
    assert all(name in output for name in names)


def test_large_fleet_output_is_truncated(iid_report, capsys):
    report = iid_report.model_copy(update={"devices": iid_report.devices * 1000})
    assert render_skew_plot(report).startswith(b"\x89PNG")
    print_skew_report(report)
    output = capsys.readouterr().out
    assert "and 9,980 more" in output and len(output.splitlines()) < 40


def test_plot_path_requires_png_suffix(digits):
    with pytest.raises(CoveyError, match=r"ends in \.png"):
        skew(digits, output=digits / "train.npz")
