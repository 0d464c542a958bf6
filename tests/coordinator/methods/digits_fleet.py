"""In-memory fleets that train the real digits model, in which a test can disconnect, add and restart devices."""

import json
import tempfile
from pathlib import Path

import numpy as np

from coordinator.project import Project
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace import project_workspace
from model_runtime.data import Samples
from model_runtime.graph_trainer import GraphTrainer
from tests.support.memory_fleet import MemoryFleet


def shift_labels(samples, label_shift):
    return Samples(samples.x, (samples.y + label_shift) % 10)


class DigitsTask:
    """The built-in digits task, exported with every capability."""

    def __init__(self, template_directory):
        directory = Path(tempfile.mkdtemp(dir=template_directory.parent))
        with ProcessGroup() as processes:
            capabilities = ("steering", "input-gradient", "layer-inputs")
            self.model = project_workspace.export_model(
                Project.load(template_directory), None, directory, processes, capabilities
            )
        self.train_samples = Samples(**np.load(template_directory / "train.npz"))
        self.test_samples = Samples(**np.load(template_directory / "test.npz"))
        self.trainer = GraphTrainer(self.model.train_graph)

    def get_shard(self, index, shard_count, label_shift=0):
        """Return shard `index` of `shard_count`, with `label_shift` added to its labels modulo 10."""
        shard = self.train_samples.select_rows(slice(index, None, shard_count))
        return shift_labels(shard, label_shift)

    def get_class_shard(self, classes, index=0, shard_count=1):
        row_indices = np.flatnonzero(np.isin(self.train_samples.y, classes))
        return self.train_samples.select_rows(row_indices[index::shard_count])

    def compute_accuracy(self, weights, label_shift=0):
        return self.model.evaluate(weights, shift_labels(self.test_samples, label_shift)).accuracy


class DigitsFleet(MemoryFleet):
    """A fleet with one device for each of `shards`, named "0", "1" and so on."""

    def __init__(self, task, method, shards, run_directory=None, **sections):
        self.task = task
        self.model = task.model
        self.trainer_factory = lambda spec: task.trainer
        settings = {"method": method, "fleet": {"wait_for": len(shards)}} | sections
        super().__init__(settings, spec=task.model.spec, run_directory=run_directory)
        for index, samples in enumerate(shards):
            self.add_device(str(index), samples)

    def _start_coordinator(self, checkpoint):
        self.settings = self.settings.with_public_set(self.task.train_samples.select_rows(slice(200)))
        super()._start_coordinator(checkpoint)


def snapshot_method_state(fleet):
    """Return the state of the method's built-in parts: the arrays as lists, and the notes as JSON."""
    run = fleet.method_run
    arrays = {name: array.tolist() for name, array in run.builtin_arrays.items()}
    arrays |= {name: vector.load_vector().tolist() for name, vector in run.tables.items()}
    device_notes = {name: device.builtin_notes for name, device in run.fleet.devices.items()}
    return arrays, json.dumps([run.builtin_notes, device_notes], sort_keys=True)
