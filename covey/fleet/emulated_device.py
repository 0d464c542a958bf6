"""Describes one emulated device, and loads its data in each phase.

A phase is the interval between two of the data changes that `[fleet]` schedules. The run starts in phase 0.
"""

import io
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from coordinator.config.fleet_settings import DeviceConditions
from covey.fleet.in_memory_data import InMemoryDeviceData
from covey.splits import DistributionShift, Shard
from edge_agent.config.options import DEFAULT_MIN_SAMPLES
from fleet_protocol.disclosures import DISCLOSURE_NAMES
from fleet_protocol.filesystem import write_atomically
from model_runtime.data import Array, Samples
from model_runtime.holdout import has_windows
from model_runtime.layout import Layout
from model_runtime.readers import read_samples
from model_runtime.readers.array_labels import convert_to_stored_labels


class DeviceData(Protocol):
    def __len__(self) -> int: ...

    def load_samples(self) -> Samples: ...


@dataclass(frozen=True)
class FileDeviceData:
    path: Path
    sample_count: int
    layout: Layout = field(default_factory=Layout)
    code_directory: Path | None = None

    def __len__(self) -> int:
        return self.sample_count

    def load_samples(self) -> Samples:
        return read_samples(self.path, self.layout, self.code_directory)


@dataclass(frozen=True)
class EmulatedDevice:
    name: str
    data: DeviceData
    conditions: DeviceConditions
    slowdown: float
    """The device's step time, as a multiple of the reference board's."""
    phase_shifts: tuple[DistributionShift, ...] = ()
    """Each phase applies its shift to `data`. This is empty if the data never changes."""
    phase_datasets: tuple[DeviceData | None, ...] = ()
    """With `change = "files"`, each phase has its own dataset instead, or None if the device has no data in it."""
    fault_spec: str | None = None
    """The argument of `FaultInjector`, or None for an honest device."""

    @property
    def has_phases(self) -> bool:
        return bool(self.conditions.data_change_count or self.phase_datasets)

    @property
    def min_samples(self) -> int:
        return self.conditions.min_samples or DEFAULT_MIN_SAMPLES

    def load_samples(self, phase: int = 0) -> Samples:
        """Return the device's samples in `phase`, which may be empty."""
        if self.phase_datasets:
            dataset = self.phase_datasets[phase]
            return dataset.load_samples() if dataset else self.data.load_samples().select_rows(slice(0))
        if self.phase_shifts:
            # Pinning the keys keeps the same samples held out in every phase, however their values change.
            return self.phase_shifts[phase].apply(self.data.load_samples().pin_holdout_keys())
        return self.data.load_samples()

    @property
    def has_initial_data(self) -> bool:
        if self.phase_datasets:
            return self.phase_datasets[0] is not None
        if self.phase_shifts and self.phase_shifts[0].included_classes:
            return bool(self.phase_shifts[0].compute_inclusion_mask(self.load_targets()).any())
        return True

    def load_targets(self) -> Array:
        """Return the targets of `data`, before any phase shift."""
        return self.data.get_targets() if isinstance(self.data, Shard) else self.data.load_samples().y

    def build_agent_command(self, python_executable: str) -> list[str]:
        """Return the command that precedes `build_agent_arguments`."""
        if self.fault_spec:
            return [python_executable, "-m", "covey.faulty_agent", self.fault_spec]
        return [python_executable, "-m", "edge_agent"]

    def build_agent_arguments(
        self, bundle_path: Path, data_path: Path, code_directory: Path, step_s: float
    ) -> list[str]:
        """Return the `covey-agent` arguments that emulate this device. `step_s` is the step time at slowdown 1."""
        arguments = ["run", str(bundle_path), f"--data={data_path}", f"--code={code_directory}", "--stay", "--quiet"]
        arguments += [f"--share={disclosure}" for disclosure in DISCLOSURE_NAMES]
        options = {
            "step-seconds": step_s * self.slowdown,
            "max-weights": self.conditions.max_weights,
            "min-samples": self.conditions.min_samples,
        }
        return arguments + [f"--{name}={value}" for name, value in options.items() if value]

    def ensure_data_file(self, output_directory: Path) -> Path:
        """Return the path of the device's data, after writing it to `output_directory` if it has no file."""
        if isinstance(self.data, FileDeviceData):
            return self.data.path
        path = output_directory / f"{self.name}.npz"
        self._write_samples(path, self.data.load_samples())
        return path

    def write_phase_data(self, data_directory: Path, phase: int) -> None:
        """Atomically replace the device's file in `data_directory` with the samples of `phase`."""
        path = data_directory / f"{self.name}.npz"
        samples = self.load_samples(phase)
        if len(samples):
            content = io.BytesIO()
            self._write_samples(content, samples)
            write_atomically(path, content.getbuffer())
        else:
            path.unlink(missing_ok=True)

    def _write_samples(self, file: Path | io.BytesIO, samples: Samples) -> None:
        """Write an .npz from which an agent that follows the project's layout reads `samples`."""
        layout = self.data.layout if isinstance(self.data, Shard | FileDeviceData) else Layout()
        y = convert_to_stored_labels(samples.y, layout)
        if samples.holdout_keys is None and not has_windows(samples.x):
            np.savez(file, x=samples.x, y=y)
        else:
            np.savez(file, x=samples.x, y=y, holdout_keys=samples.get_holdout_keys())

    def load_into_memory(self) -> EmulatedDevice:
        datasets = tuple(
            data and InMemoryDeviceData(data.load_samples().load_into_memory()) for data in self.phase_datasets
        )
        data = next(filter(None, datasets), None) or InMemoryDeviceData(self.data.load_samples().load_into_memory())
        return replace(self, data=data, phase_datasets=datasets)
