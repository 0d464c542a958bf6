"""Stores the named vectors that are attached to a job until the job closes, so that they survive a restart."""

from collections.abc import Mapping
from weakref import WeakValueDictionary

from coordinator.state.checkpoint import ATTACHMENT_PREFIX
from coordinator.state.fleet import Fleet
from coordinator.state.spillable_vector import SpillableVector
from fleet_protocol.transfer import Blob
from fleet_protocol.wire_types import BlobRef
from model_runtime.spec import Vector


class JobAttachmentStore:
    def __init__(self, fleet: Fleet, saved_vectors: Mapping[str, SpillableVector]) -> None:
        self._fleet = fleet
        self._vectors_by_device: dict[str, dict[str, SpillableVector]] = {}
        self._in_memory: WeakValueDictionary[str, SpillableVector] = WeakValueDictionary()
        for key, vector in saved_vectors.items():
            if key.startswith(ATTACHMENT_PREFIX):
                device_name, _, name = key.removeprefix(ATTACHMENT_PREFIX).partition("/")
                self._vectors_by_device.setdefault(device_name, {})[name] = vector

    def set_vectors(self, device_name: str, vectors: Mapping[str, Vector]) -> dict[str, BlobRef]:
        """Store `vectors` for the next job of `device_name`, and return their references."""
        self._vectors_by_device.pop(device_name, None)
        if vectors:
            self._vectors_by_device[device_name] = {
                name: self._deduplicate(SpillableVector.from_vector(vector)) for name, vector in vectors.items()
            }
        return {name: vector.ref for name, vector in self._vectors_by_device.get(device_name, {}).items()}

    def _deduplicate(self, vector: SpillableVector) -> SpillableVector:
        """Return an equal vector that is already in memory, or else `vector`.

        Every device may get the same public set. A spilled vector is not reused, since its file may have been deleted.
        """
        existing = self._in_memory.get(vector.ref.digest)
        if existing and not existing.is_spilled:
            return existing
        self._in_memory[vector.ref.digest] = vector
        return vector

    def find_payload(self, device_name: str, digest: str) -> Blob | None:
        vectors = self._vectors_by_device.get(device_name, {}).values()
        return next((vector.load_payload() for vector in vectors if vector.ref.digest == digest), None)

    def pop_vectors(self, device_name: str) -> dict[str, Vector]:
        return {name: vector.load_vector() for name, vector in self._vectors_by_device.pop(device_name, {}).items()}

    def get_open_job_vectors(self) -> dict[str, SpillableVector]:
        return {
            f"{ATTACHMENT_PREFIX}{device_name}/{name}": vector
            for device_name, vectors in self._vectors_by_device.items()
            if self._fleet.devices[device_name].job
            for name, vector in vectors.items()
        }
