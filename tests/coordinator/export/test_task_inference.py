"""Tests of the task that the export infers from the model, the data and the settings."""

import numpy as np
import pytest

from coordinator.export import exporter
from model_runtime.data import DataError, Samples
from model_runtime.errors import ModelError
from model_runtime.layout import Layout
from model_runtime.lazy_array import LazyArray
from model_runtime.spec import DataSpec

X = np.random.default_rng(0).normal(size=(40, 4))
LABELS = np.arange(40) % 3
TOKENS = np.arange(40 * 5).reshape(40, 5) % 7
COLUMNS = tuple("abcd")
CLASSES = ("red", "green", "blue")
ANOMALY_SCORE_SOURCE = """
class Scored(nn.Linear):
    def forward(self, x):
        return (super().forward(x) - x).square().mean(1), super().forward(x)
build, loss = lambda: Scored(4, 4), lambda output, target: F.mse_loss(output[1], target)
"""


def make_linear_source(output_count):
    return f"build = lambda: nn.Linear(4, {output_count})\n"


def make_bias_only_weights(model, bias):
    weights = np.zeros(model.spec.size, np.float32)
    weights[-np.size(bias) :] = bias
    return weights


@pytest.mark.parametrize("labels", [LABELS, LABELS.astype(float), LABELS[:, None].astype(np.uint8)])
def test_integer_labels_and_several_outputs_are_classification(labels, export):
    model = export(make_linear_source(3), Samples(X, labels))
    assert model.spec.data == DataSpec(
        input_shape=(4,), input_type="float32", target_shape=(), target_type="int64", class_count=3
    )
    score = model.evaluate(make_bias_only_weights(model, [0, 0, 0]), Samples(X, labels))
    assert (score.loss, score.accuracy) == pytest.approx((np.log(3), 14 / 40))


@pytest.mark.parametrize(
    "loss",
    [
        "",
        "loss = F.mse_loss",
        "loss = lambda output, target: F.mse_loss(output.squeeze(), target)",
        "loss = lambda output, target: ((output - target) ** 2).mean()",
        "loss = lambda output, target: ((output - target.unsqueeze(1)) ** 2).mean()",
    ],
)
@pytest.mark.parametrize("targets", [X[:, 0], X[:, :1], LABELS], ids=["row", "column", "integers"])
def test_one_output_is_regression_and_never_broadcasts(loss, targets, export):
    model = export(make_linear_source(1) + loss, Samples(X, targets))
    score = model.evaluate(np.array([0, 1, 0, 0, 0], np.float32), Samples(X, targets))
    assert score.loss == pytest.approx(np.mean((X[:, 1] - targets.ravel()) ** 2), rel=1e-5)
    assert score.accuracy is None


@pytest.mark.parametrize(
    "source",
    [
        make_linear_source(1) + "loss = nn.BCEWithLogitsLoss()",
        make_linear_source(1)
        + "loss = lambda output, target: F.binary_cross_entropy_with_logits(output[:, 0], target.float())",
        "build, loss = lambda: nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), nn.BCELoss()",
    ],
)
def test_binary_loss_takes_integer_labels_and_reports_accuracy(source, export):
    samples = Samples(X, (LABELS == 0).astype(int))
    model = export(source, samples)
    assert model.evaluate(make_bias_only_weights(model, 0.2), samples).accuracy == 14 / 40
    assert model.evaluate(make_bias_only_weights(model, -0.2), samples).accuracy == 26 / 40
    # The model misclassifies 14 samples, and the loss of each equals the magnitude of its logit.
    assert model.evaluate(make_bias_only_weights(model, -30), samples).loss == pytest.approx(30 * 14 / 40)


def test_custom_loss_may_ignore_out_of_range_labels(export):
    model = export(
        make_linear_source(3) + "loss = nn.CrossEntropyLoss()", Samples(X, np.where(LABELS == 2, -100, LABELS))
    )
    assert (model.spec.data.class_count, model.spec.data.ignored_labels) == (3, (-100,))


def test_custom_loss_receives_all_outputs(export):
    source = """
        class Pair(nn.Linear):
            def forward(self, x):
                return super().forward(x), self.bias.square().sum()
        build = lambda: Pair(4, 3)
        loss = lambda output, target: F.cross_entropy(output[0], target) + output[1]
    """
    model = export(source, Samples(X, LABELS))
    assert model.evaluate(make_bias_only_weights(model, [1, 1, 1]), Samples(X, LABELS)).loss == pytest.approx(
        np.log(3) + 3
    )


def test_token_model_keeps_integers_and_may_label_each_position(export):
    samples = Samples(TOKENS.astype(float), TOKENS % 2)
    model = export("build = lambda: nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2))", samples)
    assert model.spec.data == DataSpec(
        input_shape=(5,), input_type="int64", target_shape=(5,), target_type="int64", class_count=2, vocabulary_size=9
    )
    assert model.evaluate(make_bias_only_weights(model, [0, 1]), samples).accuracy == pytest.approx((TOKENS % 2).mean())


def test_missing_channel_axis_is_added(export, digits):
    data_spec = export("build = zoo.MODELS['max pool']", Samples(digits.x[:, 0], digits.y)).spec.data
    assert (data_spec.input_shape, data_spec.input_type) == ((1, 8, 8), "float32")


def test_task_is_inferred_from_settings_without_sample(export):
    assert export(make_linear_source(3), None, input_shape=(4,), class_count=3).spec.data.class_count == 3
    assert export(make_linear_source(3), None, input_shape=(4,)).spec.data.target_shape == (3,)
    source = "build = zoo.MODELS['transformer with padding']"
    assert export(source, None, input_shape=(64,), input_type="int64", class_count=10).spec.data.vocabulary_size == 17


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        (Layout(columns=COLUMNS, label="y", classes=CLASSES), (4,)),
        (Layout(columns=COLUMNS, label="y", classes=CLASSES, window=6), (4, 6)),
        (Layout(image_size=(5, 6), classes=CLASSES), (3, 5, 6)),
        (Layout(image_size=(5, 6), image_mode="grey", classes=CLASSES), (1, 5, 6)),
    ],
)
def test_task_is_inferred_from_layout_without_sample(layout, shape, export):
    data_spec = export("build = lambda: nn.Sequential(nn.Flatten(), nn.LazyLinear(3))", None, layout=layout).spec.data
    assert (data_spec.input_shape, data_spec.target_shape, data_spec.class_count) == (shape, (), 3)


@pytest.mark.parametrize(
    "source",
    [make_linear_source(4), make_linear_source(4) + "loss = F.binary_cross_entropy_with_logits", ANOMALY_SCORE_SOURCE],
)
@pytest.mark.parametrize("has_sample", [True, False])
def test_autoencoder_on_binary_features_is_not_classifier(source, has_sample, export, tmp_path):
    (tmp_path / "bits.csv").write_text("a,b,c,d\n0,1,1,0\n1,1,0,0\n0,0,0,1\n1,0,1,1\n")
    layout = Layout(columns=COLUMNS)
    model = export(source, tmp_path / "bits.csv" if has_sample else None, layout=layout, standardise=True)
    assert model.spec.data == DataSpec(input_shape=(4,), input_type="float32", target_shape=(4,), target_type="float32")
    output = model.evaluator.compute_outputs(
        make_bias_only_weights(model, [0, 0, 0, 0]), np.full((2, 4), 3, np.float32)
    )
    assert output.tolist() == ([9, 9] if source == ANOMALY_SCORE_SOURCE else [[0] * 4] * 2)


def test_large_sample_is_subsampled(export, monkeypatch):
    class RepeatingArray(LazyArray):
        def fetch_rows(self, row_indices):
            assert len(row_indices) <= 258
            return X[row_indices % len(X)]

    labels = np.zeros(10**6, np.int8)
    labels[777_777] = -7
    monkeypatch.setattr(exporter, "read_samples", lambda *_: Samples(RepeatingArray((10**6, 4), X.dtype), labels))
    source = make_linear_source(3) + "loss = lambda output, target: F.cross_entropy(output, target.abs() % 3)"
    assert export(source).spec.data.class_count is None


@pytest.mark.parametrize(
    ("source", "sample", "settings", "message"),
    [
        (
            make_linear_source(4),
            None,
            {"layout": Layout(columns=COLUMNS, label="y", classes=CLASSES)},
            "last layer 3 outputs",
        ),
        (
            make_linear_source(4),
            Samples(X, LABELS),
            {"layout": Layout(classes=CLASSES)},
            r"names 3 \(red, green, blue\)",
        ),
        (make_linear_source(3), None, {"layout": Layout(columns=COLUMNS, label="y")}, "the classes are unknown"),
        (make_linear_source(3), None, {"layout": Layout(columns=COLUMNS)}, "must reconstruct its input"),
        (make_linear_source(3), None, {}, r"Set \[data\] test or \[model\] input_shape"),
        (make_linear_source(3), Samples(X, LABELS), {"input_shape": (5,)}, r"input_shape is \[5\]"),
        (make_linear_source(3), Samples(X, LABELS), {"input_type": "int64"}, "has fractions"),
        (make_linear_source(3), Samples(X, LABELS), {"class_count": 4}, "classes is 4"),
        (make_linear_source(3), None, {"input_shape": (4,), "class_count": 2}, "classes is 2"),
        (make_linear_source(1), None, {"input_shape": (4,), "class_count": 2}, "one output for each class"),
        (make_linear_source(3), Samples(X, X[:, 0]), {}, "with fractions"),
        (make_linear_source(3), Samples(X[:, :3], LABELS), {}, r"does not take float32 samples of shape \(3,\)"),
        (make_linear_source(2), Samples(X, LABELS), {}, "labels from 0 to 2"),
        (make_linear_source(2) + "loss = F.cross_entropy", Samples(X, np.sort(LABELS)), {}, "labels from 0 to 2"),
        ("build = lambda: nn.Embedding(5, 5)", Samples(TOKENS, TOKENS), {}, "IndexError"),
        ("build = lambda: nn.Embedding(7, 5)", Samples(TOKENS, TOKENS % 5), {}, "either end could hold the classes"),
    ],
)
def test_incompatible_data_or_settings_are_rejected(source, sample, settings, message, export):
    with pytest.raises((ModelError, DataError), match=message):
        export(source, sample, **settings)
