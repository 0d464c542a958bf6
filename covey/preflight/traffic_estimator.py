"""Measures traffic per job in a short simulation, which uses the method's real codecs, patches and framing."""

import logging
import math
from pathlib import Path

import numpy as np

from coordinator.config.fleet_settings import DeviceConditions, FleetSettings
from coordinator.config.settings import Settings, StopSettings
from coordinator.export import ExportedModel
from coordinator.state.checkpoint import Checkpoint
from covey.fleet.cast import Cast, EmulatedDevice
from covey.fleet.in_memory_data import InMemoryDeviceData
from covey.preflight.results import TrafficEstimate
from covey.simulation.simulator import Simulator
from fleet_protocol.errors import CoveyError
from model_runtime.data import Samples

_DEVICE_COUNT = 4
_SAMPLES_PER_DEVICE = 640
_MIN_JOBS_PER_DEVICE = 4
_MAX_JOBS_PER_DEVICE = 24
_TYPICAL_STEP_COUNT = 20
_MIN_STEP_COUNT = 2
_TIME_BUDGET_S = 4.0
"""The total training time limit. A slow model gets fewer, shorter jobs, which barely changes the bytes per job."""
_MAX_EVENT_COUNT = 200_000


def estimate_traffic(
    settings: Settings, model: ExportedModel, samples: Samples, step_duration_s: float
) -> TrafficEstimate:
    steps_per_device = _TIME_BUDGET_S / step_duration_s / _DEVICE_COUNT
    jobs_per_device = round(
        min(max(steps_per_device / _TYPICAL_STEP_COUNT, _MIN_JOBS_PER_DEVICE), _MAX_JOBS_PER_DEVICE)
    )
    fleet = _build_small_fleet(settings, samples, max(_MIN_STEP_COUNT, math.floor(steps_per_device / jobs_per_device)))
    simulator = Simulator(
        fleet, model, None, Checkpoint.from_initial_weights("0" * 12, model.initial_weights), logging.CRITICAL
    )
    state = simulator.core.state
    event_budget = iter(range(_MAX_EVENT_COUNT))

    def run_until_update_count(update_count: int) -> tuple[int, int, int]:
        """Simulate until `update_count` updates, and return the total updates, bytes uploaded and bytes downloaded."""
        while state.update_count < update_count:
            device_errors = [
                device.last_error
                for device in simulator.core.fleet.devices.values()
                if device.consecutive_failure_count > 1
            ]
            if device_errors or next(event_budget, None) is None:
                cause = device_errors[0] if device_errors else "the method dispatched too few jobs; check its options"
                raise CoveyError(
                    f"A trial of the method {settings.method.name} on {_DEVICE_COUNT} devices failed: {cause}."
                )
            simulator.run_next_event()
        return state.update_count, state.bytes_up, state.bytes_down

    run_until_update_count(1)
    first_download_bytes = state.bytes_down / sum(
        device.job_count > 0 for device in simulator.core.fleet.devices.values()
    )
    # The first half of the jobs is excluded: patches are larger until the quantization steps stabilise.
    start_totals = run_until_update_count(jobs_per_device // 2 * _DEVICE_COUNT)
    end_totals = run_until_update_count(jobs_per_device * _DEVICE_COUNT)
    update_count, bytes_up, bytes_down = (
        after - before for before, after in zip(start_totals, end_totals, strict=True)
    )
    return TrafficEstimate(
        first_download_bytes=round(first_download_bytes) + len(model.build_evaluator_payload()[0]),
        job_up_bytes=round(bytes_up / update_count),
        job_down_bytes=round(bytes_down / update_count),
        served_model_bytes=model.initial_weights.nbytes,
    )


def _build_small_fleet(settings: Settings, samples: Samples, max_step_count: int) -> Cast:
    rng = np.random.default_rng(settings.seed)
    training = settings.training
    devices = []
    for index in range(_DEVICE_COUNT):
        rows = np.sort(rng.choice(len(samples), min(len(samples), _SAMPLES_PER_DEVICE), replace=False))
        data = InMemoryDeviceData(samples.select_rows(rows))
        devices.append(EmulatedDevice(f"device-{index + 1}", data, DeviceConditions(min_samples=1), 1.0))
    if training.steps or training.epochs or max_step_count < _TYPICAL_STEP_COUNT:
        step_count = min(training.steps or _TYPICAL_STEP_COUNT, max_step_count)
        training = training.model_copy(update={"steps": step_count, "epochs": None})
    # Evaluation traffic is reported separately, because its frequency depends on the fleet.
    data_settings = settings.data.model_copy(update={"test": None, "held_out": 0.0, "standardise": False})
    changes = {
        "training": training,
        "data": data_settings,
        "stop": StopSettings(),
        "fleet": FleetSettings(wait_for=_DEVICE_COUNT),
    }
    return Cast(devices, settings.model_copy(update=changes), Path(samples.source))
