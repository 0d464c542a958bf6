"""Tests of starting a run from an exported file whose classes, columns or feature scaling differ from the run's."""

import json

import numpy as np
import onnx
import pytest
import safetensors
import safetensors.numpy

import covey
from model_runtime.data import Samples
from model_runtime.errors import ModelError
from model_runtime.layout import Layout
from model_runtime.scaling import FeatureScaling

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

COLUMNS = ("a", "b", "c")
CLASSES = ("idle", "run", "walk")
SCALING = FeatureScaling(mean=(1, 20, -3), std=(2, 5, 0.5))
X = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32)
# The hidden width equals the class count, so that shapes alone do not identify the head.
SOURCE = "build = lambda: nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh(), {head})"
LINEAR_HEAD = "nn.Linear(3, {count})"


def make_layout(classes=CLASSES, columns=COLUMNS):
    return Layout(columns=columns, label="y", classes=classes)


@pytest.fixture
def export_table_model(export):
    def export_table_model(layout, head=LINEAR_HEAD, **settings):
        source = SOURCE.format(head=head.format(count=len(layout.classes)))
        return export(source, None, layout=layout, **settings)

    return export_table_model


@pytest.fixture
def save_first_run(export_table_model, tmp_path):
    def save_first_run(head=LINEAR_HEAD, scaling=None):
        """Return the exported file, and the model's outputs for `X`."""
        model = export_table_model(make_layout(), head, standardise=scaling is not None)
        weights = model.initial_weights + np.random.default_rng(1).uniform(0, 0.5, model.spec.size).astype(np.float32)
        file = tmp_path / "first.safetensors"
        file.write_bytes(model.to_safetensors(weights, scaling, make_layout()))
        return file, model.evaluator.compute_outputs(weights, scaling.apply(X) if scaling else X)

    return save_first_run


def predict(model, x=X):
    return model.evaluator.compute_outputs(model.initial_weights, x)


@pytest.mark.parametrize(
    "head",
    [
        LINEAR_HEAD,
        "nn.Linear(3, {count}), nn.BatchNorm1d({count}), nn.LogSoftmax(1)",
        "nn.utils.parametrizations.weight_norm(nn.Linear(3, {count}))",
        "nn.Unflatten(1, (3, 1)), nn.ConvTranspose1d(3, {count}, 1), nn.Flatten()",
    ],
)
def test_reordered_classes_keep_their_outputs(head, save_first_run, export_table_model):
    file, expected = save_first_run(head)
    model = export_table_model(make_layout(("walk", "Idle", "run")), head, weights_path=file)
    np.testing.assert_allclose(predict(model), expected[:, [2, 0, 1]], atol=1e-5)


@pytest.mark.parametrize(
    ("classes", "new_indices", "old_indices"),
    [
        (("climb", "idle", "run", "walk"), [1, 2, 3], [0, 1, 2]),
        (("Run", "run", "idle"), [1, 2], [1, 0]),
        (("idle", "walk"), [0, 1], [0, 2]),
        (("climb", "idle", "walk"), [1, 2], [0, 2]),
    ],
)
def test_shared_classes_keep_their_outputs(classes, new_indices, old_indices, save_first_run, export_table_model):
    file, expected = save_first_run()
    model = export_table_model(make_layout(classes), weights_path=file)
    np.testing.assert_allclose(predict(model)[:, new_indices], expected[:, old_indices], atol=1e-5)


def test_added_numbered_class_keeps_existing_rows(export, tmp_path):
    first_model = export("build = lambda: nn.Linear(3, 2)", Samples(X, np.arange(9) % 2), seed=1)
    expected = predict(first_model)
    file = tmp_path / "first.safetensors"
    file.write_bytes(first_model.to_safetensors(first_model.initial_weights))
    second_model = export("build = lambda: nn.Linear(3, 3)", Samples(X, np.arange(9) % 3), weights_path=file)
    np.testing.assert_allclose(predict(second_model)[:, :2], expected, atol=1e-6)


def test_disjoint_classes_need_a_fresh_head(save_first_run, export_table_model):
    file, _ = save_first_run()
    layout = make_layout(("x", "y", "z"))
    with pytest.raises(ModelError, match=r'adds x, y, z and lacks idle, run, walk.*fresh = \["4.weight", "4.bias"\]'):
        export_table_model(layout, weights_path=file)
    assert (
        export_table_model(layout, weights_path=file, fresh_patterns=("4.weight", "4.bias")).spec.data.class_count == 3
    )


def test_swapped_classes_of_a_single_output_are_rejected(export, tmp_path):
    source = "build = lambda: nn.Linear(3, 1)\nloss = lambda output, y: F.mse_loss(output, y.float())"
    layout = make_layout(("no", "yes"))
    first_model = export(source, None, layout=layout)
    file = tmp_path / "first.safetensors"
    file.write_bytes(first_model.to_safetensors(first_model.initial_weights, None, layout))
    with pytest.raises(ModelError, match=r'in the order yes, no.*classes = \["no", "yes"\]'):
        export(source, None, layout=make_layout(("yes", "no")), weights_path=file)


@pytest.mark.parametrize(
    ("columns", "change"), [(("b", "a", "c"), "has them in the order b, a, c"), (("a", "b", "d"), "adds d and lacks c")]
)
def test_other_columns_are_rejected(columns, change, save_first_run, export_table_model):
    file, _ = save_first_run()
    with pytest.raises(ModelError, match=rf'{change}.*columns = \["a", "b", "c"\].*fresh = \["0.weight"\]'):
        export_table_model(make_layout(columns=columns), weights_path=file)


def test_fresh_input_layer_takes_other_columns_and_a_new_scaling(save_first_run, export_table_model):
    file, _ = save_first_run(scaling=SCALING)
    model = export_table_model(
        make_layout(columns=("a", "b", "d")), weights_path=file, fresh_patterns=("0",), standardise=True
    )
    assert model.initial_scaling is None


def test_run_keeps_the_scaling_of_its_weights(save_first_run, export_table_model):
    file, expected = save_first_run(scaling=SCALING)
    model = export_table_model(make_layout(), weights_path=file, standardise=True)
    np.testing.assert_allclose(predict(model, model.initial_scaling.apply(X)), expected, atol=1e-5)


def test_equal_models_give_equal_files(export_table_model):
    model = export_table_model(make_layout(), standardise=True)
    assert len({model.to_safetensors(model.initial_weights, SCALING, make_layout()) for _ in range(20)}) == 1


def test_weights_for_raw_features_are_not_standardised(save_first_run, export_table_model):
    file, _ = save_first_run()
    with pytest.raises(ModelError, match=r"trained on raw features, but \[data\] standardise is true"):
        export_table_model(make_layout(), weights_path=file, standardise=True)


@pytest.mark.parametrize("scaling", [None, SCALING])
def test_file_without_names_loads_by_position(scaling, save_first_run, export_table_model):
    file, expected = save_first_run(scaling=scaling)
    with safetensors.safe_open(file, "np") as content:
        metadata = json.loads(content.metadata()["covey"])
    old_metadata = scaling and {"covey-scaling": json.dumps({key: metadata[key] for key in ("scaling", "folds")})}
    safetensors.numpy.save_file(safetensors.numpy.load(file.read_bytes()), file, old_metadata)
    model = export_table_model(make_layout(("x", "y", "z")), weights_path=file, standardise=scaling is not None)
    assert model.initial_scaling == scaling
    np.testing.assert_allclose(predict(model, scaling.apply(X) if scaling else X), expected, atol=1e-5)


def test_simulation_continues_from_an_export_with_other_class_order_and_data(tmp_path):
    def write_table(name, offset):
        rng = np.random.default_rng(0)
        labels = rng.integers(3, size=300)
        features = 10 * np.eye(3)[labels] + rng.normal(size=(300, 3)) + offset
        rows = (f"{a},{b},{c},{CLASSES[label]}" for (a, b, c), label in zip(features, labels, strict=True))
        (tmp_path / name).write_text("\n".join(["a,b,c,y", *rows, ""]))

    write_table("train.csv", offset=0)
    write_table("shifted.csv", offset=[30, 0, 0])
    (tmp_path / "model.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(3, 3)")
    data_section = '[data]\nlabel = "y"\ntrain = "train.csv"\ntest = "train.csv"\nstandardise = true\n'
    (tmp_path / "covey.toml").write_text(f"{data_section}[fleet]\ndevices = 2\n[stop]\nversions = 5")
    first_summary = covey.simulate(tmp_path)
    covey.export(tmp_path, tmp_path / "first.safetensors")
    properties = onnx.load(covey.export(tmp_path, tmp_path / "first.onnx")).metadata_props
    metadata = json.loads({entry.key: entry.value for entry in properties}["covey"])
    assert (metadata["classes"], metadata["columns"]) == (list(CLASSES), list(COLUMNS))
    assert metadata["scaling"]["mean"] == pytest.approx([10 / 3] * 3, abs=1)

    overrides = {"model.weights": "first.safetensors", "data.classes": CLASSES[::-1], "data.train": "shifted.csv"}
    covey.simulate(tmp_path, overrides=overrides | {"stop.versions": 1})
    assert covey.history(tmp_path)[0].loss == pytest.approx(first_summary.loss, rel=1e-3)
