"""Tests the quorum and the provisional scaling, with a real model and a simulated or enrolled fleet."""

import numpy as np
import onnxruntime
import pytest

import covey
from tests.support.processes import wait_until

MODEL = "from torch import nn\n\ndef build():\n    return nn.Linear(2, 3)\n"
SETTINGS = """
[model]
input_shape = [2]
classes = 3
[data]
standardise = true
[stop]
versions = 30
[fleet]
group = [{count = 1}, {count = 2, joins_at = 40}]
"""
CENTRES = np.array([[0, 0], [500, 0], [0, 500]])


@pytest.fixture
def project(tmp_path):
    """Return a project in which each device has one class, and the first device's data is far from the others'."""
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "covey.toml").write_text(SETTINGS)
    (tmp_path / "devices").mkdir()
    for label, centre in enumerate(CENTRES):
        x = np.random.default_rng(label).normal(centre, 1, (200, 2)).astype(np.float32)
        np.savez(tmp_path / f"devices/{label}.npz", x=x, y=np.full(200, label))
    return tmp_path


def test_simulated_late_majority_trains_and_export_has_fleet_scaling(project):
    summary = covey.simulate(project, project / "devices")
    assert (summary.stopped_by, summary.held_out.devices, summary.accuracy) == ("versions", 3, 1)
    session = onnxruntime.InferenceSession(covey.export(project, project / "model.onnx"))
    assert session.run(None, {"x": CENTRES.astype(np.float32)})[0].argmax(1).tolist() == [0, 1, 2]


def test_simulation_fails_if_scaling_does_not_suit_small_majority(project):
    for label in (1, 2):
        file = project / f"devices/{label}.npz"
        np.savez(file, **{name: array[:40] for name, array in np.load(file).items()})
    with pytest.raises(covey.CoveyError, match="does not suit 2 of 3 devices"):
        covey.simulate(project, project / "devices")


def test_comparison_does_not_reach_target_before_quorum(project):
    comparison = covey.compare(project, ["default"], seeds=1, jobs=1, data_dir=project / "devices", mark=0.9)
    assert comparison.methods[0].seconds.median > 40


def test_enrolment_counts_devices_and_unused_token_uses(project, start):
    for name in ("a", "b"):
        covey.enroll(project, name, project / f"{name}.bundle")
    covey.enroll_fleet(project, "pi", project / "fleet.bundle", uses=5)
    coordinator = start("run", project)
    wait_until(lambda: "quorum is 4, 2 enrolled, 5 more may join by token" in coordinator.log.read_text())
    covey.revoke(project, "b")
    assert wait_until(lambda: "1 enrolled" in (covey.status(project).waiting or ""))
