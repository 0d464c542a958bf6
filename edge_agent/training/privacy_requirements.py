"""Defines the privacy requirements of a device's owner. Only an agent with requirements or a private job loads this."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from fleet_protocol.errors import CoveyError

MASKING = "masking"
NOISE = "noise"


@dataclass(frozen=True)
class PrivacyRequirements:
    required_protections: Collection[str] = ()
    keyholder_key: str | None = None
    """The key holder's public key, which is the only key to which the device encrypts its mask seeds."""
    epsilon: float | None = None
    delta: float | None = None
    """`epsilon` and `delta` are the device's privacy budget over all runs."""

    def __post_init__(self) -> None:
        if unknown := set(self.required_protections) - {MASKING, NOISE}:
            raise CoveyError(f"--require takes {MASKING} or {NOISE}, not {min(unknown)!r}.")
        if MASKING in self.required_protections and not self.keyholder_key:
            raise CoveyError(
                "--require masking needs --keyholder KEY, or the coordinator could name a key of its own.",
                hint="Ask the key holder's operator for the output of `covey keyholder show`.",
            )
        if self.keyholder_key and not re.fullmatch(r"[A-Za-z0-9+/]{43}=", self.keyholder_key):
            raise CoveyError(
                "--keyholder takes the 44 characters that `covey keyholder show` prints.", hint="Copy all of them."
            )
        requires_noise = NOISE in self.required_protections
        if {self.epsilon is not None, self.delta is not None} != {requires_noise}:
            raise CoveyError(
                "--require noise, --epsilon and --delta must be used together.", hint="Give all three, or none."
            )
        if requires_noise and not (0 < (self.epsilon or 0) <= 1000 and 0 < (self.delta or 0) < 1):
            raise CoveyError(
                f"--epsilon is {self.epsilon} and --delta is {self.delta}; "
                "expected 0 < epsilon <= 1000, 0 < delta < 1.",
                hint="Try 8 and 1e-5.",
            )

    def check_disclosures(self, allowed_disclosures: Collection[str]) -> None:
        if self.required_protections and allowed_disclosures:
            raise CoveyError(
                f"--share {min(allowed_disclosures)} would reveal what --require protects.", hint="Omit one of them."
            )
