"""Builds the agent's status and update messages, which also carry any changed hardware and dataset statistics."""

import math

from edge_agent.core.events import DatasetLoaded, HardwarePolled, TrainingCompleted
from fleet_protocol.messages import (
    IDLE_HEARTBEAT_INTERVAL_S,
    DatasetStats,
    FeatureMoments,
    HardwareInfo,
    Job,
    JobId,
    JobPhase,
    StatusMessage,
    UpdateMessage,
)

_REPEAT_INTERVAL_S = 1.9 * IDLE_HEARTBEAT_INTERVAL_S
"""An idle agent repeats unchanged hardware information at every second heartbeat, which also replaces a lost report."""


class StatusReporter:
    def __init__(self, dataset_status: DatasetLoaded, max_weights: int | None) -> None:
        self.hardware_status = HardwarePolled()
        self.dataset_status = dataset_status
        self._max_weights = max_weights
        self._reported_hardware: HardwareInfo | None = None
        self._reported_stats: DatasetStats | None = None
        self._next_repeat_at = -math.inf

    @property
    def unavailable_reason(self) -> str | None:
        return self.dataset_status.unavailable_reason or self.hardware_status.unavailable_reason

    def reset_reported_state(self) -> None:
        self._reported_hardware = self._reported_stats = None

    def build_status_messages(
        self, phase: JobPhase, job_id: JobId | None, now: float
    ) -> list[StatusMessage | FeatureMoments]:
        hardware_info, dataset_stats = self._collect_unreported(now)
        dataset_status = self.dataset_status
        status = StatusMessage(
            sample_count=dataset_status.sample_count,
            data_config_id=dataset_status.data_config_tag,
            fits_scaling=dataset_status.fits_scaling,
            dataset_stats=dataset_stats,
            max_weight_count=self._max_weights,
            phase=phase,
            job_id=job_id,
            hardware_info=hardware_info,
            unavailable_reason=self.unavailable_reason if phase is JobPhase.IDLE else None,
        )
        return [status, dataset_status.feature_moments] if dataset_status.feature_moments else [status]

    def build_update_message(
        self, job: Job, result: TrainingCompleted, now: float, payload_follows: bool, *, has_base_weights: bool
    ) -> UpdateMessage:
        hardware_info, dataset_stats = self._collect_unreported(now)
        return UpdateMessage(
            job_id=job.id,
            base_version=job.version,
            base_digest=job.weights.digest,
            is_base_evicted=None if has_base_weights else True,
            step_count=result.step_count,
            duration_s=round(result.duration_s, 4),
            early_stop_reason=result.early_stop_reason,
            sample_count=max(1, self.dataset_status.sample_count),  # The data may have been deleted since training.
            data_config_id=self.dataset_status.data_config_tag,
            fits_scaling=self.dataset_status.fits_scaling,
            dataset_stats=dataset_stats,
            era=(self.dataset_status.era if result.era is None else result.era) or None,
            max_weight_count=self._max_weights,
            loss=result.loss,
            loss_rms=result.loss_rms,
            payload=result.payload.ref,
            encapsulated_seed=result.encapsulated_seed,
            is_payload_pushed=payload_follows,
            hardware_info=hardware_info,
            unavailable_reason=self.unavailable_reason,
        )

    def _collect_unreported(self, now: float) -> tuple[HardwareInfo | None, DatasetStats | None]:
        """Return the hardware information and dataset statistics, or None for each that need not be sent now."""
        hardware_info = self.hardware_status.hardware_info
        dataset_stats = self.dataset_status.dataset_stats
        is_due = now >= self._next_repeat_at
        if hardware_info and (is_due or not hardware_info.is_approximately_equal(self._reported_hardware)):
            self._reported_hardware = hardware_info
            self._next_repeat_at = now + _REPEAT_INTERVAL_S
        else:
            hardware_info = None
        if dataset_stats == self._reported_stats and not (hardware_info and dataset_stats != DatasetStats()):
            return hardware_info, None
        self._reported_stats = dataset_stats
        return hardware_info, dataset_stats
