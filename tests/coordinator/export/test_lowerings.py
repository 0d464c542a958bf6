"""Tests that each lowering of a layer to ONNX operators matches torch, whichever one the cost model would select."""

import random
from collections import Counter

import numpy as np
import onnx
import pytest
from torch import nn
from torch.nn import functional as F

from coordinator.export.operators.split_convolution import SplitConvolution
from coordinator.export.operators.tiled_convolution import TiledConvolution
from tests.coordinator.export.test_layers import assert_same_step, make_random_window_layers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def count_operators(graph):
    return Counter(node.op_type for node in onnx.load_from_string(graph).graph.node)


@pytest.mark.parametrize("kind", ["tiled", "split"])
@pytest.mark.parametrize(
    "seeds", [range(10), pytest.param(range(10, 150), marks=pytest.mark.full)], ids=["few", "many"]
)
def test_random_lowering_passes_verification(kind, seeds, export, monkeypatch):
    def estimate_random_cost(lowering, workload):
        return random.Random(repr((seed, lowering._tile_size, lowering._patch_size, lowering._tile_count))).random()

    monkeypatch.setattr(TiledConvolution, "estimate_cost_ns", estimate_random_cost)
    monkeypatch.setattr(SplitConvolution, "estimate_cost_ns", lambda *_: 0 if kind == "split" else 2)
    split_count = 0
    for seed in seeds:
        layers = make_random_window_layers(np.random.default_rng(seed))
        model = export(f"build = lambda: zoo.build_image_model(nn.ZeroPad2d(2), {layers})")
        split_count += count_operators(model.train_graph)["Conv"]
    assert bool(split_count) == (kind == "split")


def test_pooling_reuses_convolution_tiles(export):
    layers = "nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(864, 4)"
    model = export(f"build = lambda: nn.Sequential({layers})", None, input_shape=(1, 28, 28), class_count=4)
    assert count_operators(model.train_graph)["Gather"] == 1  # Only the patches are gathered.


def build_two_norm_model():
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()),
        *(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(256, 10)),
    )


def test_fused_scale_and_shift_matches_torch(export, digits):
    model = export("from tests.coordinator.export.test_lowerings import build_two_norm_model as build")
    # There is one node for each normalisation layer, and one for the gradient of the first.
    assert count_operators(model.train_graph)["BatchNormalization"] == 3
    for size in (1, 33):
        assert_same_step(model, build_two_norm_model, F.cross_entropy, *digits.get_batch(slice(size), model.spec.data))
