"""The result models of `covey skew`."""

from pathlib import Path

from pydantic import ConfigDict

from fleet_protocol.data_model import DataModel

METRIC_TITLES = {
    "emd": "EMD",
    "total_variation": "total variation",
    "wasserstein": "1-Wasserstein",
    "gamma": "Gamma",
    "weight_divergence": "weight divergence",
}


class _FrozenSkewModel(DataModel):
    model_config = ConfigDict(frozen=True)


class DeviceSkew(_FrozenSkewModel):
    name: str
    samples: int
    class_counts: list[int] | None
    """The sample counts, indexed by label."""
    emd: float | None


class SkewMetrics(_FrozenSkewModel):
    """The heterogeneity metrics, which the modules `skew_metrics` and `weight_divergence` define."""

    emd: float | None
    total_variation: float | None
    wasserstein: float | None
    gamma: float | None
    weight_divergence: float | None
    weight_divergence_by_layer: dict[str, float | None] | None


class SubsampleSize(_FrozenSkewModel):
    """The size of the subsample for the feature and weight metrics. The label metrics use every sample."""

    devices: int
    samples: int


class SkewReport(SkewMetrics):
    if_shuffled: SkewMetrics
    """The metrics after randomly reassigning the samples with the same device sizes: the baseline due to chance."""
    not_measured: dict[str, str]
    """The reason why each null metric was skipped, by metric name."""
    subsample: SubsampleSize
    samples: int
    devices: list[DeviceSkew]
    picture: Path | None
    """The PNG file of the plot, if one was written. The field name is a key of `covey skew --json`."""

    @property
    def headline(self) -> str:
        sizes = [device.samples for device in self.devices]
        class_counts = self.devices[0].class_counts
        size_range = f"{min(sizes):,}" if min(sizes) == max(sizes) else f"{min(sizes):,} to {max(sizes):,}"
        class_summary = f" in {len(class_counts):,} classes" if class_counts else ""
        noun = "devices" if len(sizes) > 1 else "device"
        return f"{len(sizes):,} {noun}, {self.samples:,} samples{class_summary}, {size_range} on each"
