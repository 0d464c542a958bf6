"""Defines codes for the reasons that affect control flow.

Messages and stored state hold a reason as text, which is free-form unless it has a code. Code that acts on a reason
calls `decode_reason` and tests the result, so no other module depends on the wording.
"""

from enum import Enum


class Reason(Enum):
    """A member's value is its display text. Before rewording a released text, add it to `_RELEASED_TEXTS`."""

    LOADING_DATA = "it is reading its data"
    AWAITING_SCALING = "it is waiting for the fleet's scaling"
    NO_DATA_FILES = "its data folder has no data files yet"
    TOO_FEW_SAMPLES = "it has too few samples to train"
    UNAPPROVED = "the key holder has not approved it"
    BUDGET_EXHAUSTED = "its privacy budget is spent"
    UPGRADE_TIMEOUT = "the new agent was not back at work within 180 s"


_RELEASED_TEXTS = {
    "it is reading its data": Reason.LOADING_DATA,
    "it is waiting for the fleet's scaling": Reason.AWAITING_SCALING,
    "its data folder has no data files yet": Reason.NO_DATA_FILES,
    "it has too few samples to train": Reason.TOO_FEW_SAMPLES,
    "the key holder has not approved it": Reason.UNAPPROVED,
    "its privacy budget is spent": Reason.BUDGET_EXHAUSTED,
    "the new agent was not back at work within 180 s": Reason.UPGRADE_TIMEOUT,
}
"""The texts that released agents send and that stored runs contain. Never change or remove an entry."""
_REASONS_BY_TEXT = _RELEASED_TEXTS | {reason.value: reason for reason in Reason}
_DETAIL_SEPARATOR = ": "


def decode_reason(text: str | None) -> Reason | None:
    """Return the code of `text`, ignoring any detail after a colon. Return None for free-form text and for None."""
    return _REASONS_BY_TEXT.get(text.partition(_DETAIL_SEPARATOR)[0]) if text else None


def describe_sample_shortage(sample_count: int, min_sample_count: int) -> str:
    detail = f"{sample_count}, and its --min-samples is {min_sample_count}"
    return Reason.TOO_FEW_SAMPLES.value + _DETAIL_SEPARATOR + detail
