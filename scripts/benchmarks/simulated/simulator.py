"""Builds a simulator whose internal state a suite or a test can inspect."""

import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from coordinator.project import Project, SettingOverrides, parse_override
from coordinator.server.launcher import read_test_set, validate_evaluation_settings
from coordinator.state.checkpoint import Checkpoint
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace.project_workspace import Workspace, export_model
from covey.fleet.cast import build_fleet
from covey.simulation.simulator import Simulator


@contextmanager
def open_simulator(
    project_directory: Path, overrides: SettingOverrides, data_directory: Path | None = None
) -> Iterator[Simulator]:
    """Yield a simulator before its first event. Its `worker.gradient_count` counts the compute that devices spend."""
    project = Project.load(project_directory, overrides)
    fleet = build_fleet(project, data_directory).load_into_memory()
    project = replace(project, settings=fleet.settings)
    test_set = read_test_set(project)
    with tempfile.TemporaryDirectory(prefix="covey-") as export_directory, ProcessGroup() as process_group:
        model = export_model(project, fleet.sample_data_path, Path(export_directory), process_group)
        Workspace(project_directory).cache_export(Path(export_directory))
        validate_evaluation_settings(fleet.settings, model, test_set)
        checkpoint = Checkpoint.from_initial_weights("0" * 12, fleet.compute_initial_weights(model))
        yield Simulator(fleet, model, test_set, checkpoint, logging.ERROR)


def run_until_stopped(simulator: Simulator) -> Simulator:
    while not simulator.core.state.stop_reason:
        simulator.run_next_event()
    return simulator


def run_simulation(project_directory: Path, overrides: SettingOverrides) -> Simulator:
    """Return a simulator that has met a stop rule."""
    with open_simulator(project_directory, overrides) as simulator:
        return run_until_stopped(simulator)


def parse_method(specification: str) -> Mapping[str, object]:
    """Return the settings that a specification such as `fedbuff:buffer_size=5:training.steps=30` stands for."""
    name, *options = specification.split(":")
    settings = {key if "." in key else f"method.{key}": value for key, value in map(parse_override, options)}
    return {"method.name": name, **settings}
