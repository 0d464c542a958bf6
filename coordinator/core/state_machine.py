"""The coordinator's state machine. It maps an event and a time to a list of actions, and performs no I/O.

While `has_unsaved_changes` is true, the caller must store `create_checkpoint()` before it sends anything. Every
acknowledged update is then durable, and one write covers all the updates that arrived together.
"""

import logging
import math

from coordinator.config.settings import Settings
from coordinator.core.aggregation.aggregator import Aggregator, NonFiniteStepError
from coordinator.core.channel import AggregationChannel, PlainChannel
from coordinator.core.context import CoreContext
from coordinator.core.data_config_sync import DataConfigSync
from coordinator.core.dispatch.dispatcher import Dispatcher
from coordinator.core.dispatch.membership import MembershipTracker
from coordinator.core.evaluation.progress import EvaluationInterval, RunProgressTracker
from coordinator.core.evaluation.scheduler import EvaluationScheduler, ServingOptions
from coordinator.core.events import (
    CoordinatorAction,
    CoordinatorEvent,
    CoordinatorShutdownRequested,
    DeviceFrameReceived,
    DeviceRevoked,
    EnrolmentCounts,
    RollBackModel,
    SendToDevice,
    SetPaused,
    VersionEvaluated,
)
from coordinator.core.job_planner import JobPlanner
from coordinator.core.privacy.secure_channel import SecureChannel
from coordinator.core.quorum import QuorumTracker
from coordinator.core.scaling_estimator import ScalingEstimator
from coordinator.core.sessions import SessionTable
from coordinator.core.static_payloads import StaticPayloads
from coordinator.core.topology import LocalModelTopology, ModelTopology, SharedModelTopology
from coordinator.export import ExportedModel
from coordinator.methods.note_validation import find_unserializable_note
from coordinator.methods.recipe import Recipe
from coordinator.methods.server_model import ServerModel
from coordinator.methods.state_migration import migrate_method_state
from coordinator.state.checkpoint import SERVED_KEY, Checkpoint
from coordinator.state.fleet import Device, Fleet
from fleet_protocol.disclosures import DISCLOSURE_DESCRIPTIONS
from fleet_protocol.errors import CoveyError
from fleet_protocol.events import Connected, Disconnected, LogMessage
from fleet_protocol.messages import Envelope, Offline, StatusRequest
from fleet_protocol.reasons import Reason, decode_reason
from fleet_protocol.topics import KEYHOLDER_NAME
from model_runtime.data_config import DataConfig

_TIMEOUT_CHECK_INTERVAL_S = 1.0
_DEFAULT_EVALUATION_INTERVAL_S = 0.25
_RECONNECT_TIMEOUT_S = 10.0
_FIRST_JOB_DELAY_S = 0.5
"""The delay before the first job. Waiting devices respond at slightly different times, but must all join round 1."""


class CoordinatorCore:
    def __init__(
        self,
        settings: Settings,
        model: ExportedModel,
        checkpoint: Checkpoint,
        now: float,
        *,
        evaluation_interval_steps: int = 0,
        serving_options: ServingOptions | None = None,
    ) -> None:
        self.state = checkpoint.state
        self.fleet = Fleet((device.copy_after_restart() for device in checkpoint.devices), clock=self.state)
        self._awaited_names = {
            device.name for device in checkpoint.devices if device.is_online or device.unavailable_reason
        }
        """The devices that were connected before a restart, and may still need a snapshot."""
        self._reconnect_deadline = math.inf
        checkpoint = migrate_method_state(checkpoint, self.fleet, has_user_parts=settings.method.has_user_parts)
        self._settings = settings
        self._recipe = settings.build_recipe()
        self.state.uses_local_models = self._recipe.own_models
        aggregator = self._aggregator = _create_aggregator(settings, self._recipe, model, self.fleet, checkpoint)
        payloads = StaticPayloads(model)
        topology: ModelTopology = (
            LocalModelTopology(settings, model.spec, payloads)
            if self._recipe.own_models
            else SharedModelTopology(settings, self._recipe, model.spec, aggregator.version_store)
        )
        self._channel: AggregationChannel = (
            SecureChannel(settings, self._recipe, aggregator, now)
            if self._recipe.buffering
            else PlainChannel(aggregator, topology.validator)
        )
        sessions = self._sessions = SessionTable(self.state.run_id, self.fleet)
        context = CoreContext(settings, self.state, self.fleet, sessions, aggregator, payloads, topology)
        self._model = model
        self._planner = JobPlanner(settings, self._recipe, aggregator, payloads, topology)
        self._membership = MembershipTracker(context)

        joined_names = {device.name for device in checkpoint.devices if device.is_online or device.has_contributed}
        self._quorum = QuorumTracker(context, joined_names)
        held_out_fraction = settings.held_out_fraction if serving_options else 0.0
        data_config = DataConfig(
            layout=settings.data.get_layout(),
            held_out_fraction=held_out_fraction,
            standardise=settings.data.standardise,
            disclosures=self._recipe.disclosures,
        )
        test_feature_statistics = serving_options.test_feature_statistics if serving_options else None
        self._estimator = ScalingEstimator(context, test_feature_statistics, now)
        self._data_config_sync = DataConfigSync(context, data_config, self._estimator, self._quorum)

        interval = (
            _get_evaluation_interval(settings, evaluation_interval_steps)
            if settings.data.test or held_out_fraction
            else None
        )
        policy = topology.device_evaluation_policy if serving_options else "none"
        self._progress = RunProgressTracker(context, checkpoint.arrays[SERVED_KEY], interval, policy, now)
        self._evaluation = EvaluationScheduler(
            context, self._planner, serving_options, self._data_config_sync, self._progress
        )
        self._dispatcher = Dispatcher(
            context, self._channel, self._membership, self._data_config_sync, self._evaluation.distributor
        )
        self._startup_warnings = _create_startup_warnings(self._recipe)
        self._next_timeout_check_at = self._method_wake_at = math.inf
        self._first_job_at: float | None = None
        self._is_first_job_due = self._is_shutting_down = self._has_cancelled_jobs = False
        self._has_unsaved_changes = False

    @property
    def is_deploying(self) -> bool:
        return self._evaluation.is_deploying

    @property
    def has_unsaved_changes(self) -> bool:
        return self._has_unsaved_changes or self._channel.has_unsaved_changes or self.fleet.has_changed

    @property
    def wake_at(self) -> float:
        first_job_at = math.inf if self._is_first_job_due or self._first_job_at is None else self._first_job_at
        evaluation_at = self._progress.wake_at if self._can_evaluate else math.inf
        return min(
            self._next_timeout_check_at, self._method_wake_at, evaluation_at, first_job_at, self._channel.wake_at
        )

    def handle_event(self, event: CoordinatorEvent, now: float) -> list[CoordinatorAction]:
        actions: list[CoordinatorAction] = []
        self._progress.advance_clock(now)
        quorum_status = self._quorum.get_status_key()
        if isinstance(event, EnrolmentCounts):
            self._quorum.set_enrolment(event)
        self._update_quorum(now)
        match event:
            case Connected():
                self._dispatcher.reset_liveness_timers(now)
                self._next_timeout_check_at = now + _TIMEOUT_CHECK_INTERVAL_S
                self._reconnect_deadline = now + _RECONNECT_TIMEOUT_S
                actions += [SendToDevice(None, Envelope(messages=(StatusRequest(),))), *self._startup_warnings]
                self._startup_warnings = []
            case Disconnected():
                self._next_timeout_check_at = math.inf
            case DeviceFrameReceived(device_name, frame) if device_name == KEYHOLDER_NAME:
                self._channel.handle_keyholder_frame(frame, now)
            case DeviceFrameReceived(device_name, frame):
                join_stage = self._quorum.get_join_stage(device_name)
                self._dispatcher.handle_frame(
                    device_name, frame, now, is_accepting_updates=not self._progress.is_stopping
                )
                self._awaited_names.discard(device_name)
                if not self._progress.is_stopping and self._quorum.record_arrival(device_name, join_stage):
                    self._admit_to_quorum(self.fleet.devices[device_name])
            case VersionEvaluated():
                actions += self._record_evaluation(event, now)
            case CoordinatorShutdownRequested():
                self._is_shutting_down = True
            case DeviceRevoked(name) if name in self.fleet.devices:
                self._revoke_device(self.fleet.devices[name], now)
            case SetPaused() | RollBackModel():
                actions.append(self.apply_command(event, now))
        is_timeout_check_due = now >= self._next_timeout_check_at
        if is_timeout_check_due:
            self._next_timeout_check_at = now + _TIMEOUT_CHECK_INTERVAL_S
            self._dispatcher.check_timeouts(now)
            self._evaluation.distributor.check_timeouts(now, is_stopping=self._progress.is_stopping)
        actions += self._update_scaling(now)
        if is_timeout_check_due or self._estimator.has_new_fit_reports:
            self._update_scaling_mismatch()
        self._update_quorum(now)
        self._has_unsaved_changes |= quorum_status != self._quorum.get_status_key()
        actions += self._channel.poll(
            now, is_stopping=self._progress.is_stopping, is_timeout_check_due=is_timeout_check_due
        )
        if self._channel.is_budget_exhausted and not self.state.quorum.is_waiting:
            self._progress.request_stop("budget")
        actions += self._step_and_lease_jobs(now)
        actions += self._evaluate_and_deploy(now)
        return [*self._sessions.drain_actions(), *actions]

    def apply_command(self, command: SetPaused | RollBackModel, now: float) -> LogMessage:
        """Apply `command` to the live run. `apply_offline_command` does the same to a stored checkpoint."""
        self._has_unsaved_changes = True
        if isinstance(command, SetPaused):
            self.state.is_paused = command.is_paused
            return LogMessage("paused" if command.is_paused else "resumed")
        self.state.rollback_epoch += 1
        self._dispatcher.close_all_jobs()
        self._aggregator.restart_from(command.weights)
        self._progress.record_new_version(now)
        self._progress.restore_served_model(command.weights, command.evaluation)
        return LogMessage(
            f"rolled back: version {self.state.version} has the weights of version {command.evaluation.version}"
        )

    def create_checkpoint(self) -> Checkpoint:
        """Return a checkpoint. It references this object's mutable records, so store it before the next event."""
        state = self.state
        if error := find_unserializable_note(state.custom_notes, self.fleet.changed_devices):
            raise CoveyError(f"A part of the method left a note that JSON cannot hold: {error}.")
        state.quantization_steps = self._aggregator.version_store.quantization_steps
        connected_count = len(self.fleet.online) + len(self.fleet.unavailable)
        state.missing_device_count = max(0, self._first_job_device_count - connected_count)
        evaluations = self._progress.unsaved_evaluations
        self._progress.unsaved_evaluations = []
        self._has_unsaved_changes = self._channel.has_unsaved_changes = False
        return Checkpoint(
            state,
            versions=self._aggregator.get_versions_in_use(),
            arrays={SERVED_KEY: self._progress.served_weights, **self._aggregator.get_checkpoint_arrays()},
            devices=self.fleet.drain_changed_devices(),
            evaluations=evaluations,
            log_entries=self.fleet.event_log.drain_entries(),
            per_device_vectors=self._aggregator.get_per_device_vectors(),
        )

    def _revoke_device(self, device: Device, now: float) -> None:
        """Disconnect `device` on its behalf, since its messages are no longer trusted and nothing may wait for it."""
        self._dispatcher.handle_frame(
            device.name, Envelope(session_id=device.session_id, messages=(Offline(),)), now, is_accepting_updates=False
        )
        self._estimator.discard_moments(device, now)
        self._membership.revoke_device(device)

    def _admit_to_quorum(self, device: Device) -> None:
        """Restart the stop rules when `device` connects, and again if half the run has elapsed at its first update."""
        if not device.has_contributed or self._progress.is_half_complete:
            self._progress.reset_stop_origin()
            self._membership.restart_schedule()

    def _update_quorum(self, now: float) -> None:
        """Update the quorum state, and then check the stop rules, which depend on it."""
        if not self._progress.is_stopping:
            is_connected = self._next_timeout_check_at < math.inf
            self._quorum.update_state(now, is_clock_running=is_connected and not self.state.is_paused)
            self._progress.check_stop_rules(now)

    def _update_scaling(self, now: float) -> list[LogMessage]:
        previous_scaling = self.state.scaling
        if (devices := self._data_config_sync.update_scaling(now, is_stopping=self._progress.is_stopping)) is None:
            return []
        self._has_unsaved_changes = True
        must_restart = previous_scaling is not None and self.state.scaling != previous_scaling
        log_messages = [self._restart_training()] if must_restart else []
        self._dispatcher.replace_data_configs(devices)
        return log_messages

    def _update_scaling_mismatch(self) -> None:
        previous = self.state.scaling_mismatch
        mismatch = self._estimator.find_mismatch()
        if mismatch == previous or self._progress.is_stopping:
            return
        self.state.scaling_mismatch = mismatch
        self._has_unsaved_changes = True
        if mismatch is None:
            # The devices that ended the wait must take part in a whole run.
            self._progress.reset_stop_origin()
            self._membership.restart_schedule()
        elif previous is None:
            self._evaluation.cancel_rounds()
            self._dispatcher.replace_data_configs(self._data_config_sync.reopen_scaling())

    def _restart_training(self) -> LogMessage:
        """Restart from the initial weights, because trained weights are valid only under their feature scaling."""
        run = self._aggregator.run
        self.state.rollback_epoch += 1
        self._dispatcher.close_all_jobs()
        self._evaluation.cancel_rounds()
        for mapping in run.state_mappings:
            mapping.clear()
        self._aggregator.restart_from(self._model.initial_weights)
        self._progress.restart_from(self._model.initial_weights)
        self.state.elapsed_rounds = self.state.schedule_restart_round = 0.0
        self.fleet.reset_history()
        self._quorum.reset_arrivals()
        return LogMessage(
            f"the scaling has changed, so training restarts from the initial weights as version {run.version}"
        )

    @property
    def _can_evaluate(self) -> bool:
        return not (
            self._data_config_sync.is_awaiting_scaling
            or self._is_shutting_down
            or (self._awaited_names and not self._settings.data.test)
        )

    def _record_evaluation(self, result: VersionEvaluated, now: float) -> list[LogMessage]:
        self._has_unsaved_changes = True
        has_collapsed = self._progress.record_evaluation(result)
        self._progress.check_stop_rules(now)
        if not has_collapsed:
            return []
        text = f"version {result.version} has collapsed and is not served; `covey rollback` returns to a good one"
        return [LogMessage(text, logging.WARNING)]

    def _evaluate_and_deploy(self, now: float) -> list[CoordinatorAction]:
        progress = self._progress
        scheduler = self._evaluation
        actions: list[CoordinatorAction] = []
        if self._awaited_names and (now >= self._reconnect_deadline or not scheduler.needs_devices):
            self._awaited_names.clear()
        if self.state.stop_reason or (self._awaited_names and (progress.is_stopping or not self._settings.data.test)):
            return actions
        if result := scheduler.poll_evaluation_round():
            actions += self._record_evaluation(result, now)
        # Deploy before the next evaluation round, while devices still have the weights that they evaluated.
        is_urgent = self._is_shutting_down or self.state.is_paused
        scheduler.deploy_if_due(now, is_urgent=is_urgent, is_final=progress.is_served_model_final)
        if device_request := progress.pop_device_evaluation_request():
            scheduler.start_evaluation_round(device_request, now)
        if self._can_evaluate and (
            request := progress.start_evaluation_if_due(self._aggregator.candidate_weights, now)
        ):
            if self._settings.data.test:
                actions.append(request)
            else:
                scheduler.start_evaluation_round(request, now)
        if progress.is_served_model_final:
            scheduler.deploy_if_due(now, is_urgent=True, is_final=True)
        if progress.is_served_model_final and not scheduler.is_deploying:
            progress.mark_finished()
            self._dispatcher.broadcast_run_finished()
            self._has_unsaved_changes = True
        elif (
            progress.is_stopping
            and not self._has_cancelled_jobs
            and (scheduler.distributor.evaluation_round or scheduler.is_deploying)
        ):
            # A device would otherwise finish its job first, although the update can no longer count.
            self._has_cancelled_jobs = True
            self._dispatcher.close_all_jobs()
        return actions

    def _step_and_lease_jobs(self, now: float) -> list[LogMessage]:
        run = self._aggregator.run
        has_stepped = False
        log_messages = []
        run.wake_at = math.inf
        try:
            has_stepped = not self._progress.is_stopping and self._aggregator.step_if_ready()
        except NonFiniteStepError:
            self._has_unsaved_changes = True
            text = "a server step was not finite, so its updates are dropped; lower the learning rates"
            log_messages.append(LogMessage(text, logging.WARNING))
        if has_stepped:
            self._progress.record_new_version(now)
            self._has_unsaved_changes = True
        is_halted = self._progress.is_training_halted or self.state.is_paused or self._is_shutting_down
        can_lease = self._check_first_job_due(now) and bool(self.fleet.idle) and not is_halted
        if can_lease and self.state.is_budget_awaiting_quorum:
            # No privacy budget is spent without a quorum. The run's clock still starts, because it determines when
            # emulated devices join.
            self._progress.start_clock(now)
        elif can_lease:
            for device in self._recipe.select_devices(run):
                self._progress.start_clock(now)
                plan = self._channel.protect_plan(self._planner.plan_job(device), device)
                self._dispatcher.lease_job(device, plan, now)
        if has_stepped:
            # Prune last, so that the device whose update completed this step could get a patch from its base version.
            self._aggregator.version_store.prune_versions(self._aggregator.get_versions_in_use())
        # Without the 1e-6 s margin, a rounding error could make the timer fire repeatedly just before `run.wake_at`.
        self._method_wake_at = now + run.wake_at - run.seconds + 1e-6 if run.wake_at > run.seconds else math.inf
        return log_messages

    @property
    def _first_job_device_count(self) -> int:
        """The value of `[fleet] wait_for`, or 0 if it is unset or the run has already had a job."""
        return (self._settings.fleet.wait_for or 0) if self.state.elapsed_s is None else 0

    def _check_first_job_due(self, now: float) -> bool:
        if self._first_job_at is None and self.fleet.online:
            # A device with too few samples counts as connected, since it may not be able to train for days.
            reasons = [decode_reason(device.unavailable_reason) for device in self.fleet.unavailable.values()]
            required_count = self._first_job_device_count
            if len(self.fleet.online) + reasons.count(Reason.TOO_FEW_SAMPLES) >= required_count:
                self._first_job_at = now if required_count else now + _FIRST_JOB_DELAY_S
        self._is_first_job_due = self._first_job_at is not None and now >= self._first_job_at
        return self._is_first_job_due


def _create_aggregator(
    settings: Settings, recipe: Recipe, model: ExportedModel, fleet: Fleet, checkpoint: Checkpoint
) -> Aggregator:
    server_model = ServerModel(model, settings.public_set, lambda: checkpoint.state.scaling)
    has_public_labels = settings.public_set is not None and not recipe.sends_public_inputs
    aggregator = Aggregator(
        recipe,
        model.spec,
        fleet,
        checkpoint,
        batch_size=settings.training.batch_size,
        seed=settings.seed,
        evaluate_on_public_set=server_model.evaluate_on_public_set if has_public_labels else None,
    )
    aggregator.run.workbench = server_model
    return aggregator


def _get_evaluation_interval(settings: Settings, default_step_count: int) -> EvaluationInterval:
    interval_s = settings.evaluation.every_seconds
    return (
        EvaluationInterval(_DEFAULT_EVALUATION_INTERVAL_S, default_step_count)
        if interval_s is None
        else EvaluationInterval(interval_s)
    )


def _create_startup_warnings(recipe: Recipe) -> list[LogMessage]:
    disclosure_warnings = (
        f"this method has each device reveal {DISCLOSURE_DESCRIPTIONS[name]}; only those with --share {name} take part"
        for name in recipe.disclosures
    )
    return [LogMessage(text, logging.WARNING) for text in (*disclosure_warnings, *recipe.notices)]
