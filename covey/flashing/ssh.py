"""Connects to a board through the user's `ssh` client, so that the user's keys, known hosts and configuration apply."""

import contextlib
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urlsplit

from fleet_protocol.errors import CoveyError

_SSH_ERROR_EXIT_CODE = 255
_DEFAULT_OPTIONS = ("ConnectTimeout=10", "ServerAliveInterval=15", "ServerAliveCountMax=8")
_URL_HINT = "Use the form ssh://pi@kitchen.local:22."


class SshLoginError(CoveyError):
    """The login failed, but might succeed interactively with a password or after accepting the host key."""


@dataclass(frozen=True)
class SshHost:
    address: str
    user: str | None
    port: int | None

    @classmethod
    def from_url(cls, url: str) -> SshHost:
        try:
            parts = urlsplit(url)
            port = parts.port
        except ValueError:
            raise CoveyError("A host URL is malformed.", hint=_URL_HINT) from None
        address = parts.hostname or ""
        user = unquote(parts.username) if parts.username else None
        if parts.password is not None:
            raise CoveyError(f"The URL of {address} contains a password.", hint="Omit it; ssh will prompt for it.")
        has_valid_names = re.fullmatch(r"[\w:][\w.:%-]*", address) and (not user or re.fullmatch(r"\w[\w.@-]*", user))
        if not has_valid_names or parts.path not in ("", "/") or parts.query or parts.fragment:
            raise CoveyError(f"{url!r} is not a valid host URL.", hint=_URL_HINT)
        # urlsplit lowercases the host name, but ssh matches the aliases in its configuration case-sensitively.
        start = parts.netloc.lower().rindex(address.lower())
        return cls(parts.netloc[start : start + len(address)], user, port)

    def __str__(self) -> str:
        user_prefix = f"{self.user}@" if self.user else ""
        address = f"[{self.address}]" if ":" in self.address else self.address
        port_suffix = f":{self.port}" if self.port else ""
        return f"ssh://{user_prefix}{address}{port_suffix}"


@dataclass(frozen=True)
class SshCommandResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def error_summary(self) -> str:
        return " ".join(self.stderr.split())[-600:].rstrip(".") or f"exit status {self.exit_code}"


@dataclass(eq=False)
class SshConnection:
    host: SshHost
    options: Sequence[str]
    control_socket: Path
    """All commands share one login through this socket, so ssh prompts for a password only once."""
    _sudo_command: list[str] = field(default_factory=list, init=False)
    _sudo_input: bytes = field(default=b"", init=False, repr=False)

    def open(self, *, interactive: bool) -> None:
        """Start the master connection. If `interactive`, ssh may prompt on the terminal."""
        flags = ["-o", f"BatchMode={'no' if interactive else 'yes'}", "-o", "ControlPersist=3600", "-M", "-N", "-f"]
        result = self._run_ssh(flags, [])
        if result.exit_code == 0:
            return
        if re.search("Permission denied|Host key verification failed", result.stderr):
            raise SshLoginError(
                f"ssh cannot log in ({result.error_summary}).",
                hint=f"Check that `ssh {self.host}` works, and run this in a terminal or install your key with "
                "ssh-copy-id.",
            )
        raise CoveyError(
            f"ssh cannot connect ({result.error_summary}).", hint="Check the address, and that the host runs SSH."
        )

    def close(self) -> None:
        if self.control_socket.exists():
            self._run_ssh(["-O", "exit"], [])

    def acquire_root_access(self, password: str | None = None) -> bool:
        """Return whether `run_script` can now run as root. `password` is sent on stdin, never on a command line."""
        if self.run_script("test $(id -u) = 0").exit_code == 0:
            return True
        if self.run_script("command -v sudo").exit_code:
            raise CoveyError("The installer needs root access, and the host has no sudo.", hint="Log in as root.")
        self._sudo_command = ["sudo", "-n"] if password is None else ["sudo", "-k", "-S", "-p", ""]
        self._sudo_input = b"" if password is None else f"{password}\n".encode()
        return self.run_script("true", as_root=True).exit_code == 0

    def run_script(
        self, script: str, write_stdin: Callable[[IO[bytes]], object] | None = None, *, as_root: bool = False
    ) -> SshCommandResult:
        """Run the shell script `script` on the host. `write_stdin` writes its standard input."""

        def write_password_and_stdin(stream: IO[bytes]) -> None:
            if as_root:
                stream.write(self._sudo_input)
            if write_stdin:
                write_stdin(stream)

        command = shlex.join([*(self._sudo_command if as_root else []), "sh", "-c", script])
        flags = ["-o", "BatchMode=yes", "-o", "ControlMaster=no", "-T"]
        result = self._run_ssh(flags, [command], write_password_and_stdin)
        if result.exit_code == _SSH_ERROR_EXIT_CODE:
            raise CoveyError(f"The connection was lost ({result.error_summary}).", hint="Run this again.")
        return result

    def _run_ssh(
        self, flags: list[str], remote_command: list[str], write_stdin: Callable[[IO[bytes]], None] | None = None
    ) -> SshCommandResult:
        command = ["ssh", "-S", str(self.control_socket), *flags]
        # ssh uses the first value of each option, so the user's options override the defaults.
        command += [argument for option in (*self.options, *_DEFAULT_OPTIONS) for argument in ("-o", option)]
        command += ["-l", self.host.user] if self.host.user else []
        command += ["-p", str(self.host.port)] if self.host.port else []
        command += ["--", self.host.address, *remote_command]
        # The output goes to files, because the background master process would keep a pipe open.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr)
            assert process.stdin
            try:
                # A command that fails early stops reading, and reports the cause on stderr.
                with contextlib.suppress(BrokenPipeError), process.stdin:
                    if write_stdin:
                        write_stdin(process.stdin)
                process.wait()
            finally:
                process.kill()
            return SshCommandResult(process.wait(), _read_output(stdout), _read_output(stderr))


def _read_output(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
