"""Defines the two files that `covey emulate` and the coordinator's container exchange."""

from pathlib import Path

from pydantic import Field

from coordinator.config.fleet_settings import DeviceConditions
from coordinator.config.settings import Settings
from coordinator.state.summary import RunSummary
from covey.fleet.cast import Cast, EmulatedDevice, FileDeviceData
from fleet_protocol.data_model import DataModel

PLAN_FILE = "plan.json"
REPORT_FILE = "report.json"


class ContainerDeviceSpec(DataModel):
    """Describes an emulated device, without its data."""

    name: str
    sample_count: int = Field(alias="samples")
    conditions: DeviceConditions
    slowdown: float
    relay_port: int | None
    """The port of the relay that emulates the device's link, or None if it connects directly to the broker."""


class ContainerRunPlan(DataModel):
    """The content of `PLAN_FILE`, which tells the coordinator's container which run to serve."""

    settings: Settings
    run_number: int = Field(alias="run")
    devices: list[ContainerDeviceSpec] = Field(alias="parts")
    is_supervised: bool = Field(alias="driven")
    """Whether `covey emulate` starts and kills the agents. If not, a stopped device is only disconnected."""

    def build_fleet(self) -> Cast:
        """Return a fleet without data, which is sufficient to generate the timeline."""
        devices = [
            EmulatedDevice(spec.name, FileDeviceData(Path(), spec.sample_count), spec.conditions, spec.slowdown)
            for spec in self.devices
        ]
        return Cast(devices, self.settings, Path())


class ForwardedLogLine(DataModel):
    sequence_number: int = Field(alias="number")
    level: int
    text: str


class ContainerStatusReport(DataModel):
    """Reports progress to the host, which cannot read the SQLite store if the engine runs in a virtual machine."""

    summary: RunSummary | None = None
    log_lines: list[ForwardedLogLine] = Field(default=[], alias="lines")
    error: str | None = None
