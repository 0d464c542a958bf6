"""Finds, without running it, the project's code that a Python file imports or names."""

import ast
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from model_runtime.user_code import is_library_file, walk_imported_code

_IMPORT_FUNCTIONS = ("import_module", "__import__")
_MAX_PATH_LENGTH = 255


@dataclass
class SourceScan:
    python_files: set[Path] = field(default_factory=set)
    named_files: set[Path] = field(default_factory=set)
    """The existing files, in any directory, whose paths are string literals of `python_files`."""
    string_literals: set[str] = field(default_factory=set)


def scan_sources(source_files: Iterable[Path], project_directory: Path) -> SourceScan:
    """Parse `source_files` and each Python file that they import or name in a string literal, transitively.

    Only Python files under `project_directory` or beside one of `source_files` are followed.
    """
    pending = [_normalize_path(file) for file in source_files]
    roots = {project_directory, *(file.parent for file in pending)}
    directories = set(roots)
    scan = SourceScan()
    while pending:
        file = pending.pop()
        if file in scan.python_files:
            continue
        scan.python_files.add(file)
        nodes = _parse_nodes(file)
        literals = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        scan.string_literals |= literals
        # A literal may name a directory for `sys.path`, or one that another literal is joined to.
        directories |= _filter_under_roots(_find_paths({*roots, file.parent}, literals, os.path.isdir), roots)
        scan.named_files |= _find_paths({*directories, file.parent}, literals, os.path.isfile)
        names = {literal for literal in literals if literal.endswith(".py")}
        names |= {name for node in nodes for name in _list_module_files(node, file)}
        pending += _filter_under_roots(_find_paths({*directories, file.parent}, names, os.path.isfile), roots)
    return scan


def _normalize_path(path: Path) -> Path:
    return Path(os.path.normpath(path))


def _find_paths(directories: set[Path], names: set[str], predicate: Callable[[Path], bool]) -> set[Path]:
    """Return the paths outside libraries that join one of `directories` to one of `names` and satisfy `predicate`."""
    paths = (
        _normalize_path(directory / (Path.home() / name[2:] if name.startswith("~/") else name))
        for directory in directories
        for name in names
        if len(name) <= _MAX_PATH_LENGTH
    )
    return {path for path in paths if predicate(path) and not is_library_file(str(path))}


def _filter_under_roots(paths: set[Path], roots: set[Path]) -> set[Path]:
    return {path for path in paths if any(map(path.is_relative_to, roots))}


def _parse_nodes(file: Path) -> list[ast.AST]:
    try:
        return list(walk_imported_code(ast.parse(file.read_bytes())))
    except OSError, SyntaxError, ValueError:  # These errors are reported when the file is imported.
        return []


def _list_module_files(node: ast.AST, importer: Path) -> Iterator[str]:
    """Yield the paths at which the modules that `node` imports, and their packages, could be."""
    prefix = ""
    match node:
        case ast.Import(names=aliases):
            modules = [alias.name for alias in aliases]
        case ast.ImportFrom(module=package, names=aliases, level=level):
            modules = [f"{package or ''}.{alias.name}".lstrip(".") for alias in aliases]
            prefix = f"{importer}/{'../' * level}" if level else ""
        case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
            modules = [name] if ast.unparse(function).endswith(_IMPORT_FUNCTIONS) else []
        case _:
            return
    for module in modules:
        parts = module.split(".")
        for end in range(1, len(parts) + 1):
            stem = prefix + "/".join(parts[:end])
            yield from (f"{stem}.py", f"{stem}/__init__.py")
