"""Enrols devices in a project, and revokes them.

A bundle is a file with a device's credentials. A fleet bundle instead holds a token with which many devices enrol
themselves.
"""

import logging
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from coordinator.broker import BrokerEndpoint
from coordinator.broker.endpoint import detect_network_address
from coordinator.project import SettingOverrides, read_settings, suggest_closest_name, write_settings
from coordinator.provisioning import release_key
from coordinator.provisioning.identity import ProjectIdentity
from coordinator.provisioning.tokens import FleetToken
from coordinator.workspace.project_workspace import Workspace
from fleet_protocol import keys
from fleet_protocol.bundle import MAX_ADDRESS_COUNT, DeviceBundle, FleetBundle, parse_bundle
from fleet_protocol.errors import CoveyError
from fleet_protocol.topics import DEVICE_NAME_PATTERN, KEYHOLDER_NAME, TOKEN_PREFIX

logger = logging.getLogger("covey")

MAX_PREFIX_LENGTH = 56
_MAX_TOKEN_USES = 10_000
_MAX_TOKEN_DAYS = 3650


@dataclass(frozen=True)
class RevocationResult:
    devices: list[str]
    tokens: list[str]
    """The name prefixes of the revoked fleet tokens."""
    broker_follows: bool
    """Whether the broker applies the revocation automatically. An external broker must be reconfigured."""


def enroll(
    folder: str | Path,
    name: str,
    output: str | Path | None = None,
    *,
    replace: bool = False,
    allow_upgrades: bool = False,
    overrides: SettingOverrides | None = None,
) -> Path:
    """Write a device's credentials to `output`, by default `NAME.bundle`. They are valid for every run."""
    if name == KEYHOLDER_NAME:
        raise CoveyError(f"The name {name} is reserved for the key holder.", hint="Choose another, or use --keyholder.")
    return _enroll_client(folder, name, output, replace, allow_upgrades, overrides)


def enroll_keyholder(
    folder: str | Path,
    output: str | Path | None = None,
    *,
    replace: bool = False,
    overrides: SettingOverrides | None = None,
) -> Path:
    """Write the key holder's broker credentials. It generates its unmasking key itself, on its own host."""
    return _enroll_client(folder, KEYHOLDER_NAME, output or "keyholder.bundle", replace, False, overrides)


def _enroll_client(
    project_directory: str | Path,
    name: str,
    output: str | Path | None,
    replace: bool,
    allow_upgrades: bool,
    overrides: SettingOverrides | None,
) -> Path:
    identity, endpoint = load_identity_and_endpoint(project_directory, overrides)
    with identity.registry.acquire_lock():
        if name in identity.registry and not replace:
            raise CoveyError(
                f"{name} is already enrolled.", hint="Choose another name, or invalidate its old bundle with --replace."
            )
        broker_config = endpoint.create_device_access(name)
        output = _prepare_output_path(output or f"{name}.bundle", replace)
        _warn_if_certificate_unrecorded(identity, endpoint, name)
        identity.enroll_device(name, broker_config, output, _ensure_release_key(identity, allow_upgrades))
    return output


@contextmanager
def replace_bundle(
    project_directory: Path,
    device_name: str,
    output_path: Path,
    *,
    allow_upgrades: bool,
    overrides: SettingOverrides | None,
) -> Iterator[None]:
    """Write a new bundle for `device_name` to `output_path`, and register it only if the `with` block succeeds."""
    identity, endpoint = load_identity_and_endpoint(project_directory, overrides)
    with identity.registry.acquire_lock():
        _warn_if_certificate_unrecorded(identity, endpoint, device_name)
        bundle = identity.create_bundle(
            device_name, endpoint.create_device_access(device_name), _ensure_release_key(identity, allow_upgrades)
        )
    bundle.write(output_path)
    try:
        yield
    except BaseException:
        # A copy may remain on the device, and the broker would accept its certificate.
        if certificate := identity.get_issued_certificate(bundle.broker):
            with identity.registry.acquire_lock():
                identity.registry.record_revocation(device_name, certificate.encode())
        raise
    with identity.registry.acquire_lock():
        identity.register_bundle(bundle)


def _warn_if_certificate_unrecorded(identity: ProjectIdentity, endpoint: BrokerEndpoint, device_name: str) -> None:
    if (
        device_name in identity.registry
        and endpoint.uses_client_certificates
        and not identity.registry.get_latest_certificate(device_name)
    ):
        logger.warning(
            "No certificate of %s is on record. If it had one, only `covey revoke` revokes its broker access.",
            device_name,
        )


def enroll_fleet(
    folder: str | Path,
    prefix: str,
    output: str | Path | None = None,
    *,
    uses: int = 50,
    days: float = 30,
    allow_upgrades: bool = False,
    overrides: SettingOverrides | None = None,
) -> Path:
    """Write one bundle with which up to `uses` devices can enrol within `days`.

    Each device generates its own keys and is named PREFIX-xxxxxx.
    """
    validate_token_options(prefix, uses, days)
    identity, endpoint = load_identity_and_endpoint(folder, overrides)
    token_id = keys.generate_id()
    private_key = keys.generate_private_key()
    with identity.registry.acquire_lock():
        broker_config = endpoint.create_device_access(TOKEN_PREFIX + token_id, days)
        output = _prepare_output_path(output or f"{prefix}.bundle")
        FleetBundle(
            project=identity.project_id,
            token=token_id,
            private_key=private_key,
            coordinator_key=identity.public_key,
            release_key=_ensure_release_key(identity, allow_upgrades),
            broker=broker_config,
        ).write(output)
        token = FleetToken(
            id=token_id,
            name_prefix=prefix,
            public_key=keys.derive_public_key(private_key),
            certificate=identity.get_issued_certificate(broker_config),
            max_use_count=uses,
            expires_at=time.time() + days * 86_400,
        )
        identity.token_store.save_token(token)
    return output


def validate_token_options(prefix: str, max_use_count: int, validity_days: float) -> None:
    if not DEVICE_NAME_PATTERN.fullmatch(prefix) or len(prefix) > MAX_PREFIX_LENGTH:
        raise CoveyError(
            f"{prefix!r} is not a valid prefix for device names.",
            hint=f"Use up to {MAX_PREFIX_LENGTH} letters, digits, dots, dashes and underscores, beginning with a "
            "letter or digit.",
        )
    if not 1 <= max_use_count <= _MAX_TOKEN_USES:
        raise CoveyError(f"uses is {max_use_count}; a token is for 1 to {_MAX_TOKEN_USES:,} devices.")
    if not 0 < validity_days <= _MAX_TOKEN_DAYS:
        raise CoveyError(
            f"days is {validity_days}; a token is valid for more than 0 and up to {_MAX_TOKEN_DAYS:,} days."
        )


def refresh_bundle(
    project_directory: str | Path,
    bundle: DeviceBundle | FleetBundle,
    output_path: Path,
    *,
    allow_upgrades: bool,
    overrides: SettingOverrides | None,
) -> None:
    """Rewrite `bundle` with the same keys, adding the broker's current addresses and, if allowed, the release key."""
    identity, endpoint = load_identity_and_endpoint(project_directory, overrides)
    broker = bundle.broker
    public_release_key = bundle.release_key
    urls = tuple(dict.fromkeys([*endpoint.tls_addresses, broker.url, *broker.fallback_urls]))
    broker = broker.model_copy(update={"url": urls[0], "fallback_urls": urls[1:MAX_ADDRESS_COUNT]})
    if allow_upgrades and public_release_key is None:
        public_release_key = _ensure_release_key(identity, allow_upgrades)
        # A device rejects releases signed before `issued_at`, which prevents a downgrade of the agent installed now.
        broker = broker.model_copy(update={"issued_at": int(time.time())})
    bundle.model_copy(update={"broker": broker, "release_key": public_release_key}).write(output_path)


def revoke_bundle(
    project_directory: str | Path, bundle: DeviceBundle | FleetBundle, overrides: SettingOverrides | None
) -> None:
    """Revoke only `bundle`. Other images may contain tokens with the same prefix, and those stay valid."""
    identity, _ = load_identity_and_endpoint(project_directory, overrides)
    with identity.registry.acquire_lock():
        if isinstance(bundle, DeviceBundle):
            identity.registry.remove_device(bundle.device)
        elif token := identity.token_store.find_token(bundle.token):
            identity.token_store.revoke_token(token)


def revoke(
    folder: str | Path,
    name: str,
    *,
    token: bool = False,
    keep_token: bool = False,
    overrides: SettingOverrides | None = None,
) -> RevocationResult:
    """Revoke the device `name` immediately and permanently.

    A device that enrolled with a token still stores it, so that token is also revoked unless `keep_token` is set.
    With `token`, revoke only the tokens whose prefix is `name`.
    """
    identity, endpoint = load_identity_and_endpoint(folder, overrides)
    with identity.registry.acquire_lock():
        active_tokens = [
            fleet_token for fleet_token in identity.token_store.list_tokens() if not fleet_token.is_revoked
        ]
        if token:
            tokens_to_revoke = [fleet_token for fleet_token in active_tokens if fleet_token.name_prefix == name]
            if not tokens_to_revoke:
                raise CoveyError(f"No token for {name!r} is left to revoke.", hint="Check the fleet's name.")
        elif name in identity.registry:
            identity.registry.remove_device(name)
            tokens_to_revoke = (
                [] if keep_token else [fleet_token for fleet_token in active_tokens if fleet_token.has_enrolled(name)]
            )
        else:
            names = identity.registry.list_names()
            hint = suggest_closest_name(name, names) if names else "The project has no enrolled devices."
            if any(fleet_token.name_prefix == name for fleet_token in active_tokens):
                hint = "To revoke the fleet token of that name, add --token."
            raise CoveyError(f"{name} is not enrolled.", hint=hint)
        for fleet_token in tokens_to_revoke:
            identity.token_store.revoke_token(fleet_token)
    return RevocationResult(
        [] if token else [name], [fleet_token.name_prefix for fleet_token in tokens_to_revoke], endpoint.is_managed
    )


def is_enrolled(project_directory: str | Path, device_name: str) -> bool:
    workspace = Workspace(Path(project_directory))
    return workspace.directory.exists() and device_name in ProjectIdentity(workspace.directory).registry


def is_bundle_valid(project_directory: str | Path, bundle_text: str, enrolled_name: str | None = None) -> bool:
    """Return whether `bundle_text` is a bundle of this project that has been neither revoked nor replaced.

    If a device has already used a fleet bundle to enrol as `enrolled_name`, that enrolment is checked instead of the
    token.
    """
    workspace = Workspace(Path(project_directory))
    try:
        bundle = parse_bundle(bundle_text)
    except ValidationError:
        return False
    if not workspace.directory.exists():
        return False
    identity = ProjectIdentity(workspace.directory)
    if bundle.project != identity.project_id:
        return False
    if isinstance(bundle, DeviceBundle):
        return identity.registry.has_public_key(bundle.device, keys.derive_public_key(bundle.private_key))
    if (token := identity.token_store.find_token(bundle.token)) is None:
        return False
    if enrolled_name:
        return token.has_enrolled(enrolled_name) and enrolled_name in identity.registry
    return not token.is_revoked


def ensure_broker_address(
    project_directory: str | Path, *, dry_run: bool = False, overrides: SettingOverrides | None = None
) -> str | None:
    """If the broker is on loopback, set `[broker] address` to this machine's network address and return it."""
    broker = read_settings(Path(project_directory), overrides).broker
    if broker.url or broker.address:
        return None
    address = detect_network_address()
    if address is None:
        raise CoveyError(
            "Cannot detect the address at which devices can reach this machine.", hint="Set [broker] address."
        )
    changes: dict[str, object] = {"broker.address": address}
    # Devices resolve .local names by mDNS, so they still find this machine after DHCP changes its address.
    host = socket.gethostname().partition(".")[0].lower()
    if not broker.fallbacks and host.replace("-", "").isalnum() and host.isascii() and host != "localhost":
        changes["broker.fallbacks"] = [f"{host}.local"]
    if not dry_run:
        write_settings(Path(project_directory), changes)
    return address


def load_identity_and_endpoint(
    project_directory: str | Path, overrides: SettingOverrides | None
) -> tuple[ProjectIdentity, BrokerEndpoint]:
    settings = read_settings(Path(project_directory), overrides)
    workspace = Workspace(Path(project_directory))
    workspace.create_directories()
    identity = ProjectIdentity(workspace.directory)
    return identity, identity.create_endpoint(settings.broker, Path(project_directory))


def _prepare_output_path(path: str | Path, replace: bool = False) -> Path:
    output_path = Path(path)
    if output_path.is_dir() or (output_path.exists() and not replace):
        raise CoveyError(f"{output_path} already exists.", hint="Choose a new file with -o.")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    return output_path


def _ensure_release_key(identity: ProjectIdentity, allow_upgrades: bool) -> str | None:
    return release_key.ensure_public_key(identity.workspace_directory, identity.project_id) if allow_upgrades else None
