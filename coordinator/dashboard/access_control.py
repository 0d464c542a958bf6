"""Authorise dashboard requests: by the Host header on loopback, and by the project's token elsewhere."""

import hmac
import ipaddress
import re
import secrets
from pathlib import Path
from urllib.parse import urlsplit

from fleet_protocol.filesystem import write_atomically

TOKEN_FILE = "dashboard-token"

_TOKEN_PATTERN = re.compile(rb"[A-Za-z0-9_-]{32,200}")


def load_or_create_token(path: Path) -> str:
    """Return the token stored at `path`, replacing a file that is missing, corrupt or accessible to other users."""
    is_private = path.exists() and not path.stat().st_mode & 0o007
    stored_token = path.read_bytes().strip() if is_private else b""
    if _TOKEN_PATTERN.fullmatch(stored_token):
        return stored_token.decode()
    token = secrets.token_urlsafe(24)
    write_atomically(path, f"{token}\n".encode(), is_secret=True)
    return token


def has_valid_token(expected_token: str, authorization_header: str, query_token: str) -> bool:
    scheme, _, credentials = authorization_header.partition(" ")
    request_token = credentials.strip() if scheme.lower() == "bearer" else query_token
    return hmac.compare_digest(request_token.encode(), expected_token.encode())


def is_loopback_host_header(host_header: str) -> bool:
    """Return whether `host_header` names a loopback host, which prevents DNS rebinding.

    Any port is accepted, to allow SSH tunnels.
    """
    try:
        host = urlsplit(f"//{host_header}").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
