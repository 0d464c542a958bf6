"""Defines the distillation losses on the public set, which the coordinator and the agent share."""

import numpy as np

from model_runtime.data import Array
from model_runtime.steering import softmax

PUBLIC_INPUTS_KEY = "public-inputs"
"""The name of the job attachment that contains the inputs of the public set."""
CONSENSUS_KEY = "consensus"
"""The name of the job attachment that contains the mean of the other devices' outputs on the public set."""
_EPSILON = 1e-6


def compute_kl_gradient(target_probabilities: Array, logits: Array) -> Array:
    """Return the gradient of the batch mean of KL(target_probabilities || softmax(logits)) with respect to `logits`."""
    return np.asarray((softmax(logits) - target_probabilities) / len(logits))


def sharpen_probabilities(probabilities: Array, temperature: float) -> Array:
    return softmax(np.log(np.maximum(probabilities, 1e-30)), temperature)


def compute_cross_correlation_loss(
    logits: Array, consensus_logits: Array, off_diagonal_weight: float
) -> tuple[float, Array]:
    """Return FCCL's loss and its gradient with respect to `logits`.

    The target correlation is 1 between the same class of `logits` and `consensus_logits`, and -1 between different
    classes.
    """
    local_z, std = _standardise_columns(logits)
    consensus_z, _ = _standardise_columns(consensus_logits)
    is_diagonal = np.eye(logits.shape[1], dtype=bool)
    error = local_z.T @ consensus_z / len(logits) - np.where(is_diagonal, 1, -1)
    weighted_error = np.where(is_diagonal, 1, off_diagonal_weight) * error
    z_gradient = consensus_z @ (2 * weighted_error).T / len(logits)
    logit_gradient = (z_gradient - z_gradient.mean(0) - local_z * (z_gradient * local_z).mean(0)) / std
    return float((weighted_error * error).sum()), logit_gradient


def _standardise_columns(logits: Array) -> tuple[Array, Array]:
    """Return the z-scores of each column of `logits`, and each column's standard deviation."""
    std = np.sqrt(logits.var(0) + _EPSILON)
    return (logits - logits.mean(0)) / std, std
