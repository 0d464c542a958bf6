"""Tests scheduled data changes in a fleet of containers."""

import pytest

import covey
from covey.emulation import write_fleet
from fleet_protocol.errors import CoveyError
from tests.support.processes import needs_mosquitto


@needs_mosquitto
@pytest.mark.full
def test_agents_in_containers_detect_data_changes(digits, engine):
    groups = [{"changes_at": [1]}, {"changes_at_steps": [50]}, {}]
    settings = {"fleet.group": groups, "fleet.devices": 3, "fleet.change": "permute", "fleet.step_seconds": 0.01}
    summary = covey.emulate(digits, engine="compose", overrides=settings | {"stop.accuracy": None, "stop.seconds": 8})
    assert [device.stock.era if device.stock else 0 for device in summary.devices] == [1, 1, 0]


@pytest.mark.parametrize("output_format", ["compose", "kubernetes"])
def test_generated_files_reject_data_changes(digits, output_format):
    with pytest.raises(CoveyError, match=r"cannot apply .*changes_at"):
        write_fleet(digits, engine=output_format, overrides={"fleet.changes_at": [5]})
