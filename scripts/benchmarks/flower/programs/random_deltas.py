"""The noise that devices of both frameworks add to their weights instead of training."""

import numpy as np

_SCALE = 0.001
_OFFSET_COUNT = 65_536


class RandomDeltas:
    """Returns random slices of one noise buffer, because generating 45 MB each time would benchmark the RNG."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._rng = np.random.default_rng()
        self._pool = self._rng.standard_normal(size + _OFFSET_COUNT, np.float32)
        self._pool *= _SCALE

    def draw(self) -> np.ndarray:
        offset = self._rng.integers(_OFFSET_COUNT)
        return self._pool[offset : offset + self._size]
