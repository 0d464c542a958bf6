"""The quantities that are measured for both frameworks."""

from collections.abc import Mapping
from dataclasses import dataclass

from scripts.benchmarks.results import Comparison, Measurement

FLOWER = "Flower"


@dataclass(frozen=True)
class Metric:
    """A row of the table, with Covey's target as a minimum ratio to Flower or as a maximum value."""

    label: str
    higher_is_better: bool = False
    min_ratio: float | None = None
    max_value: float | None = None


def create_measurements(framework: str, values: Mapping[Metric, float], table: str = "") -> list[Measurement]:
    measurements = []
    for metric, value in values.items():
        comparison = Comparison(
            baseline=FLOWER,
            higher_is_better=metric.higher_is_better,
            min_ratio=metric.min_ratio,
            max_value=metric.max_value,
        )
        measurements.append(Measurement(metric.label, {framework: value}, table, comparison))
    return measurements
