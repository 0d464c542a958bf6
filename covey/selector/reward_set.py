"""Selects the reward set: the samples on which the model's accuracy determines an episode's rewards.

The test set is never used, because it evaluates the trained selector.
"""

from dataclasses import replace

import numpy as np

from coordinator.config.public_set import read_public_set
from coordinator.project import Project
from covey.fleet.cast import Cast
from covey.fleet.in_memory_data import InMemoryDeviceData
from fleet_protocol.errors import CoveyError
from model_runtime.data import Samples

_HELD_OUT_FRACTION = 0.1
_MAX_REWARD_SET_SIZE = 2000


def split_reward_set(project: Project, fleet: Cast) -> tuple[Cast, Samples]:
    """Return the training fleet and the reward set.

    The reward set is `[data] public` if that is set. Otherwise it is held out from each device's training data.
    """
    data_settings = fleet.settings.data
    if data_settings.public:
        test_path = project.path(data_settings.test) if data_settings.test else None
        read_samples = Project(project.directory, fleet.settings).read
        return fleet, read_public_set(
            project.path(data_settings.public),
            project.path(data_settings.train),
            test_path,
            fleet.settings.seed,
            read_samples,
        )
    fraction = min(_HELD_OUT_FRACTION, _MAX_REWARD_SET_SIZE / sum(len(device.data) for device in fleet.devices))
    splits = [device.data.load_samples().pin_holdout_keys().split_held_out(fraction) for device in fleet.devices]
    held_out = [samples.load_into_memory() for _, samples in splits if samples is not None]
    if not held_out:
        raise CoveyError("The devices have too little data to hold out a reward set.", hint="Set [data] public.")
    devices = [
        replace(device, data=InMemoryDeviceData(training))
        for device, (training, _) in zip(fleet.devices, splits, strict=True)
    ]
    x = np.concatenate([samples.x for samples in held_out])
    y = np.concatenate([samples.y for samples in held_out])
    return replace(fleet, devices=devices), Samples(x, y, "the samples held out for the reward")
