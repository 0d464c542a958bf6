"""Compares the torch trainer with graphs that were exported from the same model file and from different ones."""

import logging

import numpy as np
import pytest
import torch

from edge_agent.config.options import AgentOptions
from edge_agent.training.backends import load_trainer
from edge_agent.training.procedures import run_supervised_steps
from fleet_protocol.plans import TrainingPlan
from model_runtime import sessions
from model_runtime.data import Samples
from model_runtime.errors import ModelError
from model_runtime.graph_interface import SEED_METADATA_KEY
from model_runtime.graph_trainer import GraphTrainer
from model_runtime.torch_backend.trainer import TorchTrainer
from tests.coordinator.export import zoo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QUICK_MODELS = ["frozen", "embedding tied", "batch norm 1d", "batch norm options", "own running average", "dropout"]
SMALL_MODEL_SOURCE = """
    def build():
        first = zoo.freeze_layer(nn.Linear(64, 12))
        rest = nn.Linear(12, 8), nn.BatchNorm1d(8, momentum=0.1), nn.Dropout(0.2), nn.ReLU()
        return zoo.build_sequential_model(nn.Flatten(), first, *rest)
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
"""


@pytest.fixture
def create_trainer(tmp_path, digits):
    def create_trainer(model, first_tensor=0, samples=digits, *, in_torch=True, gpu=False):
        options = AgentOptions(torch_model=tmp_path / "model.py" if in_torch else None, gpu=gpu)
        return load_trainer(model.prune_train_graph(first_tensor), model.initial_weights, samples, options)

    return create_trainer


def run_training(trainer, model, samples, first_tensor=0, seed=0):
    """Return the losses and the weight delta of two epochs, each of which ends in a batch of one sample."""
    trainer.weights[:] = model.initial_weights
    plan = TrainingPlan(steps=6, batch_size=16, learning_rate=0.02, momentum=0.5, first_tensor=first_tensor, seed=seed)
    losses = list(run_supervised_steps(trainer, Samples(samples.x[:33], samples.y[:33]), plan))
    return np.concatenate([losses, trainer.weights - model.initial_weights])


def assert_matches_graph_trainer(trainer, model, samples, first_tensor=0):
    expected = run_training(GraphTrainer(model.prune_train_graph(first_tensor)), model, samples, first_tensor)
    assert np.abs(expected[6:]).max() > 1e-3
    np.testing.assert_allclose(run_training(trainer, model, samples, first_tensor), expected, rtol=5e-3, atol=1e-4)


@pytest.mark.parametrize(
    "name", [name if name in QUICK_MODELS else pytest.param(name, marks=pytest.mark.full) for name in zoo.MODELS]
)
def test_torch_trainer_matches_graph_trainer(name, export, create_trainer, digits):
    model = export(f"build = zoo.MODELS[{name!r}]", seed=7)
    trainer, _ = create_trainer(model)
    assert isinstance(trainer, TorchTrainer)
    if GraphTrainer(model.train_graph).is_stochastic:
        first_result, repeated_result, other_result = (
            run_training(trainer, model, digits, seed=seed) for seed in (0, 0, 1)
        )
        assert np.array_equal(first_result, repeated_result) and not np.array_equal(first_result, other_result)
    elif name != "written-out norms":  # That model gives NaN for one sample, in torch and in the graph.
        assert_matches_graph_trainer(trainer, model, digits)


def test_partial_training_matches_graph_trainer(export, create_trainer, digits):
    model = export("build, loss = zoo.MODELS['residual'], zoo.compute_focal_loss")
    first_tensor = model.spec.find_first_trained_tensor(2000)
    trainer, _ = create_trainer(model, first_tensor)
    assert_matches_graph_trainer(trainer, model, digits, first_tensor)
    trained_offset = model.spec.get_trained_slice(first_tensor).start
    assert trained_offset and not trainer.gradient[:trained_offset].any()


def test_default_regression_loss_matches_graph_trainer(export, create_trainer, digits):
    samples = Samples(digits.x, np.stack([digits.y / 9] * 10, axis=1))
    layers = "nn.Flatten(), nn.Linear(64, 4), zoo.TrainingOnlySequential(nn.BatchNorm1d(4, track_running_stats=False))"
    model = export(f"build = lambda: zoo.build_sequential_model({layers})", samples)
    assert_matches_graph_trainer(create_trainer(model, samples=samples)[0], model, samples)


def test_model_file_must_match_graph(export, create_trainer, tmp_path):
    model = export(SMALL_MODEL_SOURCE, seed=3)
    file = tmp_path / "model.py"
    original = file.read_text()
    for old, new, message in [
        ("nn.ReLU()", "nn.LeakyReLU()", "is off by"),
        ("Dropout(0.2)", "Dropout(0.21)", "is off by"),
        ("momentum=0.1", "momentum=0.2", r"the new value of layers\.3\.running_mean"),
        ("smoothing=0.1", "smoothing=0.0", "is off by"),
        ("first = ", "torch.rand(1); first = ", "is off by"),
        ("12, 8), nn.BatchNorm1d(8", "12, 9), nn.BatchNorm1d(9", r"layers\.2\.weight has shape \(9, 12\)"),
        ("first, *rest", "first, nn.Identity(), *rest", r"it has no layers\.2\.weight"),
    ]:
        file.write_text(original.replace(old, new))
        with pytest.raises(ModelError, match=rf"model\.py is not the coordinator's model: .*{message}"):
            create_trainer(model)
    file.unlink()
    with pytest.raises(ModelError, match="--torch-model"):
        create_trainer(model)
    file.write_text(f"{original}\n# A comment changes nothing.\n")
    assert isinstance(create_trainer(model)[0], TorchTrainer)


def test_graph_stores_seed_only_if_constants_depend_on_it(export):
    source = "build = lambda: zoo.LambdaClassifier(lambda m, x: x * m.scale, scale=torch.{}(8))"
    assert SEED_METADATA_KEY.encode() not in export(source.format("ones"), seed=5).train_graph
    assert GraphTrainer(export(source.format("rand"), seed=5).train_graph).seed == 5


def has_gpu(in_torch):
    return torch.cuda.is_available() and (in_torch or sessions.has_cuda_provider())


@pytest.mark.parametrize("in_torch", [False, True], ids=["onnxruntime", "torch"])
def test_gpu_option_falls_back_to_cpu_with_warning(in_torch, export, create_trainer, digits, caplog):
    model = export("build = zoo.MODELS['frozen']")
    with caplog.at_level(logging.WARNING):
        trainer, on_gpu = create_trainer(model, in_torch=in_torch, gpu=True)
    assert on_gpu == has_gpu(in_torch) != ("training on the CPU instead" in caplog.text)
    assert_matches_graph_trainer(trainer, model, digits)


@pytest.mark.gpu
@pytest.mark.parametrize("in_torch", [False, True], ids=["onnxruntime", "torch"])
@pytest.mark.parametrize("name", ["residual", "embedding tied", "lstm"])
def test_cuda_training_matches_cpu(name, in_torch, export, create_trainer, digits):
    if not has_gpu(in_torch):
        pytest.skip("needs a CUDA GPU, and a build of the library for it")
    model = export(f"build = zoo.MODELS[{name!r}]")
    trainer, on_gpu = create_trainer(model, in_torch=in_torch, gpu=True)
    assert on_gpu
    assert_matches_graph_trainer(trainer, model, digits)
