"""Checks that the notes of a user's parts are read back from a checkpoint with the same types and values."""

from collections.abc import Iterable

import numpy as np

from coordinator.state.fleet import Device

_SCALAR_TYPES = frozenset({type(None), bool, int, float, np.float64})
_MAX_DEPTH = 100
_REMEDY = "use only None, bool, int, float, str, list and dict with str keys, or run.memory for arrays"


def find_unserializable_note(run_notes: object, devices: Iterable[Device]) -> str | None:
    """Return the location of the first value that JSON would reject or alter, the cause and the remedy."""
    named_notes = [("run.notes", run_notes), *((f"{device.name}'s device.notes", device.notes) for device in devices)]
    for name, notes in named_notes:
        error = _find_error(notes, depth=0) if type(notes) is dict else " is not a dict"
        if error:
            return f"{name}{error:.200}; {_REMEDY}"
    return None


def _find_error(value: object, depth: int) -> str | None:
    """Return the subscripts that lead to an unserializable value, followed by the cause."""
    items: Iterable[tuple[object, object]]
    if isinstance(value, str):
        return None if _is_plain_string(value) else " is not a str of valid Unicode"
    if type(value) is list:
        items = enumerate(value)
    elif type(value) is dict:
        if invalid_keys := [key for key in value if not _is_plain_string(key)]:
            return f" has the key {invalid_keys[0]!r:.40}, which is not a str"
        items = value.items()
    else:
        return None if type(value) in _SCALAR_TYPES else f" has type {type(value).__name__}"
    for key, item in items:
        if type(item) in _SCALAR_TYPES:
            continue
        if depth >= _MAX_DEPTH:
            return f" is nested more than {_MAX_DEPTH} levels deep"
        if error := _find_error(item, depth + 1):
            return f"[{key!r}]{error}"
    return None


def _is_plain_string(value: object) -> bool:
    """Return false for a lone surrogate, which cannot be encoded, and for a subclass, which would lose its type."""
    if not isinstance(value, str) or type(value) not in (str, np.str_):
        return False
    return value.isascii() or value.encode(errors="replace").decode() == value
