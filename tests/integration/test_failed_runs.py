"""Tests that a run that ends in an error records the cause, and can still be resumed."""

import shutil

import pytest
from click.testing import CliRunner

import covey
from covey.cli import cli
from scripts.benchmarks.harness import ENDLESS


def make_raising_callback(error):
    def raise_error(summary):
        raise error

    return raise_error


def run_with_error(project, error):
    overrides = {name: value or None for name, value in ENDLESS.items()}
    with pytest.raises(type(error)):
        covey.run(project, overrides=overrides, watch=make_raising_callback(error))


@pytest.fixture
def failed_project(exported_digits, tmp_path):
    project = shutil.copytree(exported_digits, tmp_path / "project")
    run_with_error(project, covey.CoveyError("The disk is full."))
    return project


def test_status_reports_cause_of_failure(failed_project):
    summary = covey.status(failed_project)
    assert (summary.run, summary.stopped_by, summary.failure) == (1, "failed", "The disk is full.")


def test_status_command_shows_cause_and_remedy_after_pause(failed_project):
    assert covey.pause(failed_project).stopped_by == "failed"
    output = CliRunner().invoke(cli, ["status", str(failed_project)]).output
    assert "): failed" in output
    assert "cause: The disk is full. Once that is fixed, `covey run` resumes it." in output


def test_resuming_run_clears_failure(failed_project):
    run_with_error(failed_project, KeyboardInterrupt())
    summary = covey.status(failed_project)
    assert (summary.run, summary.stopped_by, summary.failure) == (1, "interrupted", None)


def test_simulation_records_type_of_unexpected_error(digits):
    with pytest.raises(ZeroDivisionError):
        covey.simulate(digits, watch=make_raising_callback(ZeroDivisionError("by zero")))
    summary = covey.status(digits)
    assert (summary.stopped_by, summary.failure) == ("failed", "ZeroDivisionError: by zero")
    report_path = digits / "report.html"
    covey.report(digits, report_path)
    assert "ZeroDivisionError: by zero" in report_path.read_text()
