"""Requests and reads the number of samples of each class on a device."""

import numpy as np

from coordinator.methods.recipe import ClientUpdate, RunContext
from fleet_protocol.disclosures import CLASS_COUNTS
from fleet_protocol.plans import TrainingPlan
from model_runtime.spec import Vector


def request_class_counts(plan: TrainingPlan, run: RunContext) -> TrainingPlan:
    return plan.model_copy(update={"returns": {CLASS_COUNTS: run.spec.data.class_count}})


def get_class_counts(update: ClientUpdate) -> Vector:
    return np.maximum(update.returned[CLASS_COUNTS], 0)
