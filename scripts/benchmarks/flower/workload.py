"""Defines the input of both frameworks: a model, its initial weights, and each device's data."""

import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

import covey

PROGRAMS_DIRECTORY = Path(__file__).with_name("programs")
_DEVICE_COUNT = 8


@dataclass(frozen=True)
class Workload:
    seed: int
    task_directory: Path
    """The Fashion-MNIST project that `covey init` writes."""
    model_file: Path
    weights_file: Path
    """A .safetensors file. An .npz file with the same stem holds the same weights."""
    shards: dict[str, Path]
    trains: bool
    """If false, devices send random deltas and nothing is evaluated."""

    @property
    def largest_device(self) -> str:
        return max(self.shards, key=lambda name: self.shards[name].stat().st_size)


def prepare_workload(
    task_directory: Path, output_directory: Path, seed: int, model_file: Path | None, trains: bool
) -> Workload:
    import torch

    model_file = model_file or task_directory / "model.py"
    overrides = {"seed": seed, "fleet.devices": _DEVICE_COUNT}
    devices = covey.partition(task_directory, output_directory / "shards", overrides=overrides)
    torch.manual_seed(seed)
    model = runpy.run_path(str(model_file))["build"]()
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    weights_file = output_directory / "initial.safetensors"
    safetensors.numpy.save_file(weights, weights_file)
    np.savez(weights_file.with_suffix(".npz"), **weights)
    shards = {device.name: device.file for device in devices}
    return Workload(seed, task_directory, model_file, weights_file, shards, trains)
