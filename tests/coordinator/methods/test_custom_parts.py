"""Custom parts, loaded from a project file and named in `covey.toml`."""

import pickle
import re
from pathlib import Path

import pytest
from distributed import Client, LocalCluster
from joblib import parallel_config

import covey
from coordinator.config.settings import Settings
from coordinator.project import Project
from tests.support.memory_fleet import MemoryFleet
from tests.support.processes import build_set_arguments, run_json_command
from tests.support.quadratic_model import make_samples_with_optimum

PRINTING_PART = """
print("loading")

def return_zero(update, run):
    print("weighing")
    return 0
"""
ZERO_WEIGHT_OVERRIDES = {
    "method.name": "fedavg",
    "method.weigh": "parts.return_zero",
    "stop.versions": 3,
    "fleet.devices": 2,
}


def create_fleet(project_directory, source, **method):
    (project_directory / "covey.toml").write_text("[training]\nsteps = 1\nlearning_rate = 0.5\n[stop]\nversions = 1")
    (project_directory / "parts.py").write_text(source)
    overrides = {f"method.{key}": value for key, value in ({"name": "fedavg"} | method).items()}
    fleet = MemoryFleet(Project.load(project_directory, overrides).settings)
    fleet.add_device("pi", make_samples_with_optimum(1))
    return fleet


def test_documented_example_trains_and_is_short(digits, one_export):
    section = (Path(__file__).parents[3] / "docs/reference/custom-parts.md").read_text().partition("## Example")[2]
    source, settings = (re.search(f"```{language}\n(.*?)```", section, re.S)[1] for language in ("python", "toml"))
    assert (source + settings).count("\n") < 20
    (digits / "parts.py").write_text(source)
    with (digits / "covey.toml").open("a") as file:
        file.write(settings)
    assert covey.simulate(digits, overrides={"stop.accuracy": 0.6}).stopped_by == "accuracy"


def test_every_slot_accepts_function_or_class(tmp_path):
    source = """
from __future__ import annotations
from dataclasses import dataclass

def select(run): yield from run.fleet.idle.values()
def steps(device, run): return 2
def schedule(rounds): return 0.5
def local(plan, device, run): return plan.model_copy(update={"learning_rate": 2 * plan.learning_rate})
def attach(device, run): return {}
def admit(update, run): return None
def weigh(update, run): return 4
def ready(run): return True
def refine(weights, run): return weights + 1
def serve(served, weights, run): return -weights

class combine:
    def fold(self, update, weight, run): run.memory["last"] = weight * update.delta
    def divisor(self, buffer): return 1
    def direction(self, run): return run.memory.pop("last")

@dataclass(frozen=True)
class optimise:
    rate: float = 10
    def __call__(self, direction, run): return run.weights + self.rate * direction
"""
    slots = re.findall(r"^(?:def|class) (\w+)", source, re.M)
    fleet = create_fleet(tmp_path, source, **{slot: f"parts.py:{slot}" for slot in slots}).run()
    assert fleet.weights == [0.75 * 4 * 10 + 1]
    assert fleet.last_checkpoint.arrays["served"] == [-31]


@pytest.mark.parametrize(
    ("source", "method", "message"),
    [
        ("", {"weigh": "other.f"}, "other.py, which method.weigh names: No such file"),
        ("", {"weigh": "parts.py"}, 'write "parts.my_weigh"'),
        ("", {"weigh": 3}, "method.weigh cannot be 3"),
        ("", {"weight": "parts.f"}, "A custom part goes in method.weigh"),
        (
            "import math\ndef halve(): ...",
            {"weigh": "parts.half"},
            "no half, which method.weigh names. It defines: halve.",
        ),
        ("f = 3", {"weigh": "parts.f"}, "Make it a function"),
        ("def f(): ...", {"combine": "parts.f"}, "methods fold, divisor, direction"),
        ("def f(:", {"weigh": "parts.f"}, "(parts.py, line 1)"),
        ("\nimport no_such_module", {"weigh": "parts.f"}, "ModuleNotFoundError at line 2"),
        (
            "def f(update, run):\n    return 1 / 0",
            {"weigh": "parts.f"},
            "(method.weigh) raised ZeroDivisionError at line 2",
        ),
        ("def f(update, run):\n    raise SystemExit('a\\nb')", {"weigh": "parts.f"}, "SystemExit at line 2: a b."),
        ("def f(update): ...", {"weigh": "parts.f"}, "takes 1 positional argument but 2"),
        ("def f(update, run): ...", {"weigh": "parts.f"}, "returned None, and must return a finite number"),
        ("def f(device, run): return 0.5", {"steps": "parts.f"}, "an integer"),
        ("def f(run): return run.fleet.idle", {"select": "parts.f"}, "returned 'pi', and must return only devices"),
        ("def f(direction, run): return direction[:0]", {"optimise": "parts.f"}, "an array of shape (1,)"),
        ("def f(plan, *_): return plan.model_copy(update={'steps': 0})", {"local": "parts.f"}, "greater than 0"),
        ("def f(): ...\nf.conflict = lambda recipe: 'not so'", {"weigh": "parts.f"}, "cannot work: not so"),
        ("def f(update, run): run.notes['a'] = update.delta[0]", {"admit": "parts.f"}, "a note that JSON cannot hold"),
        ("def f(update, run): run.memory['a'] = {}", {"admit": "parts.f"}, "holds only arrays of numbers"),
        ("", {"sources": {"parts.py": ""}}, "no setting method.sources"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_error_names_cause_in_one_line(tmp_path, source, method, message):
    with pytest.raises(covey.CoveyError, match=re.escape(message)) as error:
        create_fleet(tmp_path, source, **method).run()
    assert "\n" not in str(error.value)


def test_part_can_reject_model(digits, one_export):
    (digits / "parts.py").write_text("def f(update, run): ...\nf.model_conflict = lambda spec: 'too small'")
    with pytest.raises(covey.CoveyError, match="cannot work: too small"):
        covey.simulate(digits, overrides={"method.weigh": "parts.f"})


def test_in_place_change_to_memory_is_rejected(tmp_path):
    source = "def f(update, run):\n    run.memory.setdefault('a', update.delta)[:] += 1"
    fleet = create_fleet(tmp_path, source, name="fedbuff", admit="parts.f")
    with pytest.raises(covey.CoveyError, match="read-only"):
        fleet.run()


def test_serialized_settings_contain_part_source(tmp_path):
    settings = create_fleet(tmp_path, PRINTING_PART, weigh="parts.return_zero").settings
    (tmp_path / "parts.py").unlink()
    for restored_settings in (
        pickle.loads(pickle.dumps(settings)),
        Settings.model_validate_json(settings.model_dump_json(exclude_unset=True)),
    ):
        assert restored_settings.build_recipe().weigh(None, None) == 0


@pytest.mark.parametrize("command", ["emulate", pytest.param("simulate", marks=pytest.mark.full)])
def test_printed_output_does_not_corrupt_json(digits, command):
    (digits / "parts.py").write_text(PRINTING_PART)
    summary = run_json_command(command, digits, *build_set_arguments(**ZERO_WEIGHT_OVERRIDES))
    assert summary["versions"] == 3
    assert summary["accuracy"] < 0.2


def assert_part_applies_only_where_configured(digits):
    (digits / "parts.py").write_text(PRINTING_PART)
    methods = ["fedavg", "fedavg:weigh=", "sageflow"]
    trials = covey.compare(digits, methods, seeds=1, jobs=2, overrides=ZERO_WEIGHT_OVERRIDES).trials
    assert [trial.scores[-1].loss < trial.scores[0].loss for trial in trials] == [False, True, True]


def test_part_is_used_by_comparison_workers(digits, one_export, capfd):
    assert_part_applies_only_where_configured(digits)
    assert capfd.readouterr().out == ""


@pytest.mark.full
def test_part_is_used_by_dask_workers(digits, one_export):
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as cluster, Client(cluster), parallel_config(backend="dask"):
        assert_part_applies_only_where_configured(digits)
