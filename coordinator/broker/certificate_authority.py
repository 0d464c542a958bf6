"""The certificate authority that issues a project's broker and client certificates."""

import ipaddress
from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from pydantic import Field

from fleet_protocol import tls
from fleet_protocol.bundle import TlsCredentials
from fleet_protocol.keys import generate_id
from fleet_protocol.wire_types import WireModel

# A board without a real-time clock boots with a date in the past, and must still verify the broker.
_VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)
_AUTHORITY_VALIDITY = timedelta(days=30 * 365)
SERVER_CERTIFICATE_DAYS = 10 * 365
"""The validity of the broker's and the coordinator's certificates, which are reissued at each start."""


class CertificateAuthority(WireModel):
    certificate: str
    key: str = Field(repr=False)

    @classmethod
    def generate(cls) -> CertificateAuthority:
        key_pem = tls.generate_tls_key()
        subject = _build_name(f"Covey authority {generate_id()}")
        key = _load_private_key(key_pem)
        builder = _create_builder(subject, key.public_key(), subject, key, _AUTHORITY_VALIDITY, is_authority=True)
        return cls(certificate=_encode_pem(builder.sign(key, hashes.SHA256())), key=key_pem)

    def issue_credentials(
        self, common_name: str, hosts: Sequence[str] = (), validity_days: float = SERVER_CERTIFICATE_DAYS
    ) -> TlsCredentials:
        """Return a new key and certificate for a server at `hosts`, or for a client if `hosts` is empty.

        The extended key usage prevents a client from acting as a server, and the reverse.
        """
        key = tls.generate_tls_key()
        certificate = self.sign_certificate(common_name, _load_private_key(key).public_key(), hosts, validity_days)
        return TlsCredentials(ca_certificate=self.certificate, certificate=certificate, private_key=key)

    def sign_certificate(
        self, common_name: str, public_key: CertificatePublicKeyTypes, hosts: Sequence[str], validity_days: float
    ) -> str:
        authority_key = _load_private_key(self.key)
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = _create_builder(
            _build_name(common_name),
            public_key,
            self._subject,
            authority_key,
            timedelta(validity_days),
            is_authority=False,
        )
        builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
        if hosts:
            builder = builder.add_extension(
                x509.SubjectAlternativeName(map(_build_alternative_name, hosts)), critical=False
            )
        return _encode_pem(builder.sign(authority_key, hashes.SHA256()))

    def has_issued(self, certificate: str) -> bool:
        return x509.load_pem_x509_certificate(certificate.encode()).issuer == self._subject

    def create_revocation_list(self, serial_numbers: Collection[int]) -> str:
        """Return a PEM revocation list. It expires with the authority, because an expired list rejects every client."""
        # OpenSSL uses the revocation list with the later `last_update`. Deriving that date from the number of
        # revoked certificates makes it independent of the system clock.
        last_update = _VALID_FROM + timedelta(seconds=len(serial_numbers))
        entries = [
            x509.RevokedCertificateBuilder(serial_number, _VALID_FROM).build() for serial_number in serial_numbers
        ]
        next_update = x509.load_pem_x509_certificate(self.certificate.encode()).not_valid_after_utc
        builder = x509.CertificateRevocationListBuilder(self._subject, last_update, next_update, [], entries)
        return _encode_pem(builder.sign(_load_private_key(self.key), hashes.SHA256()))

    @property
    def _subject(self) -> x509.Name:
        return x509.load_pem_x509_certificate(self.certificate.encode()).subject


def _create_builder(
    subject: x509.Name,
    public_key: CertificatePublicKeyTypes,
    issuer: x509.Name,
    issuer_key: ec.EllipticCurvePrivateKey,
    validity: timedelta,
    *,
    is_authority: bool,
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    # Python 3.13 verifies strictly, and rejects a certificate without both key identifiers.
    return (
        x509.CertificateBuilder(
            issuer, subject, public_key, x509.random_serial_number(), _VALID_FROM.replace(tzinfo=None)
        )
        .not_valid_after(datetime.now(UTC) + validity)
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), critical=False)
    )


def _build_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _build_alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _load_private_key(pem: str) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem.encode(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key


def _encode_pem(signed: x509.Certificate | x509.CertificateRevocationList) -> str:
    return signed.public_bytes(serialization.Encoding.PEM).decode()
