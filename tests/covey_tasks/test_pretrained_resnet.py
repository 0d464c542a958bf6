"""Tests of the built-in task with a pretrained ResNet-18."""

import runpy

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch

import covey
from coordinator.project import Project
from fleet_protocol.errors import CoveyError


def test_weights_are_not_downloaded_without_download_flag(tmp_path):
    with pytest.raises(CoveyError, match="Add --download"):
        covey.init(tmp_path, "image-folders")
    assert not list(tmp_path.iterdir())


@pytest.mark.full
def test_training_changes_only_the_head(tmp_path):
    project_directory = covey.init(tmp_path / "project", "image-folders", download=True)
    summary = covey.simulate(project_directory)
    assert summary.stopped_by == "accuracy"

    pretrained = safetensors.torch.load_file(project_directory / "resnet18.safetensors")
    tuned = safetensors.torch.load_file(covey.export(project_directory, tmp_path / "tuned.safetensors"))
    assert {key for key in pretrained if not torch.equal(pretrained[key], tuned[key])} == {"fc.weight", "fc.bias"}

    module = runpy.run_path(str(project_directory / "model.py"))["build"]().eval()
    module.load_state_dict(tuned)
    test_set = Project.load(project_directory).read(project_directory / "test")
    x = np.asarray(test_set.x, np.float32)
    onnx_output = onnxruntime.InferenceSession(covey.export(project_directory, tmp_path / "tuned.onnx")).run(
        None, {"x": x}
    )[0]
    with torch.no_grad():
        np.testing.assert_allclose(onnx_output[::10], module(torch.from_numpy(x[::10])), atol=1e-3)
    assert (onnx_output.argmax(1) == test_set.y).mean() == pytest.approx(summary.accuracy, abs=0.004)
