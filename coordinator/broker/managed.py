"""Start and supervise the project's broker: Mosquitto, or amqtt on loopback if Mosquitto is not installed."""

import logging
import signal
import socket
import sys
import time
from pathlib import Path

from coordinator.broker import mosquitto
from coordinator.broker.endpoint import BrokerEndpoint, can_listen
from coordinator.storage.device_registry import DeviceRegistry, Revocation
from coordinator.subprocesses import ProcessGroup, read_last_log_line, stop_processes
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import write_atomically
from fleet_protocol.mqtt_connection import MqttConnection

logger = logging.getLogger("covey")

_START_TIMEOUT_S = 30.0
_EVICTION_TIMEOUT_S = 2.0
_PORT_RELEASE_TIMEOUT_S = 4.0
_MAX_LOG_BYTES = 2**20
_PASSWORD_FILE = "password"


class ManagedBroker:
    def __init__(
        self, endpoint: BrokerEndpoint, broker_directory: Path, process_group: ProcessGroup, registry: DeviceRegistry
    ) -> None:
        self._directory = broker_directory
        self._registry = registry
        self._endpoint = endpoint
        self._process_group = process_group
        self._log_path = broker_directory / "broker.log"
        settings = endpoint.settings
        mosquitto_path = None if settings.program == "amqtt" else mosquitto.find_mosquitto()
        if mosquitto_path:
            self.program_name = "Mosquitto"
            self._command = [mosquitto_path, "-c", mosquitto.CONFIG_FILE]
        elif settings.address or settings.program == "mosquitto":
            raise CoveyError(
                "These [broker] settings need Mosquitto, which is not installed.",
                hint="Install it (on Debian: apt install mosquitto), or name a broker of your own in [broker] url.",
            )
        else:
            self.program_name = "amqtt"
            self._command = [sys.executable, "-m", "coordinator.broker.embedded", str(endpoint.port), _PASSWORD_FILE]
        self._start()

    def supervise_process(self) -> None:
        """Restart the broker if it has exited, and truncate its log beyond `_MAX_LOG_BYTES`."""
        if self._process.poll() is not None:
            logger.warning("the broker exited with status %d; restarting it", self._process.returncode)
            self._start()
        elif self._log_path.exists() and self._log_path.stat().st_size > _MAX_LOG_BYTES:
            # Any client that can reach the port can make the broker log a failed handshake.
            self._log_path.write_bytes(b"")

    def apply_revocations(self, revocations: set[Revocation]) -> None:
        """Make the broker reject `revocations` and close their connections, without affecting other clients."""
        if not self._endpoint.settings.address:
            return
        if not self._directory.exists():
            # The broker resolves paths against its deleted working directory, so it would not read a recreated one.
            stop_processes([self._process])
            self._start()
            return
        self._write_files()
        self._process.send_signal(signal.SIGHUP)
        for name in {revocation.name for revocation in revocations}:
            # Mosquitto checks a certificate only when a client connects, but it disconnects a client when another
            # client connects under the same name.
            credentials = self._endpoint.authority.issue_credentials(name)
            config = self._endpoint.create_coordinator_access().model_copy(update={"tls_credentials": credentials})
            connection = MqttConnection(config, name, ["#"])
            deadline = time.monotonic() + _EVICTION_TIMEOUT_S
            while not connection.is_connected and time.monotonic() < deadline:
                connection.poll(0.05)
            connection.close()

    def _write_files(self) -> None:
        """Write all of the broker's files. This runs before each start or reload, so a corrupt file is replaced."""
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.program_name == "amqtt":
            password = self._endpoint.loopback_password or ""
            write_atomically(self._directory / _PASSWORD_FILE, password.encode(), is_secret=True)
        else:
            mosquitto.write_files(self._endpoint, self._directory, self._registry)
            mosquitto.chown_to_broker_user(self._directory, self._directory.iterdir())

    def _start(self) -> None:
        self._write_files()
        host = self._endpoint.bind_address
        port = self._endpoint.port
        if not can_listen(host, 0):
            raise CoveyError(f"This machine has no address {host}.", hint="Check [broker] bind.")
        # After a coordinator is killed, its broker holds the port for a short time.
        deadline = time.monotonic() + _PORT_RELEASE_TIMEOUT_S
        while not can_listen(host, port):
            if time.monotonic() > deadline:
                raise CoveyError(
                    f"This project's broker cannot listen on port {port}, perhaps because another program does.",
                    hint="Stop that program, or set [broker] port and enrol the devices again.",
                )
            time.sleep(0.05)
        self._process = self._process_group.start_process(self._command, self._log_path)
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not self._accepts_connections():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise CoveyError(
                    f"The broker ({self.program_name}) did not start. {read_last_log_line(self._log_path)}"
                )
            time.sleep(0.02)

    def _accepts_connections(self) -> bool:
        try:
            socket.create_connection((self._endpoint.local_host, self._endpoint.port), timeout=1).close()
        except OSError:
            return False
        return True
