"""The suites' registry, command line and derived figures. Nothing here asserts a duration."""

import inspect
import json
import math
import subprocess
import sys

import numpy as np
import pytest

from coordinator.methods.registry import GLOBAL_MODEL_PRESETS
from coordinator.methods.semi_sync import RoundWeight
from scripts.benchmarks.components.aggregation import time_aggregator
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.paths import REPOSITORY_ROOT
from scripts.benchmarks.recovery.agent_storage import extrapolate_writes
from scripts.benchmarks.recovery.soak import compute_peaks
from scripts.benchmarks.registry import SUITES
from scripts.benchmarks.simulated.membership import find_time_at_target
from scripts.benchmarks.simulated.project_files.parts import LinearRoundWeight


@pytest.mark.parametrize("name", SUITES)
def test_suite_function_takes_exactly_its_options(name):
    suite = SUITES[name]
    _, *parameters = inspect.signature(suite.load_function()).parameters
    assert set(parameters) == {*suite.arguments, *(option.name for option in suite.options)}


def test_command_records_its_arguments_and_selected_cases(tmp_path):
    output_file = tmp_path / "codecs.json"
    arguments = ["codecs", "--case", "LeNet", "--keep", str(tmp_path), "--output", str(output_file)]
    subprocess.run([sys.executable, "-m", "scripts.benchmarks", *arguments], cwd=REPOSITORY_ROOT, check=True)
    result = json.loads(output_file.read_text())
    assert result["command"].split() == ["scripts/benchmark", *arguments]
    assert result["case_patterns"] == ["LeNet"]
    assert result["versions"]["numpy"] == np.__version__
    # Three codecs encode and decode, and a patch has three operations.
    assert [list(row["values"]) for row in result["rows"]] == [["LeNet"]] * (3 * 2 + 3)


def test_cases_are_selected_by_glob_in_their_own_order(tmp_path):
    context = SuiteContext(tmp_path, case_patterns=("default", "fedavg*"))
    assert context.select_cases(["fedavg", "fedavgm", "fedbuff", "default"]) == ["fedavg", "fedavgm", "default"]


def test_pattern_without_match_lists_the_cases(tmp_path):
    with pytest.raises(ValueError, match=r"'fedsgd'.*\['fedavg'\]"):
        SuiteContext(tmp_path, case_patterns=("fedsgd",)).select_cases(["fedavg"])


@pytest.mark.parametrize("method", GLOBAL_MODEL_PRESETS)
def test_synthetic_updates_drive_method_through_three_server_steps(method):
    updates_s, steps_s = time_aggregator(GLOBAL_MODEL_PRESETS[method]().recipe(), tensor_sizes=(20, 4))
    assert len(steps_s) == 3
    assert len(updates_s) >= 3


def test_fedbuff_steps_once_for_each_full_buffer():
    updates_s, _ = time_aggregator(GLOBAL_MODEL_PRESETS["fedbuff"](buffer_size=4).recipe(), tensor_sizes=(20, 4))
    assert len(updates_s) == 3 * 4


def test_ablation_weight_overrides_a_method_of_round_weight():
    """If `RoundWeight` renamed that method, the ablation would silently measure the default."""
    (name,) = (name for name, value in vars(LinearRoundWeight).items() if inspect.isfunction(value))
    assert getattr(RoundWeight(0.35), name)(100, 1) == 10
    assert getattr(LinearRoundWeight(0.35), name)(100, 1) == 100


@pytest.mark.parametrize(("recalls", "expected_s"), [([0.9, 0.1, 0.8, 0.9], 20), ([0.9, 0.1, 0.1, 0.9], math.inf)])
def test_time_at_target_needs_two_consecutive_values(recalls, expected_s):
    assert find_time_at_target(np.array([0, 10, 20, 30]), np.array(recalls), target=0.8) == expected_s


def test_writes_are_extrapolated_from_second_half():
    values = extrapolate_writes([(0, 0), (300, 30), (600, 35)])
    assert values["MB an hour, in the second half"] == 60  # 5 MB in 5 minutes
    assert values["MB in the first hour, extrapolated"] == pytest.approx(35 + 50)


def test_soak_peaks_cover_only_their_quarter():
    readings = [{"memory": value} for value in (9, 1, 3, 4, 9, 9, 6, 5)]
    assert [compute_peaks(readings, quarter)["memory"] for quarter in (1, 2, 3, 4)] == [9, 4, 9, 6]


def test_sample_is_recovered_only_by_a_unit_that_it_dominates():
    import torch

    from scripts.benchmarks.components.sample_recovery import compute_recovered_fraction

    # The first unit was active for sample 0 alone, the second for samples 1 and 2, and the third for none.
    weight_delta = torch.tensor([[-2.0, 0, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0]])
    bias_delta = torch.tensor([-2.0, 2, 0])
    assert compute_recovered_fraction(torch.eye(4), weight_delta, bias_delta) == 1 / 4


def test_step_models_accept_their_input_shapes():
    """Some models are loaded from `models/` by name, which no static check covers."""
    import torch

    from scripts.benchmarks.components.step_models import MODELS

    for name, (build_model, input_shape) in MODELS.items():
        batch = torch.zeros(2, *input_shape, dtype=torch.int64 if name == "transformer" else torch.float32)
        assert len(build_model()(batch)) == 2, name
