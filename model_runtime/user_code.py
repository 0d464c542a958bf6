"""Distinguishes the user's code from installed libraries, and finds the names that it uses."""

import ast
import os
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

_STDLIB_PREFIX = sysconfig.get_path("stdlib") + os.sep
_LIBRARY_DIRECTORIES = {"site-packages", "dist-packages"}
_FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef)


def is_library_file(path: str) -> bool:
    return path.startswith(_STDLIB_PREFIX) or not _LIBRARY_DIRECTORIES.isdisjoint(Path(path).parts)


def get_user_file(module_name: str | None) -> Path | None:
    """Return the source file of the imported module `module_name`, or `None` if it is a library or has no source."""
    path = getattr(sys.modules.get(module_name or ""), "__dict__", {}).get("__file__")
    return Path(path) if isinstance(path, str) and path.endswith(".py") and not is_library_file(path) else None


def walk_imported_code(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but skip the body of `if __name__ == "__main__"`, which an import does not run."""
    pending = [node]
    while pending:
        current = pending.pop()
        yield current
        pending += _get_imported_children(current)


def find_reachable_names(files: Iterable[Path], entry_points: Iterable[str]) -> set[str]:
    """Return the names that the definitions of `entry_points` in `files` read, directly or transitively.

    A global is spelled `name` and an attribute or method `.name`. Matching is by name, so the result is a superset.
    """
    names_read_by_definition: dict[str, set[str]] = defaultdict(set)
    for file in files:
        for name, node in _list_definitions(ast.parse(file.read_bytes())):
            names_read_by_definition[name] |= _find_reads(node)
    reachable: set[str] = set()
    pending = list(entry_points)
    while pending:
        if (name := pending.pop()) not in reachable:
            reachable.add(name)
            pending += names_read_by_definition[name]
    return reachable


def _get_imported_children(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
        return list(node.orelse)
    return list(ast.iter_child_nodes(node))


def _list_definitions(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Yield each global or method under `node` with the code that its value depends on."""
    if isinstance(node, _FUNCTION_NODES):
        yield node.name, node
    elif isinstance(node, ast.ClassDef):
        for child in ast.iter_child_nodes(node):
            if isinstance(child, _FUNCTION_NODES) and not child.name.startswith("__"):
                yield f".{child.name}", child
            else:
                yield node.name, child
    elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            yield from ((name.id, node) for name in ast.walk(target) if isinstance(name, ast.Name))
    elif isinstance(node, ast.alias):
        yield node.asname or node.name, ast.Name(node.name, ast.Load())
    else:
        for child in _get_imported_children(node):
            yield from _list_definitions(child)


def _find_reads(definition: ast.AST) -> set[str]:
    names: set[str] = set()
    attributes = set()
    local_names: set[str] = set()
    global_names = set()
    for node in ast.walk(definition):
        if isinstance(node, ast.Name):
            (names if isinstance(node.ctx, ast.Load) else local_names).add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            attributes.add(f".{node.attr}")
        elif isinstance(node, ast.Global):
            global_names.update(node.names)
    if isinstance(definition, _FUNCTION_NODES):
        names -= local_names - global_names
    return names | attributes
