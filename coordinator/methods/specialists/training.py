"""Selects the model that each job trains, and applies a round's updates to the global model and the group models."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from coordinator.methods.class_counts import request_class_counts
from coordinator.methods.combiners import MeanDelta, sum_weights
from coordinator.methods.distillation import is_classifier
from coordinator.methods.fine_tuning import FineTuner
from coordinator.methods.recipe import ClientUpdate, Recipe, RunContext, Tailoring
from coordinator.methods.scaffold import ControlVariateMean, compute_drift_correction
from coordinator.methods.specialists.group_assignment import REASSIGNED_JOB_NUMBER_KEY, GroupAssigner
from coordinator.methods.specialists.group_models import (
    GROUP_VERSION_KEY,
    LATEST_WEIGHTS_KEY,
    SERVED_WEIGHTS_KEY,
    WEIGHT_FRACTION_KEY,
    get_active_group_id,
    get_group_notes,
    get_latest_group_weights,
    get_served_group_weights,
    list_group_ids,
    open_group_context,
)
from coordinator.methods.specialists.similarity import ClassDistributionMetric, record_embedding
from coordinator.state.builtin_keys import DEVICE_NOTE_KEYS, GROUP_ID_KEY, RUN_NOTE_KEYS
from coordinator.state.checkpoint import BufferEntry
from coordinator.state.fleet import Device
from fleet_protocol.plans import START_WEIGHTS_KEY, TrainingPlan
from model_runtime.spec import ModelSpec, Vector

_GLOBAL_MODEL_ID = 0
"""The ID of any other model is that of its group, starting from 1."""
_BUFFER_MODEL_IDS_KEY = RUN_NOTE_KEYS.reserve("trained")
_CONSECUTIVE_GROUP_JOBS_KEY = DEVICE_NOTE_KEYS.reserve("group_jobs")


@dataclass(frozen=True)
class GroupTrainingStrategy:
    """Implements a recipe's `local`, `attach`, `admit`, `combine`, `optimise` and `personalise` parts."""

    base_recipe: Recipe
    """The recipe that trains each model."""
    global_combiner: MeanDelta
    group_assigner: GroupAssigner
    global_round_interval: int
    anchor_weight: float
    fine_tune_step_count: int
    requires_classifier: bool

    def configure_plan(self, plan: TrainingPlan, device: Device, run: RunContext) -> TrainingPlan:
        plan = self.base_recipe.local(plan, device, run)
        if self._select_model_id(device, run) == _GLOBAL_MODEL_ID:
            needs_class_counts = isinstance(self.group_assigner.similarity, ClassDistributionMetric)
            return request_class_counts(plan, run) if needs_class_counts else plan
        changes = {"procedure": "anchored", "options": {"anchor": self.anchor_weight}}
        return plan.model_copy(update=changes) if self.anchor_weight else plan

    def build_attachments(self, device: Device, run: RunContext) -> Mapping[str, Vector]:
        notes = device.builtin_notes
        model_id = self._select_model_id(device, run)
        if model_id != _GLOBAL_MODEL_ID:
            notes[_CONSECUTIVE_GROUP_JOBS_KEY] = notes.get(_CONSECUTIVE_GROUP_JOBS_KEY, 0) + 1
            return {START_WEIGHTS_KEY: get_latest_group_weights(model_id, run)}
        notes[_CONSECUTIVE_GROUP_JOBS_KEY] = 0
        if get_active_group_id(device, run) is None:
            notes.pop(GROUP_ID_KEY, None)
        return compute_drift_correction(device, run) if isinstance(self.global_combiner, ControlVariateMean) else {}

    def get_rejection_reason(self, update: ClientUpdate, run: RunContext) -> str | None:
        device = run.fleet.devices[update.device]
        was_reassigned = device.builtin_notes.get(REASSIGNED_JOB_NUMBER_KEY) == device.job_count
        if START_WEIGHTS_KEY in update.attached and (was_reassigned or get_active_group_id(device, run) is None):
            return "the model that it trained is no longer its own"
        return None

    def fold(self, update: ClientUpdate, weight: float, run: RunContext) -> None:
        device = run.fleet.devices[update.device]
        group_id = get_active_group_id(device, run) if START_WEIGHTS_KEY in update.attached else None
        run.builtin_notes.setdefault(_BUFFER_MODEL_IDS_KEY, []).append(group_id or _GLOBAL_MODEL_ID)
        if group_id:
            with open_group_context(group_id, run) as group_run:
                self.base_recipe.combine.fold(update, weight / group_run.builtin_notes[WEIGHT_FRACTION_KEY], group_run)
        else:
            self.global_combiner.fold(update, weight, run)
            record_embedding(self.group_assigner.similarity, update, run)

    def divisor(self, buffer: Sequence[BufferEntry]) -> float:
        return self.base_recipe.combine.divisor(buffer)

    def direction(self, run: RunContext) -> Vector:
        buffer = _filter_buffer(_GLOBAL_MODEL_ID, run)
        if not buffer:
            return np.zeros_like(run.weights)
        return self.global_combiner.direction(run.copy_with_state(buffer=buffer))

    def apply_server_step(self, direction: Vector, run: RunContext) -> Vector:
        """Update every model. In a round that mainly trains other models, a model's few updates bypass its momentum."""
        optimise = self.base_recipe.optimise
        is_global_majority = 2 * sum_weights(_filter_buffer(_GLOBAL_MODEL_ID, run)) >= sum_weights(run.buffer)
        weights = optimise(direction, run) if is_global_majority else _apply_plain_step(direction, run)
        is_group_round = run.version % self.global_round_interval != 0
        self._step_group_models(optimise if is_group_round else _apply_plain_step, run)
        del run.builtin_notes[_BUFFER_MODEL_IDS_KEY]
        self.group_assigner.reassign_if_due(weights, run)
        _update_weight_fractions(run)
        return weights

    def build_personalisation(self, plan: TrainingPlan, device: Device, run: RunContext) -> Tailoring | None:
        group_id = get_active_group_id(device, run)
        start = get_served_group_weights(group_id, run) if group_id else None
        if self.fine_tune_step_count:
            return replace(FineTuner(self.fine_tune_step_count)(plan, device, run), start=start)
        return Tailoring(start=start) if group_id else None

    def conflict(self, recipe: Recipe) -> str | None:
        parts = (recipe.attach, recipe.admit, recipe.optimise, recipe.combine)
        if parts == (self.build_attachments, self.get_rejection_reason, self.apply_server_step, self):
            return None
        return "specialists maintains its group models in combine, attach, admit and optimise; do not replace them"

    def plan_conflict(self, plan: TrainingPlan) -> str | None:
        if isinstance(self.global_combiner, ControlVariateMean):
            return self.global_combiner.plan_conflict(plan)
        return None

    def model_conflict(self, spec: ModelSpec) -> str | None:
        if spec.statistics:
            return (
                "the groups' models would share one set of BatchNorm statistics, which fits none of them; "
                "use GroupNorm or LayerNorm, or freeze those layers"
            )
        if self.requires_classifier and not is_classifier(spec):
            return "class counts, anchor and distil need a classifier with one label for each sample; remove them"
        return None

    def _select_model_id(self, device: Device, run: RunContext) -> int:
        """Return the ID of the model that the device's next job trains.

        Group members train the global model in the same rounds, so that their updates can be compared. A device whose
        jobs span several rounds could miss all of those rounds, or all of the others, so its jobs are counted too.
        """
        group_job_count = device.builtin_notes.get(_CONSECUTIVE_GROUP_JOBS_KEY, 0)
        is_global_round = run.version % self.global_round_interval == 0
        if group_job_count >= self.global_round_interval or (group_job_count and is_global_round):
            return _GLOBAL_MODEL_ID
        return get_active_group_id(device, run) or _GLOBAL_MODEL_ID

    def _step_group_models(self, optimise: Callable[[Vector, RunContext], Vector], run: RunContext) -> None:
        deltas = {}
        new_weights = {}
        for group_id in sorted(set(run.builtin_notes[_BUFFER_MODEL_IDS_KEY]) - {_GLOBAL_MODEL_ID}):
            with open_group_context(group_id, run) as group_run:
                weight_fraction = group_run.builtin_notes[WEIGHT_FRACTION_KEY]
                entries = _filter_buffer(group_id, run)
                group_run.buffer = [replace(entry, weight=entry.weight / weight_fraction) for entry in entries]
                deltas[group_id] = self.base_recipe.combine.direction(group_run)
                new_weights[group_id] = optimise(deltas[group_id], group_run)
        if self.group_assigner.mixing_matrix and deltas:
            new_weights = self.group_assigner.mixing_matrix.mix_group_models(deltas, new_weights, run)
        for group_id, weights in new_weights.items():
            with open_group_context(group_id, run) as group_run:
                arrays = group_run.builtin_arrays
                arrays[LATEST_WEIGHTS_KEY] = weights
                if group_id in deltas:
                    arrays[SERVED_WEIGHTS_KEY] = self.base_recipe.serve(arrays[SERVED_WEIGHTS_KEY], weights, group_run)
                    group_run.builtin_notes[GROUP_VERSION_KEY] += 1


def _apply_plain_step(direction: Vector, run: RunContext) -> Vector:
    return run.weights + direction


def _filter_buffer(model_id: int, run: RunContext) -> list[BufferEntry]:
    pairs = zip(run.buffer, run.builtin_notes[_BUFFER_MODEL_IDS_KEY], strict=True)
    return [entry for entry, entry_model_id in pairs if entry_model_id == model_id]


def _update_weight_fractions(run: RunContext) -> None:
    """Store each group's fraction of a round's weight, which converts an update's weight to a fraction of its group."""
    group_ids = list_group_ids(run)
    if not group_ids:
        return
    raw_weights: dict[int | None, float] = defaultdict(float)
    for device in run.fleet.online.values():
        raw_weights[device.builtin_notes.get(GROUP_ID_KEY)] += math.sqrt(device.sample_count)
    for group_id in group_ids:
        if raw_weights[group_id]:
            get_group_notes(group_id, run)[WEIGHT_FRACTION_KEY] = raw_weights[group_id] / sum(raw_weights.values())
