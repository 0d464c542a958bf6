"""The privacy accountant's conversion between noise and epsilon."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prv_accountant import GaussianMechanism, PRVAccountant

from fleet_protocol.privacy_accounting import compute_epsilon, compute_noise_multiplier


@pytest.mark.parametrize(
    ("noise_multiplier", "release_count", "epsilon"), [(1, 1, 4.377), (2, 10, 7.511), (5, 100, 9.997)]
)
def test_epsilon_matches_known_values(noise_multiplier, release_count, epsilon):
    assert compute_epsilon(noise_multiplier, release_count, 1e-5) == pytest.approx(epsilon, abs=5e-4)


@pytest.mark.parametrize(
    ("noise_multiplier", "release_count", "delta"), [(1, 1, 1e-5), (2, 10, 1e-5), (5, 100, 1e-5), (30, 50, 1e-8)]
)
def test_epsilon_matches_independent_accountant(noise_multiplier, release_count, delta):
    """`PRVAccountant` composes discrete distributions of the privacy loss, and uses no closed form."""
    accountant = PRVAccountant(
        GaussianMechanism(noise_multiplier),
        eps_error=0.01,
        delta_error=delta / 1e3,
        max_self_compositions=release_count,
    )
    lower_bound, _, upper_bound = accountant.compute_epsilon(delta, release_count)
    assert lower_bound <= compute_epsilon(noise_multiplier, release_count, delta) <= upper_bound < lower_bound + 0.03


@given(st.floats(0.01, 1e4), st.integers(1, 10**6), st.floats(1e-12, 0.1))
def test_derived_noise_spends_exactly_the_budget(epsilon, release_count, delta):
    noise_multiplier = compute_noise_multiplier(epsilon, release_count, delta)
    assert epsilon * (1 - 1e-6) <= compute_epsilon(noise_multiplier, release_count, delta) <= epsilon
    rho = release_count / (2 * noise_multiplier**2)
    assert epsilon <= rho + 2 * math.sqrt(rho * math.log(1 / delta))  # The looser zero-concentrated DP bound.


def test_epsilon_is_zero_without_releases():
    assert compute_epsilon(1, 0, 1e-5) == 0


def test_epsilon_is_infinite_without_noise():
    assert compute_epsilon(0, 1, 1e-5) == math.inf
