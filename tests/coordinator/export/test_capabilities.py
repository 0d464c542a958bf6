"""Tests of how the trainer uses the auxiliary graphs, each of which the export has verified against torch."""

import numpy as np
import pytest

from edge_agent.config.options import AgentOptions
from edge_agent.training.backends import load_trainer
from fleet_protocol import codecs
from fleet_protocol.errors import CoveyError
from model_runtime.data import Samples
from model_runtime.errors import ModelError
from model_runtime.graph_trainer import GraphTrainer
from model_runtime.steering import LayerSpec, log_softmax, require_extended_trainer, softmax

ALL_CAPABILITIES = ("input-gradient", "layer-inputs", "steering")
LINEAR = "def build(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))"
NOISY = """
def build():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.Flatten(), nn.Dropout(0.5), nn.Linear(36, 10),
    )
"""
BACKBONE = """
def build():
    front = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 48, 3), nn.ReLU(), nn.Conv2d(48, 16, 3))
    return nn.Sequential(front, nn.Flatten(), nn.Dropout(0.2), nn.Linear(64, 10))
"""


def create_extended_trainer(model, graph=None):
    trainer = GraphTrainer(graph or model.train_graph)
    trainer.weights[:] = model.initial_weights
    return require_extended_trainer(trainer)


def get_batch(digits, model, size=9):
    return digits.get_batch(slice(size), model.spec.data)


def create_rng():
    return np.random.default_rng(5)


def test_linear_model_matches_closed_form(export, digits):
    model = export(LINEAR, capabilities=ALL_CAPABILITIES)
    trainer = create_extended_trainer(model)
    x, _ = get_batch(digits, model, 70)
    weight, bias = model.spec.get_tensor_views(trainer.weights).values()
    rows = x.reshape(70, 64)
    logit_gradient = create_rng().standard_normal((70, 10))

    assert np.allclose(trainer.compute_logits(x), rows @ weight.T + bias, atol=1e-4)
    assert np.allclose(trainer.compute_logits(x, 2 * trainer.weights), 2 * trainer.compute_logits(x), atol=1e-4)
    assert np.allclose(
        trainer.compute_input_gradient(x, logit_gradient), (logit_gradient @ weight).reshape(x.shape), atol=1e-4
    )
    assert trainer.compute_injected_gradient(x, None, lambda logits: logit_gradient, create_rng()) == 0
    assert np.allclose(trainer.gradient, np.append(logit_gradient.T @ rows, logit_gradient.sum(0)), atol=1e-3)


@pytest.mark.parametrize(("source", "freeze"), [(NOISY, ()), (BACKBONE, ("0",))], ids=["statistics", "backbone"])
def test_injected_cross_entropy_gradient_equals_task_gradient(export, digits, source, freeze):
    model = export(source, capabilities=ALL_CAPABILITIES, freeze_patterns=freeze)
    plain_trainer = create_extended_trainer(model)
    injected_trainer = create_extended_trainer(model)
    x, y = get_batch(digits, model)
    loss = plain_trainer.compute_gradient(x, y, create_rng())
    assert bool(plain_trainer.backbone) == bool(freeze)

    def compute_logit_gradient(logits):
        assert -log_softmax(logits)[np.arange(9), y].mean() == pytest.approx(loss, rel=1e-4)
        return (softmax(logits) - np.eye(10)[y]) / 9

    injected_trainer.compute_injected_gradient(x, None, compute_logit_gradient, create_rng())
    assert np.allclose(injected_trainer.gradient, plain_trainer.gradient, atol=1e-4)
    assert np.array_equal(injected_trainer.weights, model.initial_weights)

    assert injected_trainer.compute_injected_gradient(x, y, compute_logit_gradient, create_rng()) == pytest.approx(loss)
    assert np.allclose(injected_trainer.gradient, 2 * plain_trainer.gradient, atol=1e-4)
    assert np.allclose(injected_trainer.weights, plain_trainer.weights)
    assert np.allclose(
        injected_trainer.compute_logits(x), model.evaluator.compute_outputs(injected_trainer.weights, x), atol=1e-4
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_layer_input_times_weight_equals_next_layer_input(export, digits):
    source = """
    def build():
        return nn.Sequential(
            nn.Conv2d(1, 4, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
            nn.Conv2d(4, 2, 1, bias=False), nn.Conv2d(2, 3, 2, padding="same"), nn.Flatten(), nn.Linear(120, 10),
        )
    """
    model = export(source, capabilities=("layer-inputs",))
    trainer = create_extended_trainer(model)
    assert trainer.layers == (
        LayerSpec("0.weight", "0.bias", 6),
        LayerSpec("1.weight", None, 4),
        LayerSpec("2.weight", "2.bias", 8),
        LayerSpec("4.weight", "4.bias", 120),
    )
    first, second, third, last = trainer.compute_layer_inputs(get_batch(digits, model)[0])
    tensors = model.spec.get_tensor_views(trainer.weights)

    def compute_layer_output(layer):
        return (
            layer.input_matrix @ tensors[layer.weight_name].reshape(-1, layer.input_matrix.shape[1]).T
            + tensors[layer.bias_name]
        )

    assert np.allclose(compute_layer_output(first), second.input_matrix, atol=1e-4)
    assert np.allclose(
        compute_layer_output(third).reshape(9, 40, 3).swapaxes(1, 2).reshape(9, 120), last.input_matrix, atol=1e-4
    )


def test_device_payload_has_only_required_graphs(export, digits):
    plain_graph = export(NOISY).train_graph
    model = export(NOISY, capabilities=ALL_CAPABILITIES)
    assert model.restrict_to_capabilities(()).train_graph == plain_graph
    x, y = get_batch(digits, model)
    full_trainer = create_extended_trainer(model)
    pruned_trainer = create_extended_trainer(model, codecs.decompress_graph(model.build_graph_payload(4)))
    for trainer in (full_trainer, pruned_trainer):
        trainer.compute_injected_gradient(x, y, np.sign, create_rng())

    assert not pruned_trainer.gradient[:-370].any()
    assert np.array_equal(pruned_trainer.gradient[-370:], full_trainer.gradient[-370:])
    with pytest.raises(CoveyError, match="without the ability 'input-gradient'"):
        pruned_trainer.compute_input_gradient(x, np.ones((9, 10)))
    with pytest.raises(CoveyError, match="without the ability 'steering'"):
        require_extended_trainer(GraphTrainer(plain_graph))


def test_agent_with_torch_model_falls_back_to_graph(export, digits, tmp_path, caplog):
    model = export(LINEAR, capabilities=("steering",))
    options = AgentOptions(torch_model=tmp_path / "model.py")
    trainer, _ = load_trainer(model.train_graph, model.initial_weights, digits, options)
    assert require_extended_trainer(trainer).compute_logits(get_batch(digits, model)[0]).shape == (9, 10)
    assert "training without torch instead" in caplog.text


def test_steering_rejects_regression_model(export, digits):
    with pytest.raises(ModelError, match="no classifier"):
        export(LINEAR, Samples(digits.x, np.eye(10, dtype=np.float32)[digits.y] / 2), capabilities=("steering",))


def test_steering_rejects_model_that_outputs_probabilities(export):
    source = """
    def build(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.Softmax(1))
    def loss(output, target): return F.nll_loss((output + 1e-6).log(), target)
    """
    with pytest.raises(ModelError, match="gives probabilities"):
        export(source, capabilities=("steering",))
