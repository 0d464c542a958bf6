"""Tests of labels that the loss ignores, as with `ignore_index`."""

import numpy as np
import pytest

from coordinator.core.evaluation.metric_aggregation import aggregate_scores
from edge_agent.config.options import AgentOptions
from edge_agent.data.preparation import prepare_dataset, score_held_out
from edge_agent.training.backends import load_trainer
from edge_agent.training.procedures import run_supervised_steps
from fleet_protocol.plans import TrainingPlan
from model_runtime.data import DataError, Samples
from model_runtime.data_config import DataConfig
from model_runtime.spec import DataSpec

LINEAR = "build = lambda: nn.Linear(3, 3)\n"
PER_PIXEL = "build = lambda: nn.Conv2d(3, 3, 1)\n"
LOSS_255 = "loss = nn.CrossEntropyLoss(ignore_index=255)"
MASKED_LOSS = """
def loss(output, target):
    mask = (target != 255).float()
    return (F.cross_entropy(output, target.clamp(max=2), reduction="none") * mask).sum() / mask.sum()
"""
CLASSIFIER = DataSpec(input_shape=(3,), input_type="float32", target_shape=(), target_type="int64", class_count=3)
parametrize_losses = pytest.mark.parametrize(
    ("source", "ignored_label", "shape"),
    [
        (LINEAR, -100, ()),
        (LINEAR + LOSS_255, 255, ()),
        (PER_PIXEL, -100, (2, 4)),
        (PER_PIXEL + LOSS_255, 255, (2, 4)),
    ],
    ids=["default", "255", "default-per-pixel", "255-per-pixel"],
)


def make_samples(ignored_label, shape=()):
    """Return 200 samples whose input is their one-hot label.

    Only every tenth sample has labels. In the first 100 images, only the first row has labels.
    """
    labels = np.random.default_rng(0).integers(0, 3, (200, *shape))
    x = np.moveaxis(np.eye(3, dtype=np.float32)[labels], -1, 1)
    labels[np.arange(200) % 10 != 9] = ignored_label
    if shape:
        labels[:100, 1:] = ignored_label
    return Samples(x, labels)


@parametrize_losses
@pytest.mark.parametrize("uses_torch", [False, True], ids=["graph", "torch"])
def test_device_learns_from_sparse_labels(export, tmp_path, source, ignored_label, shape, uses_torch):
    samples = make_samples(ignored_label, shape)
    model = export(source, samples)
    options = AgentOptions(torch_model=tmp_path / "model.py" if uses_torch else None)
    trainer, _ = load_trainer(model.train_graph, model.initial_weights, samples, options)
    trainer.weights[:] = model.initial_weights
    split = prepare_dataset(
        samples, DataConfig(data_spec=model.spec.data, held_out_fraction=0.3), None, (), min_samples=1
    ).split
    losses = list(
        run_supervised_steps(trainer, split.training, TrainingPlan(steps=60, batch_size=2, learning_rate=0.5))
    )
    assert np.isfinite(losses).all()
    assert score_held_out(model.evaluator, 1, trainer.weights, split.held_out, ()).accuracy == 1


@parametrize_losses
def test_score_covers_only_labels_that_are_not_ignored(export, source, ignored_label, shape):
    samples = make_samples(ignored_label, shape)
    model = export(source, samples)
    logits = np.array([1, 0, 0], np.float32)
    score = model.evaluate(np.concatenate([np.zeros(9, np.float32), logits]), samples)
    labels = samples.y[samples.y != ignored_label]
    assert score.accuracy == pytest.approx((labels == 0).mean())
    assert score.loss == pytest.approx(np.log(np.e + 2) - logits[labels].mean())
    assert score.class_counts == tuple(np.bincount(labels))


def test_aggregated_score_weights_devices_by_labelled_pixels(export):
    samples = make_samples(255, (2, 4))
    model = export(PER_PIXEL + LOSS_255, samples)
    devices = [samples.select_rows(rows).drop_unlabelled(model.spec.data) for rows in (slice(100), slice(100, None))]
    aggregated = aggregate_scores(
        [score_held_out(model.evaluator, 1, model.initial_weights, device_samples, ()) for device_samples in devices],
        class_count=3,
    )
    expected = model.evaluate(model.initial_weights, samples)
    assert (aggregated.accuracy, aggregated.loss) == pytest.approx((expected.accuracy, expected.loss))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (PER_PIXEL + LOSS_255, (255,)),
        (PER_PIXEL + MASKED_LOSS, (-100, 255)),
        (PER_PIXEL + "loss = lambda output, target: F.nll_loss(output.log_softmax(1), target, ignore_index=0)", (0,)),
        (PER_PIXEL + "loss = lambda output, target: F.cross_entropy(output, target.clamp(0, 2))", ()),
    ],
    ids=["ignore-index", "mask", "padding-class", "none"],
)
def test_ignored_labels_are_detected_when_the_sample_has_none(export, source, expected):
    assert export(source, make_samples(1, (2, 4))).spec.data.ignored_labels == expected


def test_binary_classifier_skips_unlabelled_samples(export):
    samples = make_samples(-100)
    samples = Samples(samples.x, np.minimum(samples.y, 1))
    model = export("build, loss = lambda: nn.Linear(3, 1), nn.BCEWithLogitsLoss()", samples)
    assert model.evaluate(np.array([-1, 1, 1, 0], np.float32), samples).accuracy == 1


def test_out_of_range_label_is_rejected_with_hint(export):
    with pytest.raises(DataError, match=r"labels from 0 to 255.*ignore_index"):
        export(LINEAR, make_samples(255))


def test_device_counts_only_labelled_samples():
    status = prepare_dataset(make_samples(-100), DataConfig(data_spec=CLASSIFIER), None, ()).status
    assert (status.sample_count, status.dataset_stats.skipped) == (20, {"ignored labels": 180})


def test_device_without_labels_is_unavailable():
    dataset = prepare_dataset(make_samples(-100).select_rows(slice(9)), DataConfig(data_spec=CLASSIFIER), None, ())
    assert (dataset.split, dataset.status.unavailable_reason) == (None, "it has no labelled sample to train on")


def test_regression_target_of_minus_100_is_kept():
    regression = CLASSIFIER.model_copy(update={"class_count": None, "target_type": "float32"})
    assert prepare_dataset(make_samples(-100), DataConfig(data_spec=regression), None, ()).status.sample_count == 200


def test_default_ignored_labels_are_not_serialized():
    """Older agents reject unknown fields in a spec."""
    assert "ignored_labels" not in CLASSIFIER.model_dump_json()
    custom = CLASSIFIER.model_copy(update={"ignored_labels": (255,)})
    assert DataSpec.model_validate_json(custom.model_dump_json()) == custom
