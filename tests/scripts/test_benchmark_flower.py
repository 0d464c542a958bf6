"""The comparison with Flower: its arithmetic, and the programs that patch the agent."""

import json
import subprocess
import sys

import pytest

from scripts.benchmarks.flower.accuracy import CounterSample, compute_costs, find_first_at_target
from scripts.benchmarks.flower.connections import compute_growth_percent
from scripts.benchmarks.flower.fleet import TimedAccuracy
from scripts.benchmarks.paths import REPOSITORY_ROOT
from tests.support.processes import needs_fashion_mnist, needs_mosquitto


def test_single_score_at_target_does_not_stop_the_clock():
    scores = [TimedAccuracy(*score) for score in enumerate([0.7, 0.85, 0.79, 0.8, 0.81])]
    assert find_first_at_target(scores).elapsed_s == 3
    assert find_first_at_target(scores[:-1]) is None


def test_cpu_time_is_interpolated_and_traffic_is_rounded_up_to_next_sample():
    samples = [CounterSample(timestamp, cpu_s=2 * timestamp, byte_count=100 * timestamp) for timestamp in range(5)]
    assert compute_costs(samples, started_at=0.5, ended_at=2.25) == (2 * 1.75, 300)


def test_memory_growth_compares_peaks_of_second_and_last_quarter():
    assert compute_growth_percent([500, 500, 100, 80, 900, 900, 125, 90]) == 25


@needs_fashion_mnist
@needs_mosquitto
@pytest.mark.full
@pytest.mark.timeout(600)
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_covey_side_runs_with_real_random_and_pooled_agents(tmp_path):
    output_file = tmp_path / "flower.json"
    command = [sys.executable, "-m", "scripts.benchmarks", "flower", "--framework=covey", "--seeds=1", "--seconds=1"]
    command += ["--case=accuracy", "--case=deltas-lenet", "--case=connections", "--connections=4"]
    subprocess.run([*command, "--keep", tmp_path, "--output", output_file], cwd=REPOSITORY_ROOT, check=True)

    values = {row["label"]: row["values"]["Covey"] for row in json.loads(output_file.read_text())["rows"]}
    # Eight devices must each fetch LeNet's 44,426 weights, at one bit or more for each.
    assert values["Traffic to 80 %, MB"][0] > 0.044
    assert values["Devices absent at the end"] == [0]
    assert {"Updates/s, LeNet", "Updates/s, LeNet, on tmpfs", "Broker killed to all reconnected, s"} < values.keys()
