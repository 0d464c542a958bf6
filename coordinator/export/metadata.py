"""Defines what an exported `.onnx` or `.safetensors` file records about the data that it was trained on."""

from collections.abc import Mapping

from pydantic import Field

from coordinator.export.feature_scaling import ScalingFold
from fleet_protocol.data_model import DataModel
from model_runtime.scaling import FeatureScaling

_METADATA_KEY = "covey"
_SCALING_ONLY_KEY = "covey-scaling"
"""This key repeats `scaling` and `folds`. Older files have only this key, and older versions of Covey read no other."""


class ExportMetadata(DataModel):
    class_names: tuple[str, ...] = Field(default=(), alias="classes")
    """The class names in the order of the outputs."""
    column_names: tuple[str, ...] = Field(default=(), alias="columns")
    """The column names in the order of the features."""
    scaling: FeatureScaling | None = None
    """The feature scaling, or `None` if the model was trained on raw features."""
    folds: tuple[ScalingFold, ...] = ()
    """The layers of a `.safetensors` file that `scaling` is folded into."""

    @classmethod
    def from_properties(cls, properties: Mapping[str, str]) -> ExportMetadata | None:
        text = properties.get(_METADATA_KEY) or properties.get(_SCALING_ONLY_KEY)
        return cls.model_validate_json(text) if text else None

    def to_properties(self) -> dict[str, str]:
        properties = {_METADATA_KEY: self.model_dump_json()}
        if self.scaling:
            properties[_SCALING_ONLY_KEY] = self.model_dump_json(include={"scaling", "folds"})
        return properties


def get_class_names(names: tuple[str, ...], class_count: int | None) -> tuple[str, ...]:
    """Return `names`, or the labels 0 to `class_count` - 1 as text if the classes have no names."""
    return names or tuple(map(str, range(class_count or 0)))
