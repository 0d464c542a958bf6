"""Loads the user's Python files: the model file, a custom reader and custom method parts."""

import sys
import traceback
from pathlib import Path
from types import ModuleType


def load_user_module(module_name: str, path: str | Path, source_code: str | None = None) -> ModuleType:
    """Execute the file at `path` as the module `module_name`, and return that module.

    If `source_code` is given, no file is read, and `path` only names the code in tracebacks. No bytecode cache is read
    or written. Any exception that the code raises propagates to the caller.
    """
    module = ModuleType(module_name)
    if source_code is None:
        module.__file__ = str(path)
    code = compile(Path(path).read_bytes() if source_code is None else source_code, path, "exec", dont_inherit=True)
    sys.modules[module_name] = module  # `dataclasses` looks up a class's module by name.
    exec(code, vars(module))
    return module


def find_error_line(error: BaseException, path: str | Path) -> int | None:
    """Return the innermost line number of `path` in the traceback of `error`, or `None` if it has no such frame."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((frame.lineno for frame in frames if frame.filename == str(path)), None)
