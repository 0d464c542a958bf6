"""Runs the real state machines, `CoordinatorCore` and `AgentCore`, in virtual time, in one process."""

import logging
import threading
import time
from dataclasses import replace
from pathlib import Path

from coordinator.export import ExportedModel
from coordinator.project import Project, SettingOverrides
from coordinator.server.launcher import handle_stop_signals, read_test_set, validate_evaluation_settings
from coordinator.server.scheduling import PeriodicTask
from coordinator.state.summary import RunSummary, SummaryCallback, summarise_run
from coordinator.storage.recovery import recover_checkpoint
from coordinator.storage.run_store import record_failure_on_error
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace.project_workspace import Workspace
from covey.fleet.cast import build_fleet
from covey.fleet.privacy_checks import check_private_buffer_can_fill
from covey.fleet.progress_checks import check_run_can_progress
from covey.simulation.simulator import Simulator

logger = logging.getLogger("covey")

_SAVE_INTERVAL_S = 5.0


def simulate(
    folder: str | Path,
    data_dir: str | Path | None = None,
    *,
    overrides: SettingOverrides | None = None,
    watch: SummaryCallback | None = None,
) -> RunSummary:
    """Train in virtual time. Apart from privacy noise, the result depends only on the project and its seed."""
    project = Project.load(folder, overrides)
    fleet = build_fleet(project, data_dir)
    project = replace(project, settings=fleet.settings)
    workspace = Workspace(project.directory)
    check_private_buffer_can_fill(fleet)
    test_set = read_test_set(project)
    with workspace.acquire_lock():
        with ProcessGroup() as process_group:
            run_directory = workspace.create_run(
                project, "simulated", process_group, fleet.sample_data_path, fleet.compute_initial_weights
            )
        model = ExportedModel(run_directory / "model")
        interrupted = threading.Event()
        validate_evaluation_settings(project.settings, model, test_set)
        with (
            workspace.open_run_exclusively(run_directory) as store,
            record_failure_on_error(run_directory),
            handle_stop_signals(interrupted.set),
        ):
            logger.info("simulating %d devices with the method %s", len(fleet.devices), store.info.method)
            simulator = Simulator(fleet, model, test_set, recover_checkpoint(store))
            core = simulator.core
            progress_task = PeriodicTask()
            save_task = PeriodicTask(_SAVE_INTERVAL_S)

            def report_progress() -> None:
                summary = summarise_run(store.label, core.state, core.fleet.devices.values(), is_running=True)
                if watch:
                    watch(summary)
                check_run_can_progress(fleet, summary)

            try:
                while not core.state.stop_reason and not interrupted.is_set():
                    simulator.run_next_event()
                    if time.monotonic() >= progress_task.due_at:
                        progress_task.run_if_due(report_progress)
                        save_task.run_if_due(lambda: store.save_checkpoint(core.create_checkpoint()))
            finally:
                store.save_checkpoint(core.create_checkpoint())
            return summarise_run(store.label, core.state, core.fleet.devices.values(), is_running=False)
