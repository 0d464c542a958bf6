"""Reduce start-up time with lazy imports and less frequent garbage collection."""

import atexit
import gc
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_YOUNG_COLLECTIONS_PER_FULL = 100
"""With Python's default of 10, the collector would traverse every class and function several times during imports."""


def create_lazy_getattr(package: str, names_by_module: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """Return a module-level `__getattr__` that imports a module on the first access to one of its names."""
    modules_by_name = {name: module for module, names in names_by_module.items() for name in names}

    def import_attribute(name: str) -> Any:
        if name not in modules_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(modules_by_name[name]), name)

    return import_attribute


def configure_fast_startup() -> None:
    """Change interpreter-wide settings. Call this only from Covey's own entry points, before the large imports."""
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_COLLECTIONS_PER_FULL)
    # This skips garbage collection at exit, which would free memory that the operating system is about to reclaim.
    atexit.register(gc.freeze)
    # Otherwise pydantic reads the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
