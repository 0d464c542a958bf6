"""Converts a project's `model.py` to graphs that run without torch.

`python -m coordinator.export DIRECTORY` runs the export in a subprocess. Importing this package loads no torch.
"""

from typing import TYPE_CHECKING

import model_runtime  # noqa: F401  This disables onnxruntime's telemetry before anything imports it.
from coordinator.export.request import ERROR_FILE, ExportRequest
from fleet_protocol.lazy_imports import create_lazy_getattr

if TYPE_CHECKING:
    from coordinator.export.exported_model import ExportedModel
else:
    __getattr__ = create_lazy_getattr(__name__, {"coordinator.export.exported_model": ["ExportedModel"]})

__all__ = ["ERROR_FILE", "ExportRequest", "ExportedModel"]
