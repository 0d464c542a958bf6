"""Tests that `GraphTrainer` trains an exported graph as torch trains the module."""

import gzip
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fleet_protocol.errors import CoveyError
from model_runtime.data import DataError, Samples
from model_runtime.graph_trainer import GraphTrainer
from tests.coordinator.export import zoo
from tests.coordinator.export.torch_reference import build_reference_module, create_graph_trainer, to_tensor

FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")


@pytest.mark.parametrize("name", ["residual", "batch norm options", "lstm", "frozen"])
def test_epochs_with_short_last_batch_match_torch(name, export, digits):
    model = export(f"build = zoo.MODELS[{name!r}]")
    trainer = create_graph_trainer(model)
    module = build_reference_module(zoo.MODELS[name], model, model.initial_weights)
    optimiser = torch.optim.SGD(module.parameters(), lr=0.05)
    for rows in [slice(0, 32), slice(32, 64), slice(64, 75)] * 3:
        x, y = digits.get_batch(rows, model.spec.data)
        trainer.compute_gradient(x, y, np.random.default_rng(0))
        trainer.gradient *= 0.05
        trainer.weights[: model.spec.trainable_size] -= trainer.gradient
        optimiser.zero_grad()
        F.cross_entropy(module(to_tensor(x)), to_tensor(y)).backward()
        optimiser.step()

    trained = build_reference_module(zoo.MODELS[name], model, trainer.weights)
    torch.testing.assert_close(trained.state_dict(), module.state_dict(), rtol=1e-3, atol=1e-4)


def test_batch_norm_on_one_value_per_channel_uses_eval_mode(export, digits):
    def build():
        return zoo.build_sequential_model(nn.Flatten(), nn.Linear(64, 6), nn.BatchNorm1d(6))

    model = export("build = lambda: zoo.build_sequential_model(nn.Flatten(), nn.Linear(64, 6), nn.BatchNorm1d(6))")
    trainer = create_graph_trainer(model)
    rng = np.random.default_rng(0)
    trainer.compute_gradient(*digits.get_batch(slice(0, 32), model.spec.data), rng)
    previous_weights = trainer.weights.copy()
    x, y = digits.get_batch(slice(40, 41), model.spec.data)
    trainer.compute_gradient(x, y, rng)

    np.testing.assert_array_equal(trainer.weights, previous_weights)
    module = build_reference_module(build, model, previous_weights).eval()
    F.cross_entropy(module(to_tensor(x)), to_tensor(y)).backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in module.parameters()])
    np.testing.assert_allclose(trainer.gradient, expected, atol=1e-5)


def test_dropout_mask_follows_seed_and_probability(export):
    source = """
        class ScaledDropout(nn.Module):
            def __init__(self):
                super().__init__()
                self.scale = nn.Parameter(torch.ones(4000))
            def forward(self, x):
                return F.dropout(x * self.scale, 0.25, self.training)
        build, loss = ScaledDropout, lambda output, target: output.sum()
    """
    trainer = create_graph_trainer(export(source, None, input_shape=(4000,)))

    def compute_mask(seed):
        ones = np.ones((1, 4000), np.float32)
        trainer.compute_gradient(ones, ones, np.random.default_rng(seed))
        return trainer.gradient.copy()

    assert np.unique(compute_mask(1)) == pytest.approx([0, 1 / 0.75])
    assert (compute_mask(1) > 0).mean() == pytest.approx(0.75, abs=0.03)
    assert (compute_mask(1) == compute_mask(1)).all()
    assert (compute_mask(1) != compute_mask(2)).any()


def test_frozen_and_unused_parameters_are_not_trainable(export):
    model = export("""
        def build():
            model = zoo.build_sequential_model(nn.Flatten(), nn.Linear(64, 500), zoo.freeze_layer(nn.Linear(500, 500)))
            model.unused = nn.Linear(300, 300)
            return model
    """)
    assert [tensor.name for tensor in model.spec.trainable] == [
        "layers.1.weight",
        "layers.1.bias",
        "head.weight",
        "head.bias",
    ]
    assert len(model.train_graph) == pytest.approx(500 * 500 * 4, rel=0.05)


def test_thread_count_does_not_change_gradient(export, digits):
    model = export("build = zoo.MODELS['embedding']")
    single_threaded = create_graph_trainer(model)
    multi_threaded = GraphTrainer(model.train_graph, thread_count=3)
    multi_threaded.weights[:] = single_threaded.weights
    for trainer in (single_threaded, multi_threaded):
        trainer.compute_gradient(*digits.get_batch(slice(0, 1500), model.spec.data), np.random.default_rng(0))
    np.testing.assert_allclose(multi_threaded.gradient, single_threaded.gradient, atol=1e-6)


def test_step_releases_gil(export, digits):
    model = export("build = zoo.MODELS['conv wide']")
    batch = digits.get_batch(slice(0, 1000), model.spec.data)
    step_thread = threading.Thread(
        target=create_graph_trainer(model).compute_gradient, args=(*batch, np.random.default_rng(0))
    )
    step_thread.start()
    iteration_count = 0
    while step_thread.is_alive():
        time.sleep(0.001)
        iteration_count += 1
    assert iteration_count > 10


def test_computed_index_out_of_range_raises_data_error(export, digits):
    model = export(
        "build = lambda: zoo.LambdaClassifier(lambda m, x: m.table((x * 16).long()), table=nn.Embedding(17, 2))"
    )
    x, y = digits.get_batch(slice(0, 4), model.spec.data)
    with pytest.raises(DataError, match="does not fit the model"):
        create_graph_trainer(model).compute_gradient(x + 50, y, np.random.default_rng(0))


def test_corrupt_or_inference_graph_is_rejected(export):
    model = export("build = zoo.MODELS['linear']")
    for graph in (b"", model.train_graph[:-100], model.to_onnx(model.initial_weights)):
        with pytest.raises(CoveyError, match="training graph"):
            GraphTrainer(graph)


def test_trainer_and_export_package_import_neither_torch_nor_onnx():
    code = "import sys, model_runtime.graph_trainer, coordinator.export; print({'torch', 'onnx'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.skipif(not FASHION_MNIST_DIRECTORY.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_lenet_gradient_matches_torch_on_images_with_flat_backgrounds(export):
    def read_idx_file(name, header_size):
        return np.frombuffer(
            gzip.decompress((FASHION_MNIST_DIRECTORY / name).read_bytes()), np.uint8, offset=header_size
        )

    images = read_idx_file("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28)[:200]
    samples = Samples(images, read_idx_file("t10k-labels-idx1-ubyte.gz", 8)[:200])
    model = export("build = zoo.build_lenet", samples)
    trainer = create_graph_trainer(model)
    module = build_reference_module(zoo.build_lenet, model, model.initial_weights)
    x, y = samples.get_batch(slice(0, 50), model.spec.data)
    trainer.compute_gradient(x, y, np.random.default_rng(0))
    F.cross_entropy(module(to_tensor(x)), to_tensor(y)).backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in module.parameters()]).numpy()
    assert np.linalg.norm(trainer.gradient - expected) < 1e-4 * np.linalg.norm(expected)
