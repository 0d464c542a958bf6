"""Profiles one training job in a separate process that loads only what an agent loads."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from pydantic import ConfigDict

import edge_agent.service  # noqa: F401  Its imports are a large part of an agent's memory use.
from edge_agent.config.options import AgentOptions
from edge_agent.core.events import TrainingFailed, TrainingProgress, TrainingRequest
from edge_agent.training.backends import load_trainer
from edge_agent.training.job_runner import StepCallback, run_training_job
from edge_agent.training.procedures import compute_batch_gradient
from fleet_protocol import codecs, tensors
from fleet_protocol.data_model import DataModel
from fleet_protocol.errors import CoveyError
from fleet_protocol.messages import Job
from model_runtime.data_config import DataConfig, TrainValidationSplit
from model_runtime.evaluator import GraphEvaluator
from model_runtime.graph_trainer import GraphTrainer
from model_runtime.readers import read_samples

REQUEST_FILE = "request.json"
RESULT_FILE = "result.json"
GRAPH_FILE = "graph"
WEIGHTS_FILE = "weights"
EVALUATOR_FILE = "evaluator"

_TIME_BUDGET_S = 3.0
_MIN_STEP_COUNT = 5
_PROBE_BATCH_COUNT = 4
_EVALUATION_SAMPLE_COUNT = 64


class JobProfileRequest(DataModel):
    data_path: Path
    code_directory: Path
    data_config: DataConfig
    job: Job
    evaluator_needs_graph: bool


class JobProfile(DataModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    error: str | None = None
    step_count: int = 0
    step_seconds: float = 0.0
    uncached_step_seconds: float | None = None
    loss_before: float = 0.0
    loss_after: float = 0.0
    max_loss: float = 0.0
    peak_memory_mb: float = 0.0


class _StepRecorder(StepCallback):
    """Records the loss and thread CPU time of each step. Other processes affect CPU time less than wall time."""

    def __init__(self) -> None:
        super().__init__()
        self.timestamps = [time.thread_time()]
        self.total_losses = [0.0]

    def on_step_end(self, step_count: int, get_progress: Callable[[], TrainingProgress]) -> str | None:
        self.timestamps.append(time.thread_time())
        self.total_losses.append(get_progress().total_loss)
        is_over_budget = self.timestamps[-1] - self.timestamps[0] > _TIME_BUDGET_S
        return "the time budget is spent" if step_count >= _MIN_STEP_COUNT and is_over_budget else None


def profile_job(work_directory: Path) -> JobProfile:
    request = JobProfileRequest.model_validate_json((work_directory / REQUEST_FILE).read_bytes())
    split = TrainValidationSplit.from_samples(
        read_samples(request.data_path, request.data_config.layout, request.code_directory), request.data_config
    )
    samples = split.training
    weights = (work_directory / WEIGHTS_FILE).read_bytes()
    batch_size = request.job.plan.batch_size
    graph = codecs.decompress_graph((work_directory / GRAPH_FILE).read_bytes())
    trainer, _ = load_trainer(graph, tensors.view_weights(weights), samples, AgentOptions())
    del graph

    def measure_probe_loss() -> tuple[float, float]:
        """Return the mean loss on a fixed set of batches, and the CPU seconds per batch."""
        rng = np.random.default_rng(0)
        start_time = time.thread_time()
        batches = rng.integers(len(samples), size=(_PROBE_BATCH_COUNT, min(batch_size, len(samples))))
        losses = [compute_batch_gradient(trainer, samples, batch, rng) for batch in batches]
        return sum(losses) / len(batches), (time.thread_time() - start_time) / len(batches)

    trainer.weights[:] = tensors.view_weights(weights)
    loss_before, first_probe_s = measure_probe_loss()
    if not np.isfinite(loss_before):
        raise CoveyError(
            f"The loss is {loss_before} before any training.", hint="Scale x in the model, and check its loss."
        )
    recorder = _StepRecorder()
    result = run_training_job(trainer, samples, TrainingRequest(request.job, weights), recorder)
    if isinstance(result, TrainingFailed):
        raise CoveyError(f"A trial job failed: {result.reason}.")
    if split.held_out is not None:
        file_names = [EVALUATOR_FILE, GRAPH_FILE] if request.evaluator_needs_graph else [EVALUATOR_FILE]
        evaluator = GraphEvaluator.from_payloads([(work_directory / name).read_bytes() for name in file_names])
        evaluator.compute_metrics(trainer.weights, split.held_out.select_rows(slice(_EVALUATION_SAMPLE_COUNT)))
    step_s = float(np.median(np.diff(recorder.timestamps)))
    uncached_step_s = None
    loss_after, probe_s = measure_probe_loss()
    if isinstance(trainer, GraphTrainer) and trainer.backbone:
        # The second probe uses only samples whose backbone outputs the first probe cached.
        step_s = probe_s
        uncached_step_s = first_probe_s
    return JobProfile(
        step_count=result.step_count,
        step_seconds=max(1e-6, step_s),
        uncached_step_seconds=uncached_step_s,
        loss_before=loss_before,
        loss_after=loss_after,
        max_loss=np.diff(recorder.total_losses).max(),
        peak_memory_mb=_read_peak_memory_mb(),
    )


def _read_peak_memory_mb() -> float:
    # getrusage would include the peak memory inherited from the parent process.
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM:")) * 1024 / 1e6


def main(work_directory: Path) -> None:
    try:
        profile = profile_job(work_directory)
    except CoveyError as error:
        profile = JobProfile(error=str(error))
    (work_directory / RESULT_FILE).write_text(profile.model_dump_json(), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
