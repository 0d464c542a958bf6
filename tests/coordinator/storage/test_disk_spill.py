"""Tests per-device vectors that exceed the memory limit and are read back from the blob store."""

import pytest

from coordinator.state import spillable_vector
from coordinator.state.checkpoint import TABLES_PREFIX
from fleet_protocol.errors import CoveyError
from tests.coordinator.methods.test_contract import UNEQUAL_SPEED_DEVICES, has_converged
from tests.support.method_harness import create_quadratic_fleet

pytestmark = pytest.mark.parametrize("method", ["ca2fl", "scaffold", "scaffold-async"])


def run_spilling_fleet(method, run_directory, monkeypatch):
    monkeypatch.setattr(spillable_vector, "MAX_IN_MEMORY_BYTES", 0)
    return create_quadratic_fleet(method, UNEQUAL_SPEED_DEVICES, run_directory=run_directory).run(duration_s=20)


def test_spilling_does_not_affect_weights(method, tmp_path, monkeypatch):
    expected_weights = create_quadratic_fleet(method, UNEQUAL_SPEED_DEVICES).run(duration_s=20).weights
    fleet = run_spilling_fleet(method, tmp_path, monkeypatch)
    assert {vector.is_spilled for vector in fleet.last_checkpoint.per_device_vectors.values()} == {True}
    assert fleet.weights == expected_weights


def test_corrupt_spilled_vector_stops_run_until_restart(method, tmp_path, monkeypatch):
    fleet = run_spilling_fleet(method, tmp_path, monkeypatch)
    vectors = fleet.last_checkpoint.per_device_vectors
    blob_ref = next(vector.ref for key, vector in vectors.items() if key.startswith(TABLES_PREFIX))
    (tmp_path / f"weights/{blob_ref.digest}.safetensors").write_bytes(bytes(blob_ref.size_bytes))
    with pytest.raises(CoveyError, match=blob_ref.digest):
        fleet.run(duration_s=20)
    fleet.restart_coordinator()
    assert has_converged(fleet)
