"""Tests that an unexportable model is rejected by name, and that verification detects an incorrect graph."""

import pytest

from coordinator.export.ir.graph_value import mask_greater_than
from coordinator.export.operators import pooling
from coordinator.export.operators.registry import TRANSLATION_RULES
from model_runtime.errors import ModelError


def make_layer_source(expression):
    """Return the source of a model whose layer 'layers.1' returns `expression`, on line 5."""
    return f"""
        class Odd(nn.Module):
            def forward(self, x):
                self.calls = getattr(self, "calls", 0) + 1
                return {expression}
        build = lambda: zoo.build_image_model(Odd())
    """


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("x.cummax(2).values", "uses the operation cummax"),
        ("torch.fft.rfft(x).abs()", "makes a complex or sparse tensor"),
        ("x if x.sum() > 0 else -x", "has control flow or a tensor size that depends on the data"),
        ("x - x[x > 0].mean()", "has control flow or a tensor size that depends on the data"),
        ("x + torch.from_numpy(x.detach().numpy())", "has control flow or a tensor size that depends on the data"),
        ("x * 1.23 ** len(x)", "runs different operations from one batch to the next"),
        ("torch.stack([row * 2 for row in x])", "runs different operations from one batch to the next"),
        ("x.view(32, 4, 8, 8)", "raised RuntimeError"),
        ("x + x.long().lcm(x.long())", "uses the operation lcm"),
    ],
)
def test_unexportable_layer_is_named_with_its_line(expression, reason, export):
    with pytest.raises(ModelError, match=rf"the layer 'layers.1' \(Odd\) at line 5 of model.py {reason}"):
        export(make_layer_source(expression))


def test_untranslatable_gradient_names_its_layer(export, monkeypatch):
    monkeypatch.delitem(TRANSLATION_RULES, "max_pool2d_with_indices_backward")
    with pytest.raises(ModelError, match=r"the layer 'layers.1' \(MaxPool2d\)"):
        export("build = lambda: zoo.build_image_model(nn.MaxPool2d(2), nn.Conv2d(4, 4, 1))")


def test_node_that_onnxruntime_rejects_names_its_layer(export, monkeypatch):
    monkeypatch.setitem(
        TRANSLATION_RULES, "tanh", lambda call, x: x.wrap_node_output(call.graph.add_node("Not", x.name))
    )
    with pytest.raises(ModelError, match=r"the layer 'layers.1' \(Tanh\) uses something that onnxruntime rejects"):
        export("build = lambda: zoo.build_image_model(nn.Tanh())")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def build(:", r"Line 2 of .*model.py is not valid Python"),
        ("import no_such_package", r"line 2 of model.py raised ModuleNotFoundError"),
        ("raise SystemExit", r"line 2 of model.py raised SystemExit"),
        ("model = nn.Linear(1, 1)", r"defines no build\(\)"),
        ("def build(): pass", "returned NoneType"),
        ("build = lambda: zoo.freeze_layer(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)))", "nothing to train"),
        ("build = lambda: nn.Sequential(nn.Flatten(), nn.LSTM(64, 10))", "returns several values"),
        ("build = lambda: nn.Sequential(nn.Linear(8, 1), nn.Flatten(0))", "Keep the batch as the first axis"),
        ("build, loss = zoo.build_image_model, 3", "loss in .* is not a function"),
        ("build, loss = zoo.build_image_model, nn.CrossEntropyLoss(reduction='none')", r"returns shape \(3,\)"),
        (
            "build, loss = zoo.build_image_model, lambda output, target: output.log().mean()",
            "In torch itself, the loss is NaN",
        ),
        (
            "build = lambda: zoo.TokenClassifier(lambda m, x, _: x[:, 0], max_norm=0.1)",
            r"'embed' \(Embedding\) overwrites",
        ),
        (
            "build = lambda: zoo.TokenClassifier(lambda m, x, _: x[:, 0], sparse=True)",
            r"'embed' \(Embedding\).*sparse=False",
        ),
        (
            "def build():\n    model = zoo.build_image_model(nn.Linear(8, 8), nn.Linear(8, 8))\n"
            "    model.layers[2].weight.data = model.layers[1].weight.data\n    return model",
            "assign the parameter itself",
        ),
    ],
)
def test_invalid_model_file_is_rejected(source, message, export):
    with pytest.raises(ModelError, match=message):
        export(source)


def test_missing_model_file_is_named(export, tmp_path):
    with pytest.raises(ModelError, match=r"absent\.py does not exist"):
        export("", model_file=tmp_path / "absent.py")


@pytest.mark.parametrize("build", ["lambda: zoo.build_image_model(nn.MaxPool2d(2))", "lambda: zoo.build_resnet18(8)"])
@pytest.mark.parametrize(
    "settings", [{}, {"sample": None, "input_shape": (1, 8, 8), "class_count": 10}], ids=["real", "synthetic"]
)
def test_verification_detects_gradient_shared_between_tied_maxima(build, settings, export, monkeypatch):
    def select_all_maxima(pool, apply_relu):
        return 1 - mask_greater_than(pool._maxima, pool._taps)

    monkeypatch.setattr(pooling._MaxPool, "_build_argmax_mask", select_all_maxima)
    with pytest.raises(ModelError, match=r"does not match torch.*the gradient of layers\.\d\.(bias|weight)"):
        export(f"build = {build}", **settings)


def test_verification_detects_small_error_behind_zero_weights(export, monkeypatch):
    correct_rule = TRANSLATION_RULES["tanh_backward"]
    monkeypatch.setitem(TRANSLATION_RULES, "tanh_backward", lambda *args: correct_rule(*args) * 1.002)
    source = """
        def build():
            model = zoo.build_sequential_model(nn.Flatten(), nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 8))
            nn.init.zeros_(model.layers[3].weight)
            return model
    """
    with pytest.raises(ModelError, match=r"layers.1.bias in the layer 'layers.1' \(Linear\) is off by 0.20%"):
        export(source)


@pytest.mark.parametrize("expression", ["x * min(len(x), 10)", "x * (len(x) % 9)"])
def test_verification_detects_wrong_batch_size_fit(expression, export):
    with pytest.raises(ModelError, match="does not match torch on a batch of 32"):
        export(make_layer_source(expression))


@pytest.mark.parametrize("module", ["random", "numpy.random"])
def test_rare_branch_on_global_generator_is_rejected(module, export):
    with pytest.raises(ModelError, match="draws from Python's or NumPy's random numbers"):
        export(make_layer_source(f"-x if {module}.random() < 0.001 else x") + "    import random, numpy")
