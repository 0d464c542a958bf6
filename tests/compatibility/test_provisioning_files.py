"""The identity, device keys, tokens, bundles, rollout and key holder's store that the released code wrote."""

import json

import pytest
from cryptography import x509

from tests.compatibility import internals
from tests.compatibility.stored_data import assert_preserved, extract_fixture, read_database, read_json
from tests.support.processes import run_json_command

KEYHOLDER_STORE = "keyholder.bundle.state/book.v1"


def test_every_identity_field_is_preserved(plain):
    stored = read_json(plain / "project/.covey/identity.json")
    assert_preserved(stored, json.loads(internals.rewrite_identity(plain / "project/.covey")))


@pytest.mark.parametrize(("device", "is_enrolled"), [("alpha", True), ("tls", True), ("stolen", False)])
def test_device_is_enrolled_unless_revoked(plain, device, is_enrolled):
    private_key = read_json(plain / f"{device}.bundle")["private_key"]
    assert internals.is_enrolled(plain / "project/.covey", device, private_key) == is_enrolled


def test_revoked_certificates_stay_revoked(plain):
    (path,) = plain.glob("project/.covey/revoked/revoked-tls@*.pem")
    expected = {"stolen": [], "revoked-tls": [x509.load_pem_x509_certificate(path.read_bytes()).serial_number]}
    assert internals.read_revoked_serial_numbers(plain / "project/.covey") == expected


def test_issued_certificate_is_found(plain):
    certificate = read_json(plain / "tls.bundle")["broker"]["certificates"]["certificate"]
    expected = x509.load_pem_x509_certificate(certificate.encode()).serial_number
    assert internals.read_certificate_serial_number(plain / "project/.covey", "tls") == expected


@pytest.mark.parametrize("name", ["plain", "records"])
def test_every_token_field_is_preserved(name, tmp_path):
    workspace_directory = extract_fixture(name, tmp_path) / "project/.covey"
    (path,) = workspace_directory.glob("tokens/*.json")
    stored = read_json(path)
    internals.rewrite_token(workspace_directory, stored["id"])
    assert_preserved(stored, read_json(path))


@pytest.mark.parametrize(
    ("name", "bundle"),
    [
        ("plain", "alpha.bundle"),
        ("plain", "tls.bundle"),
        ("plain", "till.bundle"),
        ("private", "keyholder.bundle"),
        ("records", "device.bundle"),
        ("records", "fleet.bundle"),
    ],
)
def test_every_bundle_field_is_preserved(name, bundle, tmp_path):
    path = extract_fixture(name, tmp_path) / bundle
    internals.rewrite_bundle(path, tmp_path / "output.bundle")
    assert_preserved(read_json(path), read_json(tmp_path / "output.bundle"))


def test_every_release_key_field_is_preserved(tmp_path):
    (path,) = extract_fixture("config", tmp_path).glob("covey/release-*.key")
    assert_preserved(read_json(path), json.loads(internals.rewrite_release_key(path)))


def test_new_bundle_has_the_stored_keys_of_the_project(plain, tmp_path):
    run_json_command("enroll", plain / "project", "new", "--allow-upgrades", "-o", tmp_path / "new.bundle")
    stored = read_json(plain / "alpha.bundle")
    del stored["device"]
    del stored["private_key"]
    del stored["broker"]["known_time"]
    assert_preserved(stored, read_json(tmp_path / "new.bundle"))


@pytest.mark.parametrize("file_name", ["upgrade/plan.json", "upgrade-progress.json"])
def test_every_rollout_field_is_preserved(records, file_name, tmp_path):
    internals.rewrite_rollout(records / "project/.covey", tmp_path)
    assert_preserved(read_json(records / "project/.covey" / file_name), read_json(tmp_path / file_name))


def test_stored_release_signature_verifies(records):
    ledger = read_json(records / "agent.state/releases.v1/ledger.json")
    assert internals.is_release_signed(ledger["current"], ledger["release_key"])


def test_keyholder_shows_released_key_and_approvals(private):
    expected = read_json(private / "expected/keyholder.json")["terms"]
    assert_preserved(expected, run_json_command("keyholder", "show", private / "keyholder.bundle"))


def test_keyholder_answers_a_repeated_request_with_the_same_masks(private):
    expected = read_json(private / "expected/keyholder.json")
    assert internals.compute_mask_sum(private / KEYHOLDER_STORE, expected["request"]) == expected["masks"]


def test_repeated_request_leaves_the_keyholder_store_unchanged(private):
    stored = read_database(private / KEYHOLDER_STORE)
    internals.compute_mask_sum(private / KEYHOLDER_STORE, read_json(private / "expected/keyholder.json")["request"])
    assert_preserved(stored, read_database(private / KEYHOLDER_STORE))


def test_keyholder_refuses_stored_seeds_in_another_request(private):
    request = read_json(private / "expected/keyholder.json")["request"]
    request["seals"][0][1] = 2 if request["seals"][0][1] != 2 else 3
    with pytest.raises(internals.ProtocolError, match="seed"):
        internals.compute_mask_sum(private / KEYHOLDER_STORE, request)
