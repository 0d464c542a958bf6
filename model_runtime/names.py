"""Normalises the user's column and class names for comparison, and formats lists of names for messages."""

import re
import unicodedata
from collections.abc import Iterable

_MAX_LISTED_COUNT = 12
_INTEGER_PATTERN = re.compile(r"\+?(-?)0{0,20}(\d{1,20})(?:[.,]0{1,2}|\.0+)?")


def normalise_column_name(name: str) -> str:
    """Return `name` without differences in letter case, extra whitespace, or underscores in place of spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def format_name_list(names: Iterable[str]) -> str:
    """Return the first `_MAX_LISTED_COUNT` of `names` and a count of the rest, with unprintable names escaped."""
    names = list(names)
    text = ", ".join(name if name.isprintable() else repr(name) for name in names[:_MAX_LISTED_COUNT])
    omitted_count = len(names) - _MAX_LISTED_COUNT
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def normalise_class_name(name: str) -> str:
    """Return a class's `name` without the differences that never distinguish classes. Letter case is preserved.

    These are extra whitespace, a space for an underscore, a final full stop, and a spreadsheet's 1.0 for 1 or 1 for 01.
    """
    words = unicodedata.normalize("NFKC", name).replace("_", " ").split()
    key = " ".join(words).replace("\N{MINUS SIGN}", "-").removesuffix(".")
    match = _INTEGER_PATTERN.fullmatch(key)
    return match[1] + match[2] if match else key


def casefold_class_name(name: str) -> str:
    """Return `normalise_class_name(name)` without letter case."""
    return normalise_class_name(name).casefold()
