"""The key that signs agent upgrades. It is stored outside the project, so that the coordinator never has it."""

import logging
import os
from pathlib import Path
from typing import Literal

from pydantic import Field, TypeAdapter, ValidationError

from fleet_protocol import keys
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import write_atomically
from fleet_protocol.wire_types import HexId, WireModel

logger = logging.getLogger("covey")

_PUBLIC_KEY_FILE = "release.pub"


class ReleaseKey(WireModel):
    format: Literal[1] = 1
    project_id: HexId = Field(alias="project")
    private_key: keys.Base64Key = Field(repr=False)

    @classmethod
    def read(cls, path: Path) -> ReleaseKey:
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError) as error:
            reason = getattr(error, "strerror", "it is not a release key file")
            raise CoveyError(
                f"Cannot read the release key {path}: {reason}.",
                hint="Pass the project's key with --key, or run `covey sign` on the machine that has it.",
            ) from None


def get_default_key_path(project_id: str) -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "covey" / f"release-{project_id}.key"


def read_public_key(workspace_directory: Path) -> str | None:
    path = workspace_directory / _PUBLIC_KEY_FILE
    try:
        return TypeAdapter[str](keys.Base64Key).validate_python(path.read_bytes()) if path.exists() else None
    except ValidationError:
        raise CoveyError(
            f"{path} is corrupt.",
            hint="Delete it. Then, with the release key in ~/.config/covey, enrol any device with --allow-upgrades "
            "to recreate it.",
        ) from None


def ensure_public_key(workspace_directory: Path, project_id: str) -> str:
    """Return the project's public release key, generating the key pair if it does not exist."""
    if stored_key := read_public_key(workspace_directory):
        return stored_key
    key_path = get_default_key_path(project_id)
    if not key_path.exists():
        key_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        key = ReleaseKey(project_id=project_id, private_key=keys.generate_private_key())
        write_atomically(key_path, key.model_dump_json().encode(), is_secret=True)
        logger.warning(
            "Created the release key %s. It can run any code on these devices: keep it secret and back it up.", key_path
        )
    public_key = keys.derive_public_key(ReleaseKey.read(key_path).private_key)
    write_atomically(workspace_directory / _PUBLIC_KEY_FILE, public_key.encode())
    return public_key
