"""Starts the broker, the dashboard and the coordinator service of a project, for a real or an emulated fleet."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from coordinator.broker import ManagedBroker
from coordinator.config.label_validation import validate_labels
from coordinator.config.settings import Settings
from coordinator.dashboard.lifecycle import serve_dashboard
from coordinator.export import ExportedModel
from coordinator.project import Project
from coordinator.provisioning.identity import ProjectIdentity
from coordinator.provisioning.service import ProvisioningService
from coordinator.server.service import CoordinatorService
from coordinator.server.transport import CoordinatorTransport, check_broker_connection
from coordinator.state.summary import RunSummary, SummaryCallback
from coordinator.storage.device_registry import Revocation
from coordinator.storage.run_store import RunStore, parse_run_number, record_failure_on_error
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace.project_workspace import Workspace
from fleet_protocol.errors import CoveyError
from model_runtime.data import Samples

logger = logging.getLogger("covey")


def read_test_set(project: Project) -> Samples | None:
    """Return the test set, if there is one. Raise `CoveyError` if `[stop] accuracy` has no data to be measured on."""
    data = project.settings.data
    if project.settings.stop.accuracy and not (data.test or project.settings.held_out_fraction):
        alternative = "remove [stop] accuracy" if project.settings.privacy.epsilon else "let held_out be above 0"
        raise CoveyError("[stop] accuracy needs something to score on.", hint=f"Set [data] test, or {alternative}.")
    return project.read(project.path(data.test)) if data.test else None


def validate_evaluation_settings(settings: Settings, model: ExportedModel, test_set: Samples | None) -> None:
    """Raise `CoveyError` unless the method, the stop rules, the test set and the public set all suit `model`."""
    recipe = settings.build_recipe()
    recipe.check_model(model.spec)
    if test_set is not None:
        test_set.validate(model.spec.data)
        test_set.require_labelled(model.spec.data)
        validate_labels([test_set], settings.data.get_layout(), is_classifier=bool(model.spec.data.class_count))
    if settings.public_set is not None:
        settings.public_set.validate(model.spec.data)
    elif recipe.needs_public_set:
        raise CoveyError(
            f"The method {settings.method.name} evaluates updates on a public set, and this coordinator has none.",
            hint="Run it from the project directory, with `covey run` or on processes.",
        )
    if settings.stop.accuracy and recipe.own_models and not settings.held_out_fraction:
        raise CoveyError(
            f"Under {settings.method.name} each device has a local model, which only its held-out samples can "
            "evaluate.",
            hint="Let [data] held_out be above 0, or remove [stop] accuracy.",
        )
    if settings.stop.accuracy and not model.spec.data.class_count:
        raise CoveyError(
            "This model is not known to be a classifier, so it has no accuracy.",
            hint="If it is one, set [model] classes; if not, stop on versions, steps or seconds.",
        )


class CoordinatorLauncher:
    """Starts or checks the broker, and serves a run through it.

    The caller holds the workspace lock and owns `process_group`.
    """

    def __init__(
        self, project: Project, workspace: Workspace, identity: ProjectIdentity, process_group: ProcessGroup
    ) -> None:
        self._project = project
        self._workspace = workspace
        self._identity = identity
        self._test_set = read_test_set(project)
        self.endpoint = identity.create_endpoint(project.settings.broker, project.directory)
        self._connection_config = self.endpoint.create_coordinator_access()
        self._initial_revocations = identity.registry.list_revocations()
        self._managed_broker: ManagedBroker | None = None
        if self.endpoint.is_managed:
            self._managed_broker = ManagedBroker(
                self.endpoint, workspace.scratch_directory / "broker", process_group, identity.registry
            )
            logger.info("started %s at %s", self._managed_broker.program_name, self.endpoint.url)
        else:
            check_broker_connection(identity, self._connection_config)
            logger.info("using the broker at %s", self.endpoint.url)

    def supervise_broker(self) -> None:
        if self._managed_broker:
            self._managed_broker.supervise_process()

    def create_transport(self, *, with_provisioning: bool) -> CoordinatorTransport:
        if not with_provisioning:
            return CoordinatorTransport(self._identity, self._connection_config)
        provisioning_service = ProvisioningService(
            self._identity, self.endpoint, self._apply_revocations, self._initial_revocations
        )
        return CoordinatorTransport(self._identity, self._connection_config, provisioning_service)

    def _apply_revocations(self, revocations: set[Revocation]) -> None:
        if self._managed_broker:
            self._managed_broker.apply_revocations(revocations)

    def serve_run(
        self, run_directory: Path, on_summary: SummaryCallback | None, *, with_provisioning: bool = False
    ) -> RunSummary:
        """Serve the run and its dashboard until a stop rule is met or a stop signal arrives."""

        def report_summary(summary: RunSummary) -> None:
            if dashboard:
                dashboard.elapsed_s = summary.seconds
            if on_summary:
                on_summary(summary)

        settings = self._project.settings
        model = ExportedModel(run_directory / "model")
        validate_evaluation_settings(settings, model, self._test_set)
        logger.info("run %d trains by the method %s", parse_run_number(run_directory), settings.method.name)
        with self._workspace.open_run_exclusively(run_directory) as store, record_failure_on_error(run_directory):
            transport = self.create_transport(with_provisioning=with_provisioning)
            service = CoordinatorService(settings, store, model, transport, self._test_set)
            dashboard_context = serve_dashboard(
                settings.dashboard, self._workspace.directory, lambda: RunStore(run_directory)
            )
            with handle_stop_signals(service.interrupt), dashboard_context as dashboard:
                return service.run(report_summary, self.supervise_broker)


@contextmanager
def handle_stop_signals(on_stop: Callable[[], None]) -> Iterator[None]:
    """Call `on_stop` for the first SIGINT or SIGTERM in this context. A second signal goes to the previous handler.

    The coordinator thus stops between two events and saves its state. Outside the main thread this has no effect.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {signal_number: signal.getsignal(signal_number) for signal_number in signal_numbers}

    def restore_handlers() -> None:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)

    def handle_signal(*_: object) -> None:
        restore_handlers()
        on_stop()

    for signal_number in previous_handlers:
        signal.signal(signal_number, handle_signal)
    try:
        yield
    finally:
        restore_handlers()
