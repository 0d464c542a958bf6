"""Builds the agent's wheel from the running code, because `covey` on the package index is an unrelated project."""

import base64
import hashlib
import importlib.util
import zipfile
from importlib import metadata
from pathlib import Path

_MODULE_PATTERNS = {
    # These modules are the part of the Python API that needs no coordinator: `Predictor` and `Keyholder`.
    "covey": ["__init__.py", "installation.py", "keyholder/*.py"],
    "edge_agent": ["**/*.py"],
    "fleet_protocol": ["**/*.py"],
    "model_runtime": ["**/*.py"],
}
_AGENT_COMMAND = "covey-agent"


def build_agent_wheel(output_directory: Path) -> Path:
    """Write the wheel and return its path. The build is reproducible, so a board can detect an unchanged agent."""
    distribution = metadata.distribution("covey")
    dist_info = f"covey-{distribution.version}.dist-info"
    files = {name: content for package in _MODULE_PATTERNS for name, content in _read_sources(package).items()}
    # In a clone, the distribution may resolve to the egg-info directory, where METADATA is named PKG-INFO.
    package_metadata = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
    files[f"{dist_info}/METADATA"] = package_metadata.encode()
    files[f"{dist_info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: covey\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{dist_info}/entry_points.txt"] = (
        f"[console_scripts]\n{_AGENT_COMMAND} = {distribution.entry_points[_AGENT_COMMAND].value}\n".encode()
    )
    for file in distribution.files or ():
        if file.name == "LICENSE":
            files[f"{dist_info}/licenses/LICENSE"] = file.read_binary()
    record_lines = [f"{name},sha256={_compute_digest(content)},{len(content)}\n" for name, content in files.items()]
    files[f"{dist_info}/RECORD"] = "".join([*record_lines, f"{dist_info}/RECORD,,\n"]).encode()

    wheel_path = output_directory / f"covey-{distribution.version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel_path, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return wheel_path


def _read_sources(package: str) -> dict[str, bytes]:
    """Return only the source files of `package`, so that keys or data stored in a clone are never included."""
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    root = Path(spec.origin).parent
    paths = sorted(path for pattern in (*_MODULE_PATTERNS[package], "py.typed") for path in root.glob(pattern))
    return {f"{package}/{path.relative_to(root).as_posix()}": path.read_bytes() for path in paths}


def _compute_digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
