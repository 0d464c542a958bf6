"""Records which file each of a device's samples came from."""

import hashlib
from dataclasses import dataclass

import numpy as np

from model_runtime.lazy_array import Array


def compute_file_id(first_sample: Array) -> float:
    """Return a number in [0, 1) that identifies a file under any name. Agents store it, so it must not change."""
    digest = hashlib.blake2b(np.ascontiguousarray(first_sample).tobytes(), digest_size=4).digest()
    return int.from_bytes(digest, "big") / 2**32


@dataclass(frozen=True, eq=False)
class FileIndex:
    """The sample count and the `compute_file_id` result of each file, in sample order."""

    sample_counts: Array
    file_ids: Array

    @classmethod
    def from_sample_count(cls, sample_count: int) -> "FileIndex":
        """Return an index of one file, for samples that were not read from any."""
        return cls(np.array([sample_count]), np.array([0.999]))
