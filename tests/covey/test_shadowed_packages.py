"""Tests the error for a user's module that shadows one of Covey's packages."""

import subprocess
import sys

import pytest


def run_script(path, source):
    path.write_text(source)
    return subprocess.run([sys.executable, path], capture_output=True, text=True)


@pytest.mark.parametrize("package", ["coordinator", "edge_agent", "model_runtime", "fleet_protocol", "covey_tasks"])
def test_error_names_shadowing_file_without_executing_it(package, tmp_path):
    module = tmp_path / f"{package}.py"
    module.write_text("print('executed')")
    result = run_script(tmp_path / "train.py", "from covey import simulate")
    assert f"ImportError: {module} shadows Covey's package `{package}`. Rename it" in result.stderr
    assert result.stdout == ""


def test_error_names_shadowing_package_directory(tmp_path):
    (tmp_path / "edge_agent").mkdir()
    (tmp_path / "edge_agent/__init__.py").touch()
    result = run_script(tmp_path / "predict.py", "from covey import Predictor")
    assert f"ImportError: {tmp_path / 'edge_agent'} shadows" in result.stderr


@pytest.mark.parametrize("source", ["import covey\ncovey.methods()", "from covey.flashing import Wifi"])
def test_error_names_script_that_shadows_package_itself(source, tmp_path):
    result = run_script(tmp_path / "coordinator.py", source)
    assert f"ImportError: {tmp_path / 'coordinator.py'} shadows" in result.stderr


def test_predictor_ignores_shadowed_coordinator(tmp_path):
    result = run_script(tmp_path / "coordinator.py", "from covey import Predictor\nprint(Predictor.__name__)")
    assert result.stdout == "Predictor\n"
