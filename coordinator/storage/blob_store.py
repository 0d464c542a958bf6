"""Stores a run's arrays as safetensors files that are named by their SHA-256 digest."""

import errno
import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from pydantic import Field

from coordinator.state import spillable_vector
from coordinator.state.checkpoint import EvaluationRecord
from coordinator.state.spillable_vector import SpillableVector
from fleet_protocol import tensors
from fleet_protocol.data_model import DataModel
from fleet_protocol.filesystem import fsync_directory, write_and_fsync
from fleet_protocol.transfer import Blob, BytesLike
from model_runtime.data import Array

MAX_ROLLBACK_POINT_COUNT = 12


class RollbackPoint(DataModel):
    """A model that was served, and that a rollback can return to."""

    digest: str
    evaluation: EvaluationRecord = Field(alias="score")


class BlobManifest(DataModel):
    """Lists the blobs that one checkpoint refers to."""

    save_count: int = Field(default=0, alias="saves")
    """The number of checkpoints that the run has saved."""
    version_digests: dict[int, str] = Field(default={}, alias="versions")
    array_digests: dict[str, str] = Field(default={}, alias="arrays")
    rollback_points: list[RollbackPoint] = Field(default=[], alias="milestones")
    """The rollback points, oldest first."""

    def collect_digests(self) -> set[str]:
        return {
            *self.version_digests.values(),
            *self.array_digests.values(),
            *(point.digest for point in self.rollback_points),
        }

    def with_rollback_point(self, rollback_point: RollbackPoint) -> BlobManifest:
        """Return a copy that ends with `rollback_point` and has at most `MAX_ROLLBACK_POINT_COUNT` points.

        The first, the best and the newest point are never evicted. The spacing of the others grows with their age.
        """
        version = rollback_point.evaluation.version
        points = [point for point in self.rollback_points if point.evaluation.version < version]
        points.append(rollback_point)
        if len(points) > MAX_ROLLBACK_POINT_COUNT:
            ages = [version - point.evaluation.version for point in points]
            best_index = max(reversed(range(len(points))), key=lambda index: points[index].evaluation.selection_metric)
            evictable_indices = (index for index in range(1, len(points) - 1) if index != best_index)
            del points[min(evictable_indices, key=lambda index: (1 + ages[index - 1]) / (1 + ages[index + 1]))]
        return self.model_copy(update={"rollback_points": points})


class WeightBlobStore:
    def __init__(self, blob_directory: Path) -> None:
        self._directory = blob_directory
        self._verified_digests: set[str] = set()
        """The blobs that this process wrote or verified. A crash may have truncated any other."""
        self._stored_digests: set[str] | None = None
        """All blobs in the directory, or `None` until `prune_blobs` has listed it. There is only one writer."""
        self._is_synced = False

    def read_blob(self, digest: str) -> Blob | None:
        """Return the blob named `digest`, or `None` if its file is missing or corrupt."""
        try:
            data = self._get_path(digest).read_bytes()
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EIO):
                return None
            raise
        blob = Blob.from_bytes(data) if data else None
        if blob is None or blob.ref.digest != digest:
            return None
        self._verified_digests.add(digest)
        return blob

    def read_array(self, digest: str) -> Array | None:
        blob = self.read_blob(digest)
        return safetensors.numpy.load(bytes(blob.data))["weights"] if blob else None

    def read_spillable_vector(self, digest: str) -> SpillableVector | None:
        if (blob := self.read_blob(digest)) is None:
            return None
        vector = SpillableVector(blob)
        vector.spill_to_file(self._get_path(digest))
        return vector

    def write_spillable_vectors(self, vectors: Mapping[str, SpillableVector]) -> dict[str, str]:
        """Store `vectors` and return their digests by name. Spill them if together they exceed the memory limit."""
        should_spill = sum(vector.ref.size_bytes for vector in vectors.values()) > spillable_vector.MAX_IN_MEMORY_BYTES
        for vector in vectors.values():
            if vector.ref.digest not in self._verified_digests:
                self.write_blob(vector.load_payload())
            if should_spill and not vector.is_spilled:
                vector.spill_to_file(self._get_path(vector.ref.digest))
        return {name: vector.ref.digest for name, vector in vectors.items()}

    def write_blob(self, blob: Blob) -> str:
        return self._write_file(blob.ref.digest, blob.data)

    def write_array(self, array: Array) -> str:
        """Store `array` and return its digest. A contiguous float32 vector is written without being copied."""
        if array.dtype != np.float32 or array.ndim != 1:
            return self.write_blob(tensors.encode_arrays({"weights": np.asarray(array, order="C")}))
        header = tensors.build_weights_header(array.size)
        values = np.ascontiguousarray(array).data
        hasher = hashlib.sha256(header)
        hasher.update(values)
        return self._write_file(hasher.hexdigest(), header, values)

    def sync(self) -> None:
        """Make the directory entries of new blobs durable."""
        if not self._is_synced:
            fsync_directory(self._directory)
            self._is_synced = True

    def prune_blobs(self, referenced_digests: set[str]) -> None:
        """Delete every blob that is not in `referenced_digests`."""
        if self._stored_digests is None:
            self._stored_digests = {path.stem for path in self._directory.iterdir()}
        for digest in self._stored_digests - referenced_digests:
            self._get_path(digest).unlink(missing_ok=True)
        self._stored_digests &= referenced_digests
        self._verified_digests &= referenced_digests

    def _write_file(self, digest: str, *buffers: BytesLike) -> str:
        may_exist = self._stored_digests is None or digest in self._stored_digests
        if digest not in self._verified_digests and not (may_exist and self.read_blob(digest)):
            if self._stored_digests is not None:
                self._stored_digests.add(digest)
            write_and_fsync(self._get_path(digest), *buffers)
            self._verified_digests.add(digest)
            self._is_synced = False
        return digest

    def _get_path(self, digest: str) -> Path:
        return self._directory / f"{digest}.safetensors"
