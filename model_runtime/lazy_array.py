"""Defines lazy arrays, for data that is too large to load or to copy. Indexing one returns a NumPy array."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from model_runtime.digests import Digests, compute_digests

Array = NDArray[Any]
_MAX_COPY_BYTES = 8 << 20
"""Up to this size, a copy is cheap, and is faster to index than a lazy array."""


class LazyArray(NDArrayOperatorsMixin, ABC):
    """An array that loads rows on demand. Any operation except row indexing, `min` and `max` loads all of them."""

    may_hold_windows = True
    """Whether to search the rows for overlapping windows, which reads some of them."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape = shape
        self.dtype = dtype

    @abstractmethod
    def fetch_rows(self, row_indices: Array) -> Array:
        """Return the rows at `row_indices`, which is a vector of indices that are all in range."""

    def load_into_memory(self) -> Array:
        """Return an equal array that does not depend on any file."""
        return np.asarray(self)

    @cached_property
    def digests(self) -> Digests:
        """The digest of each row. The first access reads all rows."""
        return np.concatenate([compute_digests(chunk) for chunk in iterate_chunks(self.as_array())])

    def as_array(self) -> Array:
        """Return `self`, typed as a NumPy array."""
        return cast(Array, self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        row_index, *other_indices = index if isinstance(index, tuple) else (index,)
        row_indices = (
            np.arange(*row_index.indices(len(self))) if isinstance(row_index, slice) else np.asarray(row_index)
        )
        if row_indices.dtype == bool and row_indices.shape == self.shape[:1]:
            row_indices = np.flatnonzero(row_indices)
        if row_indices.size and not (
            row_indices.dtype.kind in "iu" and -len(self) <= row_indices.min() <= row_indices.max() < len(self)
        ):
            raise IndexError(f"expected integer row indices below {len(self)}")
        values = self.fetch_rows(row_indices.ravel().astype(np.int64) % max(1, len(self))).reshape(
            row_indices.shape + self.shape[1:]
        )
        return values[(*[slice(None)] * row_indices.ndim, *other_indices)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*(item[:] if isinstance(item, LazyArray) else item for item in inputs), **options)

    def __getattr__(self, name: str) -> Any:
        if name not in ("reshape", "ravel", "astype", "copy", "tolist", "tobytes", "sum", "mean", "std", "var"):
            raise AttributeError(name)
        return getattr(self[:], name)

    def min(self, *axes: Any, **options: Any) -> Any:
        if axes or options:
            return self[:].min(*axes, **options)
        return np.min([chunk.min() for chunk in iterate_chunks(self.as_array())])

    def max(self, *axes: Any, **options: Any) -> Any:
        if axes or options:
            return self[:].max(*axes, **options)
        return np.max([chunk.max() for chunk in iterate_chunks(self.as_array())])


def iterate_chunks(array: Array) -> Iterator[Array]:
    """Yield all rows of `array` in chunks of about `_MAX_COPY_BYTES`."""
    chunk_row_count = max(1, _MAX_COPY_BYTES * len(array) // max(1, array.nbytes))
    return (array[start : start + chunk_row_count] for start in range(0, len(array), chunk_row_count))


def load_into_memory(array: Array) -> Array:
    return array.load_into_memory() if isinstance(array, LazyArray) else array


def get_digests(array: Array) -> Digests:
    return array.digests if isinstance(array, LazyArray) else compute_digests(array)


def get_concatenated_arrays(array: Array) -> Sequence[Array]:
    """Return the arrays that `concatenate_rows` lazily combined into `array`, or else `[array]`."""
    return array.parts if isinstance(array, _ConcatenatedArray) else [array]


def concatenate_rows(arrays: Sequence[Array]) -> Array:
    if len(arrays) == 1:
        return arrays[0]
    return np.concatenate(arrays) if _are_cheap_to_copy(arrays) else _ConcatenatedArray(arrays).as_array()


def take_rows(array: Array, row_indices: Array) -> Array:
    return array[row_indices] if _are_cheap_to_copy([array]) else _SelectedRowsArray(array, row_indices).as_array()


def delete_rows(array: Array, row_indices: Array) -> Array:
    """Return `array` without the rows at `row_indices`, which must be sorted."""
    return (
        np.delete(array, row_indices, 0)
        if _are_cheap_to_copy([array])
        else _DeletedRowsArray(array, row_indices).as_array()
    )


def _are_cheap_to_copy(arrays: Sequence[Array]) -> bool:
    return (
        all(isinstance(array, np.ndarray) for array in arrays)
        and sum(array.nbytes for array in arrays) <= _MAX_COPY_BYTES
    )


class _ConcatenatedArray(LazyArray):
    def __init__(self, parts: Sequence[Array]) -> None:
        self.parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])
        super().__init__((int(self._starts[-1]), *parts[0].shape[1:]), np.result_type(*{part.dtype for part in parts}))

    def fetch_rows(self, row_indices: Array) -> Array:
        values = np.empty((len(row_indices), *self.shape[1:]), self.dtype)
        part_indices = np.searchsorted(self._starts, row_indices, "right") - 1
        sort_order = np.argsort(part_indices)
        for positions in (
            np.split(sort_order, np.flatnonzero(np.diff(part_indices[sort_order])) + 1) if len(row_indices) else ()
        ):
            part_index = part_indices[positions[0]]
            values[positions] = self.parts[part_index][row_indices[positions] - self._starts[part_index]]
        return values

    def load_into_memory(self) -> Array:
        return concatenate_rows([load_into_memory(part) for part in self.parts])


class _SelectedRowsArray(LazyArray):
    def __init__(self, array: Array, row_indices: Array) -> None:
        super().__init__((len(row_indices), *array.shape[1:]), array.dtype)
        self._array = array
        self._row_indices = row_indices

    def fetch_rows(self, row_indices: Array) -> Array:
        return np.asarray(self._array[self._row_indices[row_indices]])


class _DeletedRowsArray(LazyArray):
    """Stores the deleted indices, because a list of the remaining indices would grow with the data."""

    def __init__(self, array: Array, row_indices: Array) -> None:
        super().__init__((len(array) - len(row_indices), *array.shape[1:]), array.dtype)
        self._array = array
        self._preceding_row_counts = row_indices - np.arange(len(row_indices))

    def fetch_rows(self, row_indices: Array) -> Array:
        return np.asarray(self._array[row_indices + np.searchsorted(self._preceding_row_counts, row_indices, "right")])
