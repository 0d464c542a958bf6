"""Tests of the cache of a frozen backbone's outputs. They count computed samples instead of measuring time."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from edge_agent.config.options import AgentOptions
from edge_agent.training import backends
from edge_agent.training.procedures import generate_shuffled_batches, run_supervised_steps
from fleet_protocol.errors import CoveyError
from fleet_protocol.plans import TrainingPlan
from model_runtime import graph_container, sessions
from model_runtime.data import MissingSampleError, Samples
from model_runtime.evaluator import GraphEvaluator
from model_runtime.feature_cache import FeatureCache
from model_runtime.graph_trainer import GraphTrainer
from tests.coordinator.export import zoo
from tests.coordinator.export.torch_reference import build_reference_module, create_graph_trainer, to_tensor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def frozen_model(export, request):
    """A model with a frozen backbone. Its seed differs for each test, so that tests share no cache."""
    return export("build = zoo.BackboneClassifier", freeze_patterns=["backbone"], seed=hash(request.node.name) % 2**32)


def take_first_samples(digits, sample_count):
    return Samples(digits.x[:sample_count], digits.y[:sample_count])


def train(trainer, model, samples, step_count):
    trainer.weights[:] = model.initial_weights
    losses = list(
        run_supervised_steps(trainer, samples, TrainingPlan(steps=step_count, batch_size=10, learning_rate=0.1, seed=0))
    )
    return np.concatenate([losses, trainer.weights])


def test_backbone_runs_once_per_sample(frozen_model, digits):
    trainer = create_graph_trainer(frozen_model)
    train(trainer, frozen_model, take_first_samples(digits, 50), step_count=20)
    assert trainer.backbone.computed_sample_count == 50
    # Ten samples are new, and all are at new indices.
    train(trainer, frozen_model, Samples(digits.x[59::-1], digits.y[59::-1]), step_count=6)
    assert trainer.backbone.computed_sample_count == 60


def test_cached_and_uncached_training_give_equal_results(frozen_model, digits):
    trainer = create_graph_trainer(frozen_model)
    cached_result = train(trainer, frozen_model, take_first_samples(digits, 50), step_count=20)
    trainer.backbone.set_cache_limit(0)
    np.testing.assert_allclose(
        train(trainer, frozen_model, take_first_samples(digits, 50), step_count=20), cached_result, rtol=1e-5, atol=1e-7
    )
    assert (trainer.backbone.computed_sample_count, trainer.backbone.cache_bytes) == (50 + 200, 0)


def test_cached_rows_are_not_read_again(frozen_model, digits):
    class ReadCountingArray(np.ndarray):
        read_count = 0

        def __getitem__(self, rows):
            ReadCountingArray.read_count += len(rows)
            return np.asarray(self)[rows]

    train(
        create_graph_trainer(frozen_model),
        frozen_model,
        Samples(digits.x[:50].view(ReadCountingArray), digits.y[:50]),
        step_count=20,
    )
    assert ReadCountingArray.read_count == 50


def test_substitute_for_missing_sample_has_matching_label(frozen_model, digits):
    class ArrayWithMissingRow(np.ndarray):
        def __getitem__(self, rows):
            if np.isin(rows, 3).any():
                raise MissingSampleError("gone")
            return np.asarray(self)[rows]

    backbone = create_graph_trainer(frozen_model).backbone
    data_spec = frozen_model.spec.data
    samples = Samples(digits.x[:10].view(ArrayWithMissingRow), digits.y[:10])  # Each label equals its row index.
    for _ in range(2):
        features, y = backbone.get_features_and_targets(samples, np.arange(10), data_spec)
        np.testing.assert_allclose(features, backbone.compute_features(digits.get_batch(y, data_spec)[0]), atol=1e-6)


def test_evaluator_reuses_trainer_cache(frozen_model, digits):
    trainer = create_graph_trainer(frozen_model)
    samples = take_first_samples(digits, 50)
    train(trainer, frozen_model, samples, step_count=5)
    evaluator = GraphEvaluator.from_payloads(
        [frozen_model.build_evaluator_payload()[0], frozen_model.build_graph_payload(0)]
    )
    x, y = digits.get_batch(slice(51), frozen_model.spec.data)
    with torch.no_grad():
        expected = build_reference_module(zoo.BackboneClassifier, frozen_model, trainer.weights).eval()(to_tensor(x))
    loss = F.cross_entropy(expected[:50], to_tensor(y[:50])).item()
    assert evaluator.compute_metrics(trainer.weights, samples).loss == pytest.approx(loss, rel=1e-5)
    assert trainer.backbone.computed_sample_count == 50
    # A prediction is not added to the cache.
    cache_bytes = trainer.backbone.cache_bytes
    np.testing.assert_allclose(evaluator.compute_outputs(trainer.weights, x[50:]), expected[50:], atol=1e-5)
    assert (trainer.backbone.computed_sample_count, trainer.backbone.cache_bytes) == (51, cache_bytes)


def test_graph_stores_frozen_tensors_once(frozen_model):
    assert len(frozen_model.train_graph) < 1.3 * 4 * sum(
        p.numel() for p in zoo.BackboneClassifier().backbone.parameters()
    )


def test_stripped_backbone_can_be_restored(frozen_model):
    stripped_graph = graph_container.strip_shared_backbone(frozen_model.train_graph, frozen_model.train_graph)
    assert (
        len(stripped_graph) < 5000
        and graph_container.restore_backbone(stripped_graph, frozen_model.train_graph) == frozen_model.train_graph
    )


def test_graph_without_its_backbone_is_rejected(frozen_model):
    stripped_graph = graph_container.strip_shared_backbone(frozen_model.train_graph, frozen_model.train_graph)
    with pytest.raises(CoveyError, match="frozen layers have not reached"):
        GraphTrainer(stripped_graph)


def test_pruned_graph_shares_backbone(export, digits):
    layers = "nn.Linear(10, 10), nn.ReLU(), nn.Dropout(), nn.Linear(10, 10)"
    model = export(f"build = lambda: nn.Sequential(zoo.BackboneClassifier(), {layers})", freeze_patterns=["0"])
    full_trainer = create_graph_trainer(model)
    pruned_trainer = GraphTrainer(model.prune_train_graph(2))
    pruned_trainer.weights[:] = full_trainer.weights
    for trainer in (full_trainer, pruned_trainer):
        trainer.compute_gradient(*digits.get_batch(slice(9), model.spec.data), np.random.default_rng(0))
    assert pruned_trainer.backbone is full_trainer.backbone and pruned_trainer.trained_tensor_names == [
        "4.weight",
        "4.bias",
    ]
    np.testing.assert_array_equal(pruned_trainer.gradient, np.concatenate([np.zeros(110), full_trainer.gradient[110:]]))


@pytest.mark.parametrize(
    ("transform", "width"),
    [
        ("maps", 32),
        ("maps + 0 * torch.zeros(len(x), 1, 1, 1)", 32),
        ("F.dropout(maps)", 32 * 36),
        ("maps - maps.mean(0) if torch.is_grad_enabled() else maps", 32 * 36),
        ("maps / len(x) if torch.is_grad_enabled() else maps", None),
        ("F.dropout(maps) * x.mean((1, 2, 3), keepdim=True)", 32 * 36 + 1),
        ("F.dropout(maps.transpose(0, 1)).transpose(0, 1) + F.dropout(x)[:, :, :6, :6]", 32 * 36),
        ("maps.softmax(0) if torch.is_grad_enabled() else maps", None),
        ("maps.cumsum(0) if torch.is_grad_enabled() else maps", None),
    ],
)
def test_backbone_ends_before_noise_or_batch_mixing(transform, width, export, digits):
    """Each export is also verified against torch. Samples may mix only in training, where gradients are enabled."""
    model = export(
        f"build = lambda: zoo.BackboneClassifier(feature_transform=lambda maps, x: {transform})",
        freeze_patterns=["backbone"],
    )
    backbone = create_graph_trainer(model).backbone
    assert width == (backbone and backbone.compute_features(digits.get_batch(slice(1), model.spec.data)[0]).shape[1])


def test_evaluation_graph_reuses_training_backbone(export, tmp_path):
    layers = "zoo.BackboneClassifier().backbone, nn.Dropout(), nn.AdaptiveAvgPool2d(1)"
    export(f"build = lambda: zoo.build_sequential_model({layers})", freeze_patterns=["layers.0"])
    assert (tmp_path / "export/evaluate.onnx").stat().st_size < 5000


@pytest.mark.parametrize("freeze", [[], ["backbone.0"]])
def test_cheap_backbone_is_not_cached(freeze, export):
    assert create_graph_trainer(export("build = zoo.BackboneClassifier", freeze_patterns=freeze)).backbone is None


def test_frozen_token_encoder_is_cached(export, digits):
    source = """
        class Text(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.encoder = nn.Embedding(17, 16), nn.TransformerEncoderLayer(16, 2, 32)
                self.head = nn.Linear(16, 10)
            def forward(self, x):
                return self.head(self.encoder(self.embed(x).transpose(0, 1))[0])
        build = Text
    """
    model = export(source, Samples(digits.x.reshape(-1, 64), digits.y), freeze_patterns=["*", "!head"])
    assert create_graph_trainer(model).backbone.get_features(np.zeros((3, 64), np.int64)).shape == (3, 16)


def measure_hit_rate(cache, keys, epoch_count):
    """Return the hit rate in the last epoch."""
    batches = generate_shuffled_batches(len(keys), len(keys), np.random.default_rng(0))
    for _ in range(epoch_count):
        hit_count = 0
        for row in next(batches):
            if cache.get(keys[row]):
                hit_count += 1
            else:
                cache.try_insert(keys[row], b"features")
    return hit_count / len(keys)


def test_full_cache_keeps_hit_rate_and_adapts_to_new_keys():
    cache = FeatureCache(600, 1_000_000)
    keys = [b"%d" % number for number in range(2500)]
    assert measure_hit_rate(cache, keys[:2000], epoch_count=5) > 0.42  # Admitting every key would give 0.15.
    assert (len(cache), cache.size_bytes) == (1000, 1_000_000)
    assert measure_hit_rate(cache, keys[2000:], epoch_count=25) > 0.9


def test_cache_is_limited_to_quarter_of_remaining_memory(frozen_model, digits, monkeypatch):
    monkeypatch.setattr(sessions, "_cache_bytes", sessions.MAX_CACHE_BYTES)  # Restores `_cache_bytes` afterwards.
    monkeypatch.setattr(backends, "read_resident_mb", lambda: 99.9 + len(frozen_model.train_graph) / 1e6)
    trainer, _ = backends.load_trainer(
        frozen_model.train_graph, frozen_model.initial_weights, digits, AgentOptions(max_memory_mb=100)
    )
    train(trainer, frozen_model, digits, step_count=20)
    assert 24_000 < trainer.backbone.cache_bytes <= 25_000


def test_allocation_failure_shrinks_cache(frozen_model, digits, monkeypatch):
    trainer = create_graph_trainer(frozen_model)
    expected = train(trainer, frozen_model, digits, step_count=20)
    run = trainer._run
    memory_limit = 20_000

    def run_within_limit(inputs):
        if trainer.backbone.cache_bytes > memory_limit:
            raise RuntimeError("Failed to allocate memory")
        run(inputs)

    monkeypatch.setattr(trainer, "_run", run_within_limit)
    np.testing.assert_allclose(train(trainer, frozen_model, digits, step_count=20), expected, rtol=1e-5, atol=1e-7)
    memory_limit = -1
    with pytest.raises(MemoryError):
        train(trainer, frozen_model, digits, step_count=1)
