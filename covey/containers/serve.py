"""Implements the entry point of the coordinator's container, which serves the planned run and emulates the links."""

import itertools
import logging
import threading
import time
from collections import deque
from pathlib import Path

import click

from coordinator.config.dashboard_settings import DashboardSettings
from coordinator.project import Project
from coordinator.provisioning.identity import ProjectIdentity
from coordinator.server.launcher import CoordinatorLauncher, handle_stop_signals
from coordinator.server.transport import check_broker_connection
from coordinator.state.summary import RunSummary, SummaryCallback
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace.project_workspace import Workspace
from covey.containers.exchange_files import (
    PLAN_FILE,
    REPORT_FILE,
    ContainerRunPlan,
    ContainerStatusReport,
    ForwardedLogLine,
)
from covey.fleet.relay import LinkRelayPool
from covey.fleet.timeline import TimelineEvent, TimelineEventKind
from covey.fleet.timeline_player import TimelinePlayer
from covey.terminal_view import format_final_summary, show_progress
from fleet_protocol.bundle import BrokerConnectionConfig
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import write_atomically

logger = logging.getLogger("covey")

_BROKER_START_TIMEOUT_S = 300.0
"""This timeout is long because, on a cluster, the broker's node may still be pulling its image."""
_MAX_REPORTED_LINES = 200


class _ContainerRelayPool(LinkRelayPool):
    """Runs relays that other containers can reach, on the ports that the devices' bundles specify.

    Without a supervisor nothing stops an agent, so a device that should be powered off is disconnected instead.
    """

    def __init__(self, plan: ContainerRunPlan) -> None:
        super().__init__()
        self._plan = plan
        self._is_offline: dict[str, bool] = {}
        self._is_powered_off: dict[str, bool] = {}

    def open_relays(self, broker: BrokerConnectionConfig) -> None:
        for device in self._plan.devices:
            if device.relay_port:
                listen_address = ("0.0.0.0", device.relay_port)
                self.add_relay(device.name, device.conditions, (broker.host, broker.port), listen_address)
                if device.conditions.joins_at and not self._plan.is_supervised:
                    self._is_powered_off[device.name] = True
                    self.set_link_down(device.name, True)

    def apply_event(self, event: TimelineEvent) -> None:
        name = event.device.name
        if event.kind in (TimelineEventKind.LINK_DOWN, TimelineEventKind.LINK_UP):
            self._is_offline[name] = event.kind is TimelineEventKind.LINK_DOWN
        elif self._plan.is_supervised:
            return
        else:
            self._is_powered_off[name] = event.kind is not TimelineEventKind.START
        self.set_link_down(name, self._is_offline.get(name, False) or self._is_powered_off.get(name, False))


class _StatusReportWriter(logging.Handler):
    """Collects recent log lines, and writes them with the run's status to `path`, unless that is None."""

    def __init__(self, path: Path | None) -> None:
        super().__init__()
        self._path = path
        self._sequence_numbers = itertools.count(1)
        self._log_lines: deque[ForwardedLogLine] = deque(maxlen=_MAX_REPORTED_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        # The supervisor runs its own timeline player and terminal view, which log the same messages.
        if record.module not in ("timeline_player", "terminal_view"):
            self._log_lines.append(
                ForwardedLogLine(
                    sequence_number=next(self._sequence_numbers), level=record.levelno, text=record.getMessage()
                )
            )

    def write_report(self, summary: RunSummary | None = None, error: str | None = None) -> None:
        if self._path:
            report = ContainerStatusReport(summary=summary, log_lines=list(self._log_lines), error=error)
            write_atomically(self._path, report.model_dump_json().encode())


def serve_planned_run(project_directory: Path, plan: ContainerRunPlan, on_summary: SummaryCallback) -> RunSummary:
    workspace = Workspace(project_directory)
    relay_pool = _ContainerRelayPool(plan)
    with workspace.acquire_lock(), ProcessGroup() as process_group, relay_pool:
        identity = ProjectIdentity(workspace.directory)
        broker = identity.create_endpoint(plan.settings.broker).create_coordinator_access()
        _wait_for_broker(identity, broker)
        # The supervisor serves the dashboard on the host, where a browser can reach it.
        updates = {"dashboard": DashboardSettings(enabled=False)} if plan.is_supervised else {}
        project = Project(project_directory, plan.settings.model_copy(update=updates))
        launcher = CoordinatorLauncher(project, workspace, identity, process_group)
        relay_pool.open_relays(broker)
        with TimelinePlayer(plan.build_fleet(), relay_pool.apply_event) as player:

            def handle_summary(summary: RunSummary) -> None:
                player.handle_summary(summary)
                on_summary(summary)

            return launcher.serve_run(workspace.list_runs()[plan.run_number], handle_summary)


def _wait_for_broker(identity: ProjectIdentity, broker: BrokerConnectionConfig) -> None:
    deadline = time.monotonic() + _BROKER_START_TIMEOUT_S
    while True:
        try:
            return check_broker_connection(identity, broker)
        except CoveyError:
            if time.monotonic() > deadline:
                raise
            logger.warning("the broker at %s is not reachable yet", broker.url)


@click.command()
@click.option("--linger", is_flag=True, help="Keep running after the run finishes, so that its results can be copied.")
def main(linger: bool) -> None:
    """Serve the run that plan.json in the working directory describes. A finished run is not restarted."""
    project_directory = Path.cwd()
    plan = ContainerRunPlan.model_validate_json((project_directory / PLAN_FILE).read_bytes())
    report_writer = _StatusReportWriter(project_directory / REPORT_FILE if plan.is_supervised else None)
    logger.addHandler(report_writer)
    with show_progress(use_stderr=False) as show_summary:

        def handle_summary(summary: RunSummary) -> None:
            report_writer.write_report(summary)
            show_summary(summary)

        try:
            summary = serve_planned_run(project_directory, plan, handle_summary)
        except CoveyError as error:
            report_writer.write_report(error=str(error))
            raise click.ClickException(str(error)) from None
    report_writer.write_report(summary)
    click.echo(format_final_summary(summary))
    if linger and summary.stopped_by != "interrupted":
        stop_requested = threading.Event()
        with handle_stop_signals(stop_requested.set):
            stop_requested.wait()


if __name__ == "__main__":
    main()
