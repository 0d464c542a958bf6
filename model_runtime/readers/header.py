"""Finds a table's header, which may follow a title, and detects the delimiter."""

import difflib
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from model_runtime.data import DataError
from model_runtime.names import normalise_column_name
from model_runtime.readers.files import abbreviate_file_name
from model_runtime.readers.lines import is_corrupt, split_cells
from model_runtime.readers.number_parsing import is_number

MAX_PREAMBLE_LINE_COUNT = 100
# A single-column file is assigned the first delimiter, so that its commas are read as part of its numbers.
_DELIMITERS = "\t;,|"
_UNCLOSED_QUOTE = re.compile(f'(^|[{_DELIMITERS}])"[^"]*$')
_MAX_HEADER_LINE_COUNT = 20


@dataclass(frozen=True)
class TableHeader:
    line_number: int
    """The one-based number of the header's last line, which is also the number of lines before the data."""
    delimiter: str
    column_names: tuple[str, ...]

    @classmethod
    def from_cells(cls, line_number: int, delimiter: str, cells: Sequence[str]) -> "TableHeader":
        names = [cell.strip() for cell in cells]
        # numpy.savetxt writes the header as a comment.
        names[0] = names[0].removeprefix("#").strip()
        while names and not names[-1]:
            names.pop()
        return cls(line_number, delimiter, tuple(names))

    @property
    def column_keys(self) -> list[str]:
        return [normalise_column_name(name) for name in self.column_names]

    def get_column_indices(self, path: Path, required_columns: Sequence[str]) -> list[int]:
        indices_by_key: dict[str, list[int]] = {}
        for index, key in enumerate(self.column_keys):
            indices_by_key.setdefault(key, []).append(index)
        matches = [indices_by_key[resolve_column_key(name, indices_by_key)] for name in required_columns]
        for name, (first, *others) in zip(required_columns, matches, strict=True):
            if others:
                raise DataError(
                    f"{path}, line {self.line_number}: columns {first + 1} and {others[0] + 1} are both named "
                    f"{name!r}.",
                    f"{abbreviate_file_name(path)}, line {self.line_number}: two columns are named {name}",
                    hint="Rename or remove one of them.",
                )
        return [indices[0] for indices in matches]

    def find_missing_columns(self, required_columns: Sequence[str]) -> list[str]:
        keys = set(self.column_keys)
        return [name for name in required_columns if resolve_column_key(name, keys) not in keys]


def resolve_column_key(name: str, keys: Container[str]) -> str:
    """Return the key of the column `name`. `TableHeader` strips the "#" from a first column such as "# rows"."""
    key = normalise_column_name(name)
    return key if key in keys else key.removeprefix("#").strip()


def find_header(path: Path, lines: Sequence[str], required_columns: Sequence[str]) -> TableHeader:
    """Return the first header in `lines` that names all `required_columns`, or raise `DataError`."""
    candidates = []
    for header in _iterate_candidate_headers(lines):
        if not header.find_missing_columns(required_columns):
            return header
        if 2 * _count_names(header) >= max(1, len(header.column_names)):
            candidates.append(header)
    closest_header = min(
        candidates,
        key=lambda header: (len(header.find_missing_columns(required_columns)), -_count_names(header)),
        default=None,
    )
    raise _create_header_error(path, lines, closest_header, required_columns)


def infer_header(path: Path, lines: Sequence[str], required_columns: Sequence[str]) -> TableHeader:
    """Return the line with the most names that has numbers below it, for use before the feature columns are known."""
    best_header = None
    for header in _iterate_candidate_headers(lines):
        if header.find_missing_columns(required_columns) or (
            best_header and not _is_better_header(header, best_header, lines)
        ):
            continue
        # pandas names unnamed columns by number, so only a label's name identifies such a line as a header.
        has_known_name = required_columns or not {"label", "class", "target"}.isdisjoint(header.column_keys)
        if not has_known_name and (any(map(is_number, header.column_names)) or not _count_names(header)):
            continue
        following_rows = (
            split_cells(line, header.delimiter)
            for line in lines[header.line_number : header.line_number + MAX_PREAMBLE_LINE_COUNT]
        )
        if any(len(cells) >= len(header.column_names) and any(map(is_number, cells)) for cells in following_rows):
            best_header = header
    if best_header:
        return best_header
    if required_columns:
        return find_header(path, lines, required_columns)
    raise _create_header_error(path, lines, None, required_columns)


def create_encoding_error(path: Path, line_number: int) -> DataError:
    return DataError(
        f"{path}, line {line_number}, is not UTF-8 text.",
        f"{abbreviate_file_name(path)}, line {line_number}: not UTF-8 text",
        hint='Save the file again as "CSV UTF-8".',
    )


def _iterate_candidate_headers(lines: Sequence[str]) -> Iterator[TableHeader]:
    line_number = 0
    while line_number < min(len(lines), MAX_PREAMBLE_LINE_COUNT):
        line, line_number = _join_quoted_lines(lines, line_number)
        if line.strip():
            for delimiter in [character for character in _DELIMITERS if character in line] or _DELIMITERS[0]:
                yield TableHeader.from_cells(line_number, delimiter, split_cells(line, delimiter))


def _join_quoted_lines(lines: Sequence[str], index: int) -> tuple[str, int]:
    """Return the row at `index` and the number of its last line. A quoted column name may contain a line break."""
    if _UNCLOSED_QUOTE.search(lines[index]) and lines[index].count('"') % 2:
        for end in range(index + 2, min(len(lines), index + _MAX_HEADER_LINE_COUNT) + 1):
            row = " ".join(lines[index:end])
            if row.count('"') % 2 == 0:
                return row, end
    return lines[index], index + 1


def _is_better_header(header: TableHeader, earlier: TableHeader, lines: Sequence[str]) -> bool:
    """Return whether `header` is more likely to be the header than the `earlier` candidate.

    With equally many names, a line after a blank line is a header below a title. Any other line is a row of units.
    """
    if _count_names(header) != _count_names(earlier):
        return _count_names(header) > _count_names(earlier)
    return header.column_keys != earlier.column_keys and not lines[header.line_number - 2].strip(_DELIMITERS + " ")


def _count_names(header: TableHeader) -> int:
    return sum(any(map(str.isalpha, name)) and not is_number(name) for name in header.column_names)


def _create_header_error(
    path: Path, lines: Sequence[str], closest_header: TableHeader | None, required_columns: Sequence[str]
) -> DataError:
    line_number = closest_header.line_number if closest_header else 1
    if lines and is_corrupt(lines[line_number - 1]):
        return create_encoding_error(path, line_number)
    if closest_header is None:
        return DataError(
            f"{path} has no header with numbers below it.",
            f"{abbreviate_file_name(path)} has no header",
            hint="Name its columns on a line above the data, with commas, semicolons or tabs between them.",
        )
    missing_name = closest_header.find_missing_columns(required_columns)[0]
    unused_keys = sorted(set(closest_header.column_keys) - set(map(normalise_column_name, required_columns)))
    similar_keys = difflib.get_close_matches(normalise_column_name(missing_name), unused_keys, n=1)
    names_by_key = dict(zip(closest_header.column_keys, closest_header.column_names, strict=True))
    suggestion = f" Is it {names_by_key[similar_keys[0]]!r}?" if similar_keys else ""
    return DataError(
        f"{path}, line {line_number}, has no column {missing_name!r}, only "
        f"{', '.join(closest_header.column_names):.300}.{suggestion}",
        f"{abbreviate_file_name(path)} has no column {missing_name}",
        hint="Correct the header, or the names under [data].",
    )
