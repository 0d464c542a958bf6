"""Schedules the rounds in which devices evaluate a version, and those that deploy the served model to them."""

import math
from dataclasses import dataclass
from functools import partial

from coordinator.config.settings import Settings
from coordinator.core.context import CoreContext
from coordinator.core.data_config_sync import DataConfigSync
from coordinator.core.evaluation.metric_aggregation import aggregate_scores
from coordinator.core.evaluation.model_distributor import DistributionRound, ModelDistributor
from coordinator.core.evaluation.progress import RunProgressTracker
from coordinator.core.events import EvaluateVersion, VersionEvaluated
from coordinator.core.job_planner import JobPlanner
from coordinator.export import ExportedModel
from coordinator.methods.reported_values import compute_sample_count_limit
from coordinator.state.checkpoint import AggregatedMetrics, EvaluationRecord
from coordinator.state.fleet import Device
from coordinator.state.unusable_labels import score_devices_without_classes
from fleet_protocol import tensors
from fleet_protocol.messages import ModelSnapshot
from fleet_protocol.reasons import Reason, decode_reason
from model_runtime.data import Samples
from model_runtime.data_config import compute_feature_statistics
from model_runtime.readers.file_samples import SkipReason
from model_runtime.scaling import FeatureStatistics
from model_runtime.spec import Vector

_TRAINING_TO_EVALUATION_RATIO = 2
"""Between evaluation rounds, the fleet trains on this many samples per evaluated sample."""
_EVALUATION_TRAFFIC_RATIO = 2
_DEPLOYMENT_TRAFFIC_RATIO = 10
"""Between two evaluation or deployment rounds, training must transfer these multiples of one round's bytes."""
_MIN_DEPLOYMENT_INTERVAL_S = 5.0
_MAX_DEPLOYMENT_INTERVAL_S = 300.0


@dataclass(frozen=True)
class ServingOptions:
    """Enables sending snapshots to devices. Without these options, devices hold out no samples."""

    should_deploy: bool = False
    """Whether to send the served model to devices. Emulated devices have no program that could use it."""
    test_feature_statistics: FeatureStatistics | None = None

    @classmethod
    def from_settings(
        cls, settings: Settings, model: ExportedModel, test_set: Samples | None, *, should_deploy: bool
    ) -> ServingOptions:
        statistics = (
            compute_feature_statistics(test_set, model.spec.data)
            if test_set is not None and settings.data.standardise
            else None
        )
        return cls(should_deploy, statistics)


class EvaluationScheduler:
    def __init__(
        self,
        context: CoreContext,
        planner: JobPlanner,
        serving_options: ServingOptions | None,
        data_config_sync: DataConfigSync,
        progress: RunProgressTracker,
    ) -> None:
        settings = self._settings = context.settings
        state = self._state = context.state
        self._fleet = context.fleet
        self._topology = context.topology
        self._class_count = context.aggregator.run.spec.data.class_count
        self._data_config_sync = data_config_sync
        self._progress = progress
        self._get_graphs = partial(context.payloads.get_evaluation_graphs, 0)
        self.distributor = ModelDistributor(
            self._get_graphs, planner.plan_personalization, context.fleet, context.sessions, settings.data
        )
        uses_test_set = bool(settings.data.test) and context.topology.device_evaluation_policy != "all"
        self._records_deployment_scores = uses_test_set and bool(settings.held_out_fraction)
        self._should_deploy = serving_options is not None and (
            serving_options.should_deploy or self._records_deployment_scores
        )
        self.needs_devices = self._should_deploy or (serving_options is not None and not uses_test_set)
        self._deployed_at_s = 0.0
        self._deployed_traffic_bytes = 0
        self._deployed_epoch = state.rollback_epoch
        """The run's seconds, traffic and rollback epoch at the last deployment."""
        self._unrecorded_deployment: tuple[DistributionRound, EvaluationRecord] | None = None

    @property
    def is_deploying(self) -> bool:
        return bool(self.distributor.deployment_round and self.distributor.deployment_round.pending_names)

    def start_evaluation_round(self, request: EvaluateVersion, now: float) -> None:
        devices = [
            device for device in self._fleet.online.values() if device.dataset_stats and device.dataset_stats.held_out
        ]
        if devices and request.version > self._state.initial_version:
            self.distributor.evaluation_round = self._create_round(request.version, request.weights, devices, now)
            self._offer_snapshots(devices, now)
            return
        reports = [
            device.dataset_stats
            for device in self._fleet.devices.values()
            if device.dataset_stats and not device.has_departed
        ]
        has_lost_history = any(SkipReason.HISTORY_UNKNOWN in report.skipped for report in reports)
        if has_lost_history and not any(report.held_out for report in reports):
            # No device can score again in this run. Keeping the last scored version would discard all later training.
            self._state.best_evaluation = self._state.held_out_metrics = None
        self._progress.skip_evaluation()

    def poll_evaluation_round(self) -> VersionEvaluated | None:
        if (evaluation := self.distributor.evaluation_round) is None or evaluation.pending_names:
            return None
        self.distributor.evaluation_round = None
        if not evaluation.scores:
            self._progress.skip_evaluation()
            return None
        metrics = self._state.held_out_metrics = self._aggregate_round_scores(evaluation)
        if self._settings.evaluation.every_seconds is None:
            step_count = (
                _TRAINING_TO_EVALUATION_RATIO
                * (metrics.robust or metrics).samples
                // self._settings.training.batch_size
            )
            traffic_bytes = _EVALUATION_TRAFFIC_RATIO * metrics.devices * evaluation.weights.ref.size_bytes
            self._progress.defer_evaluation(step_count, self._topology.get_required_traffic(traffic_bytes))
        served, recalls = self._topology.select_served_metrics(metrics)
        return VersionEvaluated(
            evaluation.snapshot.version,
            served.accuracy,
            math.nan if served.loss is None else served.loss,
            recalls,
            metrics,
            is_partial=self._is_partial(evaluation),
            robust_metrics=served.robust,
        )

    def deploy_if_due(self, now: float, *, is_urgent: bool, is_final: bool) -> None:
        state = self._state
        if self._unrecorded_deployment and not self._unrecorded_deployment[0].pending_names:
            self._record_deployment_scores()
        served = state.served_evaluation
        if (
            not self._should_deploy
            or served is None
            or served.version <= state.initial_version
            or state.scaling_mismatch
        ):
            return
        if deployment := self.distributor.deployment_round:
            if is_urgent and deployment.initial_update_counts:
                deployment.initial_update_counts = None
                self._offer_snapshots([self._fleet.devices[name] for name in deployment.pending_names], now)
            if (deployment.snapshot.version, deployment.snapshot.is_final) >= (served.version, is_final):
                return
        is_rollback = self._deployed_epoch != state.rollback_epoch
        # After training restarts under a new feature scaling, devices keep their deployed model until the run has
        # published as many versions as it discarded.
        if served.version < 2 * state.initial_version and not (is_final or is_rollback):
            return
        is_urgent = is_urgent or is_final or is_rollback
        if is_urgent or self._has_deployment_interval_passed():
            self._start_deployment_round(served, now, is_urgent=is_urgent, is_final=is_final)

    def _has_deployment_interval_passed(self) -> bool:
        state = self._state
        elapsed_s = state.now_s - self._deployed_at_s
        if elapsed_s >= _MAX_DEPLOYMENT_INTERVAL_S:
            return True
        round_bytes = len(self._fleet.online) * self._progress.served_weights.nbytes
        required_bytes = self._topology.get_required_traffic(_DEPLOYMENT_TRAFFIC_RATIO * round_bytes)
        traffic_bytes = state.bytes_up + state.bytes_down - self._deployed_traffic_bytes
        return elapsed_s >= max(_MIN_DEPLOYMENT_INTERVAL_S, self._deployed_at_s / 4) and traffic_bytes >= required_bytes

    def _start_deployment_round(self, served: EvaluationRecord, now: float, *, is_urgent: bool, is_final: bool) -> None:
        state = self._state
        self._record_deployment_scores()
        devices = [
            device
            for device in self._fleet.list_connected_devices()
            if decode_reason(device.unavailable_reason) is not Reason.LOADING_DATA
        ]
        deployment = self._create_round(served.version, self._progress.served_weights, devices, now)
        # A score on a minority of the fleet must not replace the model that a device has from an earlier run.
        has_metric = self._progress.is_served_after_quorum and math.isfinite(served.selection_metric)
        selection_metric = served.selection_metric if has_metric else None
        deployment.snapshot = deployment.snapshot.model_copy(
            update={"is_served": True, "is_final": is_final, "selection_metric": selection_metric}
        )
        if not is_urgent:
            deployment.initial_update_counts = {device.name: device.update_count for device in devices}
        self.distributor.deployment_round = deployment
        self._unrecorded_deployment = deployment, served
        self._deployed_at_s = state.now_s
        self._deployed_traffic_bytes = state.bytes_up + state.bytes_down
        self._deployed_epoch = state.rollback_epoch
        self._offer_snapshots(devices, now)

    def cancel_rounds(self) -> None:
        self._unrecorded_deployment = None
        self._deployed_epoch = self._state.rollback_epoch
        self.distributor.cancel_rounds()

    def _is_partial(self, evaluation: DistributionRound) -> bool:
        """Return whether too few held-out samples were scored, by the reported counts or by the clipped ones."""
        counts = {
            name: device.dataset_stats.held_out
            for name, device in self._fleet.devices.items()
            if device.dataset_stats and not device.has_departed
        }
        late_names = self._fleet.online.keys() - evaluation.requested_names
        for limit in (math.inf, compute_sample_count_limit([count for count in counts.values() if count])):
            scored_count = sum(min(score.samples, limit) for score in evaluation.scores)
            total_count = sum(min(count, limit) for count in counts.values())
            late_count = sum(min(counts.get(name, 0), limit) for name in late_names)
            if 2 * scored_count < total_count or 10 * late_count > scored_count:
                return True
        return self._data_config_sync.is_any_device_loading

    def _aggregate_round_scores(self, evaluation: DistributionRound) -> AggregatedMetrics:
        devices = self._fleet.devices.values()
        held_out_fraction = self._settings.held_out_fraction
        zero_scores = score_devices_without_classes(evaluation.scores, devices, self._settings.data, held_out_fraction)
        return aggregate_scores([*evaluation.scores, *zero_scores], self._class_count)

    def _record_deployment_scores(self) -> None:
        """Add the scores that devices returned for the last deployed version to that version's record."""
        if self._unrecorded_deployment is None:
            return
        deployment, record = self._unrecorded_deployment
        self._unrecorded_deployment = None
        if deployment.scores and self._records_deployment_scores:
            metrics = self._state.held_out_metrics = self._aggregate_round_scores(deployment)
            self._progress.unsaved_evaluations.append(self._topology.add_held_out_metrics(record, metrics))

    def _create_round(self, version: int, weights: Vector, devices: list[Device], now: float) -> DistributionRound:
        blob = tensors.encode_weights(weights)
        evaluation_graph, *backbones = self._get_graphs()
        snapshot = ModelSnapshot(
            run_id=self._state.run_id,
            version=version,
            data_config_id=self._data_config_sync.data_config_tag,
            graph=evaluation_graph.ref,
            backbone=backbones[0].ref if backbones else None,
            weights=blob.ref,
        )
        names = frozenset(device.name for device in devices)
        return DistributionRound(snapshot, blob, now, names, set(names))

    def _offer_snapshots(self, devices: list[Device], now: float) -> None:
        for device in devices:
            self.distributor.offer_snapshot(device, now)
