"""Exact accounting for the Gaussian mechanism. Participation is public, so there is no amplification by sampling.

Each release adds noise of `noise_multiplier` times the clip norm to a sum that one device changes by at most the clip
norm. `release_count` releases compose to a single one with `noise_multiplier / sqrt(release_count)` (Dong, Roth and Su
2019), whose curve of epsilon against delta is known (Balle and Wang 2018). Rounding is always conservative.
"""

import math
from collections.abc import Callable
from functools import lru_cache

_BISECTION_STEP_COUNT = 60
_ASYMPTOTIC_THRESHOLD = -30.0


@lru_cache(maxsize=256)
def compute_epsilon(noise_multiplier: float, release_count: float, delta: float) -> float:
    if not release_count:
        return 0.0
    if not noise_multiplier:
        return math.inf
    mu = math.sqrt(release_count) / noise_multiplier
    return _find_minimum(lambda epsilon: _compute_delta(epsilon, mu) <= delta)


@lru_cache(maxsize=256)
def compute_noise_multiplier(epsilon: float, release_count: float, delta: float) -> float:
    """Return the smallest noise multiplier for which `compute_epsilon` does not exceed `epsilon`."""
    return _find_minimum(lambda noise: compute_epsilon(noise, release_count, delta) <= epsilon)


def _compute_delta(epsilon: float, mu: float) -> float:
    log_first_term = _compute_log_normal_cdf(mu / 2 - epsilon / mu)
    log_second_term = epsilon + _compute_log_normal_cdf(-mu / 2 - epsilon / mu)
    return math.exp(log_first_term) - math.exp(log_second_term)


def _compute_log_normal_cdf(x: float) -> float:
    """Return log Phi(x) without SciPy, which devices lack. Where erfc underflows, the series is exact to 9 digits."""
    if x > _ASYMPTOTIC_THRESHOLD:
        return math.log(math.erfc(-x / math.sqrt(2)) / 2)
    return -x * x / 2 - math.log(-x * math.sqrt(2 * math.pi)) + math.log1p(-(x**-2) + 3 * x**-4 - 15 * x**-6)


def _find_minimum(predicate: Callable[[float], bool]) -> float:
    """Return an upper bound, by bisection, on the smallest positive value that satisfies the monotonic `predicate`."""
    low = 0.0
    high = 1.0
    while not predicate(high):
        low = high
        high = 2 * high
    for _ in range(_BISECTION_STEP_COUNT):
        middle = (low + high) / 2
        low, high = (low, middle) if predicate(middle) else (middle, high)
    return high
