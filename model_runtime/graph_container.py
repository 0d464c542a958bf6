"""Serialises a graph as a frozen backbone, which maps `x` to `features`, and a head, which takes `features`.

The format is the line `covey-backbone DIGEST SIZE`, followed by the two ONNX models. A graph without a backbone is
plain ONNX. A size of 0 omits the backbone, for a receiver that has it from another graph. Auxiliary graphs, which
implement capabilities, come first: each is the line `covey-extra NAME SIZE`, followed by an ONNX model.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fleet_protocol.errors import CoveyError

FEATURES_INPUT_NAME = "features"
_BACKBONE_HEADER = re.compile(rb"covey-backbone ([0-9a-f]{64}) (\d{1,12})\n")
_AUXILIARY_HEADER = re.compile(rb"covey-extra ([a-z-]{1,40}) (\d{1,12})\n")
# These are field numbers in onnx.proto.
_GRAPH_FIELD = 7
_INITIALIZER_FIELD = 5
_NAME_FIELD = 8
_RAW_DATA_FIELD = 9
# These are protobuf wire types.
_VARINT = 0
_LENGTH_DELIMITED = 2


class GraphContainer(NamedTuple):
    """The parts of a serialised graph, as views: a copy of the backbone could take much of a board's memory."""

    backbone_digest: str | None
    backbone: memoryview
    head: memoryview
    auxiliary_graphs: Mapping[str, memoryview] = {}

    @classmethod
    def from_bytes(cls, graph: bytes) -> "GraphContainer":
        view = memoryview(graph)
        start = 0
        auxiliary_graphs = {}
        while header := _AUXILIARY_HEADER.match(graph, start):
            start = header.end() + int(header[2])
            auxiliary_graphs[header[1].decode()] = view[header.end() : start]
        header = _BACKBONE_HEADER.match(graph, start)
        if header is None:
            return cls(None, view[:0], view[start:], auxiliary_graphs)
        end = header.end() + int(header[2])
        return cls(header[1].decode(), view[header.end() : end], view[end:], auxiliary_graphs)

    def to_bytes(self) -> bytes:
        header = f"covey-backbone {self.backbone_digest} {len(self.backbone)}\n" if self.backbone_digest else ""
        chunks: list[bytes | memoryview] = []
        for name, graph in self.auxiliary_graphs.items():
            chunks += [f"covey-extra {name} {len(graph)}\n".encode(), graph]
        return b"".join([*chunks, header.encode(), self.backbone, self.head])


def pack_backbone_and_head(backbone: bytes, head: bytes) -> bytes:
    return GraphContainer(hashlib.sha256(backbone).hexdigest(), memoryview(backbone), memoryview(head)).to_bytes()


def strip_shared_backbone(graph: bytes, reference_graph: bytes) -> bytes:
    """Return `graph` without its backbone if `reference_graph` has the same backbone, and otherwise unchanged."""
    container = GraphContainer.from_bytes(graph)
    digest = container.backbone_digest
    if digest is None or digest != GraphContainer.from_bytes(reference_graph).backbone_digest:
        return graph
    return container._replace(backbone=container.backbone[:0]).to_bytes()


def restore_backbone(graph: bytes, reference_graph: bytes) -> bytes:
    """Return `graph` with the backbone that `strip_shared_backbone` removed, taken from `reference_graph`."""
    container = GraphContainer.from_bytes(graph)
    reference = GraphContainer.from_bytes(reference_graph)
    if container.backbone_digest is None or container.backbone:
        return graph
    if reference.backbone_digest != container.backbone_digest:
        raise CoveyError("The model's frozen layers are missing from its graph.", hint="Start a fresh run.")
    return container._replace(backbone=reference.backbone).to_bytes()


def read_initializers(graph: bytes) -> dict[str, memoryview]:
    """Return the raw data of each initializer in the backbone and head. Devices lack the onnx package."""
    container = GraphContainer.from_bytes(graph)
    initializers = {}
    for model in (container.backbone, container.head):
        for graph_message in _iterate_fields(model, _GRAPH_FIELD):
            for tensor in _iterate_fields(graph_message, _INITIALIZER_FIELD):
                name = bytes(next(_iterate_fields(tensor, _NAME_FIELD))).decode()
                initializers[name] = next(_iterate_fields(tensor, _RAW_DATA_FIELD), tensor[:0])
    return initializers


def _iterate_fields(message: memoryview, field_number: int) -> Iterator[memoryview]:
    """Yield the content of each length-delimited field of the protobuf `message` that has `field_number`."""
    offset = 0
    while offset < len(message):
        tag, offset = _read_varint(message, offset)
        assert tag & 7 in (_VARINT, _LENGTH_DELIMITED)  # The three messages parsed here use no other wire type.
        value, offset = _read_varint(message, offset)
        if tag & 7 == _LENGTH_DELIMITED:
            if tag >> 3 == field_number:
                yield message[offset : offset + value]
            offset += value


def _read_varint(message: memoryview, offset: int) -> tuple[int, int]:
    """Return the varint at `offset`, and the offset that follows it."""
    value = shift = 0
    while message[offset] & 0x80:
        value |= (message[offset] & 0x7F) << shift
        shift += 7
        offset += 1
    return value | message[offset] << shift, offset + 1
