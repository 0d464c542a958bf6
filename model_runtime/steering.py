"""Defines the trainer interface for methods that need more than the task gradient.

A graph has only the capabilities that were requested when it was exported.
"""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, Protocol, cast

import numpy as np

from fleet_protocol.errors import CoveyError
from model_runtime.data import Array
from model_runtime.spec import ModelSpec, Vector

Capability = Literal["steering", "input-gradient", "layer-inputs"]
"""An optional operation of an exported graph. "steering" computes logits, and backpropagates a given logit gradient."""
GRAPH_NAMES_BY_CAPABILITY: dict[Capability, tuple[str, ...]] = {
    "steering": ("outputs", "forward", "steered"),
    "input-gradient": ("input-gradient",),
    "layer-inputs": ("layer-inputs",),
}
"""The auxiliary graphs that implement each capability.

"outputs" computes the logits in eval mode, and "forward" in training mode. "steered" is the training step with an
injected logit gradient.
"""
LogitGradientFunction = Callable[[Array], Array]
"""Maps logits of shape (batch_size, class_count) to dL/dlogits, including any factor 1/batch_size."""


class LayerSpec(NamedTuple):
    """A linear or convolution layer with a trainable weight."""

    weight_name: str
    bias_name: str | None
    fan_in: int
    """The number of inputs of each output. The layer multiplies them by `weight.reshape(-1, fan_in)`."""


class LayerInput(NamedTuple):
    weight_name: str
    bias_name: str | None
    input_matrix: Array
    """The inputs, of shape (row_count, fan_in). A convolution has one row for each patch."""


class ExtendedTrainer(Protocol):
    spec: ModelSpec
    weights: Vector
    gradient: Vector

    def compute_gradient(self, x: Array, y: Array, rng: np.random.Generator) -> float: ...

    def compute_logits(self, x: Array, weights: Vector | None = None) -> Array:
        """Return the eval-mode logits of any number of samples at `weights` or `self.weights`. Requires "steering"."""

    def compute_injected_gradient(
        self, x: Array, y: Array | None, logit_gradient_fn: LogitGradientFunction, rng: np.random.Generator
    ) -> float:
        """Fill `gradient` with that of the task loss plus sum(G * logits), and return the task loss.

        G is `logit_gradient_fn` of the logits of the same training-mode pass. If `y` is `None`, the task loss is 0 and
        the statistics are not updated. Requires "steering".
        """

    def compute_input_gradient(self, x: Array, logit_gradient: Array, weights: Vector | None = None) -> Array:
        """Return d sum(logit_gradient * logits) / dx, in eval mode. Requires "input-gradient"."""

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        """The trainable linear and convolution layers. Requires "layer-inputs"."""

    def compute_layer_inputs(self, x: Array) -> Iterator[LayerInput]:
        """Yield the eval-mode input of each of `layers`. Requires "layer-inputs"."""


def require_extended_trainer(trainer: object) -> ExtendedTrainer:
    """Return `trainer`, or raise `CoveyError` if it has no capability. Each method checks its own capability."""
    has_methods = hasattr(trainer, "compute_logits") or hasattr(trainer, "compute_layer_inputs")
    if not getattr(trainer, "capabilities", has_methods):
        raise create_missing_capability_error("steering")
    return cast(ExtendedTrainer, trainer)


def create_missing_capability_error(capability: Capability) -> CoveyError:
    return CoveyError(
        "This method needs more than the task's gradient, and the model was exported without the ability "
        f"{capability!r}.",
        hint="Name it in the recipe's abilities, and start a fresh run.",
    )


def log_softmax(logits: Array, temperature: float = 1.0) -> Array:
    shifted = (logits - logits.max(axis=-1, keepdims=True)) / temperature
    return cast(Array, shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def softmax(logits: Array, temperature: float = 1.0) -> Array:
    return np.exp(log_softmax(logits, temperature))
