"""A value that a custom part stores is either unchanged after a restart, or rejected when it is stored."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest

from coordinator.methods.registry import PRESETS
from coordinator.methods.synchronous import FedAvg
from fleet_protocol.errors import CoveyError
from tests.support.method_harness import create_quadratic_fleet

PART_SOURCE_TEMPLATE = """
import collections, datetime, math
import numpy as np

def admit(update, run):
    device = run.fleet.devices[update.device]
    if not run.version:
        {statement}
"""


def run_with_statement(statement, run_directory):
    """Return a fleet at version 2, whose custom part executed `statement` at version 0."""
    method = {
        "name": "fedavg",
        "admit": "parts.admit",
        "sources": {"parts.py": PART_SOURCE_TEMPLATE.format(statement=statement)},
    }
    return create_quadratic_fleet(method, [(1, 1)], run_directory=run_directory).run_until_version(2)


@pytest.mark.parametrize("owner", ["run", "device"])
@pytest.mark.parametrize("source", ["math.inf", "-math.inf", "math.nan", "[{'a': math.inf}, None, 2**80, 1.0, 'é']"])
def test_note_is_equal_after_restart(owner, source, tmp_path):
    fleet = run_with_statement(f"{owner}.notes['a'] = {source}", tmp_path)
    fleet.restart_coordinator()
    notes = fleet.method_run.notes if owner == "run" else fleet.core.fleet.devices["0"].notes
    assert repr(notes["a"]) == repr(eval(source, {"math": math}))


def test_reassigned_notes_are_stored(tmp_path):
    fleet = run_with_statement("run.notes = {'a': 1}", tmp_path)
    fleet.restart_coordinator()
    assert fleet.method_run.notes == {"a": 1}


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("run.notes['a'] = [(1, 2)]", "run.notes['a'][0] has type tuple"),
        ("run.notes['a'] = {1: 2}", "run.notes['a'] has the key 1"),
        ("run.notes['a'] = b'x'", "has type bytes"),
        ("run.notes['a'] = collections.Counter()", "has type Counter"),
        ("run.notes['a'] = datetime.date.min", "has type date"),
        ("run.notes['a'] = chr(0xD800)", "not a str of valid Unicode"),
        ("run.notes['a'] = run.notes", "run.notes['a']['a']"),
        ("device.notes['a'] = {1}", "0's device.notes['a'] has type set"),
        ("run.memory['a'] = np.ones(1, np.complex64)", "holds only arrays of numbers"),
    ],
)
def test_value_that_would_change_is_rejected(statement, message, tmp_path):
    with pytest.raises(CoveyError, match=re.escape(message)):
        run_with_statement(statement, tmp_path)


@pytest.mark.parametrize(
    "source", ["np.inf", "np.eye(2, dtype=bool)", "np.arange(6).reshape(2, 3).T", "np.zeros((0, 2))"]
)
def test_array_is_equal_after_restart(source, tmp_path):
    fleet = run_with_statement(f"run.memory['a'] = {source}", tmp_path)
    fleet.restart_coordinator()
    np.testing.assert_array_equal(fleet.method_run.memory["a"], eval(source, {"np": np}), strict=True)


def test_note_of_registered_preset_is_checked_too(monkeypatch):
    class TupleNotePreset(FedAvg):
        def recipe(self):
            return replace(super().recipe(), admit=lambda update, run: run.notes.update(pair=(1, 2)))

    monkeypatch.setitem(PRESETS, "tuple-note", TupleNotePreset)
    with pytest.raises(CoveyError, match=re.escape("run.notes['pair'] has type tuple")):
        create_quadratic_fleet("tuple-note", [(1, 1)]).run_until_version(1)
