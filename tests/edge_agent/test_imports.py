"""Tests which libraries the agent's entry points load."""

import subprocess
import sys

import pytest


def list_loaded_modules(*module_names):
    code = f"import sys, {', '.join(module_names)}; print(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


@pytest.mark.parametrize("module_name", ["edge_agent.cli", "edge_agent.doctor.checks", "covey.faulty_agent"])
def test_entry_point_loads_without_numpy(module_name):
    assert "numpy" not in list_loaded_modules(module_name)


def test_fault_injection_loads_without_coordinator():
    assert "coordinator" not in list_loaded_modules("covey.faulty_agent", "covey.fault_injection")
