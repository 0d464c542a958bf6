"""Names a fleet's container images, and locates their build context. Covey publishes no images."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit
from urllib.request import url2pathname

from fleet_protocol.errors import CoveyError

ImageTarget = Literal["agent", "coordinator"]

IMAGE_UID = 10001
"""The UID of the user that the Dockerfile creates."""

_PACKAGE_ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Images:
    """Selects the images. Where `agent` or `coordinator` is None, the image is built from source with `build_args`."""

    agent: str | None = None
    coordinator: str | None = None
    registry: str | None = None
    """The registry from which a cluster pulls the built images, such as `registry.example/team`."""
    build_args: Mapping[str, str] = field(default_factory=dict)

    def get_image_name(self, target: ImageTarget) -> str:
        return self._explicit_names[target] or self.format_image_name(f"covey-{target}", metadata.version("covey"))

    def format_image_name(self, repository: str, tag: str) -> str:
        # Without a registry host, an engine that lacks the image would pull an unrelated one with the same name.
        return f"{(self.registry or 'localhost').rstrip('/')}/{repository}:{tag}"

    def get_build_contexts(self) -> dict[ImageTarget, str]:
        """Return the build context of each target that must be built."""
        return {target: _find_build_context() for target, name in self._explicit_names.items() if not name}

    @property
    def _explicit_names(self) -> dict[ImageTarget, str | None]:
        return {"agent": self.agent, "coordinator": self.coordinator}


def _find_build_context() -> str:
    """Return the clone that contains this code, or else the path or Git URL from which pip installed it."""
    if _is_clone(_PACKAGE_ROOT):
        return str(_PACKAGE_ROOT)
    origin = json.loads(metadata.distribution("covey").read_text("direct_url.json") or "{}")
    url = urlsplit(origin.get("url", ""))
    if url.scheme == "file" and _is_clone(Path(url2pathname(url.path))):
        return url2pathname(url.path)
    if url.scheme in ("https", "ssh") and origin.get("vcs_info", {}).get("vcs") == "git":
        # Engines distinguish a repository from an archive by the `.git` suffix.
        return f"{url.geturl().removesuffix('.git')}.git#{origin['vcs_info']['commit_id']}"
    raise CoveyError(
        "The images are built from Covey's source, but this installation does not record its location.",
        hint="Install Covey from a clone, or build the images in one and pass --agent-image and --coordinator-image.",
    )


def _is_clone(directory: Path) -> bool:
    return (directory / "Dockerfile").is_file() and (directory / "edge_agent").is_dir()
