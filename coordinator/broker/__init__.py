"""The MQTT broker that Covey manages when a project does not configure an external one."""

from coordinator.broker.certificate_authority import CertificateAuthority
from coordinator.broker.endpoint import BrokerEndpoint, find_free_port
from coordinator.broker.managed import ManagedBroker

__all__ = ["BrokerEndpoint", "CertificateAuthority", "ManagedBroker", "find_free_port"]
