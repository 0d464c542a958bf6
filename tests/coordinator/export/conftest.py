"""Fixtures that export a model in the test's own process."""

import textwrap
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

from coordinator.export import ExportedModel, ExportRequest
from model_runtime.data import Samples

PREAMBLE = (
    "import torch; from torch import nn; import torch.nn.functional as F; from tests.coordinator.export import zoo\n"
)


@pytest.fixture(scope="session")
def digits():
    dataset = load_digits()
    return Samples(dataset.images[:, None].astype(np.uint8), dataset.target)


@pytest.fixture
def export(tmp_path, digits):
    """Return a function that exports `source`, which starts on line 2 of the model file, with `sample` as data."""
    from coordinator.export import exporter

    def export(source, sample=digits, **settings):
        (tmp_path / "model.py").write_text(PREAMBLE + textwrap.dedent(source).lstrip("\n"))
        if isinstance(sample, Path):
            settings["sample_path"] = sample
        elif sample is not None:
            np.savez(tmp_path / "sample.npz", x=sample.x, y=sample.y)
            settings["sample_path"] = tmp_path / "sample.npz"
        output_directory = tmp_path / "export"
        output_directory.mkdir(exist_ok=True)
        defaults = {"model_file": tmp_path / "model.py", "seed": 0, "batch_size": 32}
        exporter.export_model(ExportRequest(**defaults | settings), output_directory)
        return ExportedModel(output_directory)

    return export
