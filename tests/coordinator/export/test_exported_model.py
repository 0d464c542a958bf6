"""Tests of the export process, and of what its output provides without `model.py`."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from torch.nn import functional as F

from coordinator.export import ERROR_FILE, ExportedModel, ExportRequest
from fleet_protocol.errors import CoveyError
from model_runtime.data import Samples
from tests.coordinator.export import zoo
from tests.coordinator.export.torch_reference import build_reference_module, to_tensor


def run_exporter(project_directory, output_directory):
    output_directory.mkdir()
    request = ExportRequest(
        model_file=project_directory / "model.py", seed=3, batch_size=8, input_shape=(4,), class_count=3
    )
    command = [sys.executable, "-m", "coordinator.export", output_directory]
    return subprocess.run(command, input=request.model_dump_json(), text=True, capture_output=True).returncode


def test_process_exports_multi_file_project_without_modifying_it(tmp_path):
    project_directory = tmp_path / "project"
    project_directory.mkdir()
    (project_directory / "width.txt").write_text("3")
    (project_directory / "parts.py").write_text(
        "import torch\nhead = lambda: torch.nn.Linear(4, int(open('width.txt').read()))"
    )
    (project_directory / "model.py").write_text("from parts import head as build")

    assert run_exporter(project_directory, tmp_path / "export") == 0
    assert sorted(file.name for file in project_directory.iterdir()) == ["model.py", "parts.py", "width.txt"]
    shutil.rmtree(project_directory)
    torch.manual_seed(3)
    expected = torch.nn.utils.parameters_to_vector(torch.nn.Linear(4, 3).parameters()).detach()
    np.testing.assert_array_equal(ExportedModel(tmp_path / "export").initial_weights, expected)


def test_process_writes_error_on_one_line(tmp_path):
    (tmp_path / "model.py").write_text("def build():\n    raise ValueError('two\\nlines')")
    assert run_exporter(tmp_path, tmp_path / "export") == 2
    assert [file.name for file in (tmp_path / "export").iterdir()] == [ERROR_FILE]
    assert "line 2 of model.py raised ValueError (two lines)" in (tmp_path / "export" / ERROR_FILE).read_text()


def test_metrics_match_torch_and_onnx_for_any_weights(export, digits):
    model = export("build = zoo.MODELS['residual']")
    samples = Samples(digits.x[:301], digits.y[:301])
    x, y = samples.get_batch(slice(None), model.spec.data)
    for seed in (0, 1):
        weights = model.initial_weights + np.random.default_rng(seed).random(model.spec.size, np.float32) / 20
        output = build_reference_module(zoo.MODELS["residual"], model, weights).eval()(to_tensor(x))
        onnx_output = onnxruntime.InferenceSession(model.to_onnx(weights)).run(None, {"x": x})[0]
        score = model.evaluate(weights, samples)
        assert score.loss == pytest.approx(F.cross_entropy(output, to_tensor(y)).item(), rel=1e-4)
        assert score.accuracy == (output.argmax(1).numpy() == y).mean() == (onnx_output.argmax(1) == y).mean()


def test_onnx_model_uses_standard_operators(export):
    model = export("build = lambda: zoo.build_image_model(nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout())")
    graph = onnx.load_from_string(model.to_onnx(model.initial_weights)).graph
    operators = [node.op_type for node in graph.node]
    assert operators == ["Div", "Conv", "BatchNormalization", "Relu", "MaxPool", "Reshape", "Gemm"]
    assert [port.name for port in (*graph.input, *graph.output)] == ["x", "output"]
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"


def test_safetensors_rounds_counters(export):
    model = export("build = zoo.MODELS['batch norm 1d']")
    state = safetensors.torch.load(model.to_safetensors(np.full(model.spec.size, 2.6, np.float32)))
    torch.testing.assert_close(state["layers.3.num_batches_tracked"], torch.tensor(3))


def test_safetensors_fills_tied_keys(export):
    model = export("build = zoo.MODELS['embedding tied']")
    state = safetensors.torch.load(model.to_safetensors(np.full(model.spec.size, 2, np.float32)))
    assert "decode.weight" not in [tensor.name for tensor in model.spec.trainable]
    assert (state["decode.weight"] == 2).all()


def test_export_with_missing_file_is_rejected(export, tmp_path):
    export("build = zoo.MODELS['linear']")
    (tmp_path / "export/train.onnx").unlink()
    with pytest.raises(CoveyError, match=r"train\.onnx"):
        ExportedModel(tmp_path / "export")


def test_export_of_another_format_is_rejected(export, tmp_path):
    export("build = zoo.MODELS['linear']")
    manifest = tmp_path / "export/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    with pytest.raises(CoveyError, match="another release"):
        ExportedModel(tmp_path / "export")
