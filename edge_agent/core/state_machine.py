"""Implements the agent's state machine, which takes an event and a time, and returns actions without any I/O.

    idle --Job--> fetching --payloads verified--> training --TrainingCompleted--> uploading --UpdateAck--> idle

A newer job, or a `NoJob` that closes the current one, ends fetching or training. A new data configuration ends
training. Only an `UpdateAck` ends uploading.
"""

import logging
import math

from edge_agent.core.downloaders import (
    MAX_DATA_CONFIG_BYTES,
    DataConfigDownloader,
    JobDownloader,
    describe_memory_shortage,
    list_job_payloads,
)
from edge_agent.core.events import (
    AgentAction,
    AgentEvent,
    CheckpointRestored,
    DatasetLoaded,
    DiscardJob,
    EndRun,
    EvaluateModel,
    FinishJobEarly,
    HardwarePolled,
    JobCheckpoint,
    LoadDataset,
    PendingUpdate,
    SaveGraph,
    ShutdownRequested,
    TrainingCompleted,
    TrainingFailed,
    TrainingProgress,
    TrainingRequest,
)
from edge_agent.core.snapshot_downloader import SnapshotDownloader
from edge_agent.core.status_reporter import StatusReporter
from fleet_protocol.backoff import compute_backoff_s
from fleet_protocol.errors import ProtocolError
from fleet_protocol.events import Connected, Disconnected, LogMessage
from fleet_protocol.messages import (
    BUSY_HEARTBEAT_INTERVAL_S,
    IDLE_HEARTBEAT_INTERVAL_S,
    ChunkRequest,
    DataConfigNotice,
    DeviceMessage,
    Envelope,
    EvaluationResult,
    Job,
    JobDeclined,
    JobId,
    JobPhase,
    Message,
    ModelSnapshot,
    NoJob,
    RunFinished,
    StatusRequest,
    UpdateAck,
)
from fleet_protocol.transfer import Blob, Chunk, DownloadTracker
from model_runtime.spec import Vector

_FIRST_RETRY_DELAY_S = 2.0
_UPDATE_SAVE_DELAY_S = 1.0
"""The delay before an unacknowledged update is written to disk. Nearly every acknowledgement arrives sooner."""


class AgentCore:
    def __init__(
        self,
        session_id: str,
        sample_count: int,
        cached_graph_digest: str | None = None,
        max_weights: int | None = None,
        snapshot_downloader: SnapshotDownloader | None = None,
        memory_limit_bytes: float = math.inf,
    ) -> None:
        self.phase = JobPhase.IDLE
        self.is_shutting_down = False
        self.is_data_config_confirmed = False
        """Whether a coordinator has received the current dataset status and requested no other configuration."""
        self._session_id = session_id
        self._reporter = StatusReporter(DatasetLoaded(sample_count), max_weights)
        self._job_downloader = JobDownloader(cached_graph_digest)
        self._config_downloader = DataConfigDownloader()
        self._snapshot_downloader = snapshot_downloader or SnapshotDownloader()
        self._memory_limit_bytes = memory_limit_bytes
        self._job: Job | None = None
        self._acknowledged_job_id: JobId | None = None
        self._saved_progress: TrainingProgress | None = None
        self._result: TrainingCompleted | None = None
        self._error_feedback: dict[tuple[str, int], Vector | None] = {}
        """The latest compression residual, keyed by the run and rollback epoch in which it is valid."""
        self._is_connected = False
        self._unavailable_reason: str | None = None
        self._next_report_at = self._save_update_at = math.inf
        self._report_count = 0
        self._actions: list[AgentAction] = []

    @property
    def next_tick_at(self) -> float:
        if not self._is_connected:
            return self._save_update_at
        return min(
            self._next_report_at, self._save_update_at, *(tracker.stall_deadline for tracker in self._download_trackers)
        )

    @property
    def has_active_job(self) -> bool:
        return self.phase in (JobPhase.TRAINING, JobPhase.UPLOADING)

    def handle_event(self, event: AgentEvent, now: float) -> list[AgentAction]:
        match event:
            case Chunk():
                self._on_chunk(event, now)
            case Envelope(session_id=session_id, messages=messages):
                for message in messages:
                    # A message for an earlier session of this agent may be a replay.
                    if session_id == self._session_id or isinstance(message, StatusRequest):
                        self._on_message(message, now)
            case Connected():
                self._is_connected = True
                self._resynchronise(now)
            case Disconnected():
                self._is_connected = False
            case TrainingCompleted() if self._is_training(event.job_id):
                self.phase = JobPhase.UPLOADING
                self._result = event
                self._report_count = 0
                self._save_update_at = (
                    now + _UPDATE_SAVE_DELAY_S if self._is_connected and not self.is_shutting_down else now
                )
                self._send_report(now, with_payload=True)
            case TrainingFailed() if self._is_training(event.job_id):
                self._decline_job(event, now)
            case CheckpointRestored(checkpoint):
                self._restore_checkpoint(checkpoint, now)
            case ShutdownRequested():
                self.is_shutting_down = True
                self._save_update_at = now
                self._actions.append(FinishJobEarly())
            case HardwarePolled():
                reason = event.unavailable_reason
                if reason != self._reporter.hardware_status.unavailable_reason:
                    self._actions.append(LogMessage(f"taking no jobs: {reason}" if reason else "taking jobs again"))
                self._reporter.hardware_status = event
                self._update_availability(now)
            case DatasetLoaded():
                self._on_dataset_loaded(event, now)
            case EvaluationResult():
                self._send_messages(self._snapshot_downloader.record_result(event))
        self._run_timers(now)
        actions = self._actions
        self._actions = []
        return actions

    @property
    def _download_trackers(self) -> list[DownloadTracker]:
        return [self._job_downloader.downloads, self._config_downloader.downloads, self._snapshot_downloader.downloads]

    def _run_timers(self, now: float) -> None:
        if now >= self._save_update_at:
            self._save_update_at = math.inf
            if self._job and self._result:
                self._actions.append(PendingUpdate(self._job, self._result))
        if self._is_connected:
            for tracker in self._download_trackers:
                for request in tracker.build_requests(now):
                    self._send_messages(request)
            if now >= self._next_report_at:
                self._send_report(now)

    def _on_message(self, message: Message, now: float) -> None:
        match message:
            case StatusRequest():
                self._resynchronise(now)
            case DataConfigNotice(data_config_ref=data_config) if self._config_downloader.start_download(
                data_config, self._reporter.dataset_status.data_config_tag, now
            ):
                self.is_data_config_confirmed = False
                # A snapshot must not be saved with another configuration's scaling.
                self._snapshot_downloader.reset_run_state()
                if data_config is None:
                    self._request_dataset_load(None, now)
                elif data_config.size_bytes > MAX_DATA_CONFIG_BYTES:
                    reason = f"the run's data configuration is too large: {data_config.size_bytes:,} bytes"
                    self._on_dataset_loaded(DatasetLoaded(0, data_config.short_digest, unavailable_reason=reason), now)
            case ModelSnapshot() if self._is_data_config_current(message.data_config_id) and not self.is_shutting_down:
                has_held_out = self._reporter.dataset_status.has_held_out_samples
                self._emit_snapshot_action(
                    self._snapshot_downloader.handle_offer(message, has_held_out, self._job_downloader, now)
                )
            case Job() if self._unavailable_reason and self.phase is JobPhase.IDLE:
                self._next_report_at = now
            case Job() if self._should_accept_job(message) and (
                shortage := describe_memory_shortage("the job", list_job_payloads(message), self._memory_limit_bytes)
            ):
                self._decline_job(TrainingFailed(message.id, shortage), now)
            case Job() if self._should_accept_job(message):
                self._start_job(message, now)
            case ChunkRequest() if self._result and message.digest == self._result.payload.ref.digest:
                self._actions += self._result.payload.get_chunks(message.byte_ranges)
                self._next_report_at = now + BUSY_HEARTBEAT_INTERVAL_S
            case UpdateAck() if self._job and self._result and message.job_id == self._job.id:
                self._on_update_ack(message, self._job, self._result, now)
            case NoJob(last_closed_job_id=closed_job_id) if self.phase is not JobPhase.UPLOADING:
                self.is_data_config_confirmed = not self._config_downloader.is_pending
                if self._job is None or not _is_later(self._job.id, closed_job_id):
                    self._become_idle(now)
                    self._next_report_at = now + IDLE_HEARTBEAT_INTERVAL_S
            case RunFinished(run_id=run_id) if self._job is None or self._job.id.run_id == run_id:
                self._become_idle(now)
                self._next_report_at = now + IDLE_HEARTBEAT_INTERVAL_S
                self._snapshot_downloader.reset_run_state()
                self._actions.append(EndRun())

    def _is_data_config_current(self, tag: str | None) -> bool:
        return tag == self._reporter.dataset_status.data_config_tag and not self._config_downloader.is_pending

    def _decline_job(self, failure: TrainingFailed, now: float) -> None:
        detail = failure.detail or failure.reason
        self._actions.append(LogMessage(f"declined job {failure.job_id.number}: {detail}", logging.WARNING))
        self._send_messages(JobDeclined(job_id=failure.job_id, reason=failure.reason))
        self._become_idle(now)

    def _request_dataset_load(self, data_config: Blob | None, now: float) -> None:
        if self.phase is JobPhase.TRAINING:  # The job's samples were loaded with the previous configuration.
            self._become_idle(now)
        self._actions.append(LoadDataset(data_config))

    def _on_dataset_loaded(self, status: DatasetLoaded, now: float) -> None:
        has_new_config = status.data_config_tag != self._reporter.dataset_status.data_config_tag
        self._reporter.dataset_status = status
        self.is_data_config_confirmed = False
        self._config_downloader.mark_applied(status.data_config_tag)
        if has_new_config:
            self._reporter.reset_reported_state()  # The coordinator ignored reports under the previous configuration.
        self._update_availability(now)
        if self.phase is JobPhase.IDLE or has_new_config:
            self._schedule_first_report(now)

    def _emit_snapshot_action(
        self, action: EvaluateModel | EvaluationResult | ChunkRequest | LogMessage | None
    ) -> None:
        if isinstance(action, EvaluationResult | ChunkRequest):
            self._send_messages(action)
        elif action:
            self._actions.append(action)

    def _update_availability(self, now: float) -> None:
        if (reason := self._reporter.unavailable_reason) == self._unavailable_reason:
            return
        self._unavailable_reason = reason
        if reason and self.phase is JobPhase.TRAINING:
            self._actions.append(FinishJobEarly(reason))
        elif self.phase is JobPhase.IDLE or (self.phase is JobPhase.FETCHING and not self._saved_progress):
            self._become_idle(now)
            self._next_report_at = now

    def _should_accept_job(self, job: Job) -> bool:
        if self.phase is JobPhase.UPLOADING or self.is_shutting_down:
            return False
        if self._job and self._job.id == job.id:
            # A restarted coordinator may offer the same weights with a different patch.
            return self.phase is JobPhase.FETCHING and self._job.patch != job.patch and not self._saved_progress
        latest_job_id = self._job.id if self._job else self._acknowledged_job_id
        return latest_job_id is None or job.id.run_id != latest_job_id.run_id or _is_later(job.id, latest_job_id)

    def _is_training(self, job_id: JobId) -> bool:
        return self.phase is JobPhase.TRAINING and self._job is not None and self._job.id == job_id

    def _restore_checkpoint(self, checkpoint: JobCheckpoint, now: float) -> None:
        if isinstance(checkpoint, PendingUpdate):
            self.phase = JobPhase.UPLOADING
            self._job = checkpoint.job
            self._result = checkpoint.result
            self._actions.append(
                LogMessage(f"job {checkpoint.job.id.number}'s update was never acknowledged; sending it again")
            )
            return
        if checkpoint.job.graph.digest != self._job_downloader.cached_graph_digest:
            self._actions.append(
                LogMessage("the graph is corrupt; fetching it again, with no work lost", logging.WARNING)
            )
        self._actions.append(
            LogMessage(f"resuming job {checkpoint.job.id.number} at step {checkpoint.completed_step_count}")
        )
        self._job_downloader.weights = Blob(checkpoint.job.weights, checkpoint.weights)
        self._error_feedback = {(checkpoint.job.id.run_id, checkpoint.job.rollback_epoch): checkpoint.error_feedback}
        self._start_job(checkpoint.job, now, checkpoint)

    def _start_job(self, job: Job, now: float, checkpoint: TrainingRequest | None = None) -> None:
        self._end_job(now)
        self.phase = JobPhase.FETCHING
        self._job = job
        self._saved_progress = checkpoint.progress if checkpoint else None
        self._job_downloader.start_downloads(job, now, checkpoint.attachments if checkpoint else None)
        self._train_if_ready(job)

    def _on_chunk(self, chunk: Chunk, now: float) -> None:
        job = self._job if self.phase is JobPhase.FETCHING else None
        try:
            if data_config := self._config_downloader.downloads.receive_chunk(chunk, now):
                self._request_dataset_load(data_config, now)
            self._emit_snapshot_action(self._snapshot_downloader.handle_chunk(chunk, now))
            if job and (graph := self._job_downloader.handle_chunk(job, chunk, now)):
                self._actions.append(SaveGraph(graph))
        except ProtocolError as error:
            self._actions.append(LogMessage(str(error), logging.WARNING))
        if job:
            self._train_if_ready(job)

    def _train_if_ready(self, job: Job) -> None:
        if self._job_downloader.weights and not self._job_downloader.downloads and not self.is_shutting_down:
            error_feedback = self._error_feedback.get((job.id.run_id, job.rollback_epoch))
            self.phase = JobPhase.TRAINING
            self._actions.append(
                TrainingRequest(
                    job,
                    self._job_downloader.weights.data,
                    error_feedback,
                    self._saved_progress,
                    self._job_downloader.attachments,
                )
            )
            if self._unavailable_reason:
                self._actions.append(FinishJobEarly(self._unavailable_reason))

    def _on_update_ack(self, ack: UpdateAck, job: Job, result: TrainingCompleted, now: float) -> None:
        if ack.rejection_reason:
            self._actions.append(
                LogMessage(f"job {job.id.number} was refused: {ack.rejection_reason}", logging.WARNING)
            )
        else:
            self._error_feedback = {(job.id.run_id, job.rollback_epoch): result.error_feedback}
            early_stop_note = f" (cut short: {result.early_stop_reason})" if result.early_stop_reason else ""
            loss_note = "" if job.plan.protection else f", loss {result.loss:.4f}"
            self._actions.append(
                LogMessage(f"job {job.id.number} accepted: {result.step_count} steps{loss_note}{early_stop_note}")
            )
        self._acknowledged_job_id = ack.job_id
        self._become_idle(now)

    def _become_idle(self, now: float) -> None:
        self._end_job(now)
        self._job_downloader.downloads.clear()

    def _end_job(self, now: float) -> None:
        if self.has_active_job or self._saved_progress:
            self._actions.append(DiscardJob())
        self._saved_progress = None
        self.phase = JobPhase.IDLE
        self._job = None
        self._result = None
        self._save_update_at = math.inf
        # If the next job finishes within this delay, its update makes a status message unnecessary.
        self._schedule_first_report(now + _FIRST_RETRY_DELAY_S)

    def _resynchronise(self, now: float) -> None:
        self._schedule_first_report(now)
        self._reporter.reset_reported_state()
        for tracker in self._download_trackers:
            tracker.handle_reconnect(now)

    def _send_report(self, now: float, *, with_payload: bool = False) -> None:
        """Send the pending update or the status, which is both the heartbeat and the retry of any lost message."""
        job = self._job
        result = self._result
        if job and result:
            has_weights = bool(self._job_downloader.weights)
            self._send_messages(
                self._reporter.build_update_message(job, result, now, with_payload, has_base_weights=has_weights)
            )
            if with_payload:
                self._actions += result.payload.get_chunks()
        else:
            self._send_messages(
                *self._reporter.build_status_messages(self.phase, job.id if job else self._acknowledged_job_id, now)
            )
        heartbeat_interval_s = BUSY_HEARTBEAT_INTERVAL_S if job else IDLE_HEARTBEAT_INTERVAL_S
        self._next_report_at = now + compute_backoff_s(self._report_count, _FIRST_RETRY_DELAY_S, heartbeat_interval_s)
        self._report_count += 1

    def _schedule_first_report(self, report_at: float) -> None:
        self._next_report_at = report_at
        self._report_count = 0

    def _send_messages(self, *messages: DeviceMessage) -> None:
        self._actions.append(Envelope(session_id=self._session_id, messages=messages))


def _is_later(job_id: JobId, other_id: JobId) -> bool:
    return job_id.run_id == other_id.run_id and job_id.number > other_id.number
