"""Checks the TCP connection and the TLS handshake with the broker, and the device's certificate.

No MQTT packet is sent. A broker may derive the session name from the certificate or user, so any login could evict this
device's running agent, and the device cannot tell reliably whether one is running.
"""

import contextlib
import socket
import ssl
from datetime import datetime, timedelta, timezone

from cryptography import x509

from edge_agent.doctor.report import DiagnosticResult
from fleet_protocol.bundle import BrokerConnectionConfig
from fleet_protocol.errors import CoveyError
from fleet_protocol.tls import get_tls_alert

_TIMEOUT_S = 6.0
_TLS_ALERT_TIMEOUT_S = 1.0
_EXPIRY_WARNING_PERIOD = timedelta(days=14)
_ENROL_HINT = "Enrol the device again with `covey enroll` or `covey flash`."


def check_broker_and_certificate(access: BrokerConnectionConfig, *, is_clock_set: bool) -> list[DiagnosticResult]:
    try:
        certificate = _check_certificate(access, is_clock_set)
    except CoveyError as error:
        return [
            DiagnosticResult("broker", "skipped", "it requires a certificate"),
            DiagnosticResult.from_error("certificate", error),
        ]
    failures = []
    for address in access.split_by_url():
        result = _check_address(address)
        if result.check == "certificate":
            broker = DiagnosticResult("broker", "ok", f"{address.url} answers")
            return [broker, certificate if certificate.verdict == "fault" else result]
        if result.verdict != "fault":
            return [result, certificate]
        failures.append(result)
    detail = "; ".join(failure.detail for failure in failures)
    return [DiagnosticResult("broker", "fault", detail, failures[0].remedy), certificate]


def _check_certificate(access: BrokerConnectionConfig, is_clock_set: bool) -> DiagnosticResult:
    if access.uses_tls:
        access.create_tls_context()
    if access.tls_credentials is None:
        login_method = (
            "logs in by a password, which is not tried here" if access.username else "needs none for its broker"
        )
        return DiagnosticResult("certificate", "ok", f"this device {login_method}")
    try:
        expires_at = x509.load_pem_x509_certificate(access.tls_credentials.certificate.encode()).not_valid_after_utc
    except ValueError:
        return DiagnosticResult("certificate", "fault", "it is corrupt", _ENROL_HINT)
    remaining_time = expires_at - datetime.now(timezone.utc)
    if is_clock_set and remaining_time < timedelta(0):
        return DiagnosticResult(
            "certificate", "fault", f"it expired on {expires_at:%Y-%m-%d}", f"Check the clock. {_ENROL_HINT}"
        )
    if is_clock_set and remaining_time < _EXPIRY_WARNING_PERIOD:
        remedy = "Keep the agent and the coordinator running, so that it is renewed."
        return DiagnosticResult("certificate", "warning", f"it expires on {expires_at:%Y-%m-%d}", remedy)
    return DiagnosticResult("certificate", "ok", f"valid until {expires_at:%Y-%m-%d}")


def _check_address(address: BrokerConnectionConfig) -> DiagnosticResult:
    url = address.url
    try:
        _connect(address)
    except ssl.SSLCertVerificationError as error:
        cause = getattr(error, "verify_message", None) or error.strerror
        remedy = f"Check the clock, and that this is the project's broker. {_ENROL_HINT}"
        return DiagnosticResult("broker", "fault", f"the certificate of {url} is not trusted ({cause})", remedy)
    except socket.gaierror:
        remedy = "Check this board's network, and the host name in [broker]."
        return DiagnosticResult("broker", "fault", f"the host name {address.host} cannot be resolved", remedy)
    except (OSError, UnicodeError) as error:
        alert = get_tls_alert(error)
        if any(keyword in alert for keyword in ("certificate", "unknown ca", "decrypt")):
            return DiagnosticResult("certificate", "fault", f"{url} refuses it ({alert})", _ENROL_HINT)
        remedy = "Start `covey run` or the broker, and check the address, this board's network and any firewall."
        return DiagnosticResult(
            "broker", "fault", f"{url} cannot be reached ({getattr(error, 'strerror', '') or error})", remedy
        )
    return DiagnosticResult("broker", "ok", f"{url} answers")


def _connect(address: BrokerConnectionConfig) -> None:
    """Open and close a connection to `address`. Raise `OSError` if TCP or TLS fails."""
    with socket.create_connection((address.host, address.port), _TIMEOUT_S) as tcp_socket:
        if not address.uses_tls:
            return
        with address.create_tls_context().wrap_socket(tcp_socket, server_hostname=address.host) as tls_socket:
            # In TLS 1.3 the alert that rejects a client certificate arrives after the handshake has returned.
            tls_socket.settimeout(_TLS_ALERT_TIMEOUT_S)
            with contextlib.suppress(TimeoutError):
                if not tls_socket.recv(1):
                    raise ConnectionError("the broker closed the connection after the TLS handshake")
