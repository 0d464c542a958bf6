"""The key holder process: its bundle, its state directory and its broker connection."""

import logging
import re
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from covey.keyholder.core import KeyholderCore
from covey.keyholder.store import KeyholderStore
from edge_agent.provisioning.client import ProvisioningClient
from edge_agent.provisioning.credentials import CredentialStore
from fleet_protocol import frames, keys
from fleet_protocol.errors import CoveyError, ProtocolError
from fleet_protocol.events import Connected, LogMessage
from fleet_protocol.filesystem import acquire_directory_lock
from fleet_protocol.log_deduplicator import LogDeduplicator
from fleet_protocol.masking import MAX_BUFFER_SIZE, MIN_BUFFER_SIZE, KeyholderBundle, UnmaskPolicy
from fleet_protocol.mqtt_connection import MqttConnection, MqttMessage
from fleet_protocol.provisioning_messages import ProvisioningEnvelope
from fleet_protocol.topics import DEVICE_NAME_PATTERN, KEYHOLDER_NAME, TopicScheme

logger = logging.getLogger("covey")

_POLL_TIMEOUT_S = 0.5
_MAX_BUNDLE_BYTES = 2**20


class Keyholder:
    """The service that lets the coordinator unmask sums of approved devices' updates, but never a single update."""

    def __init__(self, bundle: str | Path, state: str | Path | None = None) -> None:
        """Load `bundle`. The private key is generated on first use in `state`, which defaults to BUNDLE.state."""
        self._bundle = _read_bundle(Path(bundle))
        self._state_directory = Path(state or f"{bundle}.state")
        self._stop_event = threading.Event()

    def terms(self) -> UnmaskPolicy:
        """Return the unmasking policy: the public key, the minimum device count in a sum, and the approved devices."""
        with self._open_store() as store:
            return store.load_policy()

    def approve(self, fingerprints: Mapping[str, str]) -> None:
        """Approve devices by name. Get each fingerprint from the device's owner, never from the coordinator."""
        for device_name, fingerprint in fingerprints.items():
            if not DEVICE_NAME_PATTERN.fullmatch(device_name) or not re.fullmatch("[0-9a-f]{32}", fingerprint):
                raise CoveyError(
                    f"{device_name!r} {fingerprint!r} is not a device name and a 32-digit hexadecimal fingerprint.",
                    hint="Copy both from the agent's log.",
                )
        with self._open_store() as store:
            store.approve_devices(fingerprints)

    def withdraw(self, device_name: str) -> None:
        with self._open_store() as store:
            store.withdraw_approval(device_name)

    def stop(self) -> None:
        """Make `run` return. This method is thread-safe."""
        self._stop_event.set()

    def run(self, *, minimum: int | None = None, broker: str | None = None) -> None:
        """Serve every run of the project until `stop` is called.

        `minimum` is the minimum device count in a sum, and is saved for later calls. `broker` is a URL that overrides
        the bundle's addresses.
        """
        if minimum is not None and not MIN_BUFFER_SIZE <= minimum <= MAX_BUFFER_SIZE:
            raise CoveyError(f"minimum is {minimum}; expected {MIN_BUFFER_SIZE} to {MAX_BUFFER_SIZE} devices.")
        lock_error_message = (
            f"Another key holder is already running with its state in {self._state_directory}. Stop it first."
        )
        with self._open_store() as store, acquire_directory_lock(self._state_directory, lock_error_message):
            if minimum:
                store.set_min_device_count(minimum)
            policy = store.load_policy()
            logger.info("key %s; sums of %d or more, of %d approved", policy.key, policy.minimum, len(policy.approved))
            session = _KeyholderSession(
                KeyholderCore(store), CredentialStore(self._bundle, self._state_directory, broker)
            )
            try:
                while not self._stop_event.is_set():
                    session.run_iteration()
            finally:
                session.connection.close()

    def _open_store(self) -> KeyholderStore:
        return KeyholderStore(self._state_directory / "book.v1")


def _read_bundle(bundle_path: Path) -> KeyholderBundle:
    hint = "Create one with `covey enroll DIR --keyholder`, and copy it here."
    try:
        with bundle_path.open("rb") as file:
            return KeyholderBundle.model_validate_json(file.read(_MAX_BUNDLE_BYTES))
    except OSError as error:
        raise CoveyError(f"Cannot read the bundle {bundle_path}: {error.strerror}.", hint=hint) from None
    except ValidationError:
        raise CoveyError(f"{bundle_path} is not a key holder's bundle.", hint=hint) from None


class _KeyholderSession:
    """Connects a `KeyholderCore` to the broker, and renews the client certificate as an agent does."""

    def __init__(self, core: KeyholderCore, credentials: CredentialStore) -> None:
        bundle = credentials.get_effective_bundle()
        topics = TopicScheme(bundle.project)
        self._core = core
        self._uplink_topic = topics.get_uplink_topic(KEYHOLDER_NAME)
        self._signing_key = keys.load_signing_key(bundle.private_key)
        self._coordinator_key = keys.load_verification_key(bundle.coordinator_key)
        self.connection = MqttConnection(
            bundle.broker,
            f"{bundle.project}-{KEYHOLDER_NAME}",
            [topics.get_downlink_topic(KEYHOLDER_NAME), topics.broadcast_topic],
        )
        self._provisioning_client = ProvisioningClient(
            credentials, None, keys.generate_id(), self._send_frame, self.connection.set_broker
        )
        self._warnings = LogDeduplicator(capacity=32, evict_oldest=True)

    def run_iteration(self) -> None:
        for event in self.connection.poll(_POLL_TIMEOUT_S):
            if isinstance(event, MqttMessage):
                self._handle_message(event, time.monotonic())
            elif isinstance(event, Connected):
                logger.info("connected to %s", self.connection.url)
                self._provisioning_client.handle_connected(time.monotonic())
                self._warnings.clear()
            else:
                self._warnings.log_once(logger, f"no connection to {self.connection.url} ({event.reason}); retrying")
        self._provisioning_client.handle_tick(time.monotonic())

    def _handle_message(self, message: MqttMessage, now: float) -> None:
        try:
            frame = frames.decode_frame(message.payload, message.topic, self._coordinator_key)
            if isinstance(frame, ProvisioningEnvelope):
                self._provisioning_client.handle_frame(frame, now)
                return
        except ProtocolError as error:
            self._warnings.log_once(logger, f"dropped a message: {error}")
            return
        for action in self._core.handle_frame(frame, now):
            if isinstance(action, LogMessage):
                logger.log(action.level, "%s", action.text)
            else:
                self._send_frame(action)

    def _send_frame(self, frame: frames.Frame | ProvisioningEnvelope) -> None:
        for payload in frames.encode_packets(frame, self._uplink_topic, self._signing_key, self.connection.chunk_bytes):
            self.connection.publish(self._uplink_topic, payload)
