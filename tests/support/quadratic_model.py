"""A model with a quadratic loss, whose results can be derived by hand. It needs no coordinator."""

import numpy as np

from fleet_protocol.transfer import Blob
from model_runtime.data import Samples
from model_runtime.spec import DataSpec, ModelSpec, TensorSpec

FAKE_GRAPH = Blob.from_bytes(b"a graph" * 300)


def make_quadratic_spec(weight_count=1, statistics=()):
    data_spec = DataSpec(input_shape=(), input_type="float32", target_shape=(), target_type="float32")
    return ModelSpec(data=data_spec, trainable=(TensorSpec(name="w", shape=(weight_count,)),), statistics=statistics)


class QuadraticTrainer:
    """A trainer for the loss (w - y)^2 / 2, so a device's optimum is the mean of its targets."""

    def __init__(self, spec):
        self.spec = spec
        self.weights = np.zeros(spec.size, np.float32)
        self.gradient = np.zeros(spec.trainable_size, np.float32)

    def compute_gradient(self, x, y, rng):
        self.gradient[:] = self.weights[: len(self.gradient)] - y.mean()
        return float(self.gradient[0] ** 2 / 2)


def make_samples_with_optimum(optimum, sample_count=1):
    return Samples(np.zeros(sample_count), np.full(sample_count, optimum, float))
