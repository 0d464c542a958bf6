"""The state directories and served models that the released agent wrote."""

import hashlib
import json

import numpy as np
import pytest

import covey
from tests.compatibility import internals
from tests.compatibility.stored_data import assert_preserved, extract_fixture, parse_container, read_json
from tests.support.processes import run_command

STATE_DIRECTORIES = [("plain", "alpha.bundle.state"), ("records", "agent.state")]
CRC_SIZE_BYTES = 4
# `eras.v1` in `records` is in era 2, and was last given these features.
STORED_FEATURES = np.arange(200, 220, dtype=np.float32)


def assert_predictions_equal(predictions, expected):
    assert [prediction["label"] for prediction in predictions] == [prediction["label"] for prediction in expected]
    for key in ("output", "confidence"):
        values = [prediction[key] for prediction in predictions]
        np.testing.assert_allclose(values, [prediction[key] for prediction in expected], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("name", "state_name"), STATE_DIRECTORIES)
def test_every_pending_update_field_is_preserved(name, state_name, tmp_path):
    state_directory = extract_fixture(name, tmp_path) / state_name
    stored = parse_container((state_directory / "work.v1").read_bytes())
    assert_preserved(stored, parse_container(internals.rewrite_job_checkpoint(state_directory)))


def test_every_field_of_the_earlier_job_checkpoint_is_preserved(records):
    state_directory = records / "agent.state"
    stored = parse_container((state_directory / "earlier.v1").read_bytes())
    (state_directory / "work.v1").unlink()
    assert_preserved(stored, parse_container(internals.rewrite_job_checkpoint(state_directory)))


def test_cached_graphs_and_data_config_are_found(plain):
    state_directory = plain / "alpha.bundle.state"
    contents = [(state_directory / name).read_bytes() for name in ("graph.v1", "scorer.v1", "brief.v1")]
    expected = [hashlib.sha256(content).hexdigest() for content in contents]
    assert internals.read_cached_payloads(state_directory) == expected


def test_every_client_state_field_is_preserved(records):
    state_directory = records / "agent.state"
    job = parse_container((state_directory / "work.v1").read_bytes())["record"]["job"]
    stored = parse_container((state_directory / "kept.v1").read_bytes())
    assert_preserved(stored, parse_container(internals.rewrite_client_state(state_directory, job)))


def test_local_model_keeps_its_stored_key(records):
    stored = parse_container((records / "agent.state/kept.v1").read_bytes())
    assert stored["record"]["lengths"][internals.LOCAL_MODEL_KEY] == 4


@pytest.mark.parametrize(("offset", "expected_era"), [(0, 2), (100, 3)])
def test_stored_fingerprints_detect_replaced_data(records, offset, expected_era):
    era, _ = internals.detect_era(records / "agent.state", STORED_FEATURES + offset, "a layout")
    assert era == expected_era


def test_fingerprints_are_written_in_their_stored_positions(records):
    stored = json.loads((records / "agent.state/eras.v1").read_bytes()[CRC_SIZE_BYTES:])
    # A change of layout makes the agent write the fingerprints again, in the same era.
    internals.detect_era(records / "agent.state", STORED_FEATURES, "another layout")
    _, content = internals.detect_era(records / "agent.state", STORED_FEATURES, "a layout")
    assert_preserved(stored, json.loads(content[CRC_SIZE_BYTES:]))


@pytest.mark.parametrize(
    ("name", "bundle", "state_name"),
    [("plain", "till.bundle", "till.bundle.state"), ("records", "fleet.bundle", "agent.state")],
)
def test_every_credentials_field_is_preserved(name, bundle, state_name, tmp_path):
    directory = extract_fixture(name, tmp_path)
    stored = read_json(directory / state_name / "credentials.v1")
    (directory / state_name / "credentials-copy.v1").unlink(missing_ok=True)
    internals.rewrite_credentials(directory / bundle, directory / state_name)
    assert_preserved(stored, read_json(directory / state_name / "credentials-copy.v1"))


@pytest.mark.parametrize("deleted_copy", ["keyholder.v1", "keyholder-copy.v1"])
def test_stored_pin_rejects_another_keyholder(private, records, deleted_copy):
    job = parse_container((records / "agent.state/work.v1").read_bytes())["record"]["job"]
    (private / "alpha.bundle.state" / deleted_copy).unlink()
    assert "pinned" in internals.get_rejection_reason(private / "alpha.bundle.state", job)


def test_every_release_ledger_field_is_preserved(records):
    path = records / "agent.state/releases.v1/ledger.json"
    stored = read_json(path)
    internals.rewrite_release_ledger(records / "agent.state", stored["release_key"])
    assert_preserved(stored, read_json(path))


@pytest.mark.parametrize(("name", "state_name"), STATE_DIRECTORIES)
def test_every_served_model_field_is_preserved(name, state_name, tmp_path):
    def read_files(directory):
        graphs = {path.name: path.read_bytes() for path in directory.glob("graph-*.v1")}
        return graphs | {"model.v1": parse_container((directory / "model.v1").read_bytes())}

    served_directory = extract_fixture(name, tmp_path) / state_name / "served"
    internals.rewrite_served_model(served_directory, tmp_path / "output")
    assert_preserved(read_files(served_directory), read_files(tmp_path / "output"))


def test_predictor_gives_released_outputs(plain):
    expected = read_json(plain / "expected/predictions.json")
    predictor = covey.Predictor(plain / "alpha.bundle")
    predictions = [
        {"label": prediction.label, "output": prediction.output, "confidence": prediction.confidence}
        for prediction in predictor.predict_file(plain / "samples.csv")
    ]
    assert predictor.version == expected["version"]
    assert_predictions_equal(predictions, expected["predictions"])


def test_predict_command_gives_released_outputs(plain):
    expected = read_json(plain / "expected/predictions.json")
    result = run_command(
        "predict", plain / "alpha.bundle", "--data", plain / "samples.csv", "--json", program="covey-agent"
    )
    assert result.returncode == 0, result.stderr
    document = json.loads(result.stdout)
    assert_predictions_equal(document["predictions"], expected.pop("predictions"))
    assert_preserved(expected, document)
