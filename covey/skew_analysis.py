"""Measures the statistical heterogeneity of a project's devices."""

import math
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.preprocessing import StandardScaler

from coordinator.project import Project, SettingOverrides
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace.project_workspace import export_model
from covey.fleet.cast import EmulatedDevice, build_fleet
from covey.splits import skew_metrics
from covey.splits.skew_report import DeviceSkew, SkewMetrics, SkewReport, SubsampleSize
from covey.splits.weight_divergence import compute_weight_divergence
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import write_atomically
from model_runtime.data import Array, Samples, count_classes
from model_runtime.graph_trainer import GraphTrainer
from model_runtime.spec import DataSpec

_MAX_DEVICE_COUNT = 20
_MAX_SAMPLE_COUNT = 4000
_MAX_VALUE_COUNT = 32_000_000
_WASSERSTEIN_FEATURE_COUNT = 64
_GAMMA_FEATURE_COUNT = 256
_GAMMA_L2_PENALTY = 0.1
_DIVERGENCE_STEP_COUNT = 10


def skew(
    folder: str | Path,
    data_dir: str | Path | None = None,
    *,
    output: str | Path | None = "skew.png",
    overrides: SettingOverrides | None = None,
) -> SkewReport:
    """Measure the skew of the devices in `data_dir`, or of the split of `[data] train` if `data_dir` is `None`.

    Write a plot to `output` unless it is `None`.
    """
    project = Project.load(folder, overrides)
    plot_path = None if output is None else Path(output)
    if plot_path and (plot_path.suffix.lower() != ".png" or plot_path.is_dir()):
        raise CoveyError(f"The plot cannot be written to {plot_path}.", hint="Pass -o a file name that ends in .png.")
    fleet = build_fleet(project, data_dir)
    seed = project.settings.seed
    project = Project(project.directory, fleet.settings)
    with tempfile.TemporaryDirectory(prefix="covey-skew-") as temporary_directory, ProcessGroup() as processes:
        model = export_model(project, fleet.sample_data_path, Path(temporary_directory), processes)
    spec = model.spec.data
    initial_weights = fleet.compute_initial_weights(model)
    trainer = GraphTrainer(model.train_graph)
    plan = project.settings.training.create_plan(_DIVERGENCE_STEP_COUNT, seed)
    skip_reasons = _get_skip_reasons(spec)

    def compute_metrics(class_counts: Array | None, device_samples: Sequence[Samples]) -> SkewMetrics:
        emd = None if class_counts is None else skew_metrics.compute_mean_emd(class_counts)
        divergence = compute_weight_divergence(trainer, initial_weights, device_samples, plan)
        return SkewMetrics(
            emd=emd,
            total_variation=None if emd is None else emd / 2,
            wasserstein=None if "wasserstein" in skip_reasons else _compute_wasserstein(device_samples, seed),
            gamma=None if "gamma" in skip_reasons else _compute_gamma(device_samples, spec, seed),
            weight_divergence=divergence.overall if divergence else None,
            weight_divergence_by_layer=divergence.by_layer if divergence else None,
        )

    rng = np.random.default_rng(seed)
    class_counts = (
        None
        if "emd" in skip_reasons
        else np.array([count_classes(device.load_targets(), spec) for device in fleet.devices])
    )
    device_samples = _subsample_devices(fleet.devices, spec, rng)
    metrics = compute_metrics(class_counts, device_samples)
    if metrics.weight_divergence is None:
        skip_reasons["weight_divergence"] = (
            "training diverged or left every weight zero; check [training] learning_rate"
        )
    shuffled_counts = (
        None
        if class_counts is None
        else rng.multinomial(class_counts.sum(axis=1), class_counts.sum(axis=0) / class_counts.sum())
    )
    report = SkewReport(
        **dict(metrics),
        if_shuffled=compute_metrics(shuffled_counts, _shuffle_across_devices(device_samples, rng)),
        not_measured=skip_reasons,
        subsample=SubsampleSize(devices=len(device_samples), samples=sum(map(len, device_samples))),
        samples=sum(len(device.data) for device in fleet.devices),
        devices=_build_device_skews(fleet.devices, class_counts),
        picture=plot_path,
    )
    if plot_path:
        from covey.splits.skew_plot import render_skew_plot  # matplotlib is slow to import.

        plot_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(plot_path, render_skew_plot(report))
    return report


def _get_skip_reasons(spec: DataSpec) -> dict[str, str]:
    skip_reasons: dict[str, str] = {}
    if spec.class_count is None:
        skip_reasons |= dict.fromkeys(("emd", "total_variation"), "the targets are not classes")
    elif math.prod(spec.target_shape) > 1:
        skip_reasons["gamma"] = "a sample has several labels"
    if spec.input_type == "int64":
        skip_reasons |= dict.fromkeys(("wasserstein", "gamma"), "the inputs are tokens, which have no distance")
    return skip_reasons


def _build_device_skews(devices: Sequence[EmulatedDevice], class_counts: Array | None) -> list[DeviceSkew]:
    if class_counts is None:
        return [
            DeviceSkew(name=device.name, samples=len(device.data), class_counts=None, emd=None) for device in devices
        ]
    emds = skew_metrics.compute_device_emds(class_counts).tolist()
    return [
        DeviceSkew(name=device.name, samples=len(device.data), class_counts=row, emd=emd)
        for device, row, emd in zip(devices, class_counts.tolist(), emds, strict=True)
    ]


def _subsample_devices(devices: Sequence[EmulatedDevice], spec: DataSpec, rng: np.random.Generator) -> list[Samples]:
    """Sample the same fraction of each selected device, so that the devices keep their relative weights."""
    selected_data = [
        devices[index].data for index in sorted(rng.permutation(len(devices))[:_MAX_DEVICE_COUNT].tolist())
    ]
    fraction = min(_MAX_SAMPLE_COUNT, _MAX_VALUE_COUNT / math.prod(spec.input_shape)) / sum(map(len, selected_data))
    device_samples = []
    for data in selected_data:
        samples = data.load_samples()
        samples.validate(spec)
        samples = samples.require_labelled(spec)
        rows = rng.permutation(len(samples))[: max(1, round(fraction * len(samples)))]
        device_samples.append(Samples(*samples.get_batch(rows, spec)))
    return device_samples


def _shuffle_across_devices(device_samples: Sequence[Samples], rng: np.random.Generator) -> list[Samples]:
    pooled = skew_metrics.concatenate_samples(device_samples)
    rows_by_device = np.split(
        rng.permutation(len(pooled)), np.cumsum([len(samples) for samples in device_samples])[:-1]
    )
    return [pooled.select_rows(rows) for rows in rows_by_device]


def _select_features(device_samples: Sequence[Samples], max_feature_count: int, seed: int) -> list[Samples]:
    """Flatten each sample to a row, keeping the same random subset of at most `max_feature_count` features."""
    features = np.random.default_rng(seed).permutation(device_samples[0].x[0].size)[:max_feature_count]
    return [
        Samples(
            samples.x.reshape(len(samples), -1)[:, features].astype(np.float64), samples.y.reshape(len(samples), -1)
        )
        for samples in device_samples
    ]


def _compute_wasserstein(device_samples: Sequence[Samples], seed: int) -> float:
    return skew_metrics.compute_feature_wasserstein(_select_features(device_samples, _WASSERSTEIN_FEATURE_COUNT, seed))


def _compute_gamma(device_samples: Sequence[Samples], spec: DataSpec, seed: int) -> float:
    """Compute Gamma on standardised values, so that one L2 penalty suits data in any units."""
    tables = _select_features(device_samples, _GAMMA_FEATURE_COUNT, seed)
    pooled = skew_metrics.concatenate_samples(tables)
    scale_x = StandardScaler().fit(pooled.x).transform
    scale_y = np.ravel if spec.class_count else StandardScaler().fit(pooled.y).transform
    compute_min_loss = skew_metrics.compute_min_log_loss if spec.class_count else skew_metrics.compute_min_squared_error
    scaled = [Samples(scale_x(table.x), scale_y(table.y)) for table in tables]
    return skew_metrics.compute_gamma(scaled, partial(compute_min_loss, l2_penalty=_GAMMA_L2_PENALTY))
