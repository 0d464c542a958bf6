"""Tests the Prometheus metrics, the CSV tables and `covey report`."""

import csv
import io
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

import covey
from coordinator.dashboard.csv_tables import CSV_TABLES
from coordinator.storage.device_registry import validate_device_name
from fleet_protocol.errors import CoveyError
from tests.support.processes import run_json_command
from tests.support.stored_runs import (
    CSV_FORMULA_INJECTION,
    HTML_INJECTION,
    INJECTION_CLASS_NAMES,
    PROMETHEUS_LABEL_INJECTION,
    send_http_request,
)


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_metrics_match_status_and_preserve_label_text(start_dashboard, injection_project):
    families = text_string_to_metric_families(send_http_request(start_dashboard().port, "/metrics").body.decode())
    samples = [sample for family in families for sample in family.samples]

    def get_values(name, label=None):
        return {sample.labels.get(label): sample.value for sample in samples if sample.name == f"covey_{name}"}

    status = covey.status(injection_project)
    assert get_values("updates_total") == {None: status.updates} and get_values("version") == {None: status.versions}
    assert get_values("accuracy_ratio") == {None: 0.8} and get_values("worst_tenth_accuracy_ratio") == {None: 0.6}
    assert get_values("device_share_ratio", "device") == pytest.approx({"pi-1": 1 / 8, "pi-2": 3 / 8, "pi-3": 4 / 8})
    assert get_values("device_temperature_celsius", "device") == {"pi-1": 51, "pi-2": 53, "pi-3": 54}
    assert get_values("device_discounted", "device") == {"pi-1": 0, "pi-2": 0, "pi-3": 0}
    assert sum(get_values("devices", "state").values()) == 3
    injection_strings = {HTML_INJECTION, CSV_FORMULA_INJECTION, PROMETHEUS_LABEL_INJECTION}
    assert get_values("device_info", "board").keys() == get_values("device_skipped", "kind").keys() == injection_strings
    assert get_values("class_recall_ratio", "class").keys() == set(INJECTION_CLASS_NAMES)
    assert len({(sample.name, *sample.labels.items()) for sample in samples}) == len(samples)


@pytest.mark.parametrize("table", CSV_TABLES)
@pytest.mark.parametrize("delimiter", ",;")
def test_csv_cells_are_not_formulas_under_either_delimiter(start_dashboard, table, delimiter):
    text = send_http_request(start_dashboard().port, f"/{table}.csv").body.decode()
    cells = [cell for row in csv.reader(io.StringIO(text), delimiter=delimiter) for cell in row]
    assert cells and [cell for cell in cells if re.match(r"\s*([=+@]|-\D)", cell)] == []


def test_csv_tables_preserve_numbers_and_escape_text(injection_project, tmp_path):
    score = read_csv_rows(covey.report(injection_project, tmp_path / "metrics.csv"))[-1]
    assert (score["accuracy"], score["loss"], score[f"recall {HTML_INJECTION}"]) == ("0.8", "-0.5", "1.0")
    devices = read_csv_rows(covey.report(injection_project, tmp_path / "devices.csv", table="devices"))
    assert [row["board"] for row in devices] == [
        HTML_INJECTION,
        f"'{CSV_FORMULA_INJECTION}",
        PROMETHEUS_LABEL_INJECTION,
    ]
    assert [float(row["share"]) for row in devices] == pytest.approx([1 / 8, 3 / 8, 4 / 8])
    jobs = read_csv_rows(covey.report(injection_project, tmp_path / "jobs.csv", table="jobs"))
    assert [row["outcome"] for row in jobs] == ["accepted"] * covey.status(injection_project).updates


@pytest.mark.parametrize("name", ["<script>", "=1+1", "-1+1", "@SUM(A1)"])
def test_device_name_cannot_be_markup_or_formula(name):
    with pytest.raises(CoveyError):
        validate_device_name(name)


def test_report_command_creates_output_directory(injection_project, tmp_path):
    output = tmp_path / "new/report.html"
    assert run_json_command("report", injection_project, "-o", output, "--run", 1) == {
        "file": str(output),
        "run": 1,
        "kind": "fleet",
    }
    assert output.read_text().startswith("<!doctype html>") and HTML_INJECTION not in output.read_text()


@pytest.mark.parametrize(
    ("output", "options", "expected_error"),
    [
        ("report.pdf", {}, r"Use \.html or \.csv"),
        ("a.csv", {"table": "device"}, "Did you mean devices"),
        ("a.html", {"table": "jobs"}, r"-o jobs\.csv"),
        ("a.html", {"run": 7}, "Choose from: 1"),
    ],
)
def test_invalid_report_option_gives_hint_and_writes_no_file(
    injection_project, tmp_path, output, options, expected_error
):
    with pytest.raises(CoveyError, match=expected_error):
        covey.report(injection_project, tmp_path / output, **options)
    assert not list(tmp_path.iterdir())
