"""The `[data]` section of `covey.toml`: the coordinator's data files, and the layout of every device's data."""

from typing import Annotated

from pydantic import Field

from coordinator.config_section import ConfigSection
from model_runtime.layout import Layout


class DataSettings(ConfigSection, Layout):
    test: str | None = None
    train: str = "train.npz"
    public: str | None = None
    held_out: Annotated[float, Field(ge=0, le=0.5)] | None = None
    """The fraction of each device's samples that is reserved for evaluation; see `Settings.held_out_fraction`."""
    standardise: bool = False
    """Whether each input feature is scaled by the mean and standard deviation of the fleet's data."""

    def get_layout(self) -> Layout:
        return self.copy_with()

    def with_layout(self, layout: Layout) -> DataSettings:
        return self.model_copy(update={name: value for name, value in layout if value != getattr(self, name)})
