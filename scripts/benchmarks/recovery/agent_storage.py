"""Measures an agent's job checkpoints: the time to resume from one, and the bytes that they write."""

import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from coordinator.subprocesses import ProcessGroup
from edge_agent.core.events import TrainingRequest
from edge_agent.storage.job_checkpoint import decode_job_checkpoint
from edge_agent.worker import CHECKPOINT_INTERVAL_S
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.harness import COMPRESSED, ENDLESS, FleetHarness, use_perceptron
from scripts.benchmarks.results import Measurement

_ENDLESS_JOB = {**ENDLESS, **COMPRESSED, "training.steps": 10**9}


def read_job_checkpoint(state_directory: Path) -> TrainingRequest | None:
    """Return the unfinished job that the agent has checkpointed, if there is one."""
    try:
        checkpoint = decode_job_checkpoint((state_directory / "work.v1").read_bytes())
    except FileNotFoundError:
        return None
    return checkpoint if isinstance(checkpoint, TrainingRequest) else None


def measure_restart(context: SuiteContext, trials: int) -> Iterator[Measurement]:
    with ProcessGroup() as process_group:
        harness = FleetHarness(context.create_project(), context.work_directory, process_group)
        harness.start_coordinator(_ENDLESS_JOB)
        harness.start_agent("pi", "--step-seconds", 0.01)
        harness.wait_until(lambda: read_job_checkpoint(harness.get_state_directory("pi")))
        for _ in range(trials):
            yield Measurement("Restart to first step", {"Seconds": _time_restart(harness)})


def measure_writes(context: SuiteContext, seconds: int) -> Iterator[Measurement]:
    project = use_perceptron(context.create_project("digits"), width=667)
    readings = []
    with ProcessGroup() as process_group:
        harness = FleetHarness(project, context.work_directory, process_group)
        harness.start_coordinator(_ENDLESS_JOB)
        harness.start_agent("pi", "--step-seconds", 0.5)
        harness.wait_for_status(lambda run: run.devices)
        agent = psutil.Process(harness.processes["pi"].pid)
        started_at = time.monotonic()
        while (elapsed_s := time.monotonic() - started_at) < seconds:
            harness.check_running()
            readings.append((elapsed_s, agent.io_counters().write_bytes / 1e6))
            time.sleep(1)
    yield Measurement("Agent's writes", extrapolate_writes(readings))


def extrapolate_writes(readings: list[tuple[float, float]]) -> dict[str, float]:
    """Extrapolate `readings` of (seconds, total MB) at the rate of the second half.

    The first half is excluded, because the agent spends its write budget's initial burst there.
    """
    middle_s, middle_mb = readings[len(readings) // 2]
    end_s, end_mb = readings[-1]
    hourly_mb = 3600 * (end_mb - middle_mb) / (end_s - middle_s)
    return {
        "Seconds observed": end_s,
        "MB written": end_mb,
        "MB an hour, in the second half": hourly_mb,
        "MB in the first hour, extrapolated": end_mb + hourly_mb * (1 - end_s / 3600),
    }


def _time_restart(harness: FleetHarness) -> float:
    """Return the seconds from a restart to the first step, which is one checkpoint interval before the next write."""
    harness.kill("pi")
    state_directory = harness.get_state_directory("pi")
    started_at = time.monotonic()
    previous = read_job_checkpoint(state_directory)

    def has_advanced() -> bool:
        current = read_job_checkpoint(state_directory)
        if current is None:
            return False
        return previous is None or current.completed_step_count > previous.completed_step_count

    harness.restart("pi")
    harness.wait_until(has_advanced, timeout_s=60, interval_s=0.01)
    return time.monotonic() - started_at - CHECKPOINT_INTERVAL_S
