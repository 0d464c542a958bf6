"""Schedules for the devices' learning rate, as functions of the rounds since the schedule last restarted.

A round is one update for each online device, so a schedule has the same meaning for any fleet and method.
"""

import math
from dataclasses import dataclass

from coordinator.methods.recipe import RunContext
from coordinator.state.builtin_keys import AGE_AT_RESTART_KEY


@dataclass(frozen=True)
class InverseTimeDecay:
    """Returns `1 / (1 + age / half_life_rounds)`."""

    half_life_rounds: float
    restart_warmup_rounds: float = 0.0

    def __call__(self, run: RunContext) -> float:
        return 1 / (1 + _compute_age(run, self.restart_warmup_rounds) / self.half_life_rounds)


@dataclass(frozen=True)
class CosineDecay:
    """Returns a factor of about 0.5 at `half_life_rounds`, and `min_factor` from twice that age onwards."""

    half_life_rounds: float
    restart_warmup_rounds: float = 0.0
    min_factor: float = 0.02

    def __call__(self, run: RunContext) -> float:
        progress = min(1.0, _compute_age(run, self.restart_warmup_rounds) / self.half_life_rounds / 2)
        return self.min_factor + (1 - self.min_factor) * (1 + math.cos(math.pi * progress)) / 2


def _compute_age(run: RunContext, warmup_rounds: float) -> float:
    """Return the schedule's age in rounds.

    A restart takes effect over `warmup_rounds`, because a jump in the learning rate destabilises a converged model.
    """
    rounds_since_restart = run.rounds - run.restarted_at
    if rounds_since_restart >= warmup_rounds:
        return rounds_since_restart
    age_at_restart = float(run.builtin_notes.get(AGE_AT_RESTART_KEY, 0.0))
    return rounds_since_restart + age_at_restart * (1 - rounds_since_restart / warmup_rounds) ** 3
