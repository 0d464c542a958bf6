"""Errors caused by the user or by a peer. Any other exception is a bug in Covey."""


class CoveyError(Exception):
    """An error that the user can correct. `message` names the cause and `hint` the remedy; `str` joins the two."""

    def __init__(self, message: str, *, hint: str | None = None) -> None:
        super().__init__(f"{message} {hint}" if hint else message)
        self.message = message
        self.hint = hint


class ProtocolError(Exception):
    """A peer sent something malformed or unsigned. It is reported and dropped, and never ends the process."""
