"""Tests that aggregation keeps the power-iteration vectors of spectral norm at norm 1."""

from dataclasses import replace

import numpy as np
import pytest

from coordinator.core.aggregation.aggregator import Aggregator
from coordinator.core.aggregation.spectral_norm import normalize_singular_vectors
from coordinator.methods.optimisers import ExponentialMovingAverage
from coordinator.methods.recipe import ClientUpdate
from coordinator.methods.registry import FedAvg
from coordinator.state.checkpoint import CANDIDATE_KEY, WEIGHTS_KEY, Checkpoint
from coordinator.state.fleet import Device, Fleet
from model_runtime.spec import TensorSpec
from tests.support.quadratic_model import make_quadratic_spec


@pytest.mark.parametrize("function", ["nn.utils.parametrizations.spectral_norm", "nn.utils.spectral_norm"])
def test_published_and_served_vectors_have_unit_norm(function, export):
    model = export(f"build = lambda: nn.Sequential(nn.Flatten(), {function}(nn.Linear(64, 10)))")
    spec = model.spec
    fleet = Fleet(Device(name=str(index), sample_count=1, is_online=True) for index in range(2))
    checkpoint = Checkpoint.from_initial_weights("0" * 12, model.initial_weights)
    recipe = replace(FedAvg().recipe(), serve=ExponentialMovingAverage())
    aggregator = Aggregator(recipe, spec, fleet, checkpoint, batch_size=32, seed=0)
    delta = np.full(spec.trainable_size, 0.01, np.float32)
    for index in range(8):
        # Each update has unit vectors that are orthogonal to those of the others.
        statistics = np.concatenate([np.eye(tensor.size, dtype=np.float32)[index] for tensor in spec.statistics])
        aggregator.add_update(ClientUpdate(str(index % 2), aggregator.run.version, 0, 1, 1, 1, 0.0, delta), statistics)
        if index % 2:
            aggregator.step_if_ready()

    assert aggregator.run.version == 4
    for key in (WEIGHTS_KEY, CANDIDATE_KEY):
        views = spec.get_tensor_views(aggregator.get_checkpoint_arrays()[key])
        assert [np.linalg.norm(views[tensor.name]) for tensor in spec.statistics] == pytest.approx([1, 1])


def test_other_statistics_named_u_and_v_are_unchanged():
    spec = make_quadratic_spec(statistics=tuple(TensorSpec(name=name, shape=(2,)) for name in ("wind_u", "wind_v")))
    weights = np.full(spec.size, 3, np.float32)
    assert normalize_singular_vectors(spec, weights).tolist() == [3] * spec.size
