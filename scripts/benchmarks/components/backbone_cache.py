"""Times training on a frozen backbone with and without its cache, through the agent's trainer and training loop."""

import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import covey
from coordinator.export import ExportedModel
from coordinator.project import Project
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace.project_workspace import export_model
from edge_agent.config.options import AgentOptions
from edge_agent.training.backends import load_trainer
from edge_agent.training.procedures import run_supervised_steps
from model_runtime.data import Samples
from model_runtime.lazy_array import take_rows
from model_runtime.sessions import set_backbone_cache_limit
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.results import Measurement


def measure_backbone_cache(
    context: SuiteContext, project: Path | None, samples: int, epochs: int, image_size: int | None
) -> Iterator[Measurement]:
    project = project or covey.init(context.work_directory / "project", "image-folders", download=True)
    overrides = {"data.image_size": [image_size] * 2} if image_size else {}
    loaded_project = Project.load(project, overrides).with_inferred_layout()
    steps_per_epoch = math.ceil(samples / loaded_project.settings.training.batch_size)
    with context.create_directory("export") as export_directory, ProcessGroup() as process_group:
        model = export_model(loaded_project, None, export_directory, process_group)
    final_weights = {}
    for mode in ("torch", "recomputed", "cached"):
        step_times_s, final_weights[mode] = _time_job(loaded_project, model, mode, samples, epochs * steps_per_epoch)
        values = {
            "First epoch, s": step_times_s[:steps_per_epoch].sum(),
            "A later step, ms": 1000 * statistics.median(step_times_s[steps_per_epoch:]),
            "Whole job, s": step_times_s.sum(),
            "Largest weight difference from torch": np.abs(final_weights[mode] - final_weights["torch"]).max(),
        }
        yield Measurement(mode, values, f"Backbone, on inputs of {model.spec.data.input_shape}")


def _time_job(
    project: Project, model: ExportedModel, mode: str, sample_count: int, step_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each step's CPU seconds and the final weights. The data is reread, so no mode warms another's cache."""
    dataset = project.read(project.path(project.settings.data.train))
    rows = np.random.default_rng(0).choice(len(dataset), sample_count, replace=False)
    rows.sort()
    samples = Samples(take_rows(dataset.x, rows), take_rows(dataset.y, rows))
    options = AgentOptions(torch_model=project.path(project.settings.model.file) if mode == "torch" else None)
    trainer, _ = load_trainer(model.train_graph, model.initial_weights, samples, options)
    if mode == "recomputed":
        set_backbone_cache_limit(0)
    trainer.weights[:] = model.initial_weights
    plan = project.settings.training.create_plan(step_count, seed=0)
    timestamps = [time.process_time()]
    timestamps.extend(time.process_time() for _ in run_supervised_steps(trainer, samples, plan))
    return np.diff(timestamps), trainer.weights.copy()
