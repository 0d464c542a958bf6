"""The `[split]` section of `covey.toml`, which partitions one data set among emulated devices."""

import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from coordinator.config_section import ConfigSection

SplitKind = Literal["iid", "dirichlet", "shards", "classes", "mix", "dominant", "quantity", "natural"]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]

# `alpha` is omitted because projects set it in `covey.toml`, and overriding `kind` must not require removing it too.
_REQUIRED_KIND_BY_OPTION = {
    "shards_per_device": "shards",
    "classes_per_device": "classes",
    "mix": "mix",
    "dominant_share": "dominant",
    "column": "natural",
}
_PREREQUISITE_BY_OPTION = {"groups": "concept_shift", "shared_per_device": "shared", "warm_up_epochs": "shared"}
_ROTATION_COUNT = 4


class SplitSettings(ConfigSection):
    kind: SplitKind | None = None
    """The default is `dirichlet` if the targets are class labels, and `iid` otherwise."""
    alpha: Annotated[float, Field(gt=0, le=1e12)] = 0.3
    shards_per_device: PositiveInt = 2
    classes_per_device: PositiveInt = 2
    mix: tuple[tuple[PositiveFraction, PositiveInt], ...] | None = None
    """Each pair is a fraction of the devices and the number of classes that each of those devices holds."""
    dominant_share: PositiveFraction = 0.8
    column: str | int | None = None
    """The name of an additional array in the `.npz`, or the index of a column of `x`."""
    samples_per_device: Annotated[int, Field(gt=0, le=10_000_000)] | None = None
    """If this is set, several devices may hold the same sample."""

    noise: Annotated[float, Field(ge=0, le=1e30)] = 0
    """The standard deviation of the last device's input noise, in the units of `x`."""
    concept_shift: Literal["rotation", "labels"] | None = None
    groups: Annotated[int, Field(ge=2)] = 2

    shared: Annotated[float, Field(ge=0, le=1)] = 0
    """The size of the shared set, as a fraction of the devices' combined local data."""
    shared_per_device: Annotated[float, Field(ge=0, le=1)] = 0.5
    warm_up_epochs: NonNegativeInt = 0

    def is_non_default(self, option: str) -> bool:
        """Return whether `option` differs from its default.

        Values are compared instead of `model_fields_set`, because stored settings include every default.
        """
        return bool(getattr(self, option) != type(self).model_fields[option].default)

    @model_validator(mode="after")
    def _validate_combination(self) -> SplitSettings:
        for option, kind in _REQUIRED_KIND_BY_OPTION.items():
            if self.is_non_default(option) and self.kind != kind:
                raise ValueError(f'{option} has an effect only with kind = "{kind}". Set that, or remove {option}')
        for option, prerequisite in _PREREQUISITE_BY_OPTION.items():
            if self.is_non_default(option) and not self.is_non_default(prerequisite):
                raise ValueError(f"{option} has no effect without {prerequisite}. Set that, or remove {option}")
        if self.kind == "natural" and self.samples_per_device:
            raise ValueError("a natural split takes its sizes from the data. Remove samples_per_device")
        if self.kind == "natural" and self.column is None:
            raise ValueError("a natural split needs column: the name of an array in the .npz, or a column number of x")
        if self.kind == "mix" and not self.mix:
            raise ValueError("a mix needs pairs of a share of devices and their classes, as mix = [[0.5, 1], [0.5, 3]]")
        total = sum(share for share, _ in self.mix or ())
        if self.mix and not math.isclose(total, 1, abs_tol=1e-6):
            raise ValueError(f"the shares of mix add up to {total:g}. Make them add up to 1")
        if self.concept_shift == "rotation" and self.groups > _ROTATION_COUNT:
            raise ValueError(
                f"groups is {self.groups}, but an image has only {_ROTATION_COUNT} rotations. Lower groups"
            )
        return self
