"""Derives the classes from the labels in a project's files, and decides whether letter case distinguishes them."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from model_runtime.data import DataError
from model_runtime.names import casefold_class_name, normalise_class_name
from model_runtime.readers.class_lookup import MISSING_MARKERS, is_missing_marker
from model_runtime.readers.number_parsing import is_boolean_literal, is_number

_MAX_TYPO_COUNT = 2
_MAX_TYPO_FRACTION = 0.05
"""A spelling is a typo if its count is within either limit.

The fraction is relative to the count of the most frequent spelling in the same file.
"""
_BOOLEAN_KEY_PAIRS = ({"yes", "no"}, {"y", "n"}, {"t", "f"})


def drop_missing_markers(labels: Collection[str]) -> set[str]:
    """Return a table's `labels` without those that denote a missing value."""
    markers = {label for label in labels if casefold_class_name(label) in MISSING_MARKERS}
    other_labels = set(labels) - markers
    if all(map(is_number, other_labels)):
        return other_labels
    has_plus = any(label.strip() == "+" for label in other_labels)
    return other_labels | {
        label for label in markers if not is_missing_marker(label) or (has_plus and label.strip() == "-")
    }


def select_class_names(label_counts_by_path: Mapping[Path, Mapping[str, int]]) -> list[str]:
    """Return one name for each class, or raise `DataError` if spellings that differ by case are ambiguous.

    Typos are ignored. Single letters are distinct classes if a file uses both cases of one letter. Longer names that
    differ by case are one class if each file uses one spelling. Case never distinguishes Boolean labels.
    """
    keys = {casefold_class_name(label) for label_counts in label_counts_by_path.values() for label in label_counts}
    is_boolean = keys in _BOOLEAN_KEY_PAIRS
    names: dict[str, str] = {}
    frequent_spellings: dict[str, dict[str, Path]] = {}
    is_case_sensitive = False
    for path, label_counts in label_counts_by_path.items():
        for label in label_counts:
            names.setdefault(normalise_class_name(label), label.strip())
        for key, counts in _group_by_class_key(label_counts).items():
            spellings = _drop_typos(counts)
            if is_boolean or is_boolean_literal(key):
                frequent_spellings.setdefault(key, {spellings[0]: path})
                continue
            if len(spellings) > 1 and len(key) > 1:
                raise _create_ambiguity_error([path], spellings)
            is_case_sensitive |= len(spellings) > 1 and len(key) == 1
            for spelling in spellings:
                frequent_spellings.setdefault(key, {}).setdefault(spelling, path)
    if is_case_sensitive:
        letters = [name for spelling, name in names.items() if len(spelling) == 1]
        return letters + [names[next(iter(paths))] for key, paths in frequent_spellings.items() if len(key) != 1]
    for key, paths in frequent_spellings.items():
        if len(key) == 1 and len(paths) > 1:
            raise _create_ambiguity_error(paths.values(), list(paths))
    return [names[next(iter(paths))] for paths in frequent_spellings.values()]


def _group_by_class_key(label_counts: Mapping[str, int]) -> dict[str, Counter[str]]:
    groups: dict[str, Counter[str]] = {}
    for label, count in label_counts.items():
        groups.setdefault(casefold_class_name(label), Counter())[normalise_class_name(label)] += count
    return groups


def _drop_typos(counts: Counter[str]) -> list[str]:
    """Return the spellings that are not typos, the most frequent first."""
    (first, first_count), *other_labels = counts.most_common()
    max_typo_count = max(_MAX_TYPO_COUNT, _MAX_TYPO_FRACTION * first_count)
    return [first, *(spelling for spelling, count in other_labels if count > max_typo_count)]


def _create_ambiguity_error(paths: Iterable[Path], spellings: Sequence[str]) -> DataError:
    first, second = (repr(spelling) for spelling in spellings[:2])
    return DataError(
        f"The labels {first:.60} and {second:.60} in {' and '.join(map(str, paths))} differ only by letter case, so "
        "they could be one class or two.",
        hint="List all the classes in [data] classes, or with --set 'data.classes=[...]': one of these spellings "
        "merges them, and both keep them distinct.",
    )
