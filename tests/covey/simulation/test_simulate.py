"""Tests `covey simulate` and `covey compare`."""

import csv
import json
import shutil
import subprocess

import distributed
import numpy as np
import psutil
import pytest

import covey
from coordinator.state.checkpoint import EvaluationRecord
from covey.simulation.comparison_results import MedianRange
from covey.simulation.trial import TrialResult
from tests.support.processes import (
    BIN_DIRECTORY,
    build_set_arguments,
    needs_fashion_mnist,
    run_command,
    run_failing_command,
    run_json_command,
)

UNRELIABLE_FLEET_ARGUMENTS = build_set_arguments(
    fleet__slowdown=[1, 3],
    fleet__latency_ms=20,
    fleet__offline_share=0.3,
    fleet__offline_seconds=[0.5, 1],
    fleet__crash_every_seconds=3,
    stop__seconds=3,
    stop__accuracy="",
)
ONE_SECOND_JOBS = {
    "method.name": "fedasync",
    "fleet.step_seconds": 0.2,
    "training.steps": 5,
    "stop.accuracy": None,
    "stop.seconds": 100.5,
}


def test_run_depends_on_seed_and_not_on_directory(digits, tmp_path):
    project_copy = shutil.copytree(digits, tmp_path / "elsewhere")
    first, second = (
        run_json_command("simulate", project, *UNRELIABLE_FLEET_ARGUMENTS) for project in (digits, project_copy)
    )
    assert first == second == run_json_command("status", digits)
    assert first["accuracy"] > 0.8 and first["seconds"] == pytest.approx(3)
    models = [covey.export(project, project / "model.onnx").read_bytes() for project in (digits, project_copy)]
    assert models[0] == models[1]
    assert (
        run_json_command("simulate", digits, *UNRELIABLE_FLEET_ARGUMENTS, *build_set_arguments(seed=1))["loss"]
        != first["loss"]
    )


def test_update_counts_follow_device_conditions(digits):
    groups = [
        {"name": "plain"},
        {"name": "slow", "slowdown": 4},
        {"name": "distant", "latency_ms": 500},
        {"name": "narrowband", "rate_mbit": 0.32},  # 20 kB each way takes a second in all
        {"name": "late", "joins_at": 70},
        {"name": "leaving", "leaves_at": 20.5},
        {"name": "offline", "offline": [[10.5, 60]]},
        {"name": "crashing", "crashes_at": [10.5], "restart_seconds": 39},
    ]
    summary = covey.simulate(digits, overrides=ONE_SECOND_JOBS | {"fleet.group": groups})
    updates = {device.name.partition("-")[0]: device.updates for device in summary.devices}
    # The agent reconnects at most 4 s after its link is restored.
    assert 47 <= updates.pop("offline") <= 51
    expected = {"plain": 100, "slow": 25, "distant": 50, "narrowband": 50, "late": 30, "leaving": 20, "crashing": 60}
    assert updates == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(
    ("layers", "overrides"),
    [("nn.Linear(6, 1)", {"training.epochs": 5}), ("nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 1)", {})],
)
def test_default_method_fits_regression_with_unscaled_targets(tmp_path, layers, overrides):
    x = np.random.default_rng(0).normal(size=(800, 6))
    y = 20 + x @ [3, -2, 1, 2, 0, -2]
    np.savez(tmp_path / "train.npz", x=x[:600], y=y[:600])
    np.savez(tmp_path / "test.npz", x=x[600:], y=y[600:])
    (tmp_path / "model.py").write_text(f"from torch import nn\nbuild = lambda: nn.Sequential({layers})")
    (tmp_path / "covey.toml").write_text("[data]\ntest = 'test.npz'\n[stop]\nversions = 60\n[fleet]\ndevices = 3")
    summary = covey.simulate(tmp_path, overrides=overrides | {"training.learning_rate": 0.02})
    assert summary.loss < 0.1 and summary.served_version == 60


def test_run_fails_when_every_device_has_left(digits):
    assert "Every device has left" in run_failing_command(
        "simulate", digits, *build_set_arguments(fleet__leaves_at=0.1)
    )


def test_warm_up_trains_version_0_on_shared_set(digits):
    covey.simulate(digits, overrides={"split.shared": 0.1, "split.warm_up_epochs": 30, "stop.versions": 1})
    assert covey.history(digits)[0].accuracy > 0.8


def test_target_requires_two_consecutive_scores():
    costs = {"updates": 0, "steps": 0, "bytes_up": 0, "bytes_down": 0}
    scores = [
        EvaluationRecord(version=version, seconds=version, accuracy=accuracy, **costs)
        for version, accuracy in enumerate([0.1, 0.9, 0.7, 0.8, 0.85])
    ]
    trial = TrialResult(method="any", seed=0, scores=scores)
    assert (trial.find_first_score_at_target(0.8).version, trial.find_first_score_at_target(0.85)) == (3, None)


def test_trial_that_misses_target_counts_as_infinite():
    assert MedianRange.from_values([1, None, 5]) == MedianRange(median=5, low=1, high=None)
    assert MedianRange.from_values([1, None, None]).median is None


COMPARED_METHODS = ["fedavg", "fedbuff:buffer_size=2", "default:training.learning_rate=1e30"]
COMPARE_ARGUMENTS = [
    "--methods",
    ",".join(COMPARED_METHODS),
    "--seeds",
    2,
    *build_set_arguments(stop__accuracy=0.8, fleet__devices=4),
]


@pytest.fixture(scope="module")
def local_comparison(digits_template, tmp_path_factory):
    """Return the directory of a project in which `covey compare` has run, and the command's JSON output."""
    project = shutil.copytree(digits_template, tmp_path_factory.mktemp("compare") / "project")
    return project, run_json_command("compare", project, *COMPARE_ARGUMENTS)


def test_compare_counts_trials_that_reach_target(local_comparison):
    _, comparison = local_comparison
    assert [result["method"] for result in comparison["methods"]] == COMPARED_METHODS
    assert [result["reached"] for result in comparison["methods"]] == [2, 2, 0]
    assert "learning_rate" in comparison["trials"][-1]["problem"]


def test_compare_writes_scores_plot_and_table(local_comparison):
    project, comparison = local_comparison
    with (project / "comparison/scores.csv").open() as file:
        assert len(list(csv.DictReader(file))) == sum(len(trial["scores"]) for trial in comparison["trials"])
    assert (project / "comparison/accuracy.png").read_bytes().startswith(b"\x89PNG")
    table = (project / "comparison/table.md").read_text()
    assert "seconds to 80%" in table and "never" in table


def test_compare_on_dask_cluster_matches_local_result(local_comparison, tmp_path):
    project, _ = local_comparison
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        result = run_command(
            "compare", project, *COMPARE_ARGUMENTS, "--dask", cluster.scheduler_address, "-o", tmp_path / "dask"
        )
        assert result.returncode == 0, result.stderr
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) >= 6
    assert "seconds to 80%" in result.stdout
    assert (tmp_path / "dask/scores.csv").read_text() == (project / "comparison/scores.csv").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--methods", "default,fedavgg"], "Did you mean fedavg?"),
        (["--methods", "fedavg:fleet.devices=3"], "cannot differ between methods"),
        (["--methods", "fedavg", *build_set_arguments(stop__accuracy="", stop__versions="")], "would never end"),
    ],
)
def test_invalid_comparison_is_rejected(digits, arguments, message):
    assert message in run_failing_command("compare", digits, *arguments)


@pytest.mark.full
@needs_fashion_mnist
def test_ten_thousand_lenet_devices_fit_in_4_gib(tmp_path):
    """Run until most devices have trained, with short jobs, since each then holds a model."""
    covey.init(tmp_path, "fashion-mnist")
    options = build_set_arguments(
        fleet__devices=10_000, split__samples_per_device=300, training__steps=1, stop__accuracy=""
    )
    arguments = [
        BIN_DIRECTORY / "covey",
        "simulate",
        tmp_path,
        "--json",
        *options,
        *build_set_arguments(stop__versions=200),
    ]
    with (tmp_path / "summary.json").open("w+") as output:
        process = psutil.Popen(arguments, stdout=output, stderr=subprocess.DEVNULL)
        peak_rss_bytes = 0
        while process.poll() is None:
            peak_rss_bytes = max(peak_rss_bytes, process.memory_info().rss)
            psutil.wait_procs([process], timeout=0.2)
        output.seek(0)
        summary = json.load(output)
    assert sum(device["updates"] > 0 for device in summary["devices"]) > 8000
    assert peak_rss_bytes < 4 * 2**30
