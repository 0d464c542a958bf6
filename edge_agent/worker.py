"""Loads data, trains and evaluates on a worker thread, so that the agent always responds to the coordinator."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from edge_agent.config.options import AgentOptions
from edge_agent.core.events import (
    EvaluateModel,
    TrainingFailed,
    TrainingProgress,
    TrainingRequest,
    TrainingResult,
    WorkerResult,
)
from edge_agent.data.dataset_watcher import DatasetWatcher
from edge_agent.storage.served_model_store import ServedModelStore
from edge_agent.storage.state_store import AgentStateStore
from edge_agent.system.hardware_sensors import HardwareSensors
from edge_agent.system.memory import MemoryLimit, get_memory_limit_bytes
from edge_agent.training.backends import load_trainer
from edge_agent.training.job_runner import StepCallback, TrainingFunction
from edge_agent.training.procedures import Trainer, estimate_step_cost
from fleet_protocol import codecs, tensors
from fleet_protocol.errors import CoveyError
from fleet_protocol.transfer import BytesLike
from fleet_protocol.wire_types import BlobRef
from model_runtime.data import DataError, Samples
from model_runtime.errors import ModelError
from model_runtime.readers.files import DataChangedError

if TYPE_CHECKING:
    from edge_agent.evaluation.evaluator import SnapshotEvaluator
    from edge_agent.training.privacy_enforcer import PrivacyEnforcer

CHECKPOINT_INTERVAL_S = 2.0


class _CheckpointingCallback(StepCallback):
    """Times a job, saves checkpoints, and stops the job on request or when the hardware requires it."""

    def __init__(
        self,
        request: TrainingRequest,
        state_store: AgentStateStore,
        get_stop_reason: Callable[[], str | None],
        step_s: float,
    ) -> None:
        super().__init__(step_s)
        self.stop_event = threading.Event()
        self.stop_reason = ""
        self.is_cancelled = False
        self._request = request
        self._state_store = state_store
        self._get_stop_reason = get_stop_reason
        self.start_timer()

    def start_timer(self) -> None:
        self._started_at = time.monotonic()
        self._next_checkpoint_at = self._started_at + CHECKPOINT_INTERVAL_S

    def get_elapsed_s(self, step_count: int) -> float:
        return time.monotonic() - self._started_at

    def on_step_end(self, step_count: int, get_progress: Callable[[], TrainingProgress]) -> str | None:
        if self.step_s:
            # An emulated board sleeps until the time at which the step should end.
            self.stop_event.wait(step_count * self.step_s - self.get_elapsed_s(step_count))
        if self.stop_event.is_set():
            return self.stop_reason
        if time.monotonic() < self._next_checkpoint_at:
            return None
        self._state_store.save_job_checkpoint(replace(self._request, progress=get_progress()))
        self._next_checkpoint_at = time.monotonic() + CHECKPOINT_INTERVAL_S
        return self._get_stop_reason()


class TrainingWorker:
    def __init__(
        self,
        dataset_watcher: DatasetWatcher,
        state_store: AgentStateStore,
        served_model_store: ServedModelStore,
        sensors: HardwareSensors,
        on_result: Callable[[WorkerResult | BaseException], None],
        options: AgentOptions,
        training_function: TrainingFunction,
    ) -> None:
        self.fatal_error: CoveyError | None = None
        """An error that a retry cannot fix: the model cannot be loaded, or the data does not fit it."""
        self._dataset_watcher = dataset_watcher
        self._state_store = state_store
        self._sensors = sensors
        self._on_result = on_result
        self._training_function = training_function
        self._client_state = state_store.load_client_state()
        self._served_model_store = served_model_store
        self._dataset_status = dataset_watcher.dataset.status
        self._reload_future: Future[None] | None = None
        self._validated_samples: Samples | None = None
        self._options = options
        self._memory_limit = MemoryLimit(options.max_memory_mb)
        self._uses_gpu = options.gpu
        self._executor = ThreadPoolExecutor(1, "training")
        self._step_callback: _CheckpointingCallback | None = None
        self._cached_trainer: tuple[str, Trainer] | None = None

    @property
    def backend_name(self) -> str:
        return self._options.get_backend_name(on_gpu=self._uses_gpu)

    @cached_property
    def _evaluator(self) -> "SnapshotEvaluator":
        from edge_agent.evaluation.evaluator import SnapshotEvaluator

        return SnapshotEvaluator(
            self._dataset_watcher,
            self._state_store,
            self._client_state,
            self._served_model_store,
            self._options,
            self._load_snapshot_trainer,
        )

    def start_job(self, request: TrainingRequest, privacy_enforcer: "PrivacyEnforcer | None") -> None:
        self.cancel_job()
        step_s = self._options.step_seconds and self._options.step_seconds * estimate_step_cost(request.job.plan)
        self._step_callback = _CheckpointingCallback(request, self._state_store, self._get_stop_reason, step_s)
        self._submit_task(partial(self._run_job, request, self._step_callback, privacy_enforcer))

    def apply_data_config(self, data_config_bytes: bytes) -> None:
        def apply_and_reload() -> None:
            self._state_store.save_data_config(data_config_bytes)
            self._dataset_watcher.set_data_config(data_config_bytes)
            self._reload_dataset()

        self._submit_task(apply_and_reload)

    def schedule_dataset_reload(self) -> None:
        if self._reload_future is None or self._reload_future.done():
            self._reload_future = self._submit_task(self._reload_dataset)

    def evaluate_snapshot(self, request: EvaluateModel) -> None:
        self._submit_task(lambda: self._on_result(self._evaluator.evaluate_snapshot(request)))

    def finish_job_early(self, reason: str) -> None:
        """Stop the job after its current step, and deliver the result of the completed steps."""
        if self._step_callback:
            self._step_callback.stop_reason = reason
            self._step_callback.stop_event.set()

    def cancel_job(self) -> None:
        if self._step_callback:
            self._step_callback.is_cancelled = True
            self.finish_job_early("its job was cancelled")

    def close(self) -> None:
        self.cancel_job()
        self._executor.shutdown()
        self._client_state.flush()
        self._dataset_watcher.history.flush()

    def _submit_task(self, task: Callable[[], object]) -> Future[None]:
        def run_task() -> None:
            try:
                task()
            except BaseException as error:
                # Otherwise the `Future` would store the error, and the agent would wait forever for a result.
                self._on_result(error)

        return self._executor.submit(run_task)

    def _get_stop_reason(self) -> str | None:
        return self._sensors.get_stop_reason() or self._memory_limit.get_stop_reason()

    def _reload_dataset(self) -> Samples | None:
        """Reload the dataset if that is due, report any change of status, and return the training samples."""
        dataset = self._dataset_watcher.reload_if_due()
        if dataset.status != self._dataset_status:
            self._dataset_status = dataset.status
            self._on_result(dataset.status)
        return dataset.split.training if dataset.split else None

    def _get_training_samples(self) -> Samples:
        if (samples := self._reload_dataset()) is None:
            raise CoveyError(self._dataset_status.unavailable_reason or "the dataset has no training samples")
        return samples

    def _run_job(
        self,
        request: TrainingRequest,
        step_callback: _CheckpointingCallback,
        privacy_enforcer: "PrivacyEnforcer | None",
    ) -> None:
        result: TrainingResult
        try:
            self._dataset_watcher.begin_run(request.job.id.run_id)
            samples = self._get_training_samples()
            # A resumed job always runs one step, so that its saved progress is uploaded and not discarded.
            if request.progress is None and (stop_reason := self._get_stop_reason()):
                raise CoveyError(stop_reason)
            trainer = self._get_trainer(request.job.graph, self._state_store.load_graph, request.weights, samples)
            if self._dataset_watcher.set_graph_spec(trainer.spec.data):
                samples = self._get_training_samples()
                samples.validate(trainer.spec.data)
            step_callback.start_timer()
            # CUDA maps far more memory than it uses, so on a GPU the limit is enforced only by polling.
            with contextlib.nullcontext() if self._uses_gpu else self._memory_limit.enforce_limit():
                result = self._training_function(
                    trainer,
                    samples,
                    request,
                    step_callback,
                    self._client_state,
                    self._options.share,
                    self._dataset_status.era,
                    self._options.min_samples,
                    privacy_enforcer=privacy_enforcer,
                )
        except DataChangedError as error:
            self._dataset_watcher.next_reload_at = 0.0
            result = TrainingFailed(request.job.id, error.summary, str(error))
        except DataError as error:
            result = TrainingFailed(request.job.id, "its data does not fit the model; its log says how", str(error))
        except ModelError as error:
            reason = f"its model file {(self._options.torch_model or Path()).name} is refused; its log says why"
            result = TrainingFailed(request.job.id, reason, str(error))
        except CoveyError as error:
            result = TrainingFailed(request.job.id, str(error))
        except MemoryError:
            result = TrainingFailed(request.job.id, self._memory_limit.describe_shortage())
        except Exception as error:
            # A failed job must not stop the agent.
            result = TrainingFailed(request.job.id, f"training raised {type(error).__name__}; see its log", repr(error))
        if not step_callback.is_cancelled:
            self._on_result(result)

    def _load_snapshot_trainer(
        self, graph_ref: BlobRef, load_payload: Callable[[], bytes], weights: BytesLike
    ) -> Trainer:
        split = self._dataset_watcher.dataset.split
        assert split is not None
        return self._get_trainer(graph_ref, load_payload, weights, split.training)

    def _get_trainer(
        self, graph_ref: BlobRef, load_payload: Callable[[], bytes], weights: BytesLike, samples: Samples
    ) -> Trainer:
        """Return the trainer for `graph_ref`, which is cached, after checking that `samples` fit its model."""
        if self._cached_trainer is None or self._cached_trainer[0] != graph_ref.digest:
            self._cached_trainer = self.fatal_error = None
            try:
                graph = codecs.decompress_graph(load_payload(), get_memory_limit_bytes(self._options.max_memory_mb))
                trainer, self._uses_gpu = load_trainer(graph, tensors.view_weights(weights), samples, self._options)
                del graph  # Otherwise the graph would count against the memory limit.
                if stop_reason := self._memory_limit.get_stop_reason():
                    raise CoveyError(stop_reason)
            except CoveyError as error:
                self.fatal_error = None if isinstance(error, DataChangedError) else error
                raise
            self._cached_trainer = (graph_ref.digest, trainer)
            self._validated_samples = samples
        if samples is not self._validated_samples:
            samples.validate(self._cached_trainer[1].spec.data)
            self._validated_samples = samples
        return self._cached_trainer[1]
