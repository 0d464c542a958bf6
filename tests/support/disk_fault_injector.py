"""Simulates a process crash or a full disk before or after any step of a write."""

import errno
import os
import sqlite3
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path


class SimulatedCrash(BaseException):
    """Simulates a killed process. It is not an `Exception`, so that `except Exception` does not catch it."""


class DiskFaultInjector:
    """Patches file and SQLite writes, so that a fault can be raised before or after each of them.

    Each such position is a fault point, with a name such as "before COMMIT" or "after sync graph".
    """

    def __init__(self, monkeypatch):
        self.fault_counts = Counter()
        """The number of injected faults, by fault point."""
        self._get_fault = None
        self._has_crashed = False
        for method_name in ("replace", "rename", "unlink"):
            monkeypatch.setattr(Path, method_name, self._wrap_path_method(method_name, getattr(Path, method_name)))
        monkeypatch.setattr(os, "fsync", self._simulate_fsync)
        monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=self._create_connection_class()))

    @contextmanager
    def inject_faults(self, get_fault):
        """In this context, call `get_fault` at each fault point, and raise any exception that it returns."""
        previous_callback = self._get_fault
        self._get_fault = get_fault
        try:
            yield
        finally:
            self._get_fault = previous_callback
            self._has_crashed = False

    def _check_fault_point(self, name):
        # A killed process runs no cleanup code, so every later write fails too.
        if self._has_crashed:
            raise SimulatedCrash
        if self._get_fault and (fault := self._get_fault()):
            self.fault_counts[name] += 1
            self._has_crashed = isinstance(fault, SimulatedCrash)
            raise fault

    @contextmanager
    def _surround_with_fault_points(self, name):
        self._check_fault_point(f"before {name}")
        yield
        self._check_fault_point(f"after {name}")

    def _wrap_path_method(self, method_name, method):
        def wrapper(path, *arguments, **options):
            with self._surround_with_fault_points(f"{method_name} {_classify_file(path)}"):
                return method(path, *arguments, **options)

        return wrapper

    def _simulate_fsync(self, descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").resolve()
        try:
            self._check_fault_point(f"before sync {_classify_file(path)}")
        except SimulatedCrash, OSError:
            # A file that was not synced may be truncated.
            if path.is_file():
                os.truncate(path, path.stat().st_size // 2)
            raise
        self._check_fault_point(f"after sync {_classify_file(path)}")

    def _create_connection_class(self):
        surround_with_fault_points = self._surround_with_fault_points

        class FaultInjectingConnection(sqlite3.Connection):
            def execute(self, sql, *arguments):
                if not sql.startswith(("UPDATE", "VACUUM")):
                    return super().execute(sql, *arguments)
                with surround_with_fault_points(sql.split()[0]):
                    return super().execute(sql, *arguments)

            def executescript(self, sql):
                # Real fsync calls would only make the tests slower.
                return super().executescript(f"PRAGMA synchronous = OFF; {sql.replace('= FULL', '= OFF')}")

            def __exit__(self, exception_type, *exception_details):
                if exception_type:
                    return super().__exit__(exception_type, *exception_details)
                with surround_with_fault_points("COMMIT"):
                    return super().__exit__(exception_type, *exception_details)

        return FaultInjectingConnection


def make_disk_full_error():
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _classify_file(path):
    file_kinds = ("safetensors", "backup", "draft", "saved", "graph", "work", "earlier")
    return next((kind for kind in file_kinds if kind in path.name), "other")
