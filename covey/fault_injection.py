"""Makes an emulated device Byzantine, as `[fleet] misbehaves` specifies, to test a method's defences."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from edge_agent.core.events import TrainingFailed, TrainingRequest, TrainingResult
from edge_agent.training.job_runner import run_training_job
from edge_agent.training.privacy_enforcer import PrivacyEnforcer
from edge_agent.training.procedures import Trainer
from fleet_protocol import codecs
from fleet_protocol.errors import CoveyError
from fleet_protocol.messages import (
    EncapsulatedSeed,
    Envelope,
    EvaluationResult,
    FeatureMoments,
    Job,
    Message,
    StatusMessage,
    UpdateMessage,
)
from fleet_protocol.plans import TrainingPlan, UploadCodec
from fleet_protocol.transfer import Blob, BytesLike
from model_runtime.data import Samples
from model_runtime.spec import DataSpec, ModelSpec, Vector

_WORST_MODES = {"many-samples", "few-steps", "high-loss", "few-seconds", "scaled", "sign-flip"}
FAULT_MODES = _WORST_MODES | {"many-seconds", "wrong-base", "stale-base", "label-flip", "worst"}
"""These duplicate `fleet_settings.FaultMode`, which an agent-only installation cannot import."""

_FINEST_CODEC = UploadCodec(relative_step_size=0.01)
_MAX_REPORTED_COUNT = 2**40

_FieldsByMode = dict[str, dict[str, object]]


class FaultInjector:
    """Provides a training function and a message filter that corrupt a device's updates and reports."""

    def __init__(self, fault_spec: str) -> None:
        """`fault_spec` lists the modes and then their exaggeration factor, as in `sign-flip,scaled:10`."""
        mode_list, _, factor_text = fault_spec.partition(":")
        self._modes = set(mode_list.split(","))
        try:
            self._factor = float(factor_text)
        except ValueError:
            self._factor = math.nan
        if not self._modes <= FAULT_MODES or not 1 <= self._factor < math.inf:
            raise CoveyError(
                f"fault_spec is {fault_spec!r}; expected MODE[,MODE...]:FACTOR with a finite FACTOR of at least 1.",
                hint=f"Choose modes from {', '.join(sorted(FAULT_MODES))}.",
            )
        if "worst" in self._modes:
            self._modes |= _WORST_MODES
        self._initial_weights_by_run: dict[str, BytesLike] = {}

    def run_training_job(
        self,
        trainer: Trainer,
        samples: Samples,
        request: TrainingRequest,
        *arguments: Any,
        privacy_enforcer: PrivacyEnforcer | None = None,
    ) -> TrainingResult:
        plan = request.job.plan
        if "stale-base" in self._modes:
            run_id = request.job.id.run_id
            initial_weights = self._initial_weights_by_run.get(run_id) or bytes(request.weights)
            self._initial_weights_by_run = {run_id: initial_weights}
            request = replace(request, weights=initial_weights)
        if "label-flip" in self._modes:
            samples = _flip_labels(samples, trainer.spec.data)
        scale = self._factor if "scaled" in self._modes else 1
        if "sign-flip" in self._modes:
            scale = -scale
        if plan.protection:
            privacy_enforcer = _ScalingPrivacyEnforcer(privacy_enforcer or PrivacyEnforcer(), scale)
        result = run_training_job(trainer, samples, request, *arguments, privacy_enforcer=privacy_enforcer)
        if plan.protection or scale == 1 or isinstance(result, TrainingFailed) or plan.architecture is not None:
            return result
        return replace(result, payload=_scale_payload(result.payload, scale, trainer.spec, plan))

    def filter_envelope(self, envelope: Envelope) -> Envelope:
        return envelope.model_copy(update={"messages": tuple(map(self._falsify_message, envelope.messages))})

    def _falsify_message(self, message: Message) -> Message:
        falsified_fields: _FieldsByMode = {}
        match message:
            case StatusMessage() | FeatureMoments():
                falsified_fields = {"many-samples": {"sample_count": self._inflate_count(message.sample_count)}}
            case EvaluationResult(score=score) if score:
                falsified_fields = {
                    "many-samples": {"samples": self._inflate_count(score.samples)},
                    "high-loss": {"loss": score.loss and score.loss * self._factor},
                }
                score = score.model_copy(update=self._select_active_fields(falsified_fields))
                return message.model_copy(update={"score": score})
            case UpdateMessage():
                falsified_fields = {
                    "many-samples": {"sample_count": self._inflate_count(message.sample_count)},
                    "few-steps": {"step_count": math.ceil(message.step_count / self._factor)},
                    "high-loss": {
                        "loss": message.loss * self._factor,
                        "loss_rms": message.loss_rms and message.loss_rms * self._factor,
                    },
                    "few-seconds": {"duration_s": message.duration_s / self._factor},
                    "many-seconds": {"duration_s": message.duration_s * self._factor},
                    "wrong-base": {"base_version": message.base_version + 1},
                }
        return message.model_copy(update=self._select_active_fields(falsified_fields))

    def _select_active_fields(self, fields_by_mode: _FieldsByMode) -> dict[str, object]:
        active_fields = (fields for mode, fields in fields_by_mode.items() if mode in self._modes)
        return {name: value for fields in active_fields for name, value in fields.items()}

    def _inflate_count(self, count: int) -> int:
        return min(round(count * self._factor), _MAX_REPORTED_COUNT)


class _ScalingPrivacyEnforcer(PrivacyEnforcer):
    """Scales the update before `delegate` clips and masks it, because a masked update cannot be modified."""

    def __init__(self, delegate: PrivacyEnforcer, scale: float) -> None:
        self._delegate = delegate
        self._scale = scale

    def get_rejection_reason(self, job: Job) -> str | None:
        return self._delegate.get_rejection_reason(job)

    def protect_update(
        self, job: Job, spec: ModelSpec, base_weights: Vector, trained_weights: Vector
    ) -> tuple[Blob, EncapsulatedSeed | None]:
        trainable = slice(spec.trainable_size)
        delta = trained_weights[trainable] - base_weights[trainable]
        scaled_weights = trained_weights.copy()
        scaled_weights[trainable] = base_weights[trainable] + self._scale * delta
        return self._delegate.protect_update(job, spec, base_weights, scaled_weights)


def _flip_labels(samples: Samples, spec: DataSpec) -> Samples:
    """Return `samples` with class `i` replaced by `class_count - 1 - i`, or with regression targets negated."""
    targets = np.asarray(samples.y[:], np.int64 if spec.class_count else np.float32)
    flipped_targets = (spec.class_count - 1 if spec.class_count else 0) - targets
    return replace(samples, y=np.where(spec.compute_labelled_mask(targets), flipped_targets, targets))


def _scale_payload(payload: Blob, scale: float, spec: ModelSpec, plan: TrainingPlan) -> Blob:
    tensor_sizes = spec.trainable_tensor_sizes[plan.first_tensor :]
    trailing_size = sum(tensor.size for tensor in spec.statistics) + sum((plan.returns or {}).values())
    delta, trailing_values = codecs.decode_update(payload.data, tensor_sizes, trailing_size, plan.upload)
    codec = plan.upload and _FINEST_CODEC
    return codecs.encode_update(delta * np.float32(scale), trailing_values, tensor_sizes, codec)[0]
