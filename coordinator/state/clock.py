"""The run's clock, which the checkpoint, the fleet, the event log and the method's parts all read."""

from pydantic import Field

from fleet_protocol.data_model import DataModel


class RunClock(DataModel):
    elapsed_s: float | None = Field(default=None, alias="seconds")
    """The time since the first job, excluding downtime and pauses. It is `None` before the first job."""
    elapsed_rounds: float = Field(default=0.0, alias="rounds")
    """A round is as many updates as there are devices online."""

    @property
    def now_s(self) -> float:
        """The value of `elapsed_s`, or 0 before the first job."""
        return self.elapsed_s or 0.0
