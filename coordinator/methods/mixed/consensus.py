"""Averages the devices' latest outputs on the public set, and distils that consensus into the global model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from coordinator.methods.adaptive_optimisers import ServerAdam
from coordinator.methods.combiners import WeightNormalizedCombiner
from coordinator.methods.context_helpers import create_numpy_rng, get_server_model, open_array_scope
from coordinator.methods.custom_parts import find_combine_conflict
from coordinator.methods.device_vector_table import DeviceVectorTable
from coordinator.methods.recipe import ClientUpdate, Recipe, RunContext
from coordinator.state.builtin_keys import ARRAY_KEYS, STATISTICS_SUM_KEY
from coordinator.state.fleet import Device
from fleet_protocol.disclosures import PUBLIC_OUTPUTS
from fleet_protocol.plans import TrainingPlan
from model_runtime.data import Array
from model_runtime.distillation_losses import CONSENSUS_KEY, PUBLIC_INPUTS_KEY, compute_kl_gradient
from model_runtime.spec import ModelSpec, Vector
from model_runtime.steering import softmax

_MAX_PUBLIC_SET_BYTES = 64 * 2**20
_STUDENT_OPTIMISER = ServerAdam(learning_rate=0.002, beta1=0.9, beta2=0.99, epsilon=1e-6)
_MAX_LOGIT = 100.0
"""Logits are clipped, because one extreme value would ruin the running sum's precision even after its removal."""

_DEVICE_OUTPUTS = DeviceVectorTable("public-tables", is_sample_weighted=False)
_STUDENT_STATISTICS_KEY = ARRAY_KEYS.reserve("distilled-statistics")
_STUDENT_SCOPE_PREFIX = ARRAY_KEYS.reserve("student/")


@dataclass(frozen=True)
class ConsensusDistillation(WeightNormalizedCombiner):
    """Implements a recipe's `local`, `attach` and `combine` parts."""

    procedure: str
    options: Mapping[str, float]
    should_average_probabilities: bool
    """Whether to average the devices' probabilities instead of their logits."""
    max_row_count: int
    distillation_step_count: int

    needs_public_set: ClassVar[bool] = True
    sends_public_inputs: ClassVar[bool] = True

    def configure_plan(self, plan: TrainingPlan, device: Device, run: RunContext) -> TrainingPlan:
        row_count = self._get_row_count(run)
        options = {"public_batch": run.batch_size, **self.options, "public_rows": row_count}
        returns = {PUBLIC_OUTPUTS: row_count * (run.spec.data.class_count or 0)}
        return plan.model_copy(update={"procedure": self.procedure, "options": options, "returns": returns})

    def build_attachments(self, device: Device, run: RunContext) -> Mapping[str, Vector]:
        consensus = _DEVICE_OUTPUTS.compute_mean_excluding(device.name, run)
        inputs = self._get_inputs(np.arange(self._get_row_count(run)), run).astype(np.float32, copy=False).ravel()
        return {PUBLIC_INPUTS_KEY: inputs} | ({} if consensus is None else {CONSENSUS_KEY: consensus})

    def fold(self, update: ClientUpdate, weight: float, run: RunContext) -> None:
        logits = update.returned[PUBLIC_OUTPUTS].reshape(-1, run.spec.data.class_count or 0)
        outputs = softmax(logits) if self.should_average_probabilities else logits.clip(-_MAX_LOGIT, _MAX_LOGIT)
        _DEVICE_OUTPUTS.store_for_device(update.device, outputs.ravel(), run)

    def direction(self, run: RunContext) -> Vector:
        """Return the change to the global model from `distillation_step_count` steps towards the consensus."""
        if (mean_outputs := _DEVICE_OUTPUTS.compute_mean_excluding(None, run)) is None:
            return np.zeros_like(run.weights)
        consensus = mean_outputs.reshape(-1, run.spec.data.class_count or 0)
        probabilities = consensus if self.should_average_probabilities else softmax(consensus)
        rng = create_numpy_rng(run)
        server_model = get_server_model(run)
        trainer = server_model.trainer
        trainable_size = run.weights.size
        initial_statistics = server_model.model.initial_weights[trainable_size:]
        trainer.weights[:trainable_size] = run.weights
        trainer.weights[trainable_size:] = run.builtin_arrays.get(_STUDENT_STATISTICS_KEY, initial_statistics)
        with open_array_scope(_STUDENT_SCOPE_PREFIX, run) as arrays:
            student_run = replace(run, weights=trainer.weights[:trainable_size], builtin_arrays=arrays)
            for _ in range(self.distillation_step_count):
                rows = rng.integers(len(consensus), size=run.batch_size)
                # The most probable class is also a label, because only a step with labels updates the statistics.
                labels = consensus[rows].argmax(1).reshape(-1, *run.spec.data.target_shape)
                compute_logit_gradient = partial(compute_kl_gradient, probabilities[rows])
                trainer.compute_injected_gradient(self._get_inputs(rows, run), labels, compute_logit_gradient, rng)
                student_run.weights[:] = _STUDENT_OPTIMISER(-trainer.gradient, student_run)
        if run.spec.statistics:
            statistics = trainer.weights[trainable_size:].copy()
            run.builtin_arrays[_STUDENT_STATISTICS_KEY] = statistics
            # The aggregator then merges these statistics as if every buffered update had reported them.
            run.builtin_arrays[STATISTICS_SUM_KEY] = self.divisor(run.buffer) * statistics
        return student_run.weights - run.weights

    def conflict(self, recipe: Recipe) -> str | None:
        dependency = "outputs on the public set, which its own local and attach obtain"
        return find_combine_conflict(recipe, self, ["local", "attach"], dependency)

    def model_conflict(self, spec: ModelSpec) -> str | None:
        row_limit = _MAX_PUBLIC_SET_BYTES // (4 * math.prod(spec.data.input_shape))
        if self.max_row_count <= row_limit:
            return None
        return f"every device holds the public set in memory, in 64 MiB at most; lower public_samples to {row_limit}"

    def _get_row_count(self, run: RunContext) -> int:
        return min(self.max_row_count, len(get_server_model(run).public_samples))

    def _get_inputs(self, rows: Array, run: RunContext) -> Array:
        """Return the inputs of `rows`, which are spaced evenly over the public set because it may be sorted."""
        public_samples = get_server_model(run).public_samples
        return public_samples.get_batch(rows * len(public_samples) // self._get_row_count(run), run.spec.data)[0]
