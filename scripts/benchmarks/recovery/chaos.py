"""Trains on Fashion-MNIST while agents, coordinator and broker are killed at random, and again without kills."""

import random
import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import covey
from coordinator.subprocesses import ProcessGroup
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.harness import BROKER, COMPRESSED, COORDINATOR, ENDLESS, FleetHarness, use_perceptron
from scripts.benchmarks.results import Measurement

MAX_GAP_POINTS = 1.0

# The last agent's jobs are long enough to be checkpointed.
_AGENT_STEP_S = {"pi-0": 0.001, "pi-1": 0.001, "pi-2": 0.001, "pi-3": 0.1}
_KILL_TARGETS = [*_AGENT_STEP_S, COORDINATOR, COORDINATOR, BROKER]
# The learning rate decays, so that the model converges and the last update does not dominate the accuracy gap.
_SETTINGS = {
    **ENDLESS,
    **COMPRESSED,
    "method.buffer_size": 2,
    "training.steps": 30,
    "training.learning_rate": 0.1,
    "training.schedule": "inverse",
    "training.schedule_rounds": 30,
    "evaluation.every_seconds": 2,
}
_MIN_VERSION_COUNT = 300


@dataclass(frozen=True)
class ChaosResult:
    kill_counts: Counter[str]
    chaos_run: covey.RunSummary
    baseline_run: covey.RunSummary
    violations: list[str]

    @property
    def gap_points(self) -> float:
        return 100 * ((self.chaos_run.accuracy or 0) - (self.baseline_run.accuracy or 0))


def measure_chaos(context: SuiteContext, kills: int) -> Iterator[Measurement]:
    for seed in context.seeds:
        with context.create_directory("fleet") as directory, ProcessGroup() as process_group:
            result = run_chaos(FleetHarness(context.create_project(), directory, process_group), kills, seed)
        for label, run in (("With kills", result.chaos_run), ("Without", result.baseline_run)):
            values = {"Accuracy, %": 100 * (run.accuracy or 0), "Versions": run.versions, "Updates": run.updates}
            yield Measurement(label, values, "Run")
        yield Measurement("Kills", dict(sorted(result.kill_counts.items())), "Process")
        context.failures += result.violations
        if abs(result.gap_points) > MAX_GAP_POINTS:
            context.failures.append(f"Accuracy differs by {result.gap_points:+.2f} points; limit {MAX_GAP_POINTS}")


def run_chaos(harness: FleetHarness, kill_count: int, seed: int) -> ChaosResult:
    use_perceptron(harness.project, width=32, input_size=784, max_input=255)
    harness.start_broker()
    harness.start_coordinator(_SETTINGS)
    for (name, step_s), shard in zip(_AGENT_STEP_S.items(), _write_shards(harness), strict=True):
        harness.start_agent(name, "--step-seconds", step_s, data=shard)
    harness.wait_for_updates(1)
    kill_counts = _kill_at_random(harness, kill_count - 1, random.Random(seed))
    # The stop rule is added only at the last restart, so that every kill falls within the run however fast the machine
    # is.
    harness.kill(COORDINATOR)
    kill_counts[COORDINATOR] += 1
    settings = _SETTINGS | {"stop.versions": max(_MIN_VERSION_COUNT, covey.status(harness.project).versions + 50)}
    chaos_run = _run_to_completion(harness, settings)
    violations = _find_violations(harness, chaos_run, kill_counts)
    return ChaosResult(kill_counts, chaos_run, _run_to_completion(harness, settings, "--fresh"), violations)


def _write_shards(harness: FleetHarness) -> list[Path]:
    arrays = dict(np.load(harness.project / "train.npz"))
    shards = [harness.work_directory / f"{name}.npz" for name in _AGENT_STEP_S]
    for index, shard in enumerate(shards):
        rows = slice(index, None, len(shards))
        np.savez(shard, x=arrays["x"][rows], y=arrays["y"][rows])
    return shards


def _kill_at_random(harness: FleetHarness, kill_count: int, rng: random.Random) -> Counter[str]:
    """Kill and restart processes. A quarter of the kills skip the wait for an update, so occur during recovery."""
    targets: list[str] = []
    while len(targets) < kill_count:
        targets += rng.sample(_KILL_TARGETS, len(_KILL_TARGETS))
    del targets[kill_count:]
    for name in targets:
        if rng.random() < 0.75:
            update_count = harness.wait_for_updates(0).updates
            harness.wait_for_updates(update_count + 1)
        time.sleep(rng.uniform(0, 0.5))
        harness.kill(name)
        time.sleep(rng.uniform(0, 0.3))
        harness.restart(name)
    return Counter(targets)


def _run_to_completion(harness: FleetHarness, settings: dict[str, object], *options: str) -> covey.RunSummary:
    harness.start_coordinator(settings, *options)
    if exit_status := harness.wait_for_exit(COORDINATOR):
        raise RuntimeError(f"The coordinator exited with status {exit_status}: {harness.read_log(COORDINATOR)}")
    harness.check_running()
    return covey.status(harness.project)


def _find_violations(harness: FleetHarness, run: covey.RunSummary, kill_counts: Counter[str]) -> list[str]:
    """Return any logged corruption, and any mismatch between the acknowledged and the counted updates."""
    coordinator_log = harness.read_log(COORDINATOR, all_launches=True)
    violations = [line for line in coordinator_log.splitlines() if "corrupt" in line]
    if (run.run, run.stopped_by, run.refused) != (1, "versions", 0):
        violations.append(f"Run {run.run} was stopped by {run.stopped_by}, with {run.refused} updates rejected")
    for device in run.devices:
        agent_log = harness.read_log(device.name, all_launches=True)
        ack_count = len(set(re.findall(r"job (\d+) accepted", agent_log)))
        # A kill, or the end of the run, may fall between counting an update and logging its acknowledgement.
        if not ack_count <= device.updates <= ack_count + kill_counts[device.name] + 1:
            violations.append(f"{device.name} logged {ack_count} acknowledgements for {device.updates} updates")
    return violations
