"""A harness that passes updates directly to an `Aggregator`, and in-memory fleets that train a quadratic model."""

import numpy as np

from coordinator.core.aggregation.aggregator import Aggregator
from coordinator.methods.recipe import ClientUpdate
from coordinator.methods.registry import PRESETS
from coordinator.state.checkpoint import Checkpoint
from coordinator.state.fleet import Device, Fleet
from model_runtime.spec import DataSpec, ModelSpec, TensorSpec
from model_runtime.steering import log_softmax, softmax
from tests.support.memory_fleet import MemoryFleet
from tests.support.quadratic_model import make_quadratic_spec, make_samples_with_optimum


def make_vector(values):
    return np.atleast_1d(np.array(values, np.float32))


class ConstantLogitsModel:
    """A model whose weights are its logits, for any input."""

    spec = ModelSpec(
        data=DataSpec(input_shape=(1,), input_type="float32", target_shape=(), target_type="int64", class_count=2),
        trainable=(TensorSpec(name="logits", shape=(2,)),),
    )

    def __init__(self):
        self.weights = make_vector([0, 0])
        self.gradient = make_vector([0, 0])

    def compute_logits(self, x, weights=None):
        return np.tile(self.weights if weights is None else weights, (len(x), 1))

    def compute_injected_gradient(self, x, y, logit_gradient_fn, rng):
        logits = self.compute_logits(x)
        task_gradient = 0 if y is None else (softmax(logits) - np.eye(2)[y]) / len(x)
        self.gradient[:] = (task_gradient + logit_gradient_fn(logits)).sum(0)
        return 0.0 if y is None else float(-log_softmax(logits)[range(len(y)), y].mean())

    def compute_gradient(self, x, y, rng):
        return self.compute_injected_gradient(x, y, np.zeros_like, rng)


class AggregatorHarness:
    """An aggregator for the preset `method`, with devices named "0", "1" and so on that have `sample_counts`."""

    def __init__(self, method, sample_counts=(1,), initial_weights=0, public_scorer=None, **options):
        self.devices = [
            Device(name=str(index), sample_count=sample_count, is_online=True)
            for index, sample_count in enumerate(sample_counts)
        ]
        self.recipe = PRESETS[method](**options).recipe()
        weights = make_vector(initial_weights)
        self.aggregator = Aggregator(
            self.recipe,
            make_quadratic_spec(weights.size),
            Fleet(self.devices),
            Checkpoint.from_initial_weights("0" * 12, weights),
            batch_size=32,
            seed=0,
            evaluate_on_public_set=public_scorer,
        )
        self.run = self.aggregator.run

    def add_update(self, device_index, delta, *, staleness=0, step_count=1, loss=0.0, base_version=0, **update_fields):
        device = self.devices[device_index]
        steps_asked = update_fields.pop("steps_asked", step_count)
        update = ClientUpdate(
            device.name,
            base_version,
            staleness,
            step_count,
            steps_asked,
            device.sample_count,
            loss,
            make_vector(delta),
            **update_fields,
        )
        return self.aggregator.add_update(update, make_vector([]))

    def apply_server_step(self):
        """Apply the buffered updates, and return the new weights."""
        assert self.aggregator.step_if_ready()
        return self.run.weights

    def mark_training(self, device_index, job_duration_s=None):
        self.devices[device_index].job_s = job_duration_s
        self.run.fleet.training[str(device_index)] = self.run.fleet.idle.pop(str(device_index))


def create_quadratic_fleet(
    method, devices, *, step_count=10, learning_rate=0.02, settings_overrides=None, **fleet_options
):
    """Return a fleet with one device for each `(optimum, job duration in seconds)` of `devices`.

    `method` is the name of a preset, or the `[method]` settings as a dict.
    """
    settings = {
        "method": method if isinstance(method, dict) else {"name": method},
        "training": {"steps": step_count, "learning_rate": learning_rate, "schedule": "constant"},
        "fleet": {"wait_for": len(devices)},
    }
    for name, section in (settings_overrides or {}).items():
        settings[name] = settings.get(name, {}) | section
    fleet = MemoryFleet(settings, **fleet_options)
    for index, (optimum, job_duration_s) in enumerate(devices):
        fleet.add_device(str(index), make_samples_with_optimum(optimum), job_duration_s)
    return fleet


def measure_mean_weight(fleet, duration_s):
    """Return the first weight's mean over the next `duration_s`, since it oscillates under asynchronous methods."""
    return np.mean([fleet.run(duration_s=0.7).weights[0] for _ in range(round(duration_s / 0.7))])


def collect_sent_jobs(fleet):
    """Return each job that was sent, by device name and job number."""
    return {(name, message.id.number): message for name, message in fleet.sent_messages if message.kind == "job"}
