"""Tests that a model is rejected if its output for a sample in eval mode depends on the rest of the batch."""

import pytest

from model_runtime.errors import ModelError

CUSTOM_LAYER = """
class Custom(nn.Module):
    def forward(self, x):
        return {expression}
build = lambda: nn.Sequential(Custom(), nn.Flatten(), nn.Linear(64, 10))
"""
MESSAGE = "makes the output for one sample depend on the rest of its batch"


@pytest.mark.parametrize(
    ("layers", "name"),
    [
        ("nn.Flatten(), nn.BatchNorm1d(64, track_running_stats=False), nn.ReLU()", r"'layers.1' \(BatchNorm1d\)"),
        ("nn.Flatten(), nn.Linear(64, 8), nn.Softmax(0)", r"'layers.2' \(Softmax\)"),
        ("nn.Flatten(1, 2), nn.TransformerEncoderLayer(8, 2, 8)", r"'layers.1.self_attn' \(MultiheadAttention\)"),
    ],
)
def test_layer_that_mixes_samples_is_named(layers, name, export):
    with pytest.raises(ModelError, match=f"the layer {name} {MESSAGE}"):
        export(f"build = lambda: zoo.build_sequential_model({layers})")


@pytest.mark.parametrize(
    "expression",
    ["x - x.mean()", "x / x.max()", "x.cumsum(0)", "x / len(x)", "x - x.mean(0) + torch.randn_like(x)"],
)
def test_expression_that_mixes_samples_is_rejected(expression, export):
    with pytest.raises(ModelError, match=MESSAGE):
        export(CUSTOM_LAYER.format(expression=expression))


@pytest.mark.parametrize(
    "expression", ["x - x.mean(0) if self.training else x", "x.squeeze()", "x + torch.randn_like(x)"]
)
def test_independent_eval_output_is_accepted(expression, export):
    assert export(CUSTOM_LAYER.format(expression=expression)).spec.data.class_count == 10
