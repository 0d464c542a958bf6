"""Builds the distribution shift of each phase, for devices whose data `[fleet]` changes during the run."""

import math
from collections.abc import Iterable

import numpy as np

from coordinator.config.fleet_settings import DataChangeKind
from covey.splits.distribution_shifts import DistributionShift, create_label_mappings, infer_image_axes
from covey.splits.labels import get_classes, require_class_labels
from fleet_protocol.errors import CoveyError
from model_runtime.data import Array, Samples

_STD_SAMPLE_COUNT = 1000
_NOISE_STD_PER_PHASE = 0.5
"""The unit is the inputs' standard deviation."""
_RNG_STREAM = 7
"""This second seed value makes the shifts' random numbers independent of the split's."""


def build_phase_shifts(
    kind: DataChangeKind, phase_count: int, example_samples: Samples, device_targets: Iterable[Array], seed: int
) -> tuple[DistributionShift, ...]:
    """Return one shift for each phase. Phase 0 is unshifted, except where `kind` partitions the classes."""
    rng = np.random.default_rng([seed, _RNG_STREAM])
    later_phases = range(1, phase_count)
    if kind == "permute":
        return DistributionShift(), *(
            DistributionShift(permutation_seed=int(rng.integers(2**63))) for _ in later_phases
        )
    if kind == "rotation":
        infer_image_axes(example_samples, 'set [fleet] change = "permute"')
        if phase_count > 4:
            raise CoveyError(
                f"An image has four quarter turns, too few for {phase_count} phases.", hint="Use fewer changes."
            )
        return tuple(DistributionShift(quarter_turn_count=phase) for phase in range(phase_count))
    if kind == "noise":
        stride = math.ceil(len(example_samples) / _STD_SAMPLE_COUNT)
        std_increment = _NOISE_STD_PER_PHASE * float(np.std(example_samples.x[::stride], dtype=np.float64))
        return DistributionShift(), *(
            DistributionShift(noise_std=phase * std_increment, noise_seed=int(rng.integers(2**63)))
            for phase in later_phases
        )
    targets = np.concatenate(list(device_targets))
    labels = require_class_labels(
        Samples(targets, targets, example_samples.source), f'change = "{kind}"', 'Set [fleet] change = "permute".'
    )
    classes = get_classes(labels)
    if phase_count > len(classes):
        raise CoveyError(
            f"The devices have {len(classes)} classes, too few for {phase_count} phases.", hint="Use fewer changes."
        )
    if kind == "labels":
        return DistributionShift(), *(
            DistributionShift(label_mapping=mapping)
            for mapping in create_label_mappings(classes, phase_count, rng).values()
        )
    return tuple(
        DistributionShift(included_classes=tuple(phase_classes.tolist()))
        for phase_classes in np.array_split(classes, phase_count)
    )
