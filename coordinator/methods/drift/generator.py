"""A small network that generates inputs from noise and a class, and the losses that make it generate hard samples."""

import math
from collections.abc import Sequence

import numpy as np

from model_runtime.data import Array
from model_runtime.spec import Vector
from model_runtime.steering import softmax

NOISE_DIMENSION = 32
_MIN_HIDDEN_SIZE = 4
_MAX_HIDDEN_SIZE = 128
_MAX_OUTPUT_WEIGHT_COUNT = 2**20
_LEAKY_RELU_SLOPE = np.float32(0.2)
_LEARNING_RATE = 0.01
_BETA1 = 0.9
_BETA2 = 0.999
_EPSILON = 1e-8


class ConditionalGenerator:
    """A network with one hidden layer and flat outputs between -1 and 1. Each instance starts with a new Adam state."""

    def __init__(self, class_count: int, output_size: int, weights: Vector | None, rng: np.random.Generator) -> None:
        hidden_size = min(_MAX_HIDDEN_SIZE, max(_MIN_HIDDEN_SIZE, _MAX_OUTPUT_WEIGHT_COUNT // output_size))
        self._shapes = [
            (NOISE_DIMENSION, hidden_size),
            (class_count, hidden_size),
            (hidden_size, output_size),
            (output_size,),
        ]
        if weights is None:
            scales = (0.5 / math.sqrt(NOISE_DIMENSION), 1, 0.5 / math.sqrt(hidden_size), 0)
            tensors = [
                scale * rng.standard_normal(math.prod(shape)) for scale, shape in zip(scales, self._shapes, strict=True)
            ]
            weights = np.concatenate(tensors, dtype=np.float32)
        self.weights = weights.copy()
        self._first_moment = np.zeros_like(weights)
        self._second_moment = np.zeros_like(weights)
        self._step_count = 0

    def __call__(self, noise: Array, labels: Array) -> Array:
        *_, output_weights, output_biases = self._get_tensors()
        outputs: Array = np.tanh(self._compute_hidden(noise, labels) @ output_weights + output_biases)
        return outputs

    def compute_gradient(self, noise: Array, labels: Array, output_gradient: Array) -> Vector:
        """Return the gradient of `sum(output_gradient * outputs)` with respect to the weights."""
        _, class_embeddings, output_weights, _ = self._get_tensors()
        hidden = self._compute_hidden(noise, labels)
        pre_tanh_gradient = output_gradient * (1 - self(noise, labels) ** 2)
        hidden_gradient = pre_tanh_gradient @ output_weights.T * np.where(hidden > 0, 1, _LEAKY_RELU_SLOPE)
        embedding_gradient = np.zeros_like(class_embeddings)
        np.add.at(embedding_gradient, labels, hidden_gradient)
        gradients = (
            noise.T @ hidden_gradient,
            embedding_gradient,
            hidden.T @ pre_tanh_gradient,
            pre_tanh_gradient.sum(axis=0),
        )
        return np.concatenate([gradient.ravel() for gradient in gradients], dtype=self.weights.dtype)

    def apply_adam_step(self, gradient: Vector) -> None:
        self._step_count += 1
        self._first_moment += (1 - _BETA1) * (gradient - self._first_moment)
        self._second_moment += (1 - _BETA2) * (gradient**2 - self._second_moment)
        denominator = np.sqrt(self._second_moment / (1 - _BETA2**self._step_count)) + _EPSILON
        self.weights -= _LEARNING_RATE / (1 - _BETA1**self._step_count) * self._first_moment / denominator

    def _compute_hidden(self, noise: Array, labels: Array) -> Array:
        noise_weights, class_embeddings, *_ = self._get_tensors()
        pre_activation = noise @ noise_weights + class_embeddings[labels]
        hidden: Array = np.maximum(pre_activation, _LEAKY_RELU_SLOPE * pre_activation)
        return hidden

    def _get_tensors(self) -> Sequence[Array]:
        flat_tensors = np.split(self.weights, np.cumsum([math.prod(shape) for shape in self._shapes[:-1]]))
        return [tensor.reshape(shape) for tensor, shape in zip(flat_tensors, self._shapes, strict=True)]


def compute_diversity_loss(noise: Array, outputs: Array) -> tuple[float, Array]:
    """Return a loss that penalises similar outputs for different noise, and its gradient with respect to `outputs`."""
    total_distance = 0.0
    gradient = np.empty_like(outputs)
    # All pairs at once would need memory that is quadratic in the batch size.
    for row in range(len(noise)):
        noise_distances = ((noise[row] - noise) ** 2).mean(axis=1)
        output_differences = outputs[row] - outputs
        total_distance += float(noise_distances @ np.abs(output_differences).mean(axis=1))
        gradient[row] = noise_distances @ np.sign(output_differences)
    pair_count = len(noise) ** 2
    loss = math.exp(-total_distance / pair_count)
    return loss, -2 * loss / (pair_count * outputs.shape[1]) * gradient


def compute_hard_sample_logit_gradients(
    student_logits: Array, teacher_logits: Array, teacher_weights: Array, labels: Array
) -> tuple[Array, Array]:
    """Return the generator loss's gradients with respect to `student_logits` and `teacher_logits`.

    The loss is the teachers' cross-entropy less their L1 distance from the student. The generator therefore seeks
    inputs that the teachers assign to their label, and on which the student disagrees.
    """
    sample_count, class_count = student_logits.shape
    sample_weights = teacher_weights[:, :, None] / sample_count
    distance_gradient = sample_weights * np.sign(student_logits - teacher_logits) / class_count
    cross_entropy_gradient = softmax(teacher_logits)
    cross_entropy_gradient[:, np.arange(sample_count), labels] -= 1
    return -distance_gradient.sum(axis=0), distance_gradient + sample_weights * cross_entropy_gradient
