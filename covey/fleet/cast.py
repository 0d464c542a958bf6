"""Builds the emulated fleet, assigning each device its name, its data and its conditions."""

import itertools
import logging
import math
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from coordinator.config.fleet_settings import DeviceConditions, DeviceGroupSettings, FleetSettings
from coordinator.config.label_validation import validate_labels
from coordinator.config.settings import Settings
from coordinator.export import ExportedModel
from coordinator.project import Project
from covey.fleet.data_directory import derive_device_name, find_device_paths, find_device_paths_by_phase
from covey.fleet.emulated_device import DeviceData, EmulatedDevice, FileDeviceData
from covey.fleet.phases import build_phase_shifts
from covey.fleet.sample_count_checks import warn_about_insufficient_samples
from covey.splits import DistributionShift, Shard, split_dataset
from covey.starter.device_detection import has_multiple_devices
from edge_agent.training.procedures import run_supervised_steps
from fleet_protocol.errors import CoveyError
from model_runtime.data import Samples
from model_runtime.graph_trainer import GraphTrainer
from model_runtime.layout import Layout
from model_runtime.spec import DataSpec, Vector

__all__ = ["Cast", "DeviceData", "EmulatedDevice", "FileDeviceData", "build_fleet"]

logger = logging.getLogger("covey")

# The reference board, at slowdown 1: an estimate of one core of a Raspberry Pi 5.
_REFERENCE_OPERATIONS_PER_S = 10e9
_REFERENCE_STEP_OVERHEAD_S = 0.001


@dataclass(frozen=True)
class Cast:
    """An emulated or simulated fleet: its devices, and the settings that they run with."""

    devices: list[EmulatedDevice]
    settings: Settings
    """These include the inferred data layout, and make the first job wait for all devices that join at time 0."""
    sample_data_path: Path
    """The exported model is verified on this data if there is no test set."""
    pooled_samples: Samples | None = None
    """The dataset that was split among the devices, or None if each device has its own files."""
    shared_samples: Samples | None = None
    """The class-balanced set of `[split] shared`, of which every device receives a subset."""

    @cached_property
    def has_configured_speeds(self) -> bool:
        """Return whether `[fleet]` sets the step time or a slowdown. If not, real agents train at full speed."""
        return bool(self.settings.fleet.step_seconds) or any(device.conditions.slowdown for device in self.devices)

    def in_phase(self, samples: Samples, phase: int) -> Samples:
        """Return `samples`, such as a test set, with the first changing device's distribution shift in `phase`."""
        if self.settings.fleet.change == "files":
            raise CoveyError(
                'With [fleet] change = "files", a phase has no shift that could be applied to other samples.'
            )
        shifts = next((device.phase_shifts for device in self.devices if device.phase_shifts), (DistributionShift(),))
        return shifts[phase].apply(samples)

    def estimate_step_seconds(self, model: ExportedModel) -> float:
        """Return the step time at slowdown 1. It is computed, not measured, so results match across machines."""
        operations = model.operations_per_sample * self.settings.training.batch_size
        return self.settings.fleet.step_seconds or _REFERENCE_STEP_OVERHEAD_S + operations / _REFERENCE_OPERATIONS_PER_S

    def compute_initial_weights(self, model: ExportedModel) -> Vector:
        """Validate every device's data against `model`, and return its weights after any `[split]` warm-up."""
        spec = model.spec.data
        validate_labels(
            self._read_validated_datasets(spec), self.settings.data.get_layout(), is_classifier=bool(spec.class_count)
        )
        is_noisy = any(device.phase_shifts and device.conditions.change == "noise" for device in self.devices)
        if is_noisy and spec.input_type == "int64":
            raise CoveyError(
                '[fleet] change is "noise", but the inputs of the model are tokens.',
                hint='Set [fleet] change = "permute".',
            )
        if self.shared_samples is None or not self.settings.split.warm_up_epochs:
            return model.initial_weights
        return self._warm_up_weights(model, self.shared_samples)

    def _warm_up_weights(self, model: ExportedModel, shared_samples: Samples) -> Vector:
        if self.settings.data.standardise:
            raise CoveyError(
                "The warm-up runs before the fleet's feature scaling is known.",
                hint="Remove [split] warm_up_epochs or [data] standardise.",
            )
        trainer = GraphTrainer(model.train_graph)
        trainer.weights[:] = model.initial_weights
        # Devices hold out part of the shared set too.
        samples, _ = shared_samples.split_held_out(self.settings.held_out_fraction)
        if not len(samples):
            raise CoveyError(
                "The whole shared set is held out, so the warm-up has no samples.", hint="Raise [split] shared."
            )
        training = self.settings.training
        step_count = self.settings.split.warm_up_epochs * math.ceil(len(samples) / training.batch_size)
        plan = training.create_plan(step_count, self.settings.seed).model_copy(update={"proximal": 0.0})
        with np.errstate(all="ignore"):
            losses = list(run_supervised_steps(trainer, samples, plan))
        if not np.isfinite([*losses, trainer.weights.sum()]).all():
            raise CoveyError("The warm-up on the shared data diverged.", hint="Lower [training] learning_rate.")
        return trainer.weights.copy()

    def _read_validated_datasets(self, spec: DataSpec) -> Iterator[Samples]:
        """Yield `pooled_samples` and the devices' samples one at a time, after validating each against `spec`."""
        if self.pooled_samples is not None:
            self.pooled_samples.validate(spec)
            yield self.pooled_samples
        # For a split, only the last device's shard is checked too, because it has the strongest shift.
        for device in self.devices if self.pooled_samples is None else self.devices[-1:]:
            for data in filter(None, device.phase_datasets or [device.data]):
                samples = data.load_samples()
                samples.validate(spec)
                yield samples

    def load_into_memory(self) -> Cast:
        """Return a copy that does not depend on this machine's files."""
        if self.pooled_samples is None:
            return replace(self, devices=[device.load_into_memory() for device in self.devices])
        pool = self.pooled_samples.load_into_memory()
        devices = [
            replace(device, data=replace(device.data, pool=pool)) if isinstance(device.data, Shard) else device
            for device in self.devices
        ]
        return replace(self, devices=devices, pooled_samples=pool)


def build_fleet(project: Project, data_directory: str | Path | None = None) -> Cast:
    """Create one device for each entry of `data_directory` or, if that is None, for each shard of `[data] train`."""
    directory = None if data_directory is None else Path(data_directory).resolve()
    if project.settings.fleet.change == "files":
        return _build_fleet_from_phase_files(project, find_device_paths_by_phase(directory, project))
    if directory:
        return _build_fleet_from_files(project, find_device_paths(directory, project))
    layout = project.infer_layout()
    project = project.apply_layout(layout)
    settings = project.settings
    split = split_dataset(_read_pool(project), settings.fleet.device_count, settings.split, settings.seed, layout)
    devices = _create_devices([(shard.name, shard) for shard in split.shards], settings.fleet)
    fleet = _assemble_fleet(_add_phase_shifts(devices, settings.seed), settings, Path(split.pool.source))
    return replace(fleet, pooled_samples=split.pool, shared_samples=split.shared_samples)


def _build_fleet_from_files(project: Project, paths: list[Path]) -> Cast:
    layout = project.infer_layout(paths)
    project = project.apply_layout(layout)
    named_datasets = [(derive_device_name(path), _inspect_device_data(project, path, layout)) for path in paths]
    devices = _create_devices(named_datasets, project.settings.fleet)
    return _assemble_fleet(_add_phase_shifts(devices, project.settings.seed), project.settings, paths[0])


def _build_fleet_from_phase_files(project: Project, paths_by_device: dict[str, list[Path | None]]) -> Cast:
    paths = [path for phase_paths in paths_by_device.values() for path in phase_paths if path]
    layout = project.infer_layout(paths)
    project = project.apply_layout(layout)
    datasets_by_device = {
        name: tuple(_inspect_device_data(project, path, layout) if path else None for path in phase_paths)
        for name, phase_paths in paths_by_device.items()
    }
    named_datasets = [(name, next(filter(None, datasets))) for name, datasets in datasets_by_device.items()]
    devices = [
        replace(device, phase_datasets=datasets)
        for device, datasets in zip(
            _create_devices(named_datasets, project.settings.fleet), datasets_by_device.values(), strict=True
        )
    ]
    return _assemble_fleet(devices, project.settings, paths[0])


def _assemble_fleet(devices: list[EmulatedDevice], settings: Settings, sample_data_path: Path) -> Cast:
    """Return the fleet of `devices`, with `fleet.wait_for` limited to those that have data at time 0."""
    warn_about_insufficient_samples(devices, settings)
    initial_count = sum(not device.conditions.joins_at and device.has_initial_data for device in devices)
    if not initial_count:
        raise CoveyError(
            "No device with joins_at = 0 has data in phase 0.", hint="Set joins_at = 0 for a device that has data."
        )
    updates = {"wait_for": min(settings.fleet.wait_for or initial_count, initial_count)}
    # The derived `wait_for` would replace the default quorum, which a minority of initial devices does not meet.
    majority = len(devices) // 2 + 1
    if initial_count < majority and not (settings.fleet.wait_for or settings.fleet.quorum):
        updates["quorum"] = majority
    fleet_settings = settings.fleet.model_copy(update=updates)
    return Cast(devices, settings.model_copy(update={"fleet": fleet_settings}), sample_data_path)


def _read_pool(project: Project) -> Samples:
    path = project.path(project.settings.data.train)
    if not path.exists():
        raise CoveyError(
            f"There is no data for the devices: {path} does not exist.",
            hint="Set [data] train to a file to split among them, or pass --data-dir with one file for each.",
        )
    pool = _read_and_log_skipped(project, path)
    if project.settings.split.kind is None and has_multiple_devices(path):
        logger.info(
            "pooling the files of %s and splitting their samples again; for one device per file or directory, "
            "emulate or simulate with --data-dir %s",
            path.name,
            shlex.quote(str(path)),
        )
    return pool


def _inspect_device_data(project: Project, path: Path, layout: Layout) -> FileDeviceData:
    return FileDeviceData(path, len(_read_and_log_skipped(project, path)), layout, project.directory)


def _read_and_log_skipped(project: Project, path: Path) -> Samples:
    samples = project.read(path)
    if samples.skipped:
        counts = ", ".join(f"{kind}: {count:,}" for kind, count in samples.skipped.items())
        logger.warning("skipped in %s: %s", Path(samples.source).name, counts)
    return samples


def _create_devices(
    named_datasets: Sequence[tuple[str | None, DeviceData]], fleet: FleetSettings
) -> list[EmulatedDevice]:
    if fleet.group and fleet.device_count != len(named_datasets):
        raise CoveyError(
            f"The groups of [fleet] have {fleet.device_count} devices, but the data is for {len(named_datasets)}.",
            hint="Make the groups' counts add up to the number of datasets.",
        )
    if fleet.devices not in (None, len(named_datasets)):
        logger.warning("the data is for %d devices, so [fleet] devices does not apply", len(named_datasets))
    digit_count = len(str(len(named_datasets)))
    devices: dict[str, EmulatedDevice] = {}
    for group in fleet.group or [DeviceGroupSettings.model_construct(count=len(named_datasets))]:
        conditions = fleet.resolve_conditions(group)
        for index, slowdown in zip(range(group.count), itertools.cycle(conditions.slowdown or [1.0])):
            preferred_name, data = named_datasets[len(devices)]
            fallback_name = f"{group.name or group.profile or 'device'}-{len(devices) + 1:0{digit_count}d}"
            name = next(
                name for name in _generate_name_candidates(preferred_name, fallback_name) if name not in devices
            )
            devices[name] = EmulatedDevice(
                name, data, conditions, slowdown, fault_spec=_select_fault_spec(conditions, index)
            )
    return list(devices.values())


def _select_fault_spec(conditions: DeviceConditions, index: int) -> str | None:
    """Return the fault spec of the group's device `index`. Byzantine devices are evenly spaced, from index 0."""
    count_before, count_after = (
        math.ceil(round(count * conditions.misbehaving_share, 9)) for count in (index, index + 1)
    )
    if not conditions.misbehaves or count_before == count_after:
        return None
    return f"{','.join(conditions.misbehaves)}:{conditions.exaggeration:g}"


def _add_phase_shifts(devices: list[EmulatedDevice], seed: int) -> list[EmulatedDevice]:
    """Give devices with the same kind of change the same shifts, enough for the one with the most phases."""
    updated_devices: dict[str, EmulatedDevice] = {}
    for kind in {device.conditions.change for device in devices if device.conditions.data_change_count}:
        affected_devices = [
            device for device in devices if device.conditions.data_change_count and device.conditions.change == kind
        ]
        phase_count = 1 + max(device.conditions.data_change_count for device in affected_devices)
        shifts = build_phase_shifts(
            kind,
            phase_count,
            affected_devices[0].data.load_samples(),
            map(EmulatedDevice.load_targets, affected_devices),
            seed,
        )
        updated_devices |= {device.name: replace(device, phase_shifts=shifts) for device in affected_devices}
    return [updated_devices.get(device.name, device) for device in devices]


def _generate_name_candidates(preferred_name: str | None, fallback_name: str) -> Iterable[str]:
    base_name = re.sub(r"[^A-Za-z0-9._-]+", "-", preferred_name or "").strip("._-")[:56] or fallback_name
    return itertools.chain([base_name], (f"{base_name}-{number}" for number in itertools.count(2)))
