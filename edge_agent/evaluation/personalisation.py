"""Builds the device's personal model from a snapshot, and decides whether to serve it or the global model.

A personal model is specific to the device or its group. `PersonalModelSpec` describes how it is built.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from edge_agent.core.events import EvaluateModel
from edge_agent.data.preparation import score_held_out
from edge_agent.training.client_state import LOCAL_MODEL_KEY
from edge_agent.training.job_runner import replace_trainable_weights
from edge_agent.training.procedures import ProcedureContext, Trainer, load_procedure
from fleet_protocol import tensors
from fleet_protocol.messages import HeldOutScore, PersonalScore
from fleet_protocol.plans import PersonalModelSpec
from model_runtime.data import Samples
from model_runtime.data_config import TrainValidationSplit
from model_runtime.evaluator import GraphEvaluator
from model_runtime.spec import Vector


@dataclass(frozen=True)
class EvaluationFactories:
    """Holds functions that load each object only if the snapshot requires it."""

    load_scorer: Callable[[], GraphEvaluator]
    load_local_scorer: Callable[[], GraphEvaluator]
    load_trainer: Callable[[], Trainer]


@dataclass(frozen=True)
class PersonalisationResult:
    score: HeldOutScore | None = None
    personal_weights: Vector | None = None
    """The weights to serve, or None to serve those of the snapshot."""


def personalise_and_score(
    request: EvaluateModel,
    split: TrainValidationSplit | None,
    client_state: Mapping[str, Vector],
    factories: EvaluationFactories,
    allowed_disclosures: Collection[str],
) -> PersonalisationResult:
    """Score the global and personal models, and select one. Without held-out samples, the personal model is served."""
    snapshot = request.snapshot
    weights = tensors.view_weights(request.weights.data)
    training = split.training if split else None
    held_out = split.held_out if split else None
    personal_spec = snapshot.personal_model_spec
    personal_weights = (
        _compute_personal_weights(personal_spec, request, training, client_state, factories) if personal_spec else None
    )
    if not (request.should_score and held_out):
        return PersonalisationResult(None, personal_weights)
    score = score_held_out(factories.load_scorer(), snapshot.version, weights, held_out, allowed_disclosures)
    if personal_weights is None or personal_spec is None:
        return PersonalisationResult(score)
    scorer = factories.load_local_scorer() if personal_spec.local_model_graphs else factories.load_scorer()
    metrics = scorer.compute_metrics(personal_weights, held_out)
    loss = metrics.loss if math.isfinite(metrics.loss) else None
    if metrics.accuracy is not None and score.accuracy is not None:
        is_served = loss is not None and metrics.accuracy >= score.accuracy
    else:
        is_served = loss is not None and (score.loss is None or loss <= score.loss)
    personal_score = PersonalScore(accuracy=metrics.accuracy, loss=loss, is_served=is_served)
    return PersonalisationResult(
        score.model_copy(update={"personal": personal_score}), personal_weights if is_served else None
    )


def _compute_personal_weights(
    personal_spec: PersonalModelSpec,
    request: EvaluateModel,
    samples: Samples | None,
    client_state: Mapping[str, Vector],
    factories: EvaluationFactories,
) -> Vector | None:
    global_weights = tensors.view_weights(request.weights.data)
    start_weights = client_state.get(LOCAL_MODEL_KEY) if personal_spec.local_model_graphs else global_weights
    if start_weights is not None and personal_spec.start_weights:
        start_blob = request.personalisation_blobs[personal_spec.start_weights.digest]
        start_weights = replace_trainable_weights(tensors.view_weights(start_blob.data), start_weights)
    if start_weights is None or personal_spec.plan is None or samples is None:
        return None if start_weights is global_weights else start_weights
    plan = personal_spec.plan
    procedure = load_procedure(plan)
    trainer = factories.load_trainer()
    attachments = {
        name: tensors.view_weights(request.personalisation_blobs[ref.digest].data)
        for name, ref in (plan.attached or {}).items()
    }
    context = ProcedureContext(start_weights, global_weights, attachments=attachments, client_state=dict(client_state))
    trainer.weights[:] = start_weights
    with np.errstate(all="ignore"):
        deque(procedure.run_steps(trainer, samples, plan, context), maxlen=0)
        procedure.finish_job(trainer, samples, plan, replace(context, completed_step_count=plan.steps))
    return trainer.weights.copy() if np.isfinite(trainer.weights).all() else None
