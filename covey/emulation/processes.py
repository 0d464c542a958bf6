"""Runs a coordinator and a fleet of real agent processes on one machine, without root privileges."""

import logging
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from coordinator.broker import BrokerEndpoint
from coordinator.config.broker_settings import BrokerSettings
from coordinator.export import ExportedModel
from coordinator.project import Project
from coordinator.provisioning.identity import ProjectIdentity
from coordinator.server.launcher import CoordinatorLauncher
from coordinator.state.summary import RunSummary, SummaryCallback
from coordinator.subprocesses import ProcessGroup, read_last_log_line, stop_processes
from coordinator.workspace.project_workspace import Workspace
from covey.fleet.cast import Cast, EmulatedDevice
from covey.fleet.privacy_checks import check_private_buffer_can_fill
from covey.fleet.relay import LinkRelayPool
from covey.fleet.restart_schedule import RestartSchedule
from covey.fleet.timeline import TimelineEvent, TimelineEventKind
from covey.fleet.timeline_player import TimelinePlayer
from covey.keyholder.service import Keyholder
from edge_agent.provisioning.credentials import load_or_create_device_key
from fleet_protocol import keys
from fleet_protocol.bundle import BrokerConnectionConfig
from fleet_protocol.errors import CoveyError
from fleet_protocol.topics import KEYHOLDER_NAME
from model_runtime.graph_trainer import GraphTrainer

logger = logging.getLogger("covey")

MAX_PROCESS_COUNT = 500


def emulate_on_processes(project: Project, fleet: Cast, on_summary: SummaryCallback | None) -> RunSummary:
    if len(fleet.devices) > MAX_PROCESS_COUNT:
        raise CoveyError(
            f"The fleet has {len(fleet.devices)} devices, but at most {MAX_PROCESS_COUNT} can run as processes.",
            hint="Use `covey simulate` for a larger fleet.",
        )
    check_private_buffer_can_fill(fleet)
    # `broker.address` is where the project's real devices connect, and an emulation stays on loopback.
    broker = BrokerSettings() if project.settings.broker.address else project.settings.broker
    project = replace(project, settings=fleet.settings.model_copy(update={"broker": broker}))
    workspace = Workspace(project.directory)
    with (
        workspace.acquire_lock(),
        ProcessGroup() as process_group,
        LinkRelayPool() as relay_pool,
        ExitStack() as cleanup,
    ):
        fleet_directory = workspace.scratch_directory / "fleet"
        cleanup.callback(shutil.rmtree, fleet_directory, ignore_errors=True)
        # A separate identity, with its own keys and port, excludes the project's real devices.
        identity = ProjectIdentity(fleet_directory)
        launcher = CoordinatorLauncher(project, workspace, identity, process_group)
        get_run_directory = cache(
            lambda: workspace.create_run(
                project, "emulated", process_group, fleet.sample_data_path, fleet.compute_initial_weights
            )
        )
        # Agents that train at full speed need no step time, so they start while the model is exported.
        step_s = (
            _estimate_paced_step_seconds(fleet, ExportedModel(get_run_directory() / "model"))
            if fleet.has_configured_speeds
            else 0.0
        )
        supervisor = _AgentProcessSupervisor(process_group, relay_pool, workspace.scratch_directory, project.directory)
        cleanup.callback(supervisor.stop_all)
        if project.settings.privacy.masking:
            bundle_path = fleet_directory / "_keyholder.bundle"
            identity.enroll_device(KEYHOLDER_NAME, launcher.endpoint.create_device_access(KEYHOLDER_NAME), bundle_path)
            Keyholder(bundle_path).approve(
                {device.name: _create_key_fingerprint(fleet_directory, device) for device in fleet.devices}
            )
            supervisor.start_keyholder(bundle_path)
        for device in fleet.devices:
            bundle_path = fleet_directory / f"{device.name}.bundle"
            identity.enroll_device(
                device.name, _create_broker_access(device, launcher.endpoint, relay_pool), bundle_path
            )
            supervisor.add_agent(device, bundle_path, _prepare_initial_data(device, fleet_directory), step_s)
        logger.info("started %d agents", sum(not device.conditions.joins_at for device in fleet.devices))
        player = cleanup.enter_context(TimelinePlayer(fleet, supervisor.apply_event))

        def handle_summary(summary: RunSummary) -> None:
            supervisor.restart_killed_agents(summary)
            player.handle_summary(summary)
            if on_summary:
                on_summary(summary)

        return launcher.serve_run(get_run_directory(), handle_summary)


class _AgentProcessSupervisor:
    def __init__(
        self, process_group: ProcessGroup, relay_pool: LinkRelayPool, log_directory: Path, code_directory: Path
    ) -> None:
        self._process_group = process_group
        self._relay_pool = relay_pool
        self._log_directory = log_directory
        self._code_directory = code_directory
        self._commands: dict[str, list[str]] = {}
        self._data_paths: dict[str, Path] = {}
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._restart_schedule = RestartSchedule()
        self._restart_delays_s = {KEYHOLDER_NAME: 0.0}
        # The timeline calls `apply_event` from other threads.
        self._lock = threading.Lock()

    def start_keyholder(self, bundle_path: Path) -> None:
        self._commands[KEYHOLDER_NAME] = [sys.executable, "-m", "covey", "keyholder", "run", str(bundle_path)]
        self._start_process(KEYHOLDER_NAME)

    def add_agent(self, device: EmulatedDevice, bundle_path: Path, data_path: Path, step_s: float) -> None:
        arguments = device.build_agent_arguments(bundle_path, data_path, self._code_directory, step_s)
        self._commands[device.name] = [*device.build_agent_command(sys.executable), *arguments]
        self._data_paths[device.name] = data_path
        self._restart_delays_s[device.name] = device.conditions.restart_seconds
        if not device.conditions.joins_at:
            self._start_process(device.name)

    def apply_event(self, event: TimelineEvent) -> None:
        name = event.device.name
        if event.kind in (TimelineEventKind.LINK_DOWN, TimelineEventKind.LINK_UP):
            self._relay_pool.set_link_down(name, event.kind is TimelineEventKind.LINK_DOWN)
        elif event.kind is TimelineEventKind.DATA_CHANGE:
            event.device.write_phase_data(self._data_paths[name], event.phase)
        else:
            with self._lock:
                self._restart_schedule.cancel_restart(name)
                match event.kind:
                    case TimelineEventKind.START:
                        self._start_process(name)
                    case TimelineEventKind.CRASH if process := self._processes.pop(name, None):
                        process.kill()
                    case TimelineEventKind.LEAVE if process := self._processes.pop(name, None):
                        process.terminate()

    def restart_killed_agents(self, summary: RunSummary) -> None:
        """Restart killed agents. Raise `CoveyError` for one that reported an error or is in a crash loop."""
        with self._lock:
            for name, process in list(self._processes.items()):
                if (exit_code := process.poll()) is None:
                    continue
                del self._processes[name]
                # An agent exits with 0 on SIGTERM, and other signals give a negative status.
                if exit_code > 0 or not self._restart_schedule.schedule_restart(
                    name, self._restart_delays_s[name], summary
                ):
                    last_line = read_last_log_line(self._get_log_path(name))
                    raise CoveyError(f"The agent {name} exited with status {exit_code}. {last_line}")
            for name in self._restart_schedule.pop_due_restarts():
                self._start_process(name)

    def stop_all(self) -> None:
        stop_processes(list(self._processes.values()))

    def _start_process(self, name: str) -> None:
        self._processes[name] = self._process_group.start_process(self._commands[name], self._get_log_path(name))

    def _get_log_path(self, name: str) -> Path:
        return self._log_directory / f"agent-{name}.log"


def _create_key_fingerprint(fleet_directory: Path, device: EmulatedDevice) -> str:
    """Create the device key in the agent's state directory, and return its fingerprint."""
    state_directory = fleet_directory / f"{device.name}.bundle.state"
    state_directory.mkdir(mode=0o700)
    key = load_or_create_device_key(state_directory)
    if key is None:
        raise CoveyError(f"Cannot write a device key in {state_directory}.", hint="Check the free disk space.")
    return keys.compute_fingerprint(keys.derive_public_key(key))


def _prepare_initial_data(device: EmulatedDevice, fleet_directory: Path) -> Path:
    """Return the agent's data path. Data that has phases is copied, so that the user's files are never modified."""
    if not device.has_phases:
        return device.ensure_data_file(fleet_directory)
    data_path = fleet_directory / f"{device.name}.data"
    data_path.mkdir()
    device.write_phase_data(data_path, 0)
    return data_path


def _create_broker_access(
    device: EmulatedDevice, endpoint: BrokerEndpoint, relay_pool: LinkRelayPool
) -> BrokerConnectionConfig:
    """Return the device's broker connection, which goes through a relay if it has traffic shaping."""
    direct_access = endpoint.create_device_access(device.name)
    if not device.conditions.has_traffic_shaping:
        return direct_access
    if direct_access.uses_tls:
        raise CoveyError(
            "Links to an external mqtts:// broker cannot be emulated.",
            hint="Add --set broker.url= to use the managed broker.",
        )
    port = relay_pool.add_relay(device.name, device.conditions, (direct_access.host, direct_access.port))
    relay_url = urlsplit(direct_access.url)._replace(netloc=f"127.0.0.1:{port}").geturl()
    return direct_access.model_copy(update={"url": relay_url, "fallback_urls": ()})


def _estimate_paced_step_seconds(fleet: Cast, model: ExportedModel) -> float:
    """Return the step time at slowdown 1, and warn if this machine has too few cores to sustain the fleet."""
    step_s = fleet.estimate_step_seconds(model)
    trainer = GraphTrainer(model.train_graph)
    rng = np.random.default_rng(0)
    trainer.weights[:] = model.initial_weights
    batch = fleet.devices[0].data.load_samples().get_batch(slice(fleet.settings.training.batch_size), model.spec.data)
    trainer.compute_gradient(*batch, rng)
    started_at = time.thread_time()
    trainer.compute_gradient(*batch, rng)
    core_count = sum((time.thread_time() - started_at) / (step_s * device.slowdown) for device in fleet.devices)
    if core_count > (os.process_cpu_count() or 1):
        logger.warning(
            "this fleet needs about %.0f cores to keep its speeds; `covey simulate` is more accurate", core_count
        )
    return step_s
