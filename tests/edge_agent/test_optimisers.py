"""Tests the local optimisers and the batch generator."""

import numpy as np
import pytest
import torch

from edge_agent.training.optimisers import create_optimiser_step
from edge_agent.training.procedures import generate_shuffled_batches
from fleet_protocol.plans import TrainingPlan


def make_plan(**options):
    return TrainingPlan(steps=1, batch_size=1, learning_rate=0.1, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": 0.9},
        {"momentum": 0.5, "weight_decay": 0.1, "proximal": 0.3},
        {"optimiser": "adam"},
        {"optimiser": "adam", "weight_decay": 0.1, "proximal": 0.3},
    ],
)
def test_optimiser_matches_torch(options, monkeypatch):
    monkeypatch.setattr("edge_agent.training.optimisers._BLOCK_SIZE", 16)  # Three full blocks and a partial one.
    rng = np.random.default_rng(0)
    plan = make_plan(**options)
    weights = rng.normal(size=50).astype(np.float32)
    proximal_centre = torch.tensor(weights)
    reference = torch.tensor(weights, requires_grad=True)
    if plan.optimiser == "adam":
        optimiser = torch.optim.Adam([reference], lr=0.1, weight_decay=plan.weight_decay)
    else:
        optimiser = torch.optim.SGD([reference], lr=0.1, momentum=plan.momentum, weight_decay=plan.weight_decay)
    step = create_optimiser_step(plan, weights, weights)
    for gradient in rng.normal(size=(20, 50)).astype(np.float32):
        optimiser.zero_grad()
        (
            reference @ torch.tensor(gradient) + plan.proximal / 2 * (reference - proximal_centre).square().sum()
        ).backward()
        optimiser.step()
        step(gradient)
    np.testing.assert_allclose(weights, reference.detach(), atol=1e-5)


def test_proximal_centre_stays_at_initial_weights():
    weights = np.zeros(1, np.float32)
    step = create_optimiser_step(make_plan(proximal=1), weights, weights)
    for _ in range(2):
        step(weights - 1)
    assert weights == pytest.approx([0.18])  # 0.1 + 0.1 * (0.9 - 0.1); a centre that moved would give 0.19


@pytest.mark.parametrize(("count", "sizes"), [(70, [32, 32, 6]), (5, [5]), (64, [32, 32])])
def test_epoch_contains_each_sample_once(count, sizes):
    batches = generate_shuffled_batches(count, 32, np.random.default_rng(0))
    for _ in range(2):
        epoch = [next(batches) for _ in sizes]
        assert [len(batch) for batch in epoch] == sizes
        assert sorted(np.concatenate(epoch)) == list(range(count))
