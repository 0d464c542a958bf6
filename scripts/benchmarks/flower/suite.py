"""Runs the cases of the comparison with Flower."""

import logging
import sys
from collections.abc import Iterator

from coordinator.broker.mosquitto import find_mosquitto
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.flower import accuracy, connections, crashes, footprint, throughput
from scripts.benchmarks.flower.environments import ensure_flower_environment, read_package_version
from scripts.benchmarks.flower.metrics import FLOWER
from scripts.benchmarks.flower.testbed import Testbed
from scripts.benchmarks.results import COVEY, Measurement

logger = logging.getLogger("benchmark")

_CASES = {
    "accuracy": accuracy.measure_time_to_accuracy,
    "install": footprint.measure_install_size,
    "launch": footprint.measure_launch,
    "deltas-lenet": throughput.measure_lenet_throughput,
    "deltas-45mb": throughput.measure_large_throughput,
    "crashes": crashes.measure_crashes,
    "idle": footprint.measure_idle_device,
    "connections": connections.measure_connections,
}


def measure_frameworks(
    context: SuiteContext, framework: str | None, seconds: float | None, connections: int, overrides: tuple[str, ...]
) -> Iterator[Measurement]:
    if sys.platform != "linux" or not find_mosquitto():
        raise RuntimeError("This suite needs Linux and Mosquitto (on Debian: apt install mosquitto).")
    if not all("=" in override for override in overrides):
        raise ValueError(f"--set is {overrides}; expected KEY=VALUE.")
    case_names = context.select_cases(_CASES)
    frameworks = (framework,) if framework else (COVEY, FLOWER)
    if FLOWER in frameworks:
        environment = ensure_flower_environment()
        for package in ("flwr", "grpcio", "numpy", "torch"):
            context.versions[f"Flower's {package}"] = read_package_version(environment, package)
    settings = dict(override.split("=", 1) for override in overrides)
    testbed = Testbed(context, frameworks, seconds, connections, settings)
    for name in case_names:
        try:
            yield from _CASES[name](testbed)
        except Exception as error:  # The cases are independent, so the others still run.
            logger.exception("Case %s failed", name)
            context.failures.append(f"{name}: {error!r}")
