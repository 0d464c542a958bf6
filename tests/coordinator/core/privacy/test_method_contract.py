"""`private` meets the contract of the other methods, given three or more devices and uncompressed uploads."""

import pytest

from edge_agent.core.state_machine import AgentCore
from fleet_protocol.events import Connected
from model_runtime.spec import TensorSpec
from tests.coordinator.methods import test_contract as contract
from tests.support.private_fleet import PrivateFleet
from tests.support.quadratic_model import make_quadratic_spec, make_samples_with_optimum


@pytest.mark.parametrize("device_count", [3, 5, pytest.param(100, marks=pytest.mark.full)])
def test_method_converges_to_optimum(device_count):
    contract.test_method_converges_to_optimum("private", device_count)


def test_state_survives_restart(tmp_path):
    contract.test_state_survives_restart("private", tmp_path)


def test_method_converges_after_rollback():
    contract.test_method_converges_after_rollback("private")


def test_method_converges_after_reconnection_and_exclusion():
    contract.test_method_converges_after_reconnection_and_exclusion("private")


@pytest.mark.parametrize("masking", [False, True])
def test_method_converges_with_partial_jobs_partial_models_and_patches(masking):
    layers = (TensorSpec(name="first.weight", shape=(2,)), TensorSpec(name="last.weight", shape=(2,)))
    training = {"steps": 10, "learning_rate": 0.02, "deadline_seconds": 1.5}
    fleet = PrivateFleet(
        {"masking": masking},
        contract.UNEQUAL_SPEED_DEVICES,
        settings_overrides={"training": training, "compression": {"download": "patch"}},
        spec=make_quadratic_spec().model_copy(update={"trainable": layers}),
    )
    fleet.agents["d"] = (
        AgentCore("c" * 12, 1, max_weights=2),
        "c" * 12,
        make_samples_with_optimum(contract.OPTIMUM),
        1.1,
    )
    fleet.deliver_to_agent("d", Connected())
    assert contract.has_converged(fleet)
    devices = fleet.core.fleet.devices
    assert devices["c"].early_stop_reason and devices["d"].update_count
