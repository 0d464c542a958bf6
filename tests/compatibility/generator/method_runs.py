"""An interrupted simulated run for each method that stores `notes` or `memory`."""

import json
import shutil
from dataclasses import replace

import numpy as np

from coordinator.children import Children
from coordinator.export import ExportedModel
from coordinator.launch import read_test_set
from coordinator.project import Project
from coordinator.recovery import resume
from coordinator.workspace import Workspace
from covey.fleet.cast import cast
from covey.simulation.world import World

DEVICE_COUNT = 6
MODEL = """\
from torch import nn


def build():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
"""
SETTINGS = """\
[data]
test = "test.npz"
public = "public.npz"
[training]
batch_size = 8
steps = 3
[evaluation]
every_seconds = 1000
[fleet]
slowdown = [1, 1.3, 1.9]
"""
# For each method: the minimum number of updates before the interruption, and its settings.
METHODS = {
    "default": (30, {"training.steps": None, "method.job_steps": 4, "model.file": "wide_model.py"}),
    "fedbuff": (14, {"method.buffer_size": 4}),
    "scaffold": (14, {}),
    "specialists": (100, {}),
    "mutual-kl": (20, {"method.public_samples": 8, "method.distil_steps": 2, "method.warm_up_steps": 3}),
    "fedavgm": (14, {}),
    "fedadam": (14, {}),
    "fednova": (14, {}),
    "ca2fl": (14, {"method.buffer_size": 4}),
    "fadas": (14, {"method.buffer_size": 4}),
    "fedfix": (14, {}),
    "fedcompass": (20, {"training.steps": None, "method.min_steps": 2, "method.max_steps": 6}),
    "pisces": (20, {"method.concurrency": 3}),
    "sageflow": (14, {"method.max_entropy": 1.0}),
    "median": (14, {}),
    "feddc": (14, {}),
    "fedmeta-sgd": (14, {"method.adapt_steps": 2}),
    "meta-backward": (14, {"method.adapt_steps": 2}),
    "dual-distill": (14, {}),
    "null-space": (80, {"fleet.changes_at_steps": 180, "fleet.change": "labels"}),
}


def write_arrays(path, seed, label_shift=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 3, 32)
    features = np.rint(2 * rng.normal(size=(32, 4))) / 4 + 2 * np.eye(4)[labels]
    np.savez(path, x=features.astype(np.float32), y=(labels + label_shift) % 3)


def simulate_until_interrupted(directory, overrides, update_count):
    project = Project.load(directory / "project", overrides)
    fleet = cast(project, directory / "devices")
    project = replace(project, settings=fleet.settings)
    workspace = Workspace(project.folder)
    with workspace.held():
        with Children() as children:
            run_directory = workspace.new_run(project, "simulated", children, fleet.sample, fleet.first_weights)
        with workspace.serving(run_directory) as store:
            world = World(fleet, ExportedModel(run_directory / "model"), read_test_set(project), resume(store))
            state = world.core.state
            # Some methods step on every update, and so never have a buffered one.
            while state.updates < update_count + (0 if world.core._aggregator.run.buffer else DEVICE_COUNT):
                world.step()
            store.save(world.core.checkpoint())
    return run_directory


def write_method_runs(directory):
    for name in ("project", "devices", "runs"):
        (directory / name).mkdir(parents=True)
    (directory / "project/model.py").write_text(MODEL)
    # `default` keeps a sketch of each update only for a model of 256 or more weights.
    (directory / "project/wide_model.py").write_text(MODEL.replace("8", "32"))
    (directory / "project/covey.toml").write_text(SETTINGS)
    write_arrays(directory / "project/test.npz", seed=20)
    write_arrays(directory / "project/public.npz", seed=21)
    for index in range(DEVICE_COUNT):
        # Half of the devices have shifted labels, so that `specialists` forms two groups.
        write_arrays(directory / f"devices/device-{index}.npz", seed=index, label_shift=index % 2)
    for method, (update_count, settings) in METHODS.items():
        overrides = {"method.name": method, **settings}
        run_directory = simulate_until_interrupted(directory, overrides, update_count)
        (directory / "runs" / method).mkdir()
        (directory / "runs" / method / "overrides.json").write_text(json.dumps(overrides))
        run_directory.rename(directory / "runs" / method / run_directory.name)
    shutil.rmtree(directory / "project/.covey")
