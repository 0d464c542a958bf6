"""Tests of exporting a model that was trained on standardised features for use on raw features."""

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from torch import nn

from model_runtime.data import Samples
from model_runtime.errors import ModelError
from model_runtime.layout import Layout
from model_runtime.scaling import FeatureStatistics
from tests.coordinator.export.torch_reference import to_tensor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

_SCALE_AND_OFFSET = np.array([[1, 0], [50, 1000], [0.01, -0.3], [7, 20]], np.float32)
WINDOWS = Samples(
    (np.random.default_rng(0).normal(size=(40, 4, 6)) * _SCALE_AND_OFFSET[:, :1] + _SCALE_AND_OFFSET[:, 1:]).astype(
        np.float32
    ),
    np.arange(40) % 3,
)
SCALING = FeatureStatistics.from_batch(WINDOWS.x).to_scaling()
LAMBDA_LAYER_SOURCE = """
class Lambda(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer
    def forward(self, x):
        return self.function(x, self.layer)
"""
# Layers into whose weights the export can fold the feature scaling.
FOLDED = [
    "nn.Flatten(), nn.Linear(24, 5)",
    "nn.Dropout(), nn.Conv1d(4, 6, 3, groups=2)",
    "nn.Conv1d(4, 4, 3, padding=1, padding_mode='replicate')",
    "Lambda(lambda x, layer: layer(x.transpose(1, 2)), nn.Linear(4, 5))",
]
NOT_FOLDED = [
    "nn.Conv1d(4, 4, 3, padding=1)",
    "nn.Conv1d(4, 4, 3, bias=False)",
    "nn.Linear(6, 5)",
    "nn.Hardtanh(-1e4, 1e4), nn.Conv1d(4, 4, 3)",
    "Lambda(lambda x, layer: layer(x) + x, nn.Conv1d(4, 4, 1))",
]


def make_source(layers):
    return f"{LAMBDA_LAYER_SOURCE}build = lambda: nn.Sequential({layers}, nn.Tanh(), nn.Flatten(), nn.LazyLinear(3))"


def load_module(layers, state):
    namespace = {"nn": nn}
    exec(make_source(layers), namespace)
    module = namespace["build"]().eval()
    module.load_state_dict(state)
    return module


@pytest.mark.parametrize("layers", FOLDED + NOT_FOLDED)
def test_exported_files_apply_scaling_to_raw_features(layers, export, caplog):
    model = export(make_source(layers), WINDOWS, standardise=True)
    weights = model.initial_weights
    x = to_tensor(WINDOWS.x)
    expected = model.evaluator.compute_outputs(weights, SCALING.apply(WINDOWS.x))
    onnx_model = model.to_onnx(weights, SCALING)
    onnx.checker.check_model(onnx_model, full_check=True)
    np.testing.assert_allclose(
        onnxruntime.InferenceSession(onnx_model).run(None, {"x": WINDOWS.x})[0], expected, atol=1e-5
    )

    state = safetensors.torch.load(model.to_safetensors(weights, SCALING))
    assert ("standardise.mean" in caplog.text) == (layers in NOT_FOLDED)
    if layers in NOT_FOLDED:
        with pytest.raises(RuntimeError, match=r"Unexpected key.*standardise"):
            load_module(layers, state)
        x = (x - state.pop("standardise.mean")) / state.pop("standardise.deviation")
    with torch.no_grad():
        np.testing.assert_allclose(load_module(layers, state)(x), expected, atol=2e-5)


@pytest.mark.parametrize("layers", [FOLDED[1], NOT_FOLDED[0]])
def test_warm_start_applies_scaling_exactly_once(layers, export, tmp_path):
    first_model = export(make_source(layers), WINDOWS, standardise=True)
    file = tmp_path / "first.safetensors"
    weights = first_model.initial_weights + 0.1
    expected = first_model.evaluator.compute_outputs(weights, SCALING.apply(WINDOWS.x))
    file.write_bytes(first_model.to_safetensors(weights, SCALING))

    second_model = export(make_source(layers), WINDOWS, standardise=True, weights_path=file)
    np.testing.assert_allclose(second_model.initial_weights, weights, atol=1e-5)
    if layers in NOT_FOLDED:
        with pytest.raises(ModelError, match="are for standardised features"):
            export(make_source(layers), WINDOWS, weights_path=file)
    else:
        raw_model = export(make_source(layers), WINDOWS, weights_path=file)
        np.testing.assert_allclose(
            raw_model.evaluator.compute_outputs(raw_model.initial_weights, WINDOWS.x), expected, atol=2e-5
        )


def test_verification_uses_standardised_features(export):
    overflowing_source = make_source("Lambda(lambda x, _: x.exp()), nn.Conv1d(4, 4, 3)")
    with pytest.raises(ModelError, match="NaN or infinite"):
        export(overflowing_source, WINDOWS)
    assert export(overflowing_source, WINDOWS, standardise=True).spec.data.class_count == 3


@pytest.mark.parametrize(
    ("layers", "settings", "message"),
    [
        ("nn.Embedding(5, 2)", {"input_shape": (4,)}, "takes tokens"),
        ("nn.Identity()", {"input_shape": (1025,)}, "up to 1024 features"),
        ("nn.Conv1d(1, 2, 1)", {"layout": Layout(columns=tuple("ab"), label="y")}, "extra axis inside forward"),
    ],
)
def test_inputs_that_cannot_be_standardised_are_rejected(layers, settings, message, export):
    with pytest.raises(ModelError, match=message):
        export(make_source(layers), None, standardise=True, class_count=3, **settings)
