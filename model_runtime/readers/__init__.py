"""Reads samples from a device's files, according to the project's `Layout`."""

from typing import TYPE_CHECKING

from fleet_protocol.lazy_imports import create_lazy_getattr
from model_runtime.readers.data_source import DataSource, read_samples
from model_runtime.readers.files import list_data_files

if TYPE_CHECKING:
    from model_runtime.readers.layout_completion import survey
    from model_runtime.readers.layout_inference import infer_layout
    from model_runtime.readers.prediction_inputs import convert_to_input_batch, read_inputs
else:
    __getattr__ = create_lazy_getattr(
        __name__,
        {
            "model_runtime.readers.layout_inference": ["infer_layout"],
            "model_runtime.readers.prediction_inputs": ["convert_to_input_batch", "read_inputs"],
            "model_runtime.readers.layout_completion": ["survey"],
        },
    )

__all__ = [
    "DataSource",
    "convert_to_input_batch",
    "infer_layout",
    "list_data_files",
    "read_inputs",
    "read_samples",
    "survey",
]
