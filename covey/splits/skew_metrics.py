"""Distances between each device's data and the pooled data. Devices are weighted by sample count."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.stats import wasserstein_distance
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from threadpoolctl import threadpool_limits

from model_runtime.data import Array, Samples

MinimumLossFunction = Callable[[Samples], float]
"""A function that returns the minimum of a fixed objective (mean loss plus a penalty) on the given samples."""


def concatenate_samples(device_samples: Sequence[Samples]) -> Samples:
    return Samples(
        np.concatenate([samples.x for samples in device_samples]),
        np.concatenate([samples.y for samples in device_samples]),
    )


def compute_device_emds(class_counts: Array) -> Array:
    """Return each device's earth mover's distance (EMD) from the pooled class distribution (Zhao et al. 2018).

    It is the sum over classes of |device share - pooled share|, from 0 to 2. Classes are unordered, so despite the
    name this is an L1 distance, equal to twice the total variation.
    """
    shares = class_counts / class_counts.sum(axis=1, keepdims=True)
    distances: Array = np.abs(shares - class_counts.sum(axis=0) / class_counts.sum()).sum(axis=1)
    return distances


def compute_mean_emd(class_counts: Array) -> float:
    return float(np.average(compute_device_emds(class_counts), weights=class_counts.sum(axis=1)))


def compute_feature_wasserstein(device_samples: Sequence[Samples]) -> float:
    """Return the 1-Wasserstein distance between a device's and the pooled values, averaged over features."""
    # Sorting the pooled values once here speeds up the sort that SciPy repeats for every device.
    pooled_columns = np.sort(concatenate_samples(device_samples).x.T)

    def compute_distance(samples: Samples) -> float:
        return float(np.mean(list(map(wasserstein_distance, samples.x.T, pooled_columns, strict=True))))

    return _compute_weighted_mean(device_samples, compute_distance)


def compute_gamma(device_samples: Sequence[Samples], compute_min_loss: MinimumLossFunction) -> float:
    """Return F* - sum of p_k F_k* (Li et al. 2020): the excess loss of one global model over per-device models."""
    # For models this small, thread synchronisation costs far more than the computation.
    with threadpool_limits(1):
        pooled_loss = compute_min_loss(concatenate_samples(device_samples))
        gap = pooled_loss - _compute_weighted_mean(device_samples, compute_min_loss)
    # The gap is negative only through solver tolerance.
    return max(0.0, gap)


def compute_min_log_loss(samples: Samples, l2_penalty: float) -> float:
    """Return the minimum log loss of softmax regression, plus `l2_penalty / 2` times its squared weights.

    The intercepts are not penalised, so a class absent from `samples` adds no loss and needs no fitting.
    """
    class_count = len(np.unique(samples.y))
    if class_count == 1:
        return 0.0
    if class_count == 2:
        # scikit-learn then fits one vector w, where softmax has w / 2 and -w / 2.
        l2_penalty /= 2
    model = LogisticRegression(alpha=l2_penalty * len(samples), max_iter=1000).fit(samples.x, samples.y)
    return float(log_loss(samples.y, model.predict_proba(samples.x)) + l2_penalty / 2 * np.square(model.coef_).sum())


def compute_min_squared_error(samples: Samples, l2_penalty: float) -> float:
    """Return the minimum half squared error of linear regression, plus `l2_penalty / 2` times its squared weights."""
    model = Ridge(alpha=l2_penalty * len(samples)).fit(samples.x, samples.y)
    errors = model.predict(samples.x).reshape(samples.y.shape) - samples.y
    return float(np.square(errors).sum() / len(samples) + l2_penalty * np.square(model.coef_).sum()) / 2


def _compute_weighted_mean(device_samples: Sequence[Samples], compute_metric: Callable[[Samples], float]) -> float:
    return float(
        np.average(
            [compute_metric(samples) for samples in device_samples],
            weights=[len(samples) for samples in device_samples],
        )
    )
