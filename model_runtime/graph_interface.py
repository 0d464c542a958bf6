"""Defines the metadata, input names and output names of an exported graph, and builds its inputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import numpy as np
from pydantic import ConfigDict, Field

from fleet_protocol.data_model import DataModel
from fleet_protocol.errors import CoveyError
from model_runtime.data import DataError
from model_runtime.spec import ModelSpec, Vector

HEADER_METADATA_KEY = "covey"
SEED_METADATA_KEY = "covey-seed"
"""The metadata key of the seed that initialised the graph's constants. It is absent for seed 0."""
FROZEN_METADATA_KEY = "covey-frozen"
_OUT_OF_MEMORY_MESSAGES = ("bad_alloc", "Failed to allocate memory", "can't allocate memory", "out of memory")
Distribution = Literal["uniform", "normal"]


class RandomInputSpec(DataModel):
    """A flat graph input of random numbers, such as those of one dropout mask."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    distribution: Distribution
    length_coefficients: tuple[int, ...] = Field(alias="length")
    """The coefficients of a polynomial in the batch size, constant first."""


class GraphHeader(DataModel):
    """The description of a training graph, stored as JSON in its metadata under `HEADER_METADATA_KEY`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    spec: ModelSpec
    random_inputs: tuple[RandomInputSpec, ...] = Field(default=(), alias="noise")


class FrozenLayerMetadata(DataModel):
    """The effect of `[model] weights` and `freeze` on the module, for a device that builds the module itself.

    It is stored as JSON under `FROZEN_METADATA_KEY`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    layers: tuple[str, ...] = ()
    """The names of the layers that stay in eval mode."""
    tensors: dict[str, tuple[str, str]] = {}
    """For each frozen tensor that was loaded from a weights file, the name and dtype of its initializer."""


def get_weight_input_name(tensor_name: str) -> str:
    return f"weights/{tensor_name}"


def build_weight_feed(spec: ModelSpec, weights: Vector) -> dict[str, Vector]:
    """Return a view of `weights` for each tensor, by the name of its graph input."""
    return {get_weight_input_name(name): view for name, view in spec.get_tensor_views(weights).items()}


def get_result_output_name(tensor_name: str) -> str:
    """Return the name of the output with a trainable tensor's gradient, or with a statistic's new value."""
    return f"results/{tensor_name}"


def sample_random_values(distribution: Distribution, count: int, rng: np.random.Generator) -> Vector:
    if distribution == "uniform":
        return rng.random(count, dtype=np.float32)
    return rng.standard_normal(count, dtype=np.float32)


def sample_random_inputs(
    random_inputs: Sequence[RandomInputSpec], batch_size: int, rng: np.random.Generator
) -> dict[str, Vector]:
    feed = {}
    for spec in random_inputs:
        count = sum(factor * batch_size**power for power, factor in enumerate(spec.length_coefficients))
        feed[spec.name] = sample_random_values(spec.distribution, count, rng)
    return feed


@contextmanager
def wrap_runtime_errors(source: str) -> Iterator[None]:
    """Convert a backend's exception to `MemoryError`, or to a `DataError` that names `source`.

    A verified graph fails only on data that validation cannot check, such as an index that the model computes.
    """
    try:
        yield
    except CoveyError:
        raise
    except Exception as error:  # onnxruntime's exceptions have no more specific base class.
        if isinstance(error, MemoryError) or any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES):
            raise MemoryError(str(error)) from error
        raise DataError(
            f"{source} does not fit the model ({error}).", hint="Check the data's shapes and ranges."
        ) from error
