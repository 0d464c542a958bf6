"""Adam-NSCL for a fleet: after data is replaced, the model moves only in the approximate null space of its inputs.

A device maintains the covariance of each layer's inputs, and uploads it once, after its data has changed. From then on
the device is *constrained*: its updates are projected. A device that joins later is also constrained; no other is.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated, TypedDict

import numpy as np
from pydantic import Field, PositiveInt

from coordinator.methods.combiners import accumulate_weighted_sum
from coordinator.methods.context_helpers import get_server_model
from coordinator.methods.default import DefaultPreset
from coordinator.methods.preset import DecayFactor
from coordinator.methods.recipe import PERSISTENT_KEY_PREFIX, ClientUpdate, Combiner, Recipe, RunContext
from coordinator.methods.server_model import ServerModel
from coordinator.state.builtin_keys import ARRAY_KEYS, DELTA_SUM_KEY, DEVICE_NOTE_KEYS, RUN_NOTE_KEYS
from coordinator.state.checkpoint import BufferEntry
from coordinator.state.fleet import Device
from fleet_protocol.disclosures import LAYER_INPUTS
from fleet_protocol.plans import TrainingPlan
from model_runtime import subspaces
from model_runtime.spec import ModelSpec, Vector
from model_runtime.steering import LayerSpec
from model_runtime.subspaces import BASES_KEY

_COVARIANCE_SAMPLE_COUNT = 256
_COVARIANCE_INTERVAL_JOBS = 16
_MAX_COVARIANCE_MIB = 32
_MIN_NEW_SAMPLE_FRACTION = 0.2
_MAX_BASES_AGE_VERSIONS = 10
"""Every constrained device must download new bases, so they are recomputed only when the pooled sample count has grown
by `_MIN_NEW_SAMPLE_FRACTION`, or after this many versions."""
_NEW_DEVICE_UPDATE_COUNT = 8
"""A device with fewer updates when the first covariance arrives may have started on the new data."""

_COVARIANCE_SUM_KEY = ARRAY_KEYS.reserve(f"{PERSISTENT_KEY_PREFIX}covariances")
_PACKED_BASES_KEY = ARRAY_KEYS.reserve(f"{PERSISTENT_KEY_PREFIX}bases")
_CONSTRAINED_SUM_KEY = ARRAY_KEYS.reserve("bound-sum")
_POOL_STATE_KEY = RUN_NOTE_KEYS.reserve(f"{PERSISTENT_KEY_PREFIX}covariances")
_DEVICE_STATE_KEY = DEVICE_NOTE_KEYS.reserve("null-space")


class _NullSpaceDeviceState(TypedDict):
    era: int
    """The value of `Device.era`, the count of data replacements, for the data whose covariance the device maintains."""
    updates: int
    """The number of updates in that era."""
    is_bound: bool
    """Whether the device is constrained."""


class _CovariancePoolState(TypedDict):
    """The sample counts of the pooled covariances, now and at `bases_version`, when the bases were last computed."""

    samples: int
    samples_in_bases: int
    bases_version: int


@dataclass(frozen=True)
class NullSpaceProjection:
    """Implements a recipe's `local`, `attach`, `admit` and `combine` parts."""

    options: NullSpacePreset
    base_local: Callable[[TrainingPlan, Device, RunContext], TrainingPlan]
    base_combiner: Combiner

    def configure_plan(self, plan: TrainingPlan, device: Device, run: RunContext) -> TrainingPlan:
        plan = self.base_local(plan, device, run)
        state = _get_device_state(device, run)
        has_data_changed = device.era != state["era"]
        # The covariance is updated often at first, because the data may be replaced soon and the model changes quickly.
        is_due = state["updates"].bit_count() <= 1 or state["updates"] % _COVARIANCE_INTERVAL_JOBS == 0
        sample_count = min(_COVARIANCE_SAMPLE_COUNT, device.sample_count) if is_due and not has_data_changed else 0
        is_projected = bool(self.build_attachments(device, run))
        options = {
            "era": state["era"],
            "survey": sample_count,
            "max_width": self.options.max_width,
            "project_every": self.options.project_every,
            "cost": round(self._estimate_step_cost(plan, sample_count, is_projected, run), 3),
        }
        returns = None
        if has_data_changed:
            returns = {LAYER_INPUTS: sum(map(subspaces.get_lower_triangle_size, self._list_layers(run)))}
        return plan.model_copy(update={"procedure": "null-space", "options": options, "returns": returns})

    def build_attachments(self, device: Device, run: RunContext) -> Mapping[str, Vector]:
        state = _get_device_state(device, run)
        is_constrained = state["is_bound"] or device.era != state["era"]
        packed_bases = run.builtin_arrays.get(_PACKED_BASES_KEY)
        return {BASES_KEY: packed_bases} if is_constrained and packed_bases is not None else {}

    def get_rejection_reason(self, update: ClientUpdate, run: RunContext) -> str | None:
        if LAYER_INPUTS not in update.returned:
            return None
        for covariance in subspaces.unpack_covariances(update.returned[LAYER_INPUTS], self._list_layers(run)):
            if np.trace(covariance) > 1.01 or np.linalg.norm(covariance) > 1.01 * np.trace(covariance):
                return "what it sent is not a covariance with a trace of 1"
        return None

    def fold(self, update: ClientUpdate, weight: float, run: RunContext) -> None:
        state = _get_device_state(run.fleet.devices[update.device], run)
        state["updates"] += 1
        if (packed_covariances := update.returned.get(LAYER_INPUTS)) is not None:
            state.update({"era": update.era, "updates": 0, "is_bound": True})
            if packed_covariances.any():
                accumulate_weighted_sum(run, _COVARIANCE_SUM_KEY, update.samples, packed_covariances)
                _get_pool_state(run)["samples"] += update.samples
        if state["is_bound"]:
            accumulate_weighted_sum(run, _CONSTRAINED_SUM_KEY, weight, update.delta)
        self.base_combiner.fold(update, weight, run)

    def divisor(self, buffer: Sequence[BufferEntry]) -> float:
        return self.base_combiner.divisor(buffer)

    def direction(self, run: RunContext) -> Vector:
        """Project the constrained devices' deltas again, because some were trained with older bases or with none."""
        self._update_bases_if_due(run)
        constrained_sum = run.builtin_arrays.pop(_CONSTRAINED_SUM_KEY, None)
        if constrained_sum is not None and _PACKED_BASES_KEY in run.builtin_arrays:
            bases = subspaces.unpack_bases(run.builtin_arrays[_PACKED_BASES_KEY], self._list_layers(run))
            projected_sum = subspaces.project_to_null_space(constrained_sum, bases, run.spec)
            accumulate_weighted_sum(run, DELTA_SUM_KEY, -1.0, constrained_sum - projected_sum)
        return self.base_combiner.direction(run)

    def model_conflict(self, spec: ModelSpec) -> str | None:
        """Check the tensors that resemble layer weights, because the exact layers are not known yet."""
        max_width = self.options.max_width
        matrices = [tensor for tensor in spec.trainable if len(tensor.shape) > 1 and tensor.name.endswith("weight")]
        all_widths = [tensor.size // tensor.shape[0] for tensor in matrices]
        widths = [width for width in all_widths if width <= max_width]
        if not widths:
            return (
                f"null-space protects linear and convolution layers of up to {max_width} inputs, and this model trains "
                'none; raise [method] max_width, or choose "dual-distill"'
            )
        covariance_mib = sum(2 * width**2 for width in widths) / 2**20
        if covariance_mib > _MAX_COVARIANCE_MIB:
            return (
                f"each device would store {covariance_mib:.0f} MiB of covariances, and null-space allows "
                f"{_MAX_COVARIANCE_MIB}; lower [method] max_width, or train fewer layers with [model] freeze"
            )
        return None

    def _update_bases_if_due(self, run: RunContext) -> None:
        pool = _get_pool_state(run)
        new_sample_count = pool["samples"] - pool["samples_in_bases"]
        has_grown = new_sample_count >= _MIN_NEW_SAMPLE_FRACTION * pool["samples_in_bases"]
        has_expired = run.version - pool["bases_version"] >= _MAX_BASES_AGE_VERSIONS
        if new_sample_count and (has_grown or has_expired):
            covariances = subspaces.unpack_covariances(run.builtin_arrays[_COVARIANCE_SUM_KEY], self._list_layers(run))
            run.builtin_arrays[_PACKED_BASES_KEY] = subspaces.pack_bases(
                subspaces.compute_null_space(covariance, self.options.free_share, self.options.ratio)
                for covariance in covariances
            )
            pool.update({"samples_in_bases": pool["samples"], "bases_version": run.version})

    def _estimate_step_cost(
        self, plan: TrainingPlan, covariance_sample_count: int, is_projected: bool, run: RunContext
    ) -> float:
        """Return the operation count of one training step, relative to that of a plain gradient computation."""
        server_model = get_server_model(run)
        gradient_operations = server_model.model.operations_per_sample
        layers = self._list_layers(run)
        # A symmetric matrix product costs half of a general one, and a forward pass a third of a gradient.
        covariance_operations = sum(
            _count_rows_per_sample(server_model)[layer.weight_name] * subspaces.get_covariance_dimension(layer) ** 2
            for layer in layers
        )
        extra_operations = covariance_sample_count * (gradient_operations / 3 + covariance_operations)
        if is_projected:
            sizes = {tensor.name: tensor.size for tensor in run.spec.trainable[plan.first_tensor :]}
            bases = subspaces.unpack_bases(run.builtin_arrays[_PACKED_BASES_KEY], layers)
            projection_operations = sum(
                4 * sizes.get(layer.weight_name, 0) * basis.columns.shape[1] for layer, basis in bases.items()
            )
            extra_operations += projection_operations * math.ceil(plan.steps / self.options.project_every)
        return 1 + extra_operations / (gradient_operations * plan.batch_size * plan.steps)

    def _list_layers(self, run: RunContext) -> list[LayerSpec]:
        return subspaces.select_layers_by_fan_in(get_server_model(run).trainer.layers, self.options.max_width)


def _get_device_state(device: Device, run: RunContext) -> _NullSpaceDeviceState:
    initial_state = _NullSpaceDeviceState(era=device.era, updates=0, is_bound=False)
    state: _NullSpaceDeviceState = device.builtin_notes.setdefault(_DEVICE_STATE_KEY, initial_state)
    state["is_bound"] |= _COVARIANCE_SUM_KEY in run.builtin_arrays and state["updates"] < _NEW_DEVICE_UPDATE_COUNT
    return state


def _get_pool_state(run: RunContext) -> _CovariancePoolState:
    initial_state = _CovariancePoolState(samples=0, samples_in_bases=0, bases_version=0)
    state: _CovariancePoolState = run.builtin_notes.setdefault(_POOL_STATE_KEY, initial_state)
    return state


@lru_cache(maxsize=1)
def _count_rows_per_sample(server_model: ServerModel) -> dict[str, int]:
    """Return the number of rows that one sample adds to each layer's input matrix, by weight name."""
    data_spec = server_model.trainer.spec.data
    zero_sample = np.zeros((1, *data_spec.input_shape), data_spec.input_type)
    layer_inputs = server_model.trainer.compute_layer_inputs(zero_sample)
    return {layer_input.weight_name: len(layer_input.input_matrix) for layer_input in layer_inputs}


class NullSpacePreset(DefaultPreset):
    """default, with updates projected onto the null space of data that has been replaced (Wang et al. 2021)."""

    free_share: DecayFactor = 0.1
    ratio: Annotated[float, Field(ge=1)] | None = None
    project_every: PositiveInt = 4
    max_width: PositiveInt = 1024

    def recipe(self) -> Recipe:
        base_recipe = super().recipe()
        projection = NullSpaceProjection(self, base_recipe.local, base_recipe.combine)
        return replace(
            base_recipe,
            local=projection.configure_plan,
            attach=projection.build_attachments,
            admit=projection.get_rejection_reason,
            combine=projection,
            abilities=frozenset({"layer-inputs"}),
            disclosures=(LAYER_INPUTS,),
            notices=(
                f"Once a device's data has changed, null-space lets it train only linear and convolution layers of up "
                f"to {self.max_width} inputs ([method] max_width). It leaves all other tensors as they are.",
            ),
        )
