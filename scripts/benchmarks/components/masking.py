"""Times the clipping, masking and noising of one update, and the key holder's mask sum for a buffer of updates."""

import statistics
import time
from collections.abc import Iterator

import numpy as np

from covey.keyholder.core import compute_mask_sum
from covey.simulation.privacy import SimulatedPrivacy
from fleet_protocol.masking import MAX_WEIGHT, UnmaskRequest
from fleet_protocol.messages import Job, JobId
from fleet_protocol.plans import PrivacyParameters, TrainingPlan
from fleet_protocol.transfer import Blob
from model_runtime.spec import DataSpec, ModelSpec, TensorSpec
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.results import Measurement
from scripts.benchmarks.timing import measure_cpu_s

_BUFFER_SIZE = 10
_WEIGHT_COUNT = 1_000_000
_REPEAT_COUNT = 9


def measure_masking_cpu(_context: SuiteContext) -> Iterator[Measurement]:
    names = [f"device-{index}" for index in range(_BUFFER_SIZE)]
    privacy = SimulatedPrivacy(names)
    blob_ref = Blob.from_bytes(b"x").ref
    data_spec = DataSpec(input_shape=(), input_type="float32", target_shape=(), target_type="float32")
    spec = ModelSpec(data=data_spec, trainable=(TensorSpec(name="w", shape=(_WEIGHT_COUNT,)),))
    base_weights, trained_weights = np.random.default_rng(0).standard_normal((2, _WEIGHT_COUNT), np.float32)

    def protect_update(name: str, keyholder_key: str | None = None, noise_multiplier: float | None = None) -> object:
        """Protect one update of the device `name`, and return its encapsulated mask seed."""
        protection = PrivacyParameters(
            clip_norm=1, keyholder_public_key=keyholder_key, noise_multiplier=noise_multiplier
        )
        plan = TrainingPlan(steps=1, batch_size=1, learning_rate=1, protection=protection)
        job = Job(id=JobId(run_id="0" * 12, number=1), version=0, graph=blob_ref, weights=blob_ref, plan=plan)
        return privacy.enforcers[name].protect_update(job, spec, base_weights, trained_weights)[1]

    key = privacy.keyholder_store.load_policy().key
    request = UnmaskRequest.model_validate({"seals": [(protect_update(name, key), MAX_WEIGHT) for name in names]})
    operations = {
        "A device clips and packs": lambda: protect_update(names[0]),
        "and masks": lambda: protect_update(names[0], key),
        "and adds noise": lambda: protect_update(names[0], key, 1.0),
        f"The key holder answers for {_BUFFER_SIZE}": lambda: compute_mask_sum(request, privacy.keyholder_store),
    }
    for label, operation in operations.items():
        durations_s = [measure_cpu_s(operation, time.thread_time) for _ in range(_REPEAT_COUNT)]
        yield Measurement(label, {"CPU ms": 1000 * statistics.median(durations_s)}, f"{_WEIGHT_COUNT:,} weights")
