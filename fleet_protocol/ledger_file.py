"""Store the spent privacy budget. After a disk failure, a total may be read too high but never too low."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from fleet_protocol.errors import CoveyError
from fleet_protocol.redundant_file import RedundantFile

_HEADER_PREFIX = b"covey-ledger 1 "


class PrivacyLedgerFile:
    """A ledger in two copies.

    The data whose privacy cost it records is released only after both copies are written, so either copy suffices.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = RedundantFile(path)

    def read(self) -> dict[str, float] | None:
        """Return the totals, or `None` if they were never written. Raise `CoveyError` if both copies are corrupt."""
        valid_copies = self._file.read_valid_copies(_parse_ledger, OSError).values()
        if not valid_copies and self._file.exists():
            raise CoveyError(
                f"The privacy ledger {self.path} and its copy are corrupt, so the spent budget is unknown.",
                hint="Delete both only if the budget may be reset.",
            )
        return merge_by_maximum(*valid_copies) if valid_copies else None

    def write(self, totals: Mapping[str, float]) -> None:
        body = json.dumps(totals).encode()
        self._file.write(_build_header(body) + b"\n" + body)


def merge_by_maximum(*mappings: Mapping[str, float]) -> dict[str, float]:
    return {name: max(other.get(name, 0.0) for other in mappings) for mapping in mappings for name in mapping}


def _build_header(body: bytes) -> bytes:
    return _HEADER_PREFIX + hashlib.sha256(body).hexdigest().encode()


def _parse_ledger(content: bytes) -> dict[str, float]:
    header, _, body = content.partition(b"\n")
    if header != _build_header(body):
        raise ValueError("the ledger's checksum does not match its body")
    return dict(json.loads(body))
