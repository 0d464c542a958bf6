"""Measures what a privacy budget costs in accuracy, and what masking costs in time and traffic."""

import itertools
from collections.abc import Iterator

from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.results import Measurement
from scripts.benchmarks.simulated.simulator import run_simulation

_FLEET = {"method.name": "private", "fleet.slowdown": [1, 2, 3], "fleet.min_samples": 1}
_DEVICE_COUNTS = (10, 50, 200)
_STEPS_PER_DEVICE = 20 * 20
"""The number of training steps that a privacy budget allows each device by default."""
_BUDGETS: dict[str, dict[str, object]] = {
    "none": {},
    "8": {"privacy.epsilon": 8},
    "2": {"privacy.epsilon": 2},
    "8, local": {"privacy.epsilon": 8, "privacy.local": True},
}
_MASKING_VARIANTS = {"default": {"method.name": "default"}, "private": {}, "masked": {"privacy.masking": True}}


def measure_budgets(context: SuiteContext) -> Iterator[Measurement]:
    project = context.create_project("digits")
    for label, device_count, seed in itertools.product(context.select_cases(_BUDGETS), _DEVICE_COUNTS, context.seeds):
        settings = _FLEET | {"fleet.devices": device_count, "stop.accuracy": None, "seed": seed}
        settings |= _BUDGETS[label] or {"stop.steps": device_count * _STEPS_PER_DEVICE}
        evaluation = run_simulation(project, settings).core.state.served_evaluation
        accuracy = (evaluation.accuracy or 0) if evaluation else 0
        yield Measurement(label, {f"{device_count} devices": 100 * accuracy}, "Accuracy in %, by epsilon")


def measure_masking(context: SuiteContext) -> Iterator[Measurement]:
    project = context.create_project("digits")
    for label, seed in itertools.product(context.select_cases(_MASKING_VARIANTS), context.seeds):
        settings = _FLEET | _MASKING_VARIANTS[label] | {"fleet.devices": 20, "seed": seed}
        state = run_simulation(project, settings).core.state
        if state.stop_reason != "accuracy":
            raise RuntimeError(f"stop_reason of {label} is {state.stop_reason} on seed {seed}; expected accuracy.")
        values = {"Seconds": state.elapsed_s or 0, "MB up": state.bytes_up / 1e6, "MB down": state.bytes_down / 1e6}
        yield Measurement(label, values, "To 95 %")
