"""The `[privacy]` section of `covey.toml`."""

from typing import Annotated

from pydantic import Field, model_validator

from coordinator.config_section import ConfigSection
from fleet_protocol.plans import PrivacyParameters
from fleet_protocol.privacy_accounting import compute_noise_multiplier

PRIVATE_METHOD_NAME = "private"
ENABLING_KEYS = ("masking", "epsilon", "clip")
"""The keys that enable privacy. Every other key of the section requires `epsilon`."""


class PrivacySettings(ConfigSection):
    masking: bool = False
    """Whether devices mask their updates, so that the coordinator can decode only sums (secure aggregation)."""
    epsilon: Annotated[float, Field(ge=0.001, le=1000)] | None = None
    delta: Annotated[float, Field(ge=1e-30, lt=1)] = 1e-5
    local: bool = False
    """Whether each device adds the noise to its own update (local differential privacy)."""
    releases: Annotated[int, Field(ge=1, le=100_000)] = 20
    """The maximum number of releases that one device may contribute to. A release is one sum of updates."""
    clip: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    """The maximum L2 norm of an update."""

    @model_validator(mode="after")
    def _require_epsilon(self) -> PrivacySettings:
        for name in ("delta", "local", "releases"):
            if self.epsilon is None and name in self.model_fields_set and getattr(self, name):
                raise ValueError(f"{name} is part of a privacy budget, so set epsilon too, or remove {name}")
        return self

    @property
    def is_enabled(self) -> bool:
        return any(getattr(self, name) for name in ENABLING_KEYS)

    @property
    def noise_multiplier(self) -> float:
        """The standard deviation of the noise, as a multiple of the clip norm."""
        return compute_noise_multiplier(self.epsilon, self.releases, self.delta) if self.epsilon else 0.0

    def create_privacy_parameters(self) -> PrivacyParameters:
        """Return the clip norms and the noise multiplier that devices apply.

        The noise is proportional to the clip norms, so the norms are small if `epsilon` is set. Otherwise they only
        bound the values that a device sends.
        """
        default_clip_norm = 0.45 if self.epsilon else 4.0
        return PrivacyParameters(
            clip_norm=self.clip or default_clip_norm,
            statistics_clip=0.25 if self.epsilon else 2.0,
            noise_multiplier=self.noise_multiplier if self.local else None,
        )
