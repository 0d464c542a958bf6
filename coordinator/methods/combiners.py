"""Parts that merge a buffer of updates into one direction. Each tensor is averaged over the devices that trained it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from coordinator.methods.context_helpers import get_base_weights
from coordinator.methods.recipe import ClientUpdate, Recipe, RunContext
from coordinator.state.builtin_keys import DELTA_SUM_KEY
from coordinator.state.checkpoint import BufferEntry
from fleet_protocol.codecs import iter_block_slices
from model_runtime.spec import Vector


def compute_linear_combination(
    first_factor: float, first: Vector, second_factor: float, second: Vector, out: Vector | None = None
) -> Vector:
    """Return `first_factor * first + second_factor * second` without a full-size temporary. `out` may be `first`."""
    out = np.empty_like(first) if out is None else out
    for block in iter_block_slices(0, out.size):
        scaled = np.multiply(second[block], second_factor, dtype=out.dtype)
        # If these two calls are nested, mypy takes minutes to resolve NumPy's overloads.
        np.multiply(first[block], first_factor, out=out[block])
        out[block] += scaled
    return out


def accumulate_weighted_sum(run: RunContext, key: str, weight: float, vector: Vector) -> None:
    """Add `weight * vector` to `run.builtin_arrays[key]`, which starts at zero."""
    arrays = run.builtin_arrays
    arrays[key] = compute_linear_combination(1.0, arrays[key], weight, vector) if key in arrays else weight * vector


def sum_weights(entries: Sequence[BufferEntry]) -> float:
    return sum(entry.weight for entry in entries)


def iter_segments(offsets: Iterable[int], size: int) -> Iterator[slice]:
    """Yield the slices between the distinct `offsets` and `size`. The same devices train every weight of a slice."""
    return itertools.starmap(slice, itertools.pairwise([*sorted(set(offsets)), size]))


class WeightNormalizedCombiner:
    """The base of the combiners for which every buffer produces a full-size server step, whatever its total weight."""

    def divisor(self, buffer: Sequence[BufferEntry]) -> float:
        return sum_weights(buffer) or 1


@dataclass(frozen=True)
class MeanDelta:
    """Divides the weighted sum of the deltas by the sum of their weights, by their count, or by 1 (`nothing`).

    Dividing by the weights cancels a discount or a boost, although stale updates should produce a small server step.
    `excess` divides by the sum of the weights only if it is above 1.
    """

    divide_by: Literal["weight", "count", "excess", "nothing"] = "count"

    def fold(self, update: ClientUpdate, weight: float, run: RunContext) -> None:
        accumulate_weighted_sum(run, DELTA_SUM_KEY, weight, update.delta)

    def divisor(self, buffer: Sequence[BufferEntry]) -> float:
        if self.divide_by in ("nothing", "excess"):
            return max(1, sum_weights(buffer)) if self.divide_by == "excess" else 1
        return sum(entry.weight if self.divide_by == "weight" else entry.weight > 0 for entry in buffer) or 1

    def direction(self, run: RunContext) -> Vector:
        delta_sum: Vector = run.builtin_arrays.pop(DELTA_SUM_KEY)
        direction = np.empty_like(delta_sum)
        offsets = {entry.offset for entry in run.buffer}
        direction[: min(offsets)] = 0
        for segment in iter_segments(offsets, delta_sum.size):
            entries = [entry for entry in run.buffer if entry.offset <= segment.start]
            if self.divide_by in ("nothing", "excess"):
                divisor = self.divisor(run.buffer) * (sum_weights(entries) or 1) / (sum_weights(run.buffer) or 1)
            else:
                divisor = self.divisor(entries)
            np.divide(delta_sum[segment], divisor, out=direction[segment])
        return direction


class ModelInterpolation(MeanDelta):
    """Interpolates by `weight` towards each device's whole model, and therefore also towards its base version."""

    def fold(self, update: ClientUpdate, weight: float, run: RunContext) -> None:
        difference = get_base_weights(update, run) - run.weights + update.delta
        difference[: update.offset] = 0
        accumulate_weighted_sum(run, DELTA_SUM_KEY, weight, difference)

    def conflict(self, recipe: Recipe) -> str | None:
        if recipe.admit is reject_if_base_evicted:
            return None
        return "ModelInterpolation needs each update's base version, so admit must be reject_if_base_evicted"


def reject_if_base_evicted(update: ClientUpdate, run: RunContext) -> str | None:
    return None if run.past_weights(update.base_version) is not None else "the version it began on is no longer kept"
