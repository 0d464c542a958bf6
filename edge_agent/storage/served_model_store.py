"""Stores the served model, which is the version that other programs on the board load to make predictions.

`model.v1` holds the weights and their metadata, and is replaced atomically. It refers to the graphs, which are large
and seldom change, and so are written first, to separate files.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from fleet_protocol import tensors
from fleet_protocol.errors import CoveyError, ProtocolError
from fleet_protocol.filesystem import remove_temporary_files, write_atomically
from fleet_protocol.messages import ModelSnapshot
from fleet_protocol.wire_types import BlobRef

MODEL_FILE_NAME = "model.v1"
_ARRAY_LAYOUT = {"edition": ("U8", None), "brief": ("U8", None), "weights": ("U8", None)}
"""In this stored format, "edition" is the snapshot and "brief" is the data configuration."""
_WORLD_READABLE_MODE = 0o644


@dataclass(frozen=True)
class ServedModelRecord:
    snapshot: ModelSnapshot
    data_config_bytes: bytes
    weights: bytes


class ServedModelStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.model_path = directory / MODEL_FILE_NAME

    def save_model(self, model: ServedModelRecord, graphs: list[bytes]) -> None:
        """Save `model` and its `graphs`, readable by every user who can access the directory."""
        self.directory.mkdir(parents=True, exist_ok=True)
        remove_temporary_files(self.directory)
        for ref, graph in zip(model.snapshot.graphs, graphs, strict=True):
            if not self._has_valid_graph(ref):
                write_atomically(self._get_graph_path(ref), _verify_graph(graph, ref), mode=_WORLD_READABLE_MODE)
        parts = {
            "edition": model.snapshot.model_dump_json().encode(),
            "brief": model.data_config_bytes,
            "weights": model.weights,
        }
        content = tensors.encode_with_checksum({name: np.frombuffer(part, np.uint8) for name, part in parts.items()})
        write_atomically(self.model_path, content, mode=_WORLD_READABLE_MODE)
        current_paths = set(map(self._get_graph_path, model.snapshot.graphs))
        for stale_path in set(self.directory.glob("graph-*.v1")) - current_paths:
            stale_path.unlink()

    def load_snapshot(self) -> ModelSnapshot | None:
        """Return the served model's snapshot, or None if the model or one of its graphs is missing or corrupt."""
        try:
            snapshot = self.load_model().snapshot
        except CoveyError:
            return None
        return snapshot if all(map(self._has_valid_graph, snapshot.graphs)) else None

    def load_model(self) -> ServedModelRecord:
        content = self._read_file(self.model_path)
        try:
            arrays = tensors.decode_with_checksum(content, _ARRAY_LAYOUT)
            snapshot = ModelSnapshot.model_validate_json(arrays["edition"].tobytes())
            return ServedModelRecord(snapshot, arrays["brief"].tobytes(), arrays["weights"].tobytes())
        except (ProtocolError, ValidationError):
            raise self._create_corruption_error() from None

    def load_graphs(self, snapshot: ModelSnapshot) -> list[bytes]:
        try:
            return [_verify_graph(self._read_file(self._get_graph_path(ref)), ref) for ref in snapshot.graphs]
        except ProtocolError:
            raise self._create_corruption_error() from None

    def _has_valid_graph(self, graph: BlobRef) -> bool:
        try:
            return bool(_verify_graph(self._read_file(self._get_graph_path(graph)), graph))
        except (CoveyError, ProtocolError):
            return False

    def _get_graph_path(self, graph: BlobRef) -> Path:
        return self.directory / f"graph-{graph.short_digest}.v1"

    def _read_file(self, path: Path) -> bytes:
        try:
            return path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            raise CoveyError(
                f"There is no served model in {self.directory} yet.",
                hint="The agent saves one during `covey run`, and at its end. Check that you named the agent's bundle, "
                "or the --state or --served that it was given.",
            ) from None
        except OSError as error:
            raise CoveyError(
                f"Cannot read {path}: {error.strerror}.",
                hint="Run this as the agent's user, or give the agent a --served directory that others can access.",
            ) from None

    def _create_corruption_error(self) -> CoveyError:
        return CoveyError(
            f"The served model in {self.directory} is corrupt.", hint="Restart the agent; a run will replace it."
        )


def _verify_graph(graph: bytes, ref: BlobRef) -> bytes:
    if hashlib.sha256(graph).hexdigest() != ref.digest:
        raise ProtocolError("its graph is corrupt; a restart of the agent will fetch it again")
    return graph
