"""Runs that the released code stored open with every field, and give the outputs that it gave."""

import csv
import json

import numpy as np
import onnxruntime
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import covey
from tests.compatibility import internals
from tests.compatibility.stored_data import (
    assert_preserved,
    extract_fixture,
    find_differences,
    find_run_directory,
    get_state,
    read_database,
    read_json,
    read_run,
)
from tests.support.processes import run_json_command

REPORT_TABLES = ["metrics", "devices", "jobs", "absences", "refusals", "temperatures", "traffic"]

for_each_run = pytest.mark.parametrize("name", ["plain", "private", "records"])
for_each_trained_run = pytest.mark.parametrize("name", ["plain", "private"])


@pytest.fixture
def directory(name, tmp_path):
    return extract_fixture(name, tmp_path)


@pytest.fixture
def project(directory):
    return directory / "project"


@pytest.fixture
def expected(directory):
    return read_json(directory / "expected/outputs.json")


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


@pytest.mark.parametrize(
    ("current", "differences"),
    [
        ({"jobs": 0, "added": 1}, []),
        ({"job_count": 0}, ["$.jobs is missing"]),
        ({"jobs": 1}, ["$.jobs is 1; expected 0"]),
    ],
)
def test_comparison_accepts_only_added_fields(current, differences):
    assert find_differences({"jobs": 0}, current) == differences


@for_each_run
def test_every_stored_field_is_written_to_a_new_database(project, tmp_path):
    stored = read_run(project)
    internals.rewrite_run(find_run_directory(project), tmp_path / "output")
    # A new database has its own save count, rollback points and contributions. The next two tests check those.
    del stored["run"][0]["files"]["saves"]
    del stored["run"][0]["files"]["milestones"]
    del stored["credits"]
    assert_preserved(stored, read_database(tmp_path / "output/run.db"))


@for_each_run
def test_every_stored_field_survives_a_save(project):
    stored = read_run(project)
    internals.rewrite_run_in_place(find_run_directory(project))
    stored["run"][0]["files"]["saves"] += 1
    assert_preserved(stored, read_run(project))


@for_each_run
def test_contribution_shares_come_from_stored_step_counts(project):
    steps = {row["device"]: row["steps"] for row in read_run(project)["credits"]}
    shares = {device: value / sum(steps.values()) for device, value in steps.items()}
    assert_preserved(shares, internals.read_contribution_shares(find_run_directory(project)))


@for_each_trained_run
def test_every_stored_setting_is_recognized(project):
    settings = read_run(project)["run"][0]["info"]["settings"]
    assert_preserved(settings, internals.rewrite_settings(settings))


@for_each_run
def test_status_matches_release(project, expected):
    assert_preserved(expected["status"], run_json_command("status", project))


@for_each_run
def test_history_matches_release(project, expected):
    # The attributes of a score are public, so an alias does not excuse a rename.
    history = [dict(score) for score in covey.history(project)]
    assert_preserved(expected["history"], json.loads(json.dumps(history)))


@pytest.mark.parametrize("name", ["plain"])
def test_rollback_list_matches_release(project, expected):
    assert_preserved(expected["rollback_list"], run_json_command("rollback", project, "--list"))


@for_each_run
def test_report_tables_match_release(directory, project, tmp_path):
    expected_rows = {table: read_csv_rows(directory / f"expected/{table}.csv") for table in REPORT_TABLES}
    rows = {table: read_csv_rows(covey.report(project, tmp_path / "t.csv", table=table)) for table in REPORT_TABLES}
    assert_preserved(expected_rows, rows)


@for_each_trained_run
def test_onnx_export_gives_released_outputs(directory, project, tmp_path):
    sample = read_json(directory / "expected/onnx.json")
    session = onnxruntime.InferenceSession(covey.export(project, tmp_path / "model.onnx"))
    (outputs,) = session.run(["output"], {"x": np.array(sample["inputs"], np.float32)})
    np.testing.assert_allclose(outputs, sample["outputs"], rtol=1e-4, atol=1e-5)


@for_each_trained_run
def test_safetensors_export_has_released_tensors(directory, project, tmp_path):
    expected_tensors = load_file(directory / "expected/model.safetensors")
    tensors = load_file(covey.export(project, tmp_path / "model.safetensors"))
    assert tensors.keys() == expected_tensors.keys()
    for key, tensor in expected_tensors.items():
        np.testing.assert_allclose(tensors[key], tensor, rtol=1e-5, atol=1e-6, err_msg=key)


def test_safetensors_export_has_released_metadata(plain, tmp_path):
    def read_metadata(path):
        with safe_open(path, "numpy") as file:
            return {key: json.loads(text) for key, text in file.metadata().items()}

    output_path = covey.export(plain / "project", tmp_path / "model.safetensors")
    assert_preserved(read_metadata(plain / "expected/model.safetensors"), read_metadata(output_path))


def test_rollback_serves_a_stored_rollback_point_under_a_new_version(plain):
    stored = read_run(plain / "project")
    rollback_point = stored["run"][0]["files"]["milestones"][1]
    summary = covey.rollback(plain / "project", rollback_point["score"]["version"])
    assert summary.served_version == get_state(stored)["version"] + 1
    assert read_run(plain / "project")["run"][0]["files"]["arrays"]["served"] == rollback_point["digest"]


def test_stored_backup_opens_when_the_database_is_corrupt(plain):
    run_directory = find_run_directory(plain / "project")
    (backup_path,) = run_directory.glob("backup-*.db")
    (run_directory / "run.db-wal").unlink()
    (run_directory / "run.db").write_bytes(bytes(4096))
    assert covey.status(plain / "project").versions == get_state(read_database(backup_path))["version"]


def test_stored_save_count_reveals_a_lost_write_ahead_log(plain, caplog):
    (find_run_directory(plain / "project") / "run.db-wal").unlink()
    covey.status(plain / "project")
    assert "backup" in caplog.text


def test_job_outcomes_keep_their_stored_numbers():
    assert internals.JOB_OUTCOMES == [0, 1, 2, 3]


def test_stored_reason_texts_decode_to_their_codes(records):
    texts = read_json(records / "reasons.json")
    assert {key: internals.decode_reason(text) for key, text in texts.items()} == internals.REASONS


def test_every_field_of_embedded_documents_is_preserved(records):
    texts = read_json(records / "documents.json")
    stored = {name: json.loads(text) for name, text in texts.items()}
    current = {name: json.loads(internals.rewrite_document(name, text)) for name, text in texts.items()}
    assert_preserved(stored, current)
