"""Tests the masking arithmetic, and the requests that a key holder rejects."""

import contextlib
import sqlite3

import numpy as np
import pytest

from coordinator.core.privacy.keyholder_client import KeyholderClient
from covey.keyholder import store as store_module
from covey.keyholder.core import KeyholderCore, compute_mask_sum
from covey.keyholder.store import KeyholderStore
from edge_agent.provisioning.credentials import load_or_create_device_key
from fleet_protocol import keys, masking, secure_random
from fleet_protocol.errors import CoveyError, ProtocolError
from fleet_protocol.masking import MAX_BUFFER_SIZE, MAX_WEIGHT, UnmaskRequest
from fleet_protocol.messages import Envelope, Job, JobId, KeyholderRequest
from fleet_protocol.plans import PrivacyParameters, TrainingPlan
from fleet_protocol.transfer import Blob
from tests.support.file_corruption import ALL_CORRUPTIONS, clear_file, delete_file

PRIVATE_KEYS = {name: keys.generate_private_key() for name in "abcd"}
FINGERPRINTS = {name: keys.compute_fingerprint(keys.derive_public_key(key)) for name, key in PRIVATE_KEYS.items()}
ELEMENT_COUNT = 5


@pytest.fixture
def store(tmp_path):
    with KeyholderStore(tmp_path / "store.db") as store:
        store.approve_devices(FINGERPRINTS)
        yield store


def encapsulate_seed(store, device, key=None, run_id="0" * 12):
    policy = store.load_policy()
    ref = Blob.from_bytes(b"x").ref
    protection = PrivacyParameters(clip_norm=1, keyholder_public_key=policy.key, epoch=policy.epoch)
    plan = TrainingPlan(steps=1, batch_size=1, learning_rate=1, protection=protection)
    job = Job(id=JobId(run_id=run_id, number=1), version=0, graph=ref, weights=ref, plan=plan)
    return masking.encapsulate_seed(device, key or PRIVATE_KEYS[device], job, ELEMENT_COUNT)


def create_seeds(store, devices):
    return [encapsulate_seed(store, device)[0] for device in devices]


def request_mask_sum(store, seeds, weights=None):
    return compute_mask_sum(
        UnmaskRequest(weighted_seeds=tuple(zip(seeds, weights or [8] * len(seeds), strict=True))), store
    )


def test_masks_cancel_modulo_2_to_the_32():
    masks = np.array([4_000_000_000, 123_456_789], np.uint32)
    masked = masking.encode_fixed_point(np.array([0.5, -1.25], np.float32), max_magnitude=2, level_count=2**17) + masks
    assert masked.tolist() == [4_000_032_768, 123_374_869]
    total = masked[:1] + masked[1:] - masks[:1] - masks[1:]
    assert total.tolist() == [4_294_918_144]
    assert masking.decode_fixed_point(total, max_magnitude=2, level_count=2**17).tolist() == [-0.75]


def test_largest_weighted_sum_does_not_overflow():
    total_weight = MAX_BUFFER_SIZE * MAX_WEIGHT
    encoded = masking.encode_fixed_point(np.array([1e30, -1e30], np.float32), max_magnitude=3)
    decoded = masking.decode_fixed_point(encoded * np.uint32(total_weight), max_magnitude=3)
    assert decoded.tolist() == [3 * total_weight, -3 * total_weight]


def test_mask_sum_unmasks_weighted_sum(store):
    total = np.zeros(ELEMENT_COUNT, np.uint32)
    encapsulated_seeds = []
    for device, value, weight in (("a", 0.5, 8), ("b", -0.25, 4), ("c", 0.125, 2)):
        encapsulated_seed, seed = encapsulate_seed(store, device)
        masked_values = masking.encode_fixed_point(np.full(ELEMENT_COUNT, value, np.float32), 1)
        secure_random.add_mask(masked_values, seed)
        total += np.uint32(weight) * masked_values
        encapsulated_seeds.append(encapsulated_seed)
    assert (
        masking.decode_fixed_point(total - request_mask_sum(store, encapsulated_seeds, [8, 4, 2]), 1).tolist()
        == [4 - 1 + 0.25] * ELEMENT_COUNT
    )


def test_noise_is_gaussian_and_independent_across_seeds():
    from scipy.stats import kstest

    zeros = np.zeros(200_000, np.float32)
    first, second = (secure_random.add_gaussian_noise(zeros, bytes([number]) * 32, 3.0) for number in (1, 2))
    assert kstest(first / 3, "norm").pvalue > 0.001
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.01


def copy_with(encapsulated_seed, **changes):
    return encapsulated_seed.model_copy(update=changes)


UNSAFE_REQUESTS = {
    "has 2 devices": lambda store: (create_seeds(store, "ab"),),
    "names a device twice": lambda store: (create_seeds(store, "abb"),),
    "not approved unknown": lambda store: (
        [*create_seeds(store, "ab"), encapsulate_seed(store, "unknown", keys.generate_private_key())[0]],
    ),
    "not approved c": lambda store: (
        [*create_seeds(store, "ab"), encapsulate_seed(store, "c", keys.generate_private_key())[0]],
    ),
    "not approved d": lambda store: ([*create_seeds(store, "ab"), encapsulate_seed(store, "d", PRIVATE_KEYS["a"])[0]],),
    "not signed": lambda store: ([*create_seeds(store, "ab"), copy_with(*create_seeds(store, "c"), version=1)],),
    "not signed by its key": lambda store: (
        [
            *create_seeds(store, "ab"),
            copy_with(*create_seeds(store, "c"), ephemeral_public_key=store.load_policy().key),
        ],
    ),
    "different runs": lambda store: ([*create_seeds(store, "ab"), encapsulate_seed(store, "c", run_id="1" * 12)[0]],),
    "another key holder": lambda store: (create_seeds(KeyholderStore(), "abc"),),
    "weights are not": lambda store: (create_seeds(store, "abc"), [1, 0, 0]),
    "weights are not all": lambda store: (create_seeds(store, "abc"), [2**16, 2, 2]),
    "weights are not all from": lambda store: (create_seeds(store, "abc"), [8, 8, -8]),
}


@pytest.mark.parametrize("reason", UNSAFE_REQUESTS)
def test_unsafe_request_is_rejected_before_and_after_restart(reason, store, tmp_path):
    arguments = UNSAFE_REQUESTS[reason](store)
    with KeyholderStore(tmp_path / "store.db") as restarted:
        for open_store in (store, restarted):
            with pytest.raises(ProtocolError, match=reason):
                request_mask_sum(open_store, *arguments)


def test_seed_is_reusable_only_by_identical_request(store, tmp_path):
    a, b, c, d = create_seeds(store, "abcd")
    mask_sum = request_mask_sum(store, [a, b, c])
    with KeyholderStore(tmp_path / "store.db") as restarted:
        for open_store in (store, restarted):
            for arguments in (([d, a, b, c],), ([d, a, *create_seeds(store, "b")],), ([a, b, c], [8, 8, 7])):
                with pytest.raises(ProtocolError, match="used in another sum"):
                    request_mask_sum(open_store, *arguments)
            assert (request_mask_sum(open_store, [a, b, c]) == mask_sum).all()
        # The rejected requests did not consume the seed of device d.
        assert request_mask_sum(restarted, [d, *create_seeds(store, "ab")]).any()


def test_configured_minimum_is_enforced(store):
    store.set_min_device_count(4)
    with pytest.raises(ProtocolError, match="minimum is 4"):
        request_mask_sum(store, create_seeds(store, "abc"))


def test_withdrawn_device_is_rejected(store):
    store.withdraw_approval("d")
    with pytest.raises(ProtocolError, match="not approved d"):
        request_mask_sum(store, create_seeds(store, "abcd"))


def test_fingerprint_cannot_be_approved_under_two_names(store):
    with pytest.raises(CoveyError, match="already approved for a"):
        store.approve_devices({"d": FINGERPRINTS["a"]})


def test_used_seed_is_recorded_until_its_epoch_expires(store, tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "MAX_SEEDS_PER_EPOCH", 6)
    first_seeds = create_seeds(store, "abc")
    request_mask_sum(store, first_seeds)
    for _ in range(10):
        request_mask_sum(store, create_seeds(store, "abc"))
        with pytest.raises(ProtocolError, match=r"used in another sum|has expired"):
            request_mask_sum(store, first_seeds, [8, 8, 7])
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as database:
        assert database.execute("SELECT count(*) FROM seeds").fetchone()[0] == 6 + 3


@pytest.mark.parametrize("corrupt_file", ALL_CORRUPTIONS)
def test_corrupt_store_is_rejected_and_new_store_has_new_key(corrupt_file, store, tmp_path):
    used_seeds = create_seeds(store, "abc")
    request_mask_sum(store, used_seeds)
    path = tmp_path / "store.db"
    assert path.stat().st_mode & 0o777 == 0o600
    corrupt_file(path)
    if corrupt_file not in (delete_file, clear_file):
        with pytest.raises(CoveyError, match="cannot use"):
            KeyholderStore(path)
        path.unlink()
    with KeyholderStore(path) as new_store, pytest.raises(ProtocolError, match="another key holder"):
        new_store.approve_devices(FINGERPRINTS)
        request_mask_sum(new_store, used_seeds, [8, 8, 7])


@pytest.mark.parametrize("corrupt_file", ALL_CORRUPTIONS)
def test_corrupt_device_key_is_regenerated_and_needs_approval(corrupt_file, store, tmp_path):
    def approve_key(key):
        store.approve_devices({"a": keys.compute_fingerprint(keys.derive_public_key(key))})

    old_key = load_or_create_device_key(tmp_path)
    approve_key(old_key)
    corrupt_file(tmp_path / "own-key.v1")
    new_key = load_or_create_device_key(tmp_path)
    assert old_key != new_key == load_or_create_device_key(tmp_path)
    buffer = [encapsulate_seed(store, "a", new_key)[0], *create_seeds(store, "bc")]
    with pytest.raises(ProtocolError, match="approved"):
        request_mask_sum(store, buffer)
    approve_key(new_key)
    assert len(request_mask_sum(store, buffer)) == ELEMENT_COUNT


def test_late_response_does_not_make_client_request_stale_policy(store):
    core = KeyholderCore(store)
    client = KeyholderClient(ELEMENT_COUNT, 0)
    policy_request = Envelope(messages=(KeyholderRequest(),))

    def exchange_frames(now):
        sends = client.drain_actions(now)
        for response in [response for send in sends for response in core.handle_frame(send.frame, now)]:
            client.handle_frame(response, now)
        return [send.frame for send in sends]

    (late_response,) = core.handle_frame(policy_request, 0)
    store.withdraw_approval("d")
    exchange_frames(0)
    exchange_frames(1)
    client.handle_frame(late_response, 1)
    exchange_frames(2)
    assert exchange_frames(100) == [policy_request]
    assert client.unmask_policy == store.load_policy()
