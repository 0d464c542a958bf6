"""Client-side TLS for devices whose clock may be wrong by decades."""

import ssl
import tempfile
import time
from typing import Any

_NO_CHECK_TIME = 0x200000
"""OpenSSL's X509_V_FLAG_NO_CHECK_TIME, for which the ssl module has no name."""


def get_tls_alert(error: Exception) -> str:
    """Return the name of the TLS alert that the peer sent, or an empty string if `error` is not an alert."""
    return str(getattr(error, "reason", "")).partition("ALERT_")[2].replace("_", " ").lower()


class _TlsClientSocket(ssl.SSLSocket):
    context: "TlsClientContext"

    def do_handshake(self, block: bool = False) -> None:
        super().do_handshake(block)
        expiry_date = str((self.getpeercert() or {})["notAfter"])
        if ssl.cert_time_to_seconds(expiry_date) < self.context.min_trusted_time:
            self.close()
            raise ssl.SSLCertVerificationError(1, f"the broker's certificate expired on {expiry_date}")

    def send(self, data: Any, flags: int = 0) -> int:
        try:
            return super().send(data, flags)
        except (ConnectionError, ssl.SSLEOFError):
            # The broker rejected the client and closed before the first write. Its alert can still be read.
            try:
                self.read()
            except OSError as error:
                if get_tls_alert(error):
                    raise
            raise

    def read(self, len: int = 1024, buffer: Any = None) -> bytes:
        try:
            return super().read(len, buffer)
        except ssl.SSLError as error:
            # Under TLS 1.3, a rejected certificate is reported only at the first read, and paho discards the reason.
            self.context.last_alert = get_tls_alert(error) or self.context.last_alert
            raise


class TlsClientContext(ssl.SSLContext):
    """A context that checks certificate expiry against `min_trusted_time` while the clock is earlier than that."""

    sslsocket_class = _TlsClientSocket
    min_trusted_time = 0
    last_alert: str | None = None
    """The TLS alert with which the broker last rejected this client."""

    def wrap_socket(self, *args: Any, **kwargs: Any) -> ssl.SSLSocket:
        flags = int(self.verify_flags) & ~_NO_CHECK_TIME
        if time.time() < self.min_trusted_time:
            flags |= _NO_CHECK_TIME
        self.verify_flags = ssl.VerifyFlags(flags)
        self.last_alert = None
        return super().wrap_socket(*args, **kwargs)

    def load_client_certificate(self, certificate: str, private_key: str) -> None:
        # The ssl module loads a key only from a file. This file is private and is deleted immediately.
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(f"{certificate}\n{private_key}")
            file.flush()
            # Without a password, OpenSSL would prompt for one.
            self.load_cert_chain(file.name, password="")


def generate_tls_key() -> str:
    """Return a new P-256 private key in PEM."""
    # The imports are deferred because they cost 2 MiB, and an enrolled agent never needs them.
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    key_format = serialization.PrivateFormat.PKCS8
    return key.private_bytes(serialization.Encoding.PEM, key_format, serialization.NoEncryption()).decode()


def derive_tls_public_key(private_key: str) -> str:
    from cryptography.hazmat.primitives import serialization

    public_key = serialization.load_pem_private_key(private_key.encode(), None).public_key()
    return public_key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()
