"""Each preset, with one slot replaced by a custom part, either trains or is rejected before the first job.

A slot is a field of `Recipe`, and a part is the function or object in that field.
"""

import numpy as np
import pytest

from coordinator.config.settings import Settings
from coordinator.methods.custom_parts import CUSTOMIZABLE_SLOTS
from coordinator.methods.registry import GLOBAL_MODEL_PRESETS, PRESETS
from fleet_protocol.errors import CoveyError
from tests.coordinator.methods.digits_fleet import DigitsFleet
from tests.support.method_harness import create_quadratic_fleet

PARTS_SOURCE = """
def select(run): return list(run.fleet.idle.values())
def select_one(run): return [] if run.fleet.training else list(run.fleet.idle.values())[:1]
def steps(device, run): return 2
def schedule(run): return 0.5
def local(plan, device, run): return plan
def attach(device, run): return {}
def admit(update, run): return None
def weigh(update, run): return 0.3
def ready(run): return True
def optimise(direction, run): return run.weights + direction
def refine(weights, run): return weights
def serve(served, weights, run): return weights

class combine:
    def fold(self, update, weight, run): run.memory["sum"] = run.memory.get("sum", 0) + weight * update.delta
    def divisor(self, buffer): return sum(entry.weight for entry in buffer)
    def direction(self, run): return run.memory.pop("sum") / (self.divisor(run.buffer) or 1)
"""
PART_SLOTS = {slot: slot for slot in CUSTOMIZABLE_SLOTS} | {"select_one": "select"}
VERSION_COUNT = 3


@pytest.mark.parametrize("part", PART_SLOTS)
@pytest.mark.parametrize("preset", PRESETS)
def test_custom_part_trains_or_is_rejected_at_start(preset, part, request):
    slot = PART_SLOTS[part]
    method = {"name": preset, slot: f"parts.{part}", "sources": {"parts.py": PARTS_SOURCE}}
    try:
        Settings.model_validate({"method": method}).build_recipe()
    except CoveyError as error:
        assert slot in str(error)
        return
    stop = {"versions": VERSION_COUNT}
    if preset in GLOBAL_MODEL_PRESETS:
        fleet = create_quadratic_fleet(
            method, [(1, 1), (1, 1.3), (1, 3)], step_count=None, settings_overrides={"stop": stop}
        )
    else:
        task = request.getfixturevalue("task")
        fleet = DigitsFleet(task, method, [task.get_shard(index, 40) for index in range(3)], stop=stop)
    assert fleet.run(duration_s=300).core.state.stop_reason == "versions"
    assert not [device.last_error for device in fleet.core.fleet.devices.values() if device.consecutive_failure_count]
    if not fleet.settings.build_recipe().own_models:
        assert not np.array_equal(fleet.weights, fleet.model.initial_weights)


def test_late_update_is_applied_when_custom_select_starts_no_job():
    source = "def select(run): return [] if run.buffer or run.fleet.training else list(run.fleet.idle.values())"
    method = {"name": "default", "select": "parts.select", "sources": {"parts.py": source}}
    fleet = create_quadratic_fleet(method, [(1, 1), (1, 9)], settings_overrides={"stop": {"versions": 6}})
    assert fleet.run(duration_s=300).core.state.stop_reason == "versions"
