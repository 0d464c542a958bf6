"""Runs a model's frozen backbone, and caches its output features for each sample."""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime

from model_runtime.feature_cache import FeatureCache

if TYPE_CHECKING:  # The runtime probe imports this module, and must not load pydantic.
    from model_runtime.data import Array, Samples
    from model_runtime.spec import DataSpec, Vector

BATCH_SIZE_METADATA_KEY = "covey-rows"
"""The key, in a backbone's metadata, of the number of samples to run in one batch."""


class Backbone:
    """A backbone session that the training and evaluation threads share. Samples are cached by content hash."""

    def __init__(self, session: onnxruntime.InferenceSession, cache_bytes: int) -> None:
        self._session = session
        self._batch_size = int(session.get_modelmeta().custom_metadata_map[BATCH_SIZE_METADATA_KEY])
        self._feature_count: int = session.get_outputs()[0].shape[1]
        self._cache = FeatureCache(4 * self._feature_count, cache_bytes)
        self._lock = threading.Lock()
        self._row_keys_by_samples: dict[int, dict[int, bytes]] = {}
        """For the `id` of each live `Samples` object, the cache key of each row index."""
        self.computed_sample_count = 0
        """The number of samples that were computed instead of being read from the cache."""

    @property
    def cache_bytes(self) -> int:
        return self._cache.size_bytes

    def set_cache_limit(self, limit_bytes: int) -> None:
        with self._lock:
            self._cache.resize(limit_bytes)
            for keys in list(self._row_keys_by_samples.values()):
                keys.clear()

    def compute_features(self, x: Array) -> Vector:
        """Return the features of `x`, bypassing the cache."""
        features = np.empty((len(x), self._feature_count), np.float32)
        for start in range(0, len(x), self._batch_size):
            rows = slice(start, start + self._batch_size)
            features[rows] = self._session.run(None, {"x": x[rows]})[0]
        self.computed_sample_count += len(x)
        return features

    def get_features(self, x: Array) -> Vector:
        """Return the features of `x`, computing only those that are not cached."""
        return self._get_or_compute_features(x, _compute_cache_keys(x))

    def get_features_and_targets(self, samples: Samples, row_indices: Array, spec: DataSpec) -> tuple[Vector, Array]:
        """Return the features and targets of `row_indices`.

        A row with cached features is not read, because decoding it can take longer than a training step.
        """
        if id(samples) not in self._row_keys_by_samples:
            self._row_keys_by_samples[id(samples)] = {}
            weakref.finalize(samples, self._row_keys_by_samples.pop, id(samples))
        row_keys = self._row_keys_by_samples[id(samples)]
        y = np.array(samples.y[row_indices], spec.target_type).reshape(len(row_indices), *spec.target_shape)

        def read_and_compute(indices: list[int]) -> Vector:
            x, targets = samples.get_batch(row_indices[indices], spec)
            keys = _compute_cache_keys(x)
            if len(row_keys) > 2 * self._cache.capacity:
                row_keys.clear()
            if np.array_equal(targets, y[indices]):  # `get_batch` substitutes other rows for deleted files.
                row_keys.update(zip(row_indices[indices].tolist(), keys, strict=True))
            y[indices] = targets
            return self._get_or_compute_features(x, keys)

        return self._load_cached_features([row_keys.get(row, b"") for row in row_indices.tolist()], read_and_compute), y

    def _get_or_compute_features(self, x: Array, keys: list[bytes]) -> Vector:
        def compute_and_cache(indices: list[int]) -> Vector:
            features = self.compute_features(x if len(indices) == len(x) else x[indices])
            with self._lock:
                for index, row in zip(indices, features, strict=True):
                    self._cache.try_insert(keys[index], row.tobytes())
            return features

        return self._load_cached_features(keys, compute_and_cache)

    def _load_cached_features(self, keys: list[bytes], compute_missing: Callable[[list[int]], Vector]) -> Vector:
        """Return the features for `keys`, calling `compute_missing` with the indices of those that are not cached."""
        with self._lock:
            cached_rows = list(map(self._cache.get, keys))
        zero_row = bytes(4 * self._feature_count)
        content = bytearray().join(row or zero_row for row in cached_rows)
        features = np.frombuffer(content, np.float32).reshape(-1, self._feature_count)
        if indices := [index for index, row in enumerate(cached_rows) if row is None]:
            features[indices] = compute_missing(indices)
        return features


def _compute_cache_keys(x: Array) -> list[bytes]:
    return [hashlib.sha256(row).digest() for row in np.ascontiguousarray(x).reshape(len(x), -1)]
