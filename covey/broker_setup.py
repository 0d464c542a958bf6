"""Describes what an external broker must provide, as text and as Mosquitto configuration files."""

import logging
from pathlib import Path

from cryptography import x509

from coordinator.broker import BrokerEndpoint, mosquitto
from coordinator.project import SettingOverrides
from coordinator.storage.device_registry import read_certificates
from covey.enrolment import load_identity_and_endpoint
from fleet_protocol.data_model import DataModel
from fleet_protocol.errors import CoveyError
from fleet_protocol.topics import TopicScheme

logger = logging.getLogger("covey")


class TopicPermissions(DataModel):
    publish: list[str]
    subscribe: list[str]


class BrokerRequirements(DataModel):
    """The settings and topic permissions that a broker needs. They contain no secrets."""

    url: str
    coordinator: str
    """The coordinator's user name, or the common name in its certificate."""
    coordinator_rights: TopicPermissions
    device_rights: TopicPermissions
    """In these topics, NAME is a placeholder for the device's name."""
    authority: str | None
    """The project's CA certificate in PEM, if clients authenticate with certificates that it issued."""
    mosquitto_conf: str
    mosquitto_acl: str
    files: list[Path]

    def to_text(self) -> str:
        authentication = (
            "Require client certificates from the authority below, and take their common name as the user name."
            if self.authority
            else "Allow the accounts in [broker.login] and [broker.device_login]."
        )
        lines = [
            f"The broker at {self.url} needs MQTT 3.1.1 or 5, and packets of 2 KiB; 66 KiB is faster.",
            "Persistent sessions and retained messages are not required.",
            authentication,
        ]
        for heading, permissions in (
            (f"The coordinator ({self.coordinator})", self.coordinator_rights),
            ("The device NAME", self.device_rights),
        ):
            lines += [
                "",
                heading,
                *(f"  {operation:<10} {topic}" for operation, topics in permissions for topic in topics),
            ]
        if self.files:
            lines += ["", f"Wrote {', '.join(file.name for file in self.files)} in {self.files[0].parent}."]
            lines += [f"Start it there with `mosquitto -c {mosquitto.CONFIG_FILE}`, or send a running one SIGHUP."]
            if "password_file" in self.mosquitto_conf:
                lines += ["It also needs the file passwords, which `mosquitto_passwd` makes."]
            if "clients-authority" in self.mosquitto_conf:
                lines += ["It also needs clients-authority.pem: the CA that signed your clients' certificates."]
        else:
            lines += ["", "For Mosquitto, -o DIR writes these, with a server key and the revoked certificates."]
            for name, text in (
                (mosquitto.CONFIG_FILE, self.mosquitto_conf),
                ("acl", self.mosquitto_acl),
                ("authority.pem", self.authority),
            ):
                lines += ["", f"# {name}", text.strip()] if text else []
        return "\n".join(lines)


def broker_config(
    folder: str | Path, output: str | Path | None = None, *, overrides: SettingOverrides | None = None
) -> BrokerRequirements:
    """Return the broker's requirements, and write Mosquitto's files to `output` if it is given.

    An existing `mosquitto.conf` is never overwritten.
    """
    identity, endpoint = load_identity_and_endpoint(folder, overrides)
    if not (endpoint.settings.url or endpoint.settings.address):
        raise CoveyError(
            "Neither [broker] url nor [broker] address is set.",
            hint='Set one first, as in [broker] url = "mqtts://broker.example:8883".',
        )
    topics = TopicScheme(endpoint.project_id)
    files = []
    if output is not None:
        output = Path(output)
        output.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (output / mosquitto.CONFIG_FILE).exists():
            if any(output.iterdir()):
                raise CoveyError(f"{output} already contains other files.", hint="Choose a new directory.")
            mosquitto.write_files(endpoint, output, identity.registry)
            files = sorted(output.iterdir())
        elif (acl_path := output / "acl").exists() and topics.broadcast_topic.encode() in acl_path.read_bytes():
            mosquitto.write_access_rules(endpoint, output, identity.registry)
            files = [acl_path, output / "revoked.pem", *_update_broker_certificate(endpoint, output)]
        else:
            raise CoveyError(
                f"{output} contains a {mosquitto.CONFIG_FILE} that is not this project's.",
                hint="Choose a new directory.",
            )
        mosquitto.chown_to_broker_user(output, files)
    return BrokerRequirements(
        url=endpoint.url,
        coordinator=endpoint.coordinator_name,
        coordinator_rights=TopicPermissions(
            publish=[topics.get_downlink_topic("+"), topics.broadcast_topic], subscribe=[topics.uplink_wildcard]
        ),
        device_rights=TopicPermissions(
            publish=[topics.get_uplink_topic("NAME")],
            subscribe=[topics.get_downlink_topic("NAME"), topics.broadcast_topic],
        ),
        authority=endpoint.authority.certificate if endpoint.uses_client_certificates else None,
        mosquitto_conf=mosquitto.render_config(endpoint),
        mosquitto_acl=mosquitto.render_acl(endpoint, identity.registry),
        files=files,
    )


def _update_broker_certificate(endpoint: BrokerEndpoint, output_directory: Path) -> list[Path]:
    """Reissue the broker's certificate if it lacks one of `endpoint.hosts`, and return the rewritten paths.

    A certificate from another authority is left for the user to renew.
    """
    listener = mosquitto.render_config(endpoint).partition("\n")[0]
    if listener.encode() not in (output_directory / mosquitto.CONFIG_FILE).read_bytes().splitlines():
        logger.warning("%s was not changed, but the broker's address now needs: %s", mosquitto.CONFIG_FILE, listener)
    for certificate in read_certificates(output_directory / "broker.pem")[:1]:
        if endpoint.authority.has_issued((output_directory / "broker.pem").read_text()):
            alternative_names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            if endpoint.hosts - {str(name.value) for name in alternative_names}:
                mosquitto.write_certificates(endpoint, output_directory)
                return [output_directory / name for name in ("authority.pem", "broker.pem", "broker.key")]
    return []
