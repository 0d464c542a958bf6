"""Defines the data configuration that a run sends to each device, and applies it to the device's samples."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import ConfigDict, Field, ValidationError

from fleet_protocol.data_model import DataModel
from fleet_protocol.messages import FeatureMoments
from model_runtime.data import DataError, Samples
from model_runtime.layout import Layout
from model_runtime.scaling import FeatureScaling, FeatureStatistics
from model_runtime.spec import DataSpec

_CHUNK_VALUE_COUNT = 2**20


class DataConfig(DataModel):
    """A run's data settings. A run that uses only the defaults does not send them."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    data_spec: DataSpec | None = Field(default=None, alias="data")
    layout: Layout = Layout()
    held_out_fraction: Annotated[float, Field(ge=0, lt=1)] = Field(default=0.0, alias="held_out")
    standardise: bool = False
    scaling: FeatureScaling | None = None
    disclosures: tuple[str, ...] = ()
    """The `--share` names that the run requires. A device accepts no jobs unless it allows all of them."""

    @property
    def needs_feature_moments(self) -> bool:
        return self.standardise and self.scaling is None

    def to_bytes(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> "DataConfig":
        try:
            return cls.model_validate_json(content or b"{}")
        except ValidationError:
            raise DataError(
                "This agent does not support the run's data configuration.", hint="Upgrade the agent."
            ) from None


@dataclass(frozen=True)
class TrainValidationSplit:
    training: Samples
    held_out: Samples | None
    unlabelled_count: int = 0
    """The number of samples that were excluded from both parts because all their labels are ignored."""

    @classmethod
    def from_samples(cls, samples: Samples, data_config: DataConfig) -> "TrainValidationSplit":
        samples = samples.apply_scaling(data_config.scaling) if data_config.scaling else samples
        training, held_out = samples.split_held_out(data_config.held_out_fraction)
        if data_config.data_spec is None:
            return cls(training, held_out)
        # The split comes first, so that labelling a sample later moves no other sample between the parts.
        labelled_training = training.drop_unlabelled(data_config.data_spec)
        labelled_held_out = held_out and held_out.drop_unlabelled(data_config.data_spec)
        unlabelled_count = len(training) - len(labelled_training) + len(held_out or ()) - len(labelled_held_out or ())
        return cls(labelled_training, labelled_held_out or None, unlabelled_count)


def compute_feature_statistics(samples: Samples, data_spec: DataSpec) -> FeatureStatistics:
    chunk_row_count = max(1, _CHUNK_VALUE_COUNT // int(np.prod(data_spec.input_shape)))
    starts = range(0, len(samples), chunk_row_count)
    return FeatureStatistics.from_parts(
        FeatureStatistics.from_batch(samples.get_batch(slice(start, start + chunk_row_count), data_spec)[0])
        for start in starts
    )


def encode_feature_moments(statistics: FeatureStatistics) -> FeatureMoments:
    with np.errstate(over="ignore"):
        values = np.concatenate([statistics.mean, np.sqrt(statistics.variance)]).astype("<f4")
    return FeatureMoments(sample_count=statistics.sample_count, values=values.tobytes())


def decode_feature_moments(moments: FeatureMoments, data_spec: DataSpec) -> FeatureStatistics | None:
    """Return `None` if `moments` is empty, is not finite, or has the wrong length for `data_spec`."""
    if not moments.sample_count or len(moments.values) != 8 * data_spec.feature_count:
        return None
    values = np.frombuffer(moments.values, "<f4")
    if not np.isfinite(values).all():
        return None
    mean, std = values.astype(np.float64).reshape(2, -1)
    return FeatureStatistics(moments.sample_count, mean, np.square(std))
