"""Defines the request that the export process reads, and the file in which it reports an error."""

from pathlib import Path

from pydantic import ConfigDict, PositiveInt

from fleet_protocol.data_model import DataModel
from model_runtime.layout import Layout
from model_runtime.spec import ElementType
from model_runtime.steering import Capability

ERROR_FILE = "error.txt"


class ExportRequest(DataModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model_file: Path
    seed: int
    batch_size: PositiveInt
    """The batch size for which the graphs are tuned and verified. They accept any batch size."""
    sample_path: Path | None = None
    """The path of real data, from which shapes are inferred and on which the graphs are verified."""
    layout: Layout = Layout()
    project_directory: Path | None = None
    standardise: bool = False
    """Whether the model receives standardised features, and so must be verified on them."""
    input_shape: tuple[PositiveInt, ...] | None = None
    input_type: ElementType | None = None
    class_count: PositiveInt | None = None
    weights_path: Path | None = None
    fresh_patterns: tuple[str, ...] = ()
    """The patterns of `[model] fresh`, which select the tensors that are not loaded from `weights_path`."""
    freeze_patterns: tuple[str, ...] = ()
    capabilities: tuple[Capability, ...] = ()
    """The capabilities to build graphs for. They must be sorted, because the request is part of the cache key."""
