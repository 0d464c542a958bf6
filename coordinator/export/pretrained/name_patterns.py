"""Matches lists of glob patterns against the names of a module's layers and tensors."""

import difflib
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from model_runtime.errors import ModelError
from model_runtime.names import format_name_list


class NamePatterns:
    """Patterns as in `.gitignore`: a layer's pattern covers its members, `!` excludes, and the last match decides."""

    def __init__(self, setting_name: str, patterns: Sequence[str], names: Collection[str]) -> None:
        self._rules = [(pattern.removeprefix("!"), not pattern.startswith("!")) for pattern in patterns]
        for pattern, (glob, _) in zip(patterns, self._rules, strict=True):
            if not any(_matches_glob(glob, name) for name in names):
                raise ModelError(
                    f'"{pattern}" in [model] {setting_name} matches nothing.', hint=_suggest_name(glob, names)
                )
        if self._rules and not any(self.match_names(name) for name in names):
            raise ModelError(
                f'[model] {setting_name} selects nothing, because "!" only excludes from earlier patterns.',
                hint='To select everything but the head, write ["*", "!head"].',
            )

    def match_names(self, *names: str) -> bool | None:
        """Return `True` if the object with these `names` is selected, `False` if excluded, and `None` if unmatched."""
        outcomes = (
            is_selected
            for glob, is_selected in reversed(self._rules)
            if any(_matches_glob(glob, name) for name in names)
        )
        return next(outcomes, None)


def _matches_glob(glob: str, name: str) -> bool:
    # `layer.*` covers the layer itself too, which matters for one without tensors.
    return fnmatchcase(name, glob) or fnmatchcase(f"{name}.", f"{glob.removesuffix('.*')}.*")


def _suggest_name(glob: str, names: Collection[str]) -> str:
    paths = dict.fromkeys(
        ".".join(parts[:end]) for name in names for parts in [name.split(".")] for end in range(1, len(parts) + 1)
    )
    stem = glob.strip("*.")
    similar_paths = [path for path in paths if path.endswith(f".{stem}")] or difflib.get_close_matches(stem, paths, n=1)
    top_level_summary = f"The model's parts are {format_name_list(path for path in paths if '.' not in path)}."
    return f'Did you mean "{similar_paths[0]}"? {top_level_summary}' if similar_paths else top_level_summary
