"""Chooses each board's identity in the project, and enrols it so that a failure leaves no new bundle valid."""

import itertools
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from coordinator.storage.device_registry import validate_device_name
from covey import enrolment
from covey.enrolment import MAX_PREFIX_LENGTH
from covey.flashing.options import EnrolmentOptions
from fleet_protocol.bundle import DeviceBundle, FleetBundle, parse_bundle, read_bundle
from fleet_protocol.errors import CoveyError
from fleet_protocol.topics import DEVICE_NAME_PATTERN, KEYHOLDER_NAME

logger = logging.getLogger("covey")

_DEFAULT_PREFIX = "pi"


@dataclass(frozen=True)
class BoardIdentity:
    name: str | None
    """The device name, or the name prefix if `is_fleet`. None if a running board has not yet redeemed its token."""
    is_fleet: bool = False
    retained_bundle: DeviceBundle | FleetBundle | None = None
    """The board's existing bundle, if its keys remain in use."""
    replaces_bundle: bool = False

    def __str__(self) -> str:
        if self.is_fleet:
            return f"boards named {self.name}-xxxxxx" if self.name else "a member of a fleet"
        return str(self.name)


class BoardEnroller:
    """Enrols the boards of one `covey flash` invocation, and assigns each name at most once."""

    def __init__(self, project_directory: Path, options: EnrolmentOptions) -> None:
        self._project_directory = project_directory
        self._overrides = options.get("overrides")
        self._name = options.get("name")
        self._is_fleet = options.get("fleet")
        self._max_token_uses = options.get("uses", 50)
        self._token_lifetime_days = options.get("days", 30)
        self._replace_existing = options.get("replace", False)
        self._allow_upgrades = options.get("allow_upgrades", False)
        self._assigned_names: set[str] = set()
        if self._name is not None and validate_device_name(self._name) == KEYHOLDER_NAME:
            raise CoveyError(
                "The key holder cannot be flashed.", hint="Write its bundle with `covey enroll DIR --keyholder`."
            )
        if self._is_fleet:
            enrolment.validate_token_options(
                self._name or _DEFAULT_PREFIX, self._max_token_uses, self._token_lifetime_days
            )

    def choose_identity(
        self,
        host_name: str | None,
        existing_bundle_text: str,
        *,
        is_running: bool = False,
        enrolled_name: str | None = None,
    ) -> BoardIdentity:
        """Return the identity for a board, without modifying the project.

        `existing_bundle_text` is the bundle already on the board, and `enrolled_name` is the name that the board
        received by redeeming a token.
        """
        is_valid = enrolment.is_bundle_valid(self._project_directory, existing_bundle_text, enrolled_name)
        bundle = parse_bundle(existing_bundle_text) if is_valid else None
        retained_bundle = None if self._replace_existing else bundle
        previous_name = bundle.device if isinstance(bundle, DeviceBundle) else enrolled_name
        if retained_bundle and previous_name is None and is_running and self._name is None:
            return BoardIdentity(None, is_fleet=True, retained_bundle=retained_bundle)
        # Boards cloned from one card have the same bundle, and only one of them may retain it.
        if bundle and previous_name and previous_name not in self._assigned_names:
            if not self._is_fleet and self._name in (None, previous_name):
                self._assigned_names.add(previous_name)
                return BoardIdentity(
                    previous_name, retained_bundle=retained_bundle, replaces_bundle=self._replace_existing
                )
            logger.warning("this board was %s, which stays enrolled until you run `covey revoke` on it", previous_name)
        if self._is_fleet:
            return BoardIdentity(self._name or (host_name or _DEFAULT_PREFIX)[:MAX_PREFIX_LENGTH], is_fleet=True)
        is_usable_name = host_name and DEVICE_NAME_PATTERN.fullmatch(host_name)
        name = self._name or self._find_unused_name(host_name if is_usable_name else None)
        is_enrolled = enrolment.is_enrolled(self._project_directory, name)
        if is_enrolled and not self._replace_existing:
            raise CoveyError(
                f"{name} is already enrolled.", hint="Choose another --name, or revoke its bundle with --replace."
            )
        self._assigned_names.add(name)
        return BoardIdentity(name, replaces_bundle=is_enrolled)

    def describe_changes(self, identity: BoardIdentity) -> list[str]:
        if identity.retained_bundle:
            change = f"keep its keys, as {identity}, with the broker's current addresses"
        elif identity.is_fleet:
            change = (
                f"create a token that enrols up to {self._max_token_uses} {identity} "
                f"within {self._token_lifetime_days:g} days"
            )
        elif identity.replaces_bundle:
            change = f"enrol {identity}, which revokes its previous bundle"
        else:
            change = f"enrol {identity}"
        return [f"{change}, and allow signed upgrades" if self._allow_upgrades else change]

    @contextmanager
    def enrol_with_rollback(self, identity: BoardIdentity) -> Iterator[bytes]:
        """Yield the board's bundle. If the block raises, new keys are revoked and previous keys stay valid."""
        with tempfile.TemporaryDirectory(prefix="covey-") as temporary_directory:
            path = Path(temporary_directory, "device.bundle")
            with self._write_bundle(identity, path):
                content = path.read_bytes()
                path.unlink()
                yield content

    @contextmanager
    def _write_bundle(self, identity: BoardIdentity, path: Path) -> Iterator[None]:
        directory = self._project_directory
        name = str(identity.name)
        if bundle := identity.retained_bundle:
            enrolment.refresh_bundle(
                directory, bundle, path, allow_upgrades=self._allow_upgrades, overrides=self._overrides
            )
            yield
            return
        if identity.replaces_bundle:
            with enrolment.replace_bundle(
                directory, name, path, allow_upgrades=self._allow_upgrades, overrides=self._overrides
            ):
                yield
            return
        if identity.is_fleet:
            enrolment.enroll_fleet(
                directory,
                name,
                path,
                uses=self._max_token_uses,
                days=self._token_lifetime_days,
                allow_upgrades=self._allow_upgrades,
                overrides=self._overrides,
            )
        else:
            enrolment.enroll(directory, name, path, allow_upgrades=self._allow_upgrades, overrides=self._overrides)
        new_bundle = read_bundle(path)
        try:
            yield
        except BaseException:
            enrolment.revoke_bundle(directory, new_bundle, self._overrides)
            raise

    def _find_unused_name(self, host_name: str | None) -> str:
        """Return `host_name` if it is available, and otherwise the first unused numbered name."""

        def is_unused(name: str) -> bool:
            return name not in self._assigned_names and not enrolment.is_enrolled(self._project_directory, name)

        if not host_name:
            return next(filter(is_unused, (f"{_DEFAULT_PREFIX}-{number}" for number in itertools.count(1))))
        if is_unused(host_name) or (self._replace_existing and host_name not in self._assigned_names):
            return host_name
        name = next(filter(is_unused, (f"{host_name[:MAX_PREFIX_LENGTH]}-{number}" for number in itertools.count(2))))
        logger.warning("the name %s is in use, so this board is %s; --replace would reuse the name", host_name, name)
        return name
