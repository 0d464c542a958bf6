"""Runs a job's training procedure and encodes the result as an update."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from edge_agent.core.events import TrainingCompleted, TrainingFailed, TrainingProgress, TrainingRequest, TrainingResult
from edge_agent.training.client_state import LOCAL_MODEL_KEY, ClientState
from edge_agent.training.procedures import ProcedureContext, Trainer, TrainingProcedure, count_min_steps, load_procedure
from fleet_protocol import codecs, tensors
from fleet_protocol.disclosures import CLASS_COUNTS, describe_missing_consent
from fleet_protocol.errors import CoveyError
from fleet_protocol.plans import START_WEIGHTS_KEY, TrainingPlan
from fleet_protocol.transfer import Blob
from model_runtime.data import Samples, count_classes
from model_runtime.spec import ModelSpec, Vector

if TYPE_CHECKING:
    from edge_agent.training.privacy_enforcer import PrivacyEnforcer


TrainingFunction = Callable[..., TrainingResult]
"""A function with the parameters of `run_training_job`."""


class StepCallback:
    """Times a job and can end it early. This base class counts `step_s` for each step, and never ends a job."""

    def __init__(self, step_s: float = 0.0) -> None:
        self.step_s = step_s

    def get_elapsed_s(self, step_count: int) -> float:
        """Return the duration of the `step_count` steps that have run since the job was started or resumed."""
        return step_count * self.step_s

    def on_step_end(self, step_count: int, get_progress: Callable[[], TrainingProgress]) -> str | None:
        """Return a reason to stop now, or None. The result of `get_progress` is valid only until the next step."""
        return None


def run_training_job(
    trainer: Trainer,
    samples: Samples,
    request: TrainingRequest,
    step_callback: StepCallback,
    client_state: ClientState | None = None,
    allowed_disclosures: Collection[str] = (),
    era: int = 0,
    min_samples: int = 1,
    *,
    privacy_enforcer: "PrivacyEnforcer | None" = None,
) -> TrainingResult:
    """Train on `request`. An update is always computed from at least `min_samples` samples, regardless of the plan."""
    job = request.job
    plan = job.plan
    client_state = client_state or ClientState()
    if plan.steps < count_min_steps(plan, min_samples):
        plan = plan.model_copy(update={"batch_size": -(-min_samples // plan.steps)})
    try:
        procedure = load_procedure(plan)
    except CoveyError as error:
        return TrainingFailed(job.id, str(error))
    if reason := describe_missing_consent(plan.returns or (), allowed_disclosures):
        return TrainingFailed(job.id, reason)
    if privacy_enforcer and (rejection_reason := privacy_enforcer.get_rejection_reason(job)):
        return TrainingFailed(job.id, rejection_reason)
    context = _create_context(request, client_state.get_job_vectors(job), era, min_samples)
    saved_progress = request.progress if procedure.is_resumable else None
    start = saved_progress or TrainingProgress(0, 0.0, 0.0, context.base_weights)
    # Divergence is reported below as a failure, so NumPy's warnings are redundant.
    with np.errstate(all="ignore"):
        progress, early_stop_reason = _run_procedure(procedure, trainer, samples, plan, context, start, step_callback)
        if early_stop_reason and progress.step_count < count_min_steps(plan, min_samples):
            return TrainingFailed(
                job.id, f"{early_stop_reason} before it had used {min_samples} samples (--min-samples)"
            )
        # With local noise even a diverged job is uploaded, since declining it would leak information about the data.
        if plan.protection and (plan.protection.noise_multiplier or math.isfinite(progress.total_loss)):
            return _create_protected_result(
                privacy_enforcer, request, trainer.spec, context.base_weights, progress, early_stop_reason, era
            )
        trained_slice = trainer.spec.get_trained_slice(plan.first_tensor)
        delta = trainer.weights[trained_slice] - context.base_weights[trained_slice]
        # Statistics are sent as values: adding a stale delta to newer variances could make them negative.
        statistics = trainer.weights[trained_slice.stop :]
        sums = [statistics.sum(), *(vector.sum() for vector in context.returned_vectors.values())]
        if not math.isfinite(progress.total_loss + codecs.compute_rms(delta) + sum(sums)):
            hint = "lower [training] learning_rate, or scale x in the model"
            if plan.protection:
                hint += "; under a budget, the noise may be too much for so few devices"
            return TrainingFailed(job.id, f"training diverged at step {progress.step_count}; {hint}")
    if plan.architecture is not None:
        context.client_state[LOCAL_MODEL_KEY] = trainer.weights.copy()
        delta = delta[:0]
        statistics = statistics[:0]
    if CLASS_COUNTS in (plan.returns or ()):
        context.returned_vectors[CLASS_COUNTS] = count_classes(samples.y, trainer.spec.data).astype(np.float32)
    if missing_names := {*(plan.returns or ())} - context.returned_vectors.keys():
        return TrainingFailed(job.id, f"this agent's procedure {plan.procedure!r} gives no {min(missing_names)}")
    client_state.save_vectors(job, context.client_state)
    payload, error_feedback = _encode_payload(request, trainer.spec, delta, statistics, context.returned_vectors)
    # Four significant digits are enough, and keep every update message short.
    loss_rms = float(f"{progress.loss_norm / math.sqrt(progress.step_count):.4g}")
    loss = progress.total_loss / progress.step_count
    return TrainingCompleted(
        job.id, progress.step_count, progress.elapsed_s, loss, payload, early_stop_reason, error_feedback, loss_rms, era
    )


def _run_procedure(
    procedure: TrainingProcedure,
    trainer: Trainer,
    samples: Samples,
    plan: TrainingPlan,
    context: ProcedureContext,
    start: TrainingProgress,
    step_callback: StepCallback,
) -> tuple[TrainingProgress, str | None]:
    """Run the steps after `start`. Return the final progress and, if the job stopped early, the reason."""
    trainer.weights[:] = start.weights
    step_count = start.step_count
    total_loss = start.total_loss
    loss_norm = start.loss_norm
    reason = None

    def get_progress() -> TrainingProgress:
        elapsed_s = start.elapsed_s + step_callback.get_elapsed_s(step_count - start.step_count)
        return TrainingProgress(step_count, elapsed_s, total_loss, trainer.weights, loss_norm)

    for loss in procedure.run_steps(trainer, samples, plan, replace(context, completed_step_count=start.step_count)):
        step_count += 1
        total_loss += loss
        loss_norm = math.hypot(loss_norm, loss)
        reason = step_callback.on_step_end(step_count - start.step_count, get_progress)
        deadline_s = plan.deadline_s if step_count >= count_min_steps(plan, context.min_samples) else None
        if deadline_s and not has_time_for_next_step(step_count, get_progress().elapsed_s, deadline_s):
            reason = reason or "its deadline came"
        if reason or not math.isfinite(loss):
            break
    if math.isfinite(total_loss):
        procedure.finish_job(trainer, samples, plan, replace(context, completed_step_count=step_count))
    return get_progress(), reason if step_count < plan.steps else None


def _encode_payload(
    request: TrainingRequest, spec: ModelSpec, delta: Vector, statistics: Vector, returned_vectors: Mapping[str, Vector]
) -> tuple[Blob, Vector | None]:
    """Return the update's payload and the compression residual. This overwrites `delta`."""
    plan = request.job.plan
    if plan.returns:
        statistics = tensors.concatenate([statistics, *(returned_vectors[name] for name in plan.returns)])
    if request.error_feedback is not None and request.error_feedback.size == delta.size:
        delta += request.error_feedback
    return codecs.encode_update(delta, statistics, spec.trainable_tensor_sizes[plan.first_tensor :], plan.upload)


def _create_protected_result(
    privacy_enforcer: "PrivacyEnforcer | None",
    request: TrainingRequest,
    spec: ModelSpec,
    base_weights: Vector,
    progress: TrainingProgress,
    early_stop_reason: str | None,
    era: int,
) -> TrainingResult:
    from edge_agent.training.privacy_enforcer import PrivacyEnforcer

    job = request.job
    try:
        payload, seed = (privacy_enforcer or PrivacyEnforcer()).protect_update(
            job, spec, base_weights, progress.weights
        )
    except CoveyError as error:
        return TrainingFailed(job.id, str(error))
    step_count = progress.step_count if early_stop_reason else job.plan.steps
    return TrainingCompleted(
        job.id, step_count, progress.elapsed_s, 0.0, payload, early_stop_reason, era=era, encapsulated_seed=seed
    )


def replace_trainable_weights(trainable_weights: Vector, all_weights: Vector) -> Vector:
    """Return `trainable_weights` followed by the statistics of `all_weights`."""
    return np.concatenate([trainable_weights, all_weights[trainable_weights.size :]])


def _create_context(
    request: TrainingRequest, client_state: dict[str, Vector], era: int, min_samples: int
) -> ProcedureContext:
    attachments = {name: tensors.view_weights(data) for name, data in request.attachments.items()}
    base_weights = global_weights = tensors.view_weights(request.weights)
    local_model = client_state.get(LOCAL_MODEL_KEY)
    if START_WEIGHTS_KEY in attachments:
        base_weights = replace_trainable_weights(attachments[START_WEIGHTS_KEY], global_weights)
    elif (
        request.job.plan.architecture is not None and local_model is not None and local_model.size == base_weights.size
    ):
        base_weights = local_model
    return ProcedureContext(
        base_weights,
        global_weights,
        attachments=attachments,
        client_state=client_state,
        era=era,
        min_samples=min_samples,
    )


def has_time_for_next_step(step_count: int, elapsed_s: float, deadline_s: float) -> bool:
    return elapsed_s * (step_count + 1) / step_count <= deadline_s * (1 + 1e-9)
