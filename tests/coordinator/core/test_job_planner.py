"""The payloads from which a device derives its personal model."""

import weakref
from dataclasses import replace

import numpy as np

from coordinator.methods.recipe import Tailoring
from coordinator.state.fleet import Device
from fleet_protocol import tensors
from tests.support.memory_fleet import MemoryFleet


def test_group_shares_one_payload_until_its_model_changes():
    group = {"model": np.float32([1])}
    planner = MemoryFleet({}).core._planner
    recipe = replace(planner.recipe, personalise=lambda *_: Tailoring(start=group["model"]))
    planner = replace(planner, recipe=recipe)

    def get_payload(name):
        return planner.plan_personalization(Device(name=name, sample_count=1))[1][0]

    first_payload_ref = weakref.ref(get_payload("a"))
    assert get_payload("b") is first_payload_ref()
    group["model"] = np.float32([2])
    assert first_payload_ref() is None
    assert list(tensors.view_weights(get_payload("a").data)) == [2]
