"""Finds overlapping windows among the samples of an array, in any order, and reconstructs their logs.

A sample with one or two axes may be a window along either. Two windows overlap if the last steps of one equal the first
steps of the other. For ordinary data, a probe rules out overlaps by comparing two random subsets, whose sizes are
proportional to the square root of the sample count.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from model_runtime.digests import compute_digests, compute_sequence_digests, to_unit_interval
from model_runtime.lazy_array import Array
from model_runtime.sliding_windows import SlidingWindowArray

_CHUNK_VALUE_COUNT = 1 << 17
_INDEXED_FACTOR = 16
_SCANNED_FACTOR = 4
"""The size of each of the probe's two subsets, as a multiple of sqrt(sample count).

On average, 16 * 4 pairs of consecutive windows then have one window in each subset.
"""
_MAX_PREFIX_LENGTH = 16
_MAX_COMPARISON_COUNT = 256
_MIN_OVERLAP_COUNT = 3
_MIN_OVERLAP_BITS = 32
"""Equal values with less information than this may be a coincidence, as in blank margins and one-hot columns."""
_HASH_BASE = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class _WindowView:
    """The samples of `x` as windows of shape (length, channel_count)."""

    x: Array
    length: int
    is_time_last: bool

    def read_windows(self, indices: Array) -> Array:
        values = self.x[indices]
        if self.is_time_last:
            return values.reshape(len(indices), -1, self.length).swapaxes(1, 2)
        return values.reshape(len(indices), self.length, -1)

    def split_indices(self, indices: Array) -> Iterator[Array]:
        chunk_size = max(1, _CHUNK_VALUE_COUNT // math.prod(self.x.shape[1:]))
        return (indices[start : start + chunk_size] for start in range(0, len(indices), chunk_size))

    def read_step_digests(self, indices: Array) -> Iterator[Array]:
        return (_compute_step_digests(self.read_windows(chunk)) for chunk in self.split_indices(indices))


def reconstruct_logs(x: Array) -> list[tuple[Array, SlidingWindowArray]]:
    """Return the indices in `x` and the windows of each log, or nothing unless samples of `x` overlap.

    Each log has one column, which is a digest of the step's values.
    """
    lengths = [length for length in x.shape[1:] if length > 1]
    if len(lengths) > 2 or len(x) <= _MIN_OVERLAP_COUNT:
        return []
    for axis, length in enumerate(lengths):
        view = _WindowView(x, length, is_time_last=axis == 1)
        if length > 2 and (stride := _detect_stride(view)):
            return _build_logs(view, stride)
    return []


def _compute_step_digests(windows: Array) -> Array:
    return compute_digests(windows.reshape(-1, windows.shape[2])).reshape(windows.shape[:2])


def _detect_stride(view: _WindowView) -> int:
    """Return the greatest common divisor of the offsets between overlapping windows in a probe, or 0 if none do."""
    window_count = len(view.x)
    rng = np.random.default_rng(0)
    indexed, scanned = (
        np.sort(rng.choice(window_count, min(window_count, factor * math.isqrt(window_count)), replace=False))
        for factor in (_INDEXED_FACTOR, _SCANNED_FACTOR)
    )
    prefix_length = min(_MAX_PREFIX_LENGTH, max(2, view.length // 4))
    prefix_steps = [
        _compute_step_digests(view.read_windows(chunk)[:, :prefix_length]) for chunk in view.split_indices(indexed)
    ]
    prefixes = compute_sequence_digests(np.concatenate(prefix_steps), prefix_length)[:, 0]
    prefixes, first_indices = np.unique(prefixes, return_index=True)
    # A lookup in this bitmap is much faster than a binary search, and rejects nearly every sequence.
    bitmap = np.zeros(1 << 18, bool)
    bitmap[prefixes >> 14] = True
    offsets: list[int] = []
    chunks = list(view.split_indices(scanned))
    for chunk in chunks:
        windows = view.read_windows(chunk)
        steps = _compute_step_digests(windows)
        sequences = compute_sequence_digests(steps[:, 1:], prefix_length).ravel()
        hits = np.flatnonzero(bitmap[sequences >> 14])
        matches = np.searchsorted(prefixes, sequences[hits]) % len(prefixes)
        is_match = prefixes[matches] == sequences[hits]
        # The rarest sequences are compared first, since a common one is padding or a constant sensor value.
        matches, first_hits, counts = np.unique(matches[is_match], return_index=True, return_counts=True)
        hits = hits[is_match][first_hits]
        sorted_values = None
        for candidate in np.argsort(counts, kind="stable")[: max(4, _MAX_COMPARISON_COUNT // len(chunks))]:
            row, position = divmod(int(hits[candidate]), view.length - prefix_length)
            overlap = windows[row, position + 1 :]
            successor = view.read_windows(indexed[first_indices[matches[candidate]], None])[0]
            if np.array_equal(overlap, successor[: len(overlap)]):
                sorted_values = np.sort(windows, None) if sorted_values is None else sorted_values
                if _estimate_bits(overlap, sorted_values) >= _MIN_OVERLAP_BITS:
                    offsets.append(position + 1)
    return math.gcd(*offsets) if len(offsets) >= _MIN_OVERLAP_COUNT else 0


def _estimate_bits(steps: Array, sorted_values: Array) -> float:
    """Return the self-information of the values in `steps` that change, by their frequency in `sorted_values`."""
    values = steps[1:][steps[1:] != steps[:-1]]
    counts = np.searchsorted(sorted_values, values, "right") - np.searchsorted(sorted_values, values)
    return float(np.log2(len(sorted_values) / counts).sum())


class _WindowChains:
    """Linked lists of windows. `offsets[i]` is the number of steps from window i to its successor."""

    def __init__(self, window_count: int) -> None:
        self.successors = np.full(window_count, -1)
        self.offsets = np.zeros(window_count, np.int64)
        self.has_predecessor = np.zeros(window_count, bool)
        self._opposite_ends = np.arange(window_count)

    def link_windows(self, tails: Array, suffixes: Array, heads: Array, prefixes: Array, offset: int) -> None:
        """Link each of `tails` without a successor to an unlinked head whose prefix hash equals its suffix hash."""
        is_free_tail = self.successors[tails] < 0
        is_free_head = ~self.has_predecessor[heads]
        _, tail_indices, head_indices = np.intersect1d(
            suffixes[is_free_tail], prefixes[is_free_head], return_indices=True
        )
        for tail, head in zip(tails[is_free_tail][tail_indices], heads[is_free_head][head_indices], strict=True):
            first = self._opposite_ends[tail]
            last = self._opposite_ends[head]
            if first != head:  # That link would close a cycle.
                self.successors[tail] = head
                self.offsets[tail] = offset
                self.has_predecessor[head] = True
                self._opposite_ends[[first, last]] = last, first

    def iterate_chains(self) -> Iterator[Array]:
        for head in np.flatnonzero(~self.has_predecessor):
            chain = [head]
            while (successor := self.successors[chain[-1]]) >= 0:
                chain.append(successor)
            yield np.array(chain)


def _link_windows(view: _WindowView, stride: int) -> tuple[_WindowChains, Array, Array]:
    """Return the chains of distinct windows, the index in `view.x` of each, and the distinct window of each sample."""
    length = view.length
    powers = np.cumprod(np.full(length, _HASH_BASE, np.uint64))
    overlap_powers = powers[: length - stride]
    hashes = np.concatenate(
        [
            np.stack([steps @ powers, steps[:, stride:] @ overlap_powers, steps[:, :-stride] @ overlap_powers], 1)
            for steps in view.read_step_digests(np.arange(len(view.x)))
        ]
    )
    _, distinct, inverse = np.unique(hashes[:, 0], return_index=True, return_inverse=True)
    chains = _WindowChains(len(distinct))
    indices = np.arange(len(distinct))
    chains.link_windows(indices, hashes[distinct, 1], indices, hashes[distinct, 2], stride)
    # Only the ends of chains are held in memory, to be linked at any other offset, the longest overlap first.
    tails = np.flatnonzero(chains.successors < 0)
    heads = np.flatnonzero(~chains.has_predecessor)
    tail_steps = np.concatenate(list(view.read_step_digests(distinct[tails])))
    head_steps = np.concatenate(list(view.read_step_digests(distinct[heads])))
    suffixes = hashes[distinct[tails], 0]
    prefixes = hashes[distinct[heads], 0]
    for offset in range(1, length):
        suffixes -= tail_steps[:, offset - 1] * powers[offset - 1 : offset]
        prefixes -= head_steps[:, length - offset] * powers[length - offset, None]
        chains.link_windows(tails, suffixes, heads, prefixes * powers[offset - 1], offset)
    return chains, distinct, inverse


def _build_logs(view: _WindowView, stride: int) -> list[tuple[Array, SlidingWindowArray]]:
    chains, distinct, inverse = _link_windows(view, stride)
    # The logs are concatenated in one table.
    starts = np.empty(len(distinct), np.int64)
    bounds = [0]
    for chain in chains.iterate_chains():
        starts[chain] = bounds[-1] + np.cumsum(chains.offsets[chain]) - chains.offsets[chain]
        bounds.append(int(starts[chain[-1]]) + view.length)
    starts = starts[inverse]
    table = np.empty((bounds[-1], 1), np.float32)
    for chunk in view.split_indices(np.arange(len(starts))):
        steps = _compute_step_digests(view.read_windows(chunk))
        table[starts[chunk, None] + np.arange(view.length), 0] = to_unit_interval(steps)
    sort_order = np.argsort(starts, kind="stable")
    groups = np.split(sort_order, np.searchsorted(starts[sort_order], bounds[1:-1]))
    return [
        (indices, SlidingWindowArray(table[start:stop], starts[indices] - start, view.length))
        for indices, start, stop in zip(groups, bounds[:-1], bounds[1:], strict=True)
    ]
