"""Tests of `[model] weights`, `fresh` and `freeze`."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from edge_agent.config.options import AgentOptions
from edge_agent.training.backends import load_trainer
from model_runtime.errors import ModelError
from model_runtime.torch_backend.trainer import TorchTrainer
from tests.coordinator.export import zoo
from tests.coordinator.export.torch_reference import create_graph_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

SOURCE = "build = zoo.BackboneClassifier"
PARAMETER_NAMES = ["backbone.0.weight", "backbone.0.bias", "backbone.1.weight", "backbone.1.bias"]
PARAMETER_NAMES += ["backbone.4.weight", "backbone.4.bias", "head.weight", "head.bias"]


def make_trained_state(class_count=10):
    """Return a `state_dict`, statistics included, that differs from the result of `build()` for every seed."""
    torch.manual_seed(99)
    module = zoo.BackboneClassifier(class_count)
    module(torch.rand(9, 1, 8, 8) * 16)
    return module.state_dict()


def get_state_dict(model):
    return safetensors.torch.load(model.to_safetensors(model.initial_weights))


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.fixture
def export_with_weights(export, tmp_path):
    def export_with_weights(content, name="start.pt", source=SOURCE, **settings):
        (safetensors.torch.save_file if name.endswith("safetensors") else torch.save)(content, tmp_path / name)
        return export(source, weights_path=tmp_path / name, **settings)

    return export_with_weights


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("start.safetensors", dict),
        ("start.pth", lambda state: {"epoch": 3, "state_dict": add_prefix("module.", state), "optimizer": {"lr": 0.1}}),
        ("last.ckpt", lambda state: {"state_dict": add_prefix("model._orig_mod.", state)}),
    ],
)
def test_wrapped_state_dict_is_loaded(name, wrap, export_with_weights):
    torch.testing.assert_close(
        get_state_dict(export_with_weights(wrap(make_trained_state()), name)),
        dict(make_trained_state()),
        rtol=0,
        atol=0,
    )


def test_half_precision_backbone_loads_into_submodule(export_with_weights, export):
    backbone_state = {
        key.removeprefix("backbone."): value.half()
        for key, value in make_trained_state().items()
        if "head" not in key and "num_" not in key
    }
    state = get_state_dict(export_with_weights(backbone_state, fresh_patterns=["head"]))
    assert torch.equal(state["backbone.4.weight"], backbone_state["4.weight"].float())
    assert torch.equal(state["head.weight"], get_state_dict(export(SOURCE))["head.weight"])


def test_exported_weights_load_into_lazy_and_tied_layers(export, tmp_path):
    source = "build = zoo.MODELS['embedding tied']"
    first_model = export(source)
    (tmp_path / "first.safetensors").write_bytes(first_model.to_safetensors(first_model.initial_weights + 1))
    second_model = export(source, weights_path=tmp_path / "first.safetensors")
    np.testing.assert_array_equal(second_model.initial_weights, first_model.initial_weights + 1)


@pytest.mark.parametrize(
    ("content", "fresh", "message"),
    [
        (make_trained_state(7), [], r'its head\.weight is \[7, 32\] and not \[10, 32\].*fresh = \["head\.\*"\]'),
        (
            {key: value for key, value in make_trained_state().items() if key != "head.bias"},
            [],
            r'it lacks head\.bias.*\["head\.bias"\]',
        ),
        ({**make_trained_state(), "aux.weight": torch.ones(1)}, [], r'the model has no aux\.weight.*\["aux\.\*"\]'),
        ({"other": torch.ones(1)}, [], "Check that the file is for this model"),
        ({**make_trained_state(), "head.bias": torch.full([10], torch.nan)}, [], r"head\.bias in start\.pt holds NaN"),
        (make_trained_state(), ["haed"], r'"haed" in \[model\] fresh matches nothing\. Did you mean "head"'),
        (make_trained_state(), ["*"], "leaves nothing to take"),
        ([torch.ones(1)], [], "holds a list"),
        (nn.Linear(2, 2), [], "holds Python objects"),
    ],
)
def test_incompatible_weights_are_rejected_with_hint(content, fresh, message, export_with_weights):
    with pytest.raises(ModelError, match=message):
        export_with_weights(content, fresh_patterns=fresh)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "a.h5"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short", None])
def test_missing_corrupt_or_unsupported_file_is_named(name, content, export, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=name):
        export(SOURCE, weights_path=tmp_path / name)


@pytest.mark.parametrize(
    ("patterns", "trainable", "has_statistics", "is_random"),
    [
        (["backbone.*"], PARAMETER_NAMES[6:], False, False),
        (["*", "!head"], PARAMETER_NAMES[6:], False, False),
        (["backbone", "!backbone.4"], PARAMETER_NAMES[4:], False, False),
        (["backbone.[01]"], PARAMETER_NAMES[4:], False, True),
        (["*.weight"], PARAMETER_NAMES[1::2], True, True),
        (["backbone", "!backbone.3", "!*.running_*"], PARAMETER_NAMES[6:], True, True),
    ],
)
def test_frozen_layers_are_untrained_and_in_eval_mode(patterns, trainable, has_statistics, is_random, export):
    model = export(SOURCE, freeze_patterns=patterns)
    assert [tensor.name for tensor in model.spec.trainable] == trainable
    assert (bool(model.spec.statistics), create_graph_trainer(model).is_stochastic) == (has_statistics, is_random)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["backbon.*"], r'matches nothing\. Did you mean "backbone"\? The model\'s parts are backbone, head'),
        (["backbone", "!fc"], '"!fc" in'),
        (["!head"], "selects nothing"),
        (["*"], "nothing to train"),
    ],
)
def test_invalid_freeze_patterns_are_rejected(patterns, message, export):
    with pytest.raises(ModelError, match=message):
        export(SOURCE, freeze_patterns=patterns)


def test_torch_trainer_reads_frozen_tensors_from_graph(export_with_weights, tmp_path, digits):
    # The export folds `weight_g` and `weight_v` into one constant, so the graph must also retain both tensors.
    source = "def build():\n    model = zoo.BackboneClassifier(); nn.utils.weight_norm(model.backbone[0]); return model"
    state = make_trained_state()
    state["backbone.0.weight_v"] = state.pop("backbone.0.weight")
    state["backbone.0.weight_g"] = torch.ones(32, 1, 1, 1)
    model = export_with_weights(state, source=source, freeze_patterns=["backbone"], seed=4)
    (tmp_path / "start.pt").unlink()

    options = AgentOptions(torch_model=tmp_path / "model.py")
    torch_trainer, _ = load_trainer(model.train_graph, model.initial_weights, digits, options)
    graph_trainer = create_graph_trainer(model)
    torch_trainer.weights[:] = graph_trainer.weights
    for trainer in (torch_trainer, graph_trainer):
        trainer.compute_gradient(*digits.get_batch(slice(20), model.spec.data), np.random.default_rng(0))
    assert isinstance(torch_trainer, TorchTrainer) and graph_trainer.backbone
    np.testing.assert_allclose(torch_trainer.gradient, graph_trainer.gradient, atol=1e-5)
