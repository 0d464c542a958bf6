"""The network that scores a device from its features, and its file format."""

from dataclasses import dataclass

import numpy as np

from coordinator.methods.selection.features import FEATURE_DESCRIPTIONS
from fleet_protocol import tensors
from fleet_protocol.errors import CoveyError, ProtocolError
from model_runtime.data import Array

HIDDEN_UNIT_COUNT = 16
_FORMAT_VERSION = 1
"""Increment this whenever the meaning of a feature changes."""
_TENSOR_LAYOUT = {
    "selector_format": ("U32", 1),
    "hidden_weights": ("F32", HIDDEN_UNIT_COUNT * len(FEATURE_DESCRIPTIONS)),
    "hidden_biases": ("F32", HIDDEN_UNIT_COUNT),
    "output_weights": ("F32", HIDDEN_UNIT_COUNT),
}
_RETRAIN_HINT = "Remove the file, and create a new one with `covey train-selector`."


@dataclass(frozen=True, eq=False)
class SelectorNetwork:
    """A network that scores each device independently, and therefore works for a fleet of any size."""

    hidden_weights: Array
    hidden_biases: Array
    output_weights: Array

    def compute_scores(self, features: Array) -> Array:
        """Return one score for each row of `features`."""
        scores: Array = np.tanh(features @ self.hidden_weights.T + self.hidden_biases) @ self.output_weights
        return scores

    def select_best_index(self, features: Array) -> int:
        return int(self.compute_scores(features).argmax())

    def to_bytes(self) -> bytes:
        arrays = {name: np.asarray(array, np.float32).ravel() for name, array in vars(self).items()}
        return bytes(tensors.encode_arrays({"selector_format": np.array([_FORMAT_VERSION], np.uint32), **arrays}).data)

    @classmethod
    def from_bytes(cls, content: bytes, file_name: str) -> SelectorNetwork:
        try:
            arrays = tensors.decode_arrays(content, _TENSOR_LAYOUT)
        except ProtocolError:
            message = f"{file_name} is corrupt, or is not a selector that this version of Covey can read."
            raise CoveyError(message, hint=_RETRAIN_HINT) from None
        format_version = int(arrays.pop("selector_format")[0])
        if format_version != _FORMAT_VERSION:
            message = f"{file_name} is a selector of format {format_version}; expected format {_FORMAT_VERSION}."
            raise CoveyError(message, hint=_RETRAIN_HINT)
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise CoveyError(f"{file_name} is corrupt: some of its weights are not finite.", hint=_RETRAIN_HINT)
        hidden_weights = arrays["hidden_weights"].reshape(HIDDEN_UNIT_COUNT, -1)
        return cls(hidden_weights, arrays["hidden_biases"], arrays["output_weights"])
