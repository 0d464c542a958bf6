"""Enrols a board on its first boot from a fleet image: it generates keys, and exchanges the token for a name."""

import logging
import random
import time

from edge_agent.provisioning.credentials import CredentialStore
from edge_agent.system.systemd import notify_systemd
from fleet_protocol import frames, keys, tls
from fleet_protocol.backoff import compute_backoff_s
from fleet_protocol.bundle import DeviceBundle, FleetBundle
from fleet_protocol.errors import CoveyError, ProtocolError
from fleet_protocol.events import Connected
from fleet_protocol.mqtt_connection import MqttConnection, MqttMessage
from fleet_protocol.provisioning_messages import EnrollAccepted, EnrollRejected, EnrollRequest, ProvisioningEnvelope
from fleet_protocol.topics import TOKEN_PREFIX, TopicScheme

logger = logging.getLogger("covey.agent")

_RESPONSE_TIMEOUT_S = 5.0
_ENROLMENT_TIMEOUT_S = 20.0
_MAX_RETRY_DELAY_S = 8.0


class _EnrolmentRejectedError(CoveyError):
    """The coordinator rejected the enrolment request, so an immediate retry is useless."""


def ensure_enrolled(credentials: CredentialStore) -> DeviceBundle:
    """Return the device's bundle, after enrolling with the coordinator if the board has only a fleet bundle."""
    deadline = time.monotonic() + _ENROLMENT_TIMEOUT_S
    retry_count = 0
    while isinstance(bundle := credentials.get_effective_bundle(), FleetBundle):
        # Save the keys before using them, so that a power failure cannot consume a second use of the token.
        overrides = credentials.overrides
        if not credentials.is_saved:
            _save_overrides(
                credentials,
                private_key=overrides.private_key or keys.generate_private_key(),
                tls_key=overrides.tls_key or tls.generate_tls_key(),
            )
        try:
            acceptance = _request_enrolment(bundle, credentials)
        except CoveyError as error:
            if isinstance(error, _EnrolmentRejectedError) or time.monotonic() > deadline:
                raise
            # Boards with the same token share one broker session, so each retries after a random delay.
            time.sleep(random.uniform(0, compute_backoff_s(retry_count, 1.0, _MAX_RETRY_DELAY_S)))
            retry_count += 1
        else:
            _save_overrides(credentials, device=acceptance.device_name, certificate=acceptance.certificate)
            logger.info("enrolled as %s", acceptance.device_name)
    return bundle


def _request_enrolment(bundle: FleetBundle, credentials: CredentialStore) -> EnrollAccepted:
    token_name = TOKEN_PREFIX + bundle.token
    topics = TopicScheme(bundle.project)
    session_id = keys.generate_id()
    overrides = credentials.overrides
    assert overrides.private_key and overrides.tls_key
    request = EnrollRequest(
        public_key=keys.derive_public_key(overrides.private_key),
        tls_public_key=tls.derive_tls_public_key(overrides.tls_key),
    )
    payload = frames.encode_frame(
        ProvisioningEnvelope(session_id=session_id, message=request),
        topics.get_uplink_topic(token_name),
        keys.load_signing_key(bundle.private_key),
    )
    connection = MqttConnection(
        bundle.broker, f"{bundle.project}-{session_id}", [topics.get_downlink_topic(token_name)]
    )
    failure_reason = "no coordinator answers"
    is_request_sent = False
    deadline = time.monotonic() + _RESPONSE_TIMEOUT_S * len(bundle.broker.split_by_url())
    try:
        while time.monotonic() < deadline:
            notify_systemd("WATCHDOG=1")
            for event in connection.poll(0.5):
                if isinstance(event, Connected):
                    connection.publish(topics.get_uplink_topic(token_name), payload)
                    failure_reason = "no coordinator answers"
                    is_request_sent = True
                    deadline = time.monotonic() + _RESPONSE_TIMEOUT_S
                elif not isinstance(event, MqttMessage):
                    failure_reason = event.reason
                    # Another board has taken over the session, and reconnecting immediately would evict it.
                    deadline = 0 if is_request_sent else deadline
                elif acceptance := _decode_response(event, bundle, session_id):
                    return acceptance
    finally:
        connection.close()
    raise CoveyError(
        f"Cannot enrol at {connection.url} ({failure_reason}).",
        hint="Check that `covey run` is running, and that the fleet's token has neither expired nor been revoked.",
    )


def _decode_response(mqtt_message: MqttMessage, bundle: FleetBundle, session_id: str) -> EnrollAccepted | None:
    try:
        frame = frames.decode_frame(
            mqtt_message.payload, mqtt_message.topic, keys.load_verification_key(bundle.coordinator_key)
        )
    except ProtocolError:
        return None
    message = frame.message if isinstance(frame, ProvisioningEnvelope) and frame.session_id == session_id else None
    if isinstance(message, EnrollRejected):
        raise _EnrolmentRejectedError(
            f"The coordinator will not enrol this board: {message.reason}.", hint="Give it a new bundle."
        )
    return message if isinstance(message, EnrollAccepted) else None


def _save_overrides(credentials: CredentialStore, **changes: object) -> None:
    try:
        credentials.update_overrides(**changes)
    except OSError as error:
        raise CoveyError(
            f"Cannot save this board's keys: {error}.", hint="Check the storage, or choose another --state."
        ) from None
