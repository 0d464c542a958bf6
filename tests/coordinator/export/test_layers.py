"""Compares each model of the zoo with torch, at batch sizes that the export neither traced nor verified."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.nn import functional as F

from model_runtime.torch_backend.determinism import SeededRandomMode
from tests.coordinator.export import zoo
from tests.coordinator.export.torch_reference import build_reference_module, create_graph_trainer, to_tensor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# For a batch of one sample, torch raises an exception or returns NaN.
MODELS_REQUIRING_TWO_SAMPLES = {"batch norm 1d", "residual", "written-out norms"}


def generate_batches(digits, spec, sizes):
    rng = np.random.default_rng(1)
    for size in sizes:
        x, y = digits.get_batch(rng.choice(len(digits), size), spec)
        yield x, y
        yield rng.uniform(0, 16, x.shape).astype(x.dtype), y


def assert_same_step(model, build, loss, x, y):
    trainer = create_graph_trainer(model)
    module = build_reference_module(build, model, model.initial_weights)
    with SeededRandomMode():
        expected = loss(module(to_tensor(x)), to_tensor(y))
        expected.backward()

    assert trainer.compute_gradient(x, y, np.random.default_rng(0)) == pytest.approx(
        expected.item(), rel=1e-4, abs=1e-6
    )
    gradients = {
        name: parameter.grad.numpy().ravel()
        for name, parameter in module.named_parameters()
        if parameter.grad is not None
    }
    assert [tensor.name for tensor in model.spec.trainable] == list(gradients)
    flat_gradient = np.concatenate(list(gradients.values()))
    np.testing.assert_allclose(trainer.gradient, flat_gradient, rtol=1e-3, atol=5e-5 * np.abs(flat_gradient).max())
    views = model.spec.get_tensor_views(trainer.weights)
    for name, buffer in module.named_buffers():
        if name in views:
            np.testing.assert_allclose(views[name], buffer.numpy(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", zoo.MODELS)
def test_layer_matches_torch(name, export, digits):
    model = export(f"build = zoo.MODELS[{name!r}]")
    for x, y in generate_batches(
        digits, model.spec.data, (2, 19) if name in MODELS_REQUIRING_TWO_SAMPLES else (1, 2, 19)
    ):
        assert_same_step(model, zoo.MODELS[name], F.cross_entropy, x, y)

    onnx_model = model.to_onnx(model.initial_weights)
    onnx.checker.check_model(onnx_model, full_check=True)
    output = onnxruntime.InferenceSession(onnx_model).run(["output"], {"x": x})[0]
    with torch.no_grad():
        expected = build_reference_module(zoo.MODELS[name], model, model.initial_weights).eval()(to_tensor(x)).numpy()
    assert output.shape == expected.shape
    if name != "sampling in eval mode":
        np.testing.assert_allclose(output, expected, rtol=1e-3, atol=1e-5 * max(1, np.abs(expected).max()))


def test_analytically_zero_gradient_passes_verification_on_synthetic_data(export):
    model = export("build = zoo.MODELS['view after batch norm']", None, input_shape=(1, 8, 8), class_count=10)
    assert "first.bias" in [tensor.name for tensor in model.spec.trainable]


@pytest.mark.parametrize("name", zoo.LOSSES)
def test_custom_loss_matches_torch(name, export, digits):
    model = export(f"build, loss = zoo.MODELS['linear'], zoo.LOSSES[{name!r}]")
    for x, y in generate_batches(digits, model.spec.data, (1, 2, 19)):
        assert_same_step(model, zoo.MODELS["linear"], zoo.LOSSES[name], x, y)


def make_random_window_layers(rng):
    """Return the source of a convolution and a pooling layer of random geometry, for 12x12 images of four channels."""

    def sample_pair(low, high):
        return tuple(rng.integers(low, high + 1, 2).tolist())

    convolution = rng.choice(["Conv2d", "Conv2d", "ConvTranspose2d"])
    pool = rng.choice(["MaxPool2d", "AvgPool2d"])
    stride = sample_pair(1, 3) if rng.random() < 0.5 else (1, 1)
    padding = sample_pair(0, 3) if convolution == "Conv2d" else sample_pair(0, 2)
    return (
        f"nn.{convolution}(4, {rng.choice([4, 8])}, {sample_pair(1, 4)}, {stride}, {padding}, "
        f"dilation={sample_pair(1, 2)}, "
        f"groups={rng.choice([1, 2, 4])}), nn.{rng.choice(['ReLU', 'Identity'])}(), "
        f"nn.{pool}({sample_pair(2, 3)}, {sample_pair(1, 3)}, {sample_pair(0, 1)}, ceil_mode={rng.random() < 0.5})"
    )


@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 300), marks=pytest.mark.full)], ids=["few", "many"]
)
def test_random_window_geometry_passes_verification(seeds, export):
    for seed in seeds:
        layers = make_random_window_layers(np.random.default_rng(seed))
        export(f"build = lambda: zoo.build_image_model(nn.ZeroPad2d(2), {layers})")


@pytest.mark.parametrize("width", [8, pytest.param(64, marks=pytest.mark.full)])
def test_deep_residual_network_passes_verification(width, export):
    model = export(f"build = lambda: zoo.build_resnet18({width})")
    assert len(model.spec.statistics) == 20 * 3


@pytest.mark.full
def test_long_sums_over_large_images_pass_verification(export):
    layers = "nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)"
    model = export(f"build = lambda: nn.Sequential({layers})", None, input_shape=(3, 224, 224), class_count=4)
    assert model.spec.size == 8 * 27 + 8 + 4 * 8 + 4
