"""Tracks the privacy budget that each device has spent, and whether it may take part in another release."""

from pydantic import Field

from fleet_protocol.data_model import DataModel
from fleet_protocol.masking import UnmaskPolicy
from fleet_protocol.privacy_accounting import compute_epsilon

_ROUNDING_MARGIN = 1 - 1e-11
"""This factor keeps a sum that exactly meets the budget from exceeding it through rounding."""


class PrivacyState(DataModel):
    """The privacy records of a run. They are separate from the method's state, which a rollback clears."""

    is_masked: bool = Field(default=False, alias="masked")
    uses_local_noise: bool = Field(default=False, alias="local")
    epsilon_budget: float | None = Field(default=None, alias="budget")
    delta: float | None = None
    spent_by_device: dict[str, float] = Field(default={}, alias="spent")
    """For each device, the sum of `1 / noise_multiplier**2` over its releases.

    This quantity is additive across runs with different noise multipliers.
    """
    unmask_policy: UnmaskPolicy | None = Field(default=None, alias="terms")
    """The last `UnmaskPolicy` received from the key holder."""
    wait_reason: str | None = Field(default=None, alias="waiting")
    """The reason why no buffer can be released."""

    @property
    def max_spent_epsilon(self) -> float | None:
        """The largest epsilon that any device has spent, or `None` if the run has no budget."""
        if self.epsilon_budget is None or self.delta is None:
            return None
        max_spent = max(self.spent_by_device.values(), default=0.0)
        return compute_epsilon(1.0, max_spent * _ROUNDING_MARGIN, self.delta)


class PrivacyBudget:
    def __init__(self, state: PrivacyState, noise_multiplier: float, max_release_count: int) -> None:
        """A `noise_multiplier` of 0 means that there is no budget."""
        self._state = state
        self._release_cost = noise_multiplier**-2 if noise_multiplier else 0.0
        self._limit = max_release_count * self._release_cost
        self.exhausted_names = {name for name in state.spent_by_device if self._is_exhausted(name)}

    def charge_device(self, device_name: str) -> None:
        if self._release_cost:
            self._state.spent_by_device[device_name] = (
                self._state.spent_by_device.get(device_name, 0.0) + self._release_cost
            )
            if self._is_exhausted(device_name):
                self.exhausted_names.add(device_name)

    def _is_exhausted(self, device_name: str) -> bool:
        return (
            bool(self._release_cost)
            and (self._state.spent_by_device[device_name] + self._release_cost) * _ROUNDING_MARGIN > self._limit
        )
