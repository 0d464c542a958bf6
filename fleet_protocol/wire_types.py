"""The bounded field types and the base class of all wire messages."""

from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field, StringConstraints

from fleet_protocol.data_model import DataModel

MAX_BLOB_BYTES = 2**31
MAX_LABEL_CHARS = 80
MAX_REASON_CHARS = 600


def sanitize_text(text: str) -> str:
    # A peer's text is written to terminals and logs, where an escape code or a newline could forge output.
    return "".join(char if char.isprintable() else " " for char in text[:MAX_REASON_CHARS])


HexId = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{12}$")]
"""The random ID of a project, a run or an agent session."""
Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Count = Annotated[int, Field(ge=0, lt=2**48)]
ReasonText = Annotated[str, AfterValidator(sanitize_text)]
LabelText = Annotated[str, AfterValidator(lambda text: sanitize_text(text[:MAX_LABEL_CHARS]))]


class WireModel(DataModel):
    # Unknown fields are ignored, so that an optional field can be added without a new wire version.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class BlobRef(WireModel):
    """Identifies a payload by its SHA-256 digest and its size."""

    digest: Digest
    size_bytes: Annotated[int, Field(gt=0, le=MAX_BLOB_BYTES)] = Field(alias="size")

    @property
    def short_digest(self) -> str:
        return self.digest[:12]
