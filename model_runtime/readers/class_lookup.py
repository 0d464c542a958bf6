"""Maps a label, as a file spells it, to the index of its class."""

from model_runtime.layout import Layout
from model_runtime.names import casefold_class_name, normalise_class_name
from model_runtime.spec import IGNORE_INDEX

UNKNOWN_INDEX = -1
"""The class index of a label that is not a class."""
MISSING_MARKERS = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "?", "-"))
"""The spellings of a missing value, in the form that `casefold_class_name` returns."""


def is_missing_marker(label: str) -> bool:
    """Return whether `label` denotes a missing value. A capitalized word, such as `Na` for sodium, is a name."""
    spelling = normalise_class_name(label)
    return spelling.casefold() in MISSING_MARKERS and not (spelling.isalpha() and spelling.istitle())


class ClassLookup:
    def __init__(self, layout: Layout) -> None:
        ignored = dict.fromkeys(map(normalise_class_name, [str(IGNORE_INDEX), *layout.ignore_labels]), IGNORE_INDEX)
        self._index_by_spelling = ignored | {
            normalise_class_name(name): index for index, name in enumerate(layout.classes)
        }
        self._spellings_by_key: dict[str, list[str]] = {}
        for spelling in self._index_by_spelling:
            self._spellings_by_key.setdefault(spelling.casefold(), []).append(spelling)

    def find_index(self, label: str) -> int | None:
        """Return the index of the class with this spelling, or else of the only class that differs just by case.

        A label that is to be ignored has the index `IGNORE_INDEX`.
        """
        if (index := self._index_by_spelling.get(normalise_class_name(label))) is not None:
            return index
        matches = self._spellings_by_key.get(casefold_class_name(label), [])
        # `NA` is a missing value, and not a misspelling of the class `Na`.
        if len(matches) != 1 or (is_missing_marker(label) and not is_missing_marker(matches[0])):
            return None
        return self._index_by_spelling[matches[0]]
