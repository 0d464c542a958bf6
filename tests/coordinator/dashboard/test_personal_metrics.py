"""Tests that personal scores and forgetting appear in each output of simulated runs on digits."""

import shutil

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

import covey
from coordinator.dashboard.prometheus_metrics import render_prometheus_metrics
from coordinator.dashboard.run_records import RunRecords
from covey.simulation.report import build_table_rows
from covey.stored_runs import open_workspace
from covey.terminal_view import format_final_summary, print_status
from fleet_protocol.errors import CoveyError
from tests.coordinator.dashboard.test_browser import CHROMIUM, PHONE_OPTIONS, browser, get_tile_value, open_page  # noqa: F401
from tests.coordinator.dashboard.test_metrics_and_reports import read_csv_rows

SHORT_RUN = {"fleet.devices": 4, "stop.accuracy": None, "stop.versions": None, "stop.steps": 1500}
FREQUENT_EVALUATION = {"evaluation.every_seconds": 0.05}
RUN_OVERRIDES = {
    "plain": SHORT_RUN | FREQUENT_EVALUATION,
    "changed": SHORT_RUN
    | FREQUENT_EVALUATION
    | {"method.name": "finetune", "fleet.changes_at_steps": [1500], "stop.steps": 3000},
    "alone": SHORT_RUN | {"method.name": "alone", "stop.steps": 50_000, "stop.accuracy": 0.9},
}


@pytest.fixture(scope="module")
def project(digits_template, tmp_path_factory):
    return shutil.copytree(digits_template, tmp_path_factory.mktemp("personal") / "digits")


@pytest.fixture(scope="module")
def runs(project):
    return {name: covey.simulate(project, overrides=overrides) for name, overrides in RUN_OVERRIDES.items()}


def render_terminal_outputs(summary, capsys):
    print_status(summary)
    return capsys.readouterr().out, format_final_summary(summary)


def read_prometheus_metrics(project, summary):
    with open_workspace(project, None).open_run(summary.run) as store:
        families = text_string_to_metric_families(
            render_prometheus_metrics(RunRecords.from_store(store, is_running=False)).decode()
        )
    return {sample.name.removeprefix("covey_"): sample.value for family in families for sample in family.samples}


def test_plain_run_reports_neither_personal_scores_nor_forgetting(runs, capsys):
    status, final_summary = render_terminal_outputs(runs["plain"], capsys)
    assert runs["plain"].forgetting < 0.02
    assert final_summary.startswith("Trained the last step: ") and "stopped by steps" in status
    assert not [term for term in ("personal", "global", "forgetting", "group") if term in status + final_summary]


def test_forgetting_and_personal_scores_appear_in_every_output(project, runs, capsys, tmp_path):
    run = runs["changed"]
    held_out = run.held_out
    personal = run.held_out.personal
    assert run.served_version == run.versions and 0.35 < run.forgetting <= 0.5  # Half of the classes were removed.
    for text in render_terminal_outputs(run, capsys):
        assert (
            f"personal {personal.accuracy:.1%}, worst tenth {personal.worst_tenth:.1%}; global {held_out.accuracy:.1%}"
            in text
        )
        assert f"forgetting {100 * run.forgetting:.1f} points" in text
    expected = {
        "personal_accuracy": personal.accuracy,
        "held_out_accuracy": held_out.accuracy,
        "forgetting": run.forgetting,
    }
    row = read_csv_rows(covey.report(project, tmp_path / "a.csv", run=run.run))[-1]
    metrics = read_prometheus_metrics(project, run)
    assert {name: float(row[name]) for name in expected} == expected
    assert {name: metrics[f"{name}_ratio"] for name in expected} == expected


def test_local_model_run_stops_on_personal_accuracy_and_omits_global_scores(project, runs, capsys):
    run = runs["alone"]
    assert run.stopped_by == "accuracy" and run.accuracy == run.held_out.personal.accuracy >= 0.9
    assert "global" not in "".join(render_terminal_outputs(run, capsys))
    assert not [name for name in read_prometheus_metrics(project, run) if "held_out" in name or "recall" in name]
    with pytest.raises(CoveyError, match=r"Let \[data\] held_out be above 0"):
        covey.simulate(project, overrides=RUN_OVERRIDES["alone"] | {"data.held_out": 0})


@pytest.mark.skipif(not CHROMIUM, reason="needs the Debian package chromium")
def test_page_shows_only_available_metrics(project, runs, open_page, tmp_path):  # noqa: F811
    plain, changed, alone = (
        open_page(covey.report(project, tmp_path / f"{name}.html", run=run.run).as_uri(), **PHONE_OPTIONS)
        for name, run in runs.items()
    )
    common_tiles = ["Devices", "Updates", "Time", "Traffic"]
    expect(plain.locator(".tile dt")).to_have_text(["Accuracy", "Loss", *common_tiles])
    expect(plain.locator("#forgetting")).to_be_hidden()
    expect(plain.locator("#status")).to_have_text("Ended: last step")
    expect(alone.locator(".tile dt")).to_have_text(["Personal", "Loss", "Worst tenth", *common_tiles])
    expect(alone.locator("#accuracy li")).to_have_text(["personal", "worst tenth, personal", "target"])
    curves = ["global, test set", "personal, held out", "global, held out", "worst tenth, personal"]
    expect(changed.locator("#accuracy li")).to_have_text(curves)
    expect(changed.locator("#forgetting svg")).to_be_visible()
    assert float(get_tile_value(changed, "Forgetting").inner_text()) == pytest.approx(
        100 * runs["changed"].forgetting, abs=0.06
    )
    assert changed.evaluate("document.documentElement.scrollWidth") == 390


def test_comparison_with_personal_methods_uses_same_samples_and_final_version(project):
    comparison = covey.compare(
        project, ["default", "finetune", "alone"], seeds=1, jobs=1, overrides={"stop.accuracy": 0.85}
    )
    default, finetune, alone = comparison.methods
    assert [trial.held_out.version for trial in comparison.trials] == [
        trial.scores[-1].version for trial in comparison.trials
    ]
    assert default.global_loss == finetune.global_loss and default.loss == finetune.loss
    assert default.personal_accuracy is None and alone.global_accuracy is None and alone.reached == 1
    header, *_, last_row = build_table_rows(comparison)
    assert header[5:] == ["last accuracy", "personal accuracy", "global accuracy", "worst tenth"]
    assert last_row[5:8] == ["-", f"{alone.personal_accuracy.median:.1%}", "-"]
    assert (
        float(read_csv_rows(project / "comparison/scores.csv")[-1]["personal_accuracy"])
        == alone.personal_accuracy.median
    )


@pytest.mark.full
def test_comparison_reports_forgetting_column(project):
    overrides = RUN_OVERRIDES["changed"] | {"method.name": "default"}
    comparison = covey.compare(project, ["default", "dual-distill"], seeds=1, jobs=1, overrides=overrides)
    assert [trial.problem for trial in comparison.trials] == [None, None]
    header, default, _ = build_table_rows(comparison)
    assert header[-1] == "forgetting, points" and 35 < float(default[-1]) <= 50


def test_comparison_without_test_set_requires_held_out_samples(project):
    overrides = SHORT_RUN | {"data.test": None}
    comparison = covey.compare(project, ["default", "finetune"], seeds=1, jobs=1, overrides=overrides)
    assert build_table_rows(comparison)[0][5:] == ["personal accuracy", "global accuracy", "worst tenth"]
    assert comparison.methods[0].accuracy == comparison.methods[0].global_accuracy
    with pytest.raises(CoveyError, match="nothing to score default on"):
        covey.compare(project, ["default"], overrides=overrides | {"data.held_out": 0})


@pytest.mark.full
def test_only_local_model_methods_use_smaller_architectures(project):
    (project / "tiny.py").write_text(
        "from torch import nn\nbuild = lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10))"
    )
    overrides = SHORT_RUN | {"fleet.max_weights": 700}
    plain, mixed = (
        covey.compare(project, ["default", "alone"], seeds=1, jobs=1, overrides=overrides | extra_overrides).methods
        for extra_overrides in ({}, {"model.smaller": ["tiny.py"]})
    )
    assert plain[0].loss == mixed[0].loss
    assert plain[1].personal_loss != mixed[1].personal_loss and mixed[1].personal_accuracy.median > 0.5
