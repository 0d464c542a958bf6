"""FedFTG: the round's models are distilled into their average, on generated inputs where they disagree with it."""

import math
import time
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from coordinator.methods import distillation
from coordinator.methods.class_counts import get_class_counts, request_class_counts
from coordinator.methods.combiners import MeanDelta
from coordinator.methods.context_helpers import create_numpy_rng, get_server_model, pop_arrays
from coordinator.methods.custom_parts import find_combine_conflict
from coordinator.methods.deadline import RoundDeadline
from coordinator.methods.drift.generator import (
    NOISE_DIMENSION,
    ConditionalGenerator,
    compute_diversity_loss,
    compute_hard_sample_logit_gradients,
)
from coordinator.methods.recipe import ClientUpdate, Recipe, RunContext
from coordinator.methods.synchronous import FedAvg
from coordinator.state.builtin_keys import ARRAY_KEYS, TABLE_KEYS
from coordinator.state.fleet import Device
from coordinator.state.spillable_vector import SpillableVector
from fleet_protocol.disclosures import CLASS_COUNTS
from fleet_protocol.plans import TrainingPlan
from model_runtime.data import Array
from model_runtime.spec import ModelSpec, Vector
from model_runtime.steering import softmax

_GENERATED_BATCH_SIZE = 50
_STUDENT_STEP_COUNT = 5
_INPUT_RANGE_SAMPLE_COUNT = 1000

_TEACHER_WEIGHTS_PREFIX = TABLE_KEYS.reserve("teacher/")
_CLASS_COUNTS_PREFIX = ARRAY_KEYS.reserve("counts/")
_GENERATOR_WEIGHTS_KEY = ARRAY_KEYS.reserve("generator")


@dataclass(frozen=True)
class TeacherSamplingMean(MeanDelta):
    """Averages the deltas, and reservoir-samples the models and class counts of up to `max_teacher_count` devices."""

    max_teacher_count: int = 10

    def fold(self, update: ClientUpdate, weight: float, run: RunContext) -> None:
        super().fold(update, weight, run)
        index = len(run.buffer)
        if index >= self.max_teacher_count:
            index = run.rng.randrange(index + 1)
        if index < self.max_teacher_count:
            run.tables[f"{_TEACHER_WEIGHTS_PREFIX}{index}"] = SpillableVector.from_vector(run.weights + update.delta)
            run.builtin_arrays[f"{_CLASS_COUNTS_PREFIX}{index}"] = get_class_counts(update)

    def conflict(self, recipe: Recipe) -> str | None:
        return find_combine_conflict(recipe, self, ["local"], "the class counts, which its own local requests")


def compute_label_probabilities(class_counts: Array) -> Array:
    probabilities: Array = class_counts.sum(axis=0) / class_counts.sum()
    return probabilities


@dataclass(frozen=True)
class HardSampleDistillation:
    """Alternately trains the generator and, on the generator's outputs, the student, which is the averaged model."""

    iteration_count: int
    learning_rate: float
    time_limit_s: float
    """No iteration starts after this time, because the coordinator handles no events during distillation."""
    input_range: tuple[float, float] | None

    @property
    def needs_public_set(self) -> bool:
        return self.input_range is None

    def __call__(self, weights: Vector, run: RunContext) -> Vector:
        counts_by_index = dict(sorted(pop_arrays(_CLASS_COUNTS_PREFIX, run).items()))
        teachers = [run.tables.pop(_TEACHER_WEIGHTS_PREFIX + index).load_vector() for index in counts_by_index]
        class_counts = np.array(list(counts_by_index.values()), np.float64)
        if len(teachers) < 2 or not class_counts.any():
            return weights
        trainer = get_server_model(run).trainer
        rng = create_numpy_rng(run)
        input_shape = run.spec.data.input_shape
        class_count = class_counts.shape[1]
        generator_weights = run.builtin_arrays.get(_GENERATOR_WEIGHTS_KEY)
        generator = ConditionalGenerator(class_count, math.prod(input_shape), generator_weights, rng)
        low, high = self._get_input_range(run)
        deadline = time.monotonic() + self.time_limit_s

        def scale_to_inputs(outputs: Array) -> Array:
            return np.reshape(low + (high - low) * (outputs + 1) / 2, (-1, *input_shape))

        def compute_teacher_logits(x: Array) -> Array:
            return np.array([trainer.compute_logits(x, teacher) for teacher in teachers])

        trainer.weights[:] = weights
        for _ in range(self.iteration_count):
            noise = rng.standard_normal((_GENERATED_BATCH_SIZE, NOISE_DIMENSION), np.float32)
            labels = rng.choice(class_count, _GENERATED_BATCH_SIZE, p=compute_label_probabilities(class_counts))
            teacher_weights = distillation.compute_class_fractions(class_counts)[:, labels]

            outputs = generator(noise, labels)
            x = scale_to_inputs(outputs)
            student_gradient, teacher_gradients = compute_hard_sample_logit_gradients(
                trainer.compute_logits(x), compute_teacher_logits(x), teacher_weights, labels
            )
            input_gradient = trainer.compute_input_gradient(x, student_gradient)
            for teacher, teacher_gradient in zip(teachers, teacher_gradients, strict=True):
                input_gradient += trainer.compute_input_gradient(x, teacher_gradient, teacher)
            _, diversity_gradient = compute_diversity_loss(noise, outputs)
            output_gradient = input_gradient.reshape(outputs.shape) * (high - low) / 2 + diversity_gradient
            generator.apply_adam_step(generator.compute_gradient(noise, labels, output_gradient))

            x = scale_to_inputs(generator(noise, labels))
            targets = distillation.compute_soft_targets(teacher_weights, softmax(compute_teacher_logits(x)))
            for _ in range(_STUDENT_STEP_COUNT):
                distillation.apply_distillation_step(trainer, x, targets, self.learning_rate, rng)
            if time.monotonic() >= deadline:
                break
        run.builtin_arrays[_GENERATOR_WEIGHTS_KEY] = generator.weights
        return trainer.weights.copy()

    def model_conflict(self, spec: ModelSpec) -> str | None:
        if not distillation.is_classifier(spec) or spec.data.input_type != "float32":
            return "fedftg generates real-valued inputs for a classifier, and this model is not one; use feddc"
        if spec.statistics:
            return "fedftg would train BatchNorm on generated batches; use GroupNorm, freeze those layers, or use feddc"
        return None

    def _get_input_range(self, run: RunContext) -> tuple[float, float]:
        if self.input_range:
            return self.input_range
        x, _ = get_server_model(run).public_samples.get_batch(slice(_INPUT_RANGE_SAMPLE_COUNT), run.spec.data)
        return float(x.min()), float(x.max())


class FedFtg(FedAvg):
    """fedavg, then distillation of the round's models into the average on generated samples (Zhang et al. 2022)."""

    teachers: Annotated[int, Field(ge=2, le=100)] = 10
    iterations: Annotated[int, Field(ge=1, le=1000)] = 10
    student_rate: PositiveFloat = 0.01
    tuning_seconds: Annotated[float, Field(gt=0, le=10)] = 5.0
    input_range: tuple[float, float] | None = None
    patience: Annotated[float, Field(ge=1)] = 3.0

    def recipe(self) -> Recipe:
        add_deadline = RoundDeadline(self.patience)

        def configure_plan(plan: TrainingPlan, device: Device, run: RunContext) -> TrainingPlan:
            return request_class_counts(add_deadline(plan, device, run), run)

        return replace(
            super().recipe(),
            local=configure_plan,
            combine=TeacherSamplingMean(self._divide_by, self.teachers),
            refine=HardSampleDistillation(self.iterations, self.student_rate, self.tuning_seconds, self.input_range),
            abilities=frozenset(["steering", "input-gradient"]),
            disclosures=(CLASS_COUNTS,),
        )

    @model_validator(mode="after")
    def _validate_input_range(self) -> FedFtg:
        if self.input_range and self.input_range[0] >= self.input_range[1]:
            raise ValueError(f"input_range is {list(self.input_range)}; expected [minimum, maximum], such as [0, 255]")
        return self
