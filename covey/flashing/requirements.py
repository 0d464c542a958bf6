"""Computes the packages that the agent and the user's extras require on a board."""

from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from covey.flashing.platforms import BoardPlatform
from fleet_protocol.errors import CoveyError


def parse_extra(text: str) -> Requirement:
    """Parse `text`, which is the name of a Covey extra, a pip requirement, or the path of a wheel."""
    try:
        if text in (metadata.metadata("covey").get_all("Provides-Extra") or ()):
            return Requirement(f"covey[{text}]")
        if not text.endswith(".whl") or "://" in text:
            return Requirement(text)
        wheel_path = Path(text).expanduser().resolve()
        if not wheel_path.is_file():
            raise CoveyError(f"The wheel {text} does not exist.", hint="Check the path passed to --extra.")
        return Requirement(f"{parse_wheel_filename(wheel_path.name)[0]} @ {wheel_path.as_uri()}")
    except InvalidRequirement, InvalidWheelFilename:
        raise CoveyError(
            f"--extra is {text!r}; expected a Covey extra, a requirement such as 'pillow>=10', or the path of a wheel."
        ) from None


def merge_extras(extras: Sequence[Requirement], installed_extras: Iterable[str]) -> list[Requirement]:
    """Return `extras` plus the `installed_extras` already on the board that `extras` does not replace."""
    requested_keys = {(get_canonical_name(extra), *sorted(extra.extras)) for extra in extras}
    installed = [parse_extra(line) for line in installed_extras if line.strip()]
    retained = [
        extra for extra in installed if (get_canonical_name(extra), *sorted(extra.extras)) not in requested_keys
    ]
    for extra in retained:
        # pip would fetch any URL that a board reports, and run the build code of anything that is not a wheel.
        url = urlsplit(extra.url or "")
        if extra.url and not (url.scheme == "file" and url.path.endswith(".whl")):
            raise CoveyError(
                f"The board installed {extra.name} from a URL, and a URL reported by a board is not trusted.",
                hint="Pass it to --extra again, or remove its line from /etc/covey/extras.txt on the board.",
            )
    return sorted([*extras, *retained], key=str)


def get_required_packages(platform: BoardPlatform, extras: Sequence[Requirement]) -> list[Requirement]:
    """Return the direct requirements on `platform`, excluding Covey itself and the packages that the board provides."""
    extras = filter_by_markers(map(str, extras), platform)
    covey_extras = {name for extra in extras if get_canonical_name(extra) == "covey" for name in extra.extras}
    requirements = [*filter_by_markers(metadata.requires("covey") or (), platform, covey_extras), *extras]
    if platform.vendor_packages and platform.has_numpy_1:
        # A library built against NumPy 1 fails to import with NumPy 2.
        requirements.append(Requirement("numpy<2"))
    provided_names = get_provided_package_names(platform, extras)
    return [requirement for requirement in requirements if get_canonical_name(requirement) not in provided_names]


def get_provided_package_names(platform: BoardPlatform, extras: Sequence[Requirement]) -> set[str]:
    """Return the packages that need no download. An extra with a URL or a path overrides the vendor's build."""
    names = set(platform.vendor_packages) - {get_canonical_name(extra) for extra in extras if extra.url}
    if any(get_canonical_name(extra) == "onnxruntime-gpu" for extra in extras):
        names.add("onnxruntime")
    return names | {"covey"}


def filter_by_markers(
    requirement_strings: Iterable[str], platform: BoardPlatform, extras: Iterable[str] = ()
) -> list[Requirement]:
    """Return the requirements whose markers are true on `platform`.

    The markers are removed, because pip would evaluate them for the local machine.
    """
    environments = [platform.marker_environment | {"extra": extra} for extra in ("", *extras)]
    applicable = []
    for requirement in map(Requirement, requirement_strings):
        if requirement.marker is None or any(map(requirement.marker.evaluate, environments)):
            requirement.marker = None
            applicable.append(requirement)
    return applicable


def get_canonical_name(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)
