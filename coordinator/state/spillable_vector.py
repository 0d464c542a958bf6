"""Per-device vectors. Together they may exceed memory, so a saved vector can be kept only on disk."""

import mmap
from pathlib import Path

from fleet_protocol import tensors
from fleet_protocol.errors import CoveyError
from fleet_protocol.transfer import Blob
from model_runtime.spec import Vector

MAX_IN_MEMORY_BYTES = 64 * 2**20
"""The limit on the total size of the vectors that are kept in memory."""


class SpillableVector:
    def __init__(self, payload: Blob) -> None:
        self.ref = payload.ref
        self._storage: Blob | Path = payload

    @classmethod
    def from_vector(cls, vector: Vector) -> SpillableVector:
        return cls(tensors.encode_weights(vector))

    @property
    def is_spilled(self) -> bool:
        return isinstance(self._storage, Path)

    def spill_to_file(self, path: Path) -> None:
        """Release the memory. `path` must contain the vector for as long as a checkpoint refers to it."""
        self._storage = path

    def load_payload(self) -> Blob:
        """Return the payload without verifying it, which the device does. A spilled payload is memory-mapped."""
        if isinstance(self._storage, Blob):
            return self._storage
        try:
            with self._storage.open("rb") as file:
                return Blob(self.ref, memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
        except OSError, ValueError:
            raise self._create_corruption_error() from None

    def load_vector(self) -> Vector:
        data = self.load_payload().data
        if self.is_spilled and Blob.from_bytes(data).ref != self.ref:
            raise self._create_corruption_error()
        return tensors.view_weights(data)

    def _create_corruption_error(self) -> CoveyError:
        return CoveyError(
            f"{self._storage} is corrupt or missing.",
            hint="Check the disk, and run again to continue without this file.",
        )
