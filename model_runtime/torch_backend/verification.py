"""Compares a graph's results with those of the user's module in eager torch."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from model_runtime.data import Array
from model_runtime.errors import ModelError
from model_runtime.graph_trainer import GraphTrainer
from model_runtime.spec import Vector
from model_runtime.torch_backend.determinism import SeededRandomMode, disable_fused_kernels
from model_runtime.torch_backend.model import TorchModel
from model_runtime.torch_backend.outputs import copy_to_tensor

NamedResults = dict[str, Array]
"""Results by their description in an error message, ordered so that the origin of a mismatch comes first."""

_MAX_BATCH_SIZE = 256
_RELATIVE_TOLERANCE = 2e-4
# Rounding can change the branch of a ReLU or a maximum, which in a deep network changes gradients by far more than the
# tolerance. A larger error is therefore accepted if torch's own result changes comparably when the weights are
# perturbed by a few rounding errors. A perturbation preserves ties, so a mishandled tie is still detected.
_PERTURBATION_SCALE = 1e-6
_PERTURBATION_COUNT = 3
_SENSITIVITY_FACTOR = 4


def generate_verification_cases(model: TorchModel, batch_size: int) -> Iterator[tuple[Vector, Array, Array]]:
    """Yield (weights, x, y) for a full batch at the initial weights, and for a small batch at perturbed weights.

    The second case is needed because a weight of zero masks the gradients of all earlier layers.
    """
    yield model.initial_weights, *model.sample_batch(min(max(batch_size, 2), _MAX_BATCH_SIZE), seed=1)
    rng = np.random.default_rng(0)
    weights = model.initial_weights.copy()
    views = model.spec.get_tensor_views(weights)
    for tensor in model.spec.trainable:
        view = views[tensor.name]
        view += 0.1 * (float(np.abs(view).mean()) or 0.1) * rng.standard_normal(view.shape, dtype=np.float32)
    x, y = model.sample_batch(7 if batch_size != 7 else 4, seed=2)
    run_torch_training_step(model, weights, x, y)  # This also changes the statistics from their initial values.
    yield model.get_weights(), x, y


def run_graph_training_step(
    model: TorchModel, trainer: GraphTrainer, weights: Vector, x: Array, y: Array
) -> NamedResults:
    trainer.weights[:] = weights
    loss = trainer.compute_gradient(x, y, np.random.default_rng(0))
    results = np.concatenate([trainer.gradient, trainer.weights[model.spec.trainable_size :]])
    return _label_results(model, loss, model.spec.get_tensor_views(results))


def run_torch_training_step(model: TorchModel, weights: Vector, x: Array, y: Array) -> NamedResults:
    model.set_weights(weights)
    with model.use_mode(training=True), SeededRandomMode():
        _, loss = model.compute_output_and_loss(copy_to_tensor(x), copy_to_tensor(y))
        gradients = {
            name: gradient.numpy()
            for name, gradient in zip(model.trained_tensor_names, model.compute_gradients(loss), strict=True)
        }
    return _label_results(model, loss.item(), model.spec.get_tensor_views(model.get_weights()) | gradients)


def _label_results(model: TorchModel, loss: float, results: dict[str, Vector]) -> NamedResults:
    return {
        **{_label_statistic(model, tensor.name): results[tensor.name] for tensor in model.spec.statistics},
        "the loss": np.array(loss),
        **{
            f"the gradient of {name} in {model.describe_tensor_layer(name)}": results[name]
            for name in reversed(model.trained_tensor_names)
        },
    }


def _label_statistic(model: TorchModel, name: str) -> str:
    return f"the new value of {name} in {model.describe_tensor_layer(name)}"


def _compute_norm(array: Array) -> float:
    return math.sqrt(np.square(array, dtype=np.float64).sum())


def find_mismatch(
    model: TorchModel,
    actual: NamedResults,
    compute_reference: Callable[[TorchModel, Vector, Array, Array], NamedResults],
    weights: Vector,
    x: Array,
    y: Array,
) -> str | None:
    """Describe the first of `actual` whose difference from the reference exceeds rounding error, or return `None`."""
    expected = {name: value for name, value in compute_reference(model, weights, x, y).items() if name in actual}
    for name, value in expected.items():
        if not np.isfinite(value).all():
            raise ModelError(
                f"In torch itself, {name} is NaN or infinite on a batch of {len(x)} from {model.samples.source}.",
                hint="Scale the inputs inside the model, and guard any logarithm, root or division.",
            )
    errors = {
        name: _compute_norm(actual[name] - value) if actual[name].shape == value.shape else math.inf
        for name, value in expected.items()
    }
    statistic_labels = {_label_statistic(model, tensor.name) for tensor in model.spec.statistics}
    norms = {name: _compute_norm(value) for name, value in expected.items()}
    max_norm = max(norm for name, norm in norms.items() if name not in statistic_labels)

    def compute_tolerance(name: str, margin: float) -> float:
        # A gradient that is analytically zero, like that of a bias before BatchNorm, consists only of rounding error,
        # so its norm is below its margin. The graph's float32 sums make that error several times larger than torch's.
        reference_norm = max(max_norm, norms[name]) if norms[name] < margin else norms[name]
        return _RELATIVE_TOLERANCE * reference_norm + 1e-6 * max_norm + margin

    for margins in _iterate_rounding_margins(
        model, expected, lambda perturbed: compute_reference(model, perturbed, x, y), weights
    ):
        mismatches = [name for name in expected if not errors[name] <= compute_tolerance(name, margins[name])]
        if not mismatches:
            return None
    return f"{mismatches[0]} is off by {errors[mismatches[0]] / (norms[mismatches[0]] or 1):.2%}"


def _iterate_rounding_margins(
    model: TorchModel, expected: NamedResults, compute_reference: Callable[[Vector], NamedResults], weights: Vector
) -> Iterator[dict[str, float]]:
    """Yield an extra tolerance for each result: first zero, then the sensitivity that each perturbation shows."""
    margins = dict.fromkeys(expected, 0.0)
    yield margins
    repeated = compute_reference(weights)
    if not all(np.array_equal(repeated[name], value) for name, value in expected.items()):
        return  # The model has hidden state, so its variation is not rounding error.

    def increase_margins(results: NamedResults) -> None:
        for name, value in expected.items():
            margins[name] = max(margins[name], _SENSITIVITY_FACTOR * _compute_norm(results[name] - value))

    with disable_fused_kernels():  # On large images, torch's two convolution kernels differ by 0.1 %.
        increase_margins(compute_reference(weights))
    rng = np.random.default_rng(0)
    for _ in range(_PERTURBATION_COUNT):
        perturbation = _PERTURBATION_SCALE * weights * rng.standard_normal(len(weights), dtype=np.float32)
        perturbation[model.spec.trainable_size :] = 0
        for perturbed in (weights + perturbation, weights - perturbation):  # One sign crosses any nearby kink.
            increase_margins(compute_reference(perturbed))
        yield margins
