"""Defines the errors of a model and of the hardware that runs it."""

from fleet_protocol.errors import CoveyError


class ModelError(CoveyError):
    """A model file cannot be loaded or run on the data, or its results differ from those of its graph."""


class GpuError(CoveyError):
    """The GPU cannot be used. The caller may fall back to the CPU."""
