"""Mosquitto's configuration: a password on loopback, and otherwise mutual TLS with per-device topic permissions."""

import base64
import hashlib
import os
import pwd
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from coordinator.broker.endpoint import LOOPBACK_USER, BrokerEndpoint
from coordinator.storage.device_registry import DeviceRegistry
from fleet_protocol.bundle import BrokerConnectionConfig, is_loopback
from fleet_protocol.filesystem import write_atomically
from fleet_protocol.mqtt_connection import MAX_PACKET_BYTES
from fleet_protocol.topics import TopicScheme

CONFIG_FILE = "mosquitto.conf"

_COMMON_OPTIONS = f"""\
persistence false
set_tcp_nodelay true
max_packet_size {MAX_PACKET_BYTES}
# Per client. The default of 1,000 is below a large fleet's chunks in flight, and a limit in bytes ignores QoS 0.
max_queued_messages 4096
memory_limit 1073741824
log_dest stderr
log_type error
log_type warning
"""
_TLS_OPTIONS = """\
certfile broker.pem
keyfile broker.key
tls_version tlsv1.2
"""
_CLIENT_CERTIFICATE_OPTIONS = """\
require_certificate true
use_identity_as_username true
# Otherwise one device could evict another by taking its client id.
use_username_as_clientid true
"""
_ACCESS_CONTROL_OPTIONS = """\
allow_anonymous false
retain_available false
acl_file acl
"""
_UNIX_SOCKET_LISTENER = """\
# Mosquitto 2.0.11 does not start with WebSockets alone.
listener 0 mosquitto.sock
"""


def find_mosquitto() -> str | None:
    # Debian and Homebrew install the executable in sbin, which is not on a non-root user's PATH.
    return shutil.which("mosquitto") or shutil.which(
        "mosquitto", path=os.pathsep.join(["/usr/sbin", "/usr/local/sbin", "/opt/homebrew/sbin"])
    )


def write_files(
    endpoint: BrokerEndpoint, broker_directory: Path, registry: DeviceRegistry, extra_hosts: Sequence[str] = ()
) -> None:
    """Write all of Mosquitto's files. They use relative paths, so Mosquitto must start in `broker_directory`."""
    write_atomically(broker_directory / CONFIG_FILE, render_config(endpoint).encode(), is_secret=True)
    write_certificates(endpoint, broker_directory, extra_hosts)
    if password := endpoint.loopback_password:
        write_atomically(broker_directory / "passwords", _format_password_line(password), is_secret=True)
    if endpoint.uses_client_certificates or endpoint.settings.login:
        write_access_rules(endpoint, broker_directory, registry)


def write_certificates(endpoint: BrokerEndpoint, broker_directory: Path, extra_hosts: Sequence[str] = ()) -> None:
    if BrokerConnectionConfig(url=endpoint.url).uses_tls:
        credentials = endpoint.authority.issue_credentials(
            "broker", sorted({*endpoint.hosts, endpoint.local_host, *extra_hosts})
        )
        files = {
            "authority.pem": credentials.ca_certificate,
            "broker.pem": credentials.certificate,
            "broker.key": credentials.private_key,
        }
        for name, text in files.items():
            write_atomically(broker_directory / name, text.encode(), is_secret=True)


def write_access_rules(endpoint: BrokerEndpoint, broker_directory: Path, registry: DeviceRegistry) -> None:
    """Write the revocation list and the ACL, which change with each revocation. Mosquitto reloads them on SIGHUP."""
    serial_numbers = {
        serial_number
        for revocation in registry.list_revocations()
        for serial_number in revocation.read_serial_numbers()
    }
    write_atomically(
        broker_directory / "revoked.pem",
        endpoint.authority.create_revocation_list(serial_numbers).encode(),
        is_secret=True,
    )
    write_atomically(broker_directory / "acl", render_acl(endpoint, registry).encode(), is_secret=True)


def render_config(endpoint: BrokerEndpoint) -> str:
    connection_config = BrokerConnectionConfig(url=endpoint.url)
    login = endpoint.settings.login
    host = endpoint.bind_address
    if endpoint.settings.url:
        host = connection_config.host if is_loopback(connection_config.host) else ""
    text = f"listener {connection_config.port} {host}".strip() + "\n"
    if connection_config.websocket_path:
        text += "protocol websockets\n"
    text += _COMMON_OPTIONS
    if connection_config.uses_tls:
        text += _TLS_OPTIONS
    if login and login.certificate_file:
        text += "cafile clients-authority.pem\n" + _CLIENT_CERTIFICATE_OPTIONS + _ACCESS_CONTROL_OPTIONS
    elif login:
        text += "password_file passwords\n" + _ACCESS_CONTROL_OPTIONS
    elif endpoint.uses_client_certificates:
        text += "cafile authority.pem\ncrlfile revoked.pem\n" + _CLIENT_CERTIFICATE_OPTIONS + _ACCESS_CONTROL_OPTIONS
    elif endpoint.loopback_password:
        text += "password_file passwords\nallow_anonymous false\n"
    else:
        text += "allow_anonymous true\n"
    return text + _UNIX_SOCKET_LISTENER if connection_config.websocket_path else text


def render_acl(endpoint: BrokerEndpoint, registry: DeviceRegistry) -> str:
    topics = TopicScheme(endpoint.project_id)
    device_login = endpoint.settings.device_login
    blocks = [
        [
            f"pattern write {topics.get_uplink_topic('%u')}",
            f"pattern read {topics.get_downlink_topic('%u')}",
            f"pattern read {topics.broadcast_topic}",
        ],
        [
            f"user {endpoint.coordinator_name}",
            f"topic read {topics.uplink_wildcard}",
            f"topic write {topics.get_downlink_topic('+')}",
            f"topic write {topics.broadcast_topic}",
        ],
    ]
    if device_login and device_login.username:
        blocks.append(
            [
                f"user {device_login.username}",
                f"topic write {topics.uplink_wildcard}",
                f"topic read {topics.get_downlink_topic('+')}",
            ]
        )
    # A revocation list affects neither an open connection nor a resumed TLS session.
    revoked_names = registry.get_revoked_names(registry.list_revocations())
    blocks += [[f"user {name}", "topic deny #"] for name in sorted(revoked_names)]
    return "\n".join("".join(f"{line}\n" for line in block) for block in blocks)


def _format_password_line(password: str) -> bytes:
    """Return a line in the format of `mosquitto_passwd`.

    `password` is random, so more PBKDF2 rounds would add no security.
    """
    salt = os.urandom(12)
    round_count = 101
    digest = hashlib.pbkdf2_hmac("sha512", password.encode(), salt, round_count)
    return b"%s:$7$%d$%s$%s\n" % (LOOPBACK_USER.encode(), round_count, base64.b64encode(salt), base64.b64encode(digest))


def chown_to_broker_user(broker_directory: Path, paths: Iterable[Path]) -> None:
    """When running as root, chown the files to the user to which Mosquitto switches before it reads its keys."""
    if os.geteuid() == 0:
        user = "mosquitto" if any(entry.pw_name == "mosquitto" for entry in pwd.getpwall()) else "nobody"
        for path in (broker_directory, *paths):
            shutil.chown(path, user)
