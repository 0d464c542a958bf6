"""Tests the Python API on a flashed board, which has only the wheel that `covey flash` wrote to its card."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np

import covey
from covey.flashing.agent_wheel import build_agent_wheel
from tests.covey.flashing.boot_partitions import make_boot_partition
from tests.support.processes import LIBRARY_DIRECTORY, build_set_arguments, needs_mosquitto

PREDICTING_PAGE = Path(__file__).parents[3] / "docs/how-to/predict-on-a-device.md"
SETTINGS = """
[broker]
address = "127.0.0.1"

[data]
columns = ["temperature", "humidity"]
label = "state"
classes = ["dry", "damp"]
"""
MODEL = """
import torch


class Classifier(torch.nn.Linear):
    def forward(self, x):
        return super().forward((x - torch.tensor([20.0, 60.0])) / 10)


def build():
    return Classifier(2, 2)
"""


def get_board_python(wheel, directory):
    """Return a command that runs Python on `wheel` and this environment's libraries, without this checkout."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(directory / "site-packages")
    import_path = os.pathsep.join([str(directory / "site-packages"), str(LIBRARY_DIRECTORY)])
    return ["env", f"PYTHONPATH={import_path}", sys.executable, "-S"]


def write_sensor_log(path):
    humidities = np.random.default_rng(0).uniform(30, 90, 400)
    rows = [f"21,{humidity:.1f},{'damp' if humidity > 60 else 'dry'}\n" for humidity in humidities]
    path.write_text("temperature,humidity,state\n" + "".join(rows))


@needs_mosquitto
def test_documented_snippet_predicts_with_flashed_wheel(tmp_path, start, children):
    project = tmp_path / "project"
    project.mkdir()
    (project / "covey.toml").write_text(SETTINGS)
    (project / "model.py").write_text(MODEL)
    card = make_boot_partition(tmp_path / "bootfs", "trixie-imager")
    covey.flash(project, card)
    (wheel,) = card.glob("covey/wheels/covey-*.whl")
    python = get_board_python(wheel, tmp_path)
    (tmp_path / "kitchen.bundle").write_bytes((card / "covey/secrets/device.bundle").read_bytes())
    write_sensor_log(tmp_path / "log.csv")

    coordinator = start("run", project, *build_set_arguments(stop__accuracy=0.9))
    arguments = ["-m", "edge_agent", "run", "kitchen.bundle", "--data", "log.csv", "--stay"]
    children.start_process([*python, *arguments], tmp_path / "agent.log")
    assert coordinator.wait(120) == 0

    snippet = re.search(r"```python\n(.*?)```", PREDICTING_PAGE.read_text(), re.DOTALL)[1]
    output = subprocess.check_output([*python, "-c", snippet], cwd=tmp_path, text=True)
    assert output.split()[0] == "dry"
    assert int(output.split()[-1]) == covey.status(project).served_version


def test_coordinator_function_on_board_raises_import_error(tmp_path):
    python = get_board_python(build_agent_wheel(tmp_path), tmp_path)
    result = subprocess.run([*python, "-c", "from covey import simulate"], cwd=tmp_path, capture_output=True, text=True)
    assert result.stderr.splitlines()[-1].startswith("ImportError: This install is the agent alone")
