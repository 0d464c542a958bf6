"""Tests the methods that need more from a device than plain training, with a real broker and real agents."""

import json
import shutil
import signal

import numpy as np
import pytest

import covey
from coordinator.methods.registry import GLOBAL_MODEL_PRESETS, PRESETS
from coordinator.subprocesses import ProcessGroup
from fleet_protocol.disclosures import DISCLOSURE_NAMES
from tests.support.processes import BIN_DIRECTORY, needs_mosquitto, run_command, start_broker, wait_until

pytestmark = needs_mosquitto

# fedpr needs a model with prompts, so it has a separate test.
METHODS = [name for name in PRESETS if name not in {*GLOBAL_MODEL_PRESETS, "fedpr"}]
DEVICE_NAMES = ("a", "b", "c")
PUBLIC_SAMPLE_COUNT = 200


class PersistentAgentFleet:
    """Runs three agents that stay connected across runs. Each has mostly a different third of the classes."""

    def __init__(self, template_directory, directory, process_group):
        self.directory = directory
        self.project = shutil.copytree(template_directory, directory / "project")
        self._process_group = process_group
        self._agents = {}
        _, endpoint = start_broker("mosquitto", directory, process_group)
        self._base_overrides = {"broker.url": endpoint.url, "fleet.wait_for": len(DEVICE_NAMES)}
        self._split_data()
        for name in DEVICE_NAMES:
            covey.enroll(self.project, name, directory / f"{name}.bundle", overrides=self._base_overrides)
            self.start_agent(name)

    def _split_data(self):
        train_set = np.load(self.project / "train.npz")
        np.savez(self.project / "public.npz", x=train_set["x"][:PUBLIC_SAMPLE_COUNT])
        x = train_set["x"][PUBLIC_SAMPLE_COUNT:]
        y = train_set["y"][PUBLIC_SAMPLE_COUNT:]
        # Every fourth sample is assigned round-robin, and the others by label.
        sample_indices = np.arange(len(y))
        device_indices = np.where(sample_indices % 4, y % 3, sample_indices // 4 % 3)
        for index, name in enumerate(DEVICE_NAMES):
            np.savez(self.directory / f"{name}.npz", x=x[device_indices == index], y=y[device_indices == index])

    def _start_process(self, name, program, *arguments):
        (self.directory / f"{name}.log").unlink(missing_ok=True)
        command = [str(BIN_DIRECTORY / program), *map(str, arguments)]
        return self._process_group.start_process(command, self.directory / f"{name}.log")

    def start_agent(self, name, disclosures=DISCLOSURE_NAMES):
        arguments = ["run", self.directory / f"{name}.bundle", "--data", self.directory / f"{name}.npz", "--stay"]
        arguments += [f"--share={disclosure}" for disclosure in disclosures]
        self._agents[name] = self._start_process(name, "covey-agent", *arguments)

    def stop_agent(self, name, stop_signal=signal.SIGTERM):
        self._agents[name].send_signal(stop_signal)
        self._agents[name].wait(60)

    def start_coordinator(self, overrides):
        options = [f"--set={name}={'' if value is None else value}" for name, value in overrides.items()]
        return self._start_process("coordinator", "covey", "run", self.project, "--fresh", *options)

    def read_log(self, name):
        """Return the log of the latest launch of the process `name`."""
        return (self.directory / f"{name}.log").read_text()

    def build_overrides(self, method):
        overrides = self._base_overrides | {"method.name": method, "stop.accuracy": None}
        if method in ("fccl", "mutual-kl"):
            overrides["data.public"] = "public.npz"
        return overrides

    def run_method(self, method, **settings):
        """Complete a new run. In `settings`, `stop__steps` stands for `stop.steps`."""
        overrides = {name.replace("__", "."): value for name, value in settings.items()}
        return covey.run(self.project, overrides=self.build_overrides(method) | overrides, fresh=True)

    def run_until(self, condition, overrides, *, fresh=False):
        """Run the coordinator in this process, and interrupt it once its summary satisfies `condition`."""

        def interrupt_if_satisfied(summary):
            if condition(summary):
                signal.raise_signal(signal.SIGINT)

        return covey.run(self.project, overrides=overrides, fresh=fresh, watch=interrupt_if_satisfied)

    def evaluate_served_model(self, name):
        """Return whether the device serves a personal model, and that model's accuracy on all of the device's data."""
        data_path = self.directory / f"{name}.npz"
        arguments = ["predict", self.directory / f"{name}.bundle", "--data", data_path, "--json"]
        result = json.loads(run_command(*arguments, program="covey-agent").stdout)
        labels = [prediction["label"] for prediction in result["predictions"]]
        return result["personal"], np.mean(labels == np.load(data_path)["y"])


@pytest.fixture(scope="module")
def fleet(digits_template, tmp_path_factory):
    with ProcessGroup() as process_group:
        yield PersistentAgentFleet(digits_template, tmp_path_factory.mktemp("fleet"), process_group)


@pytest.fixture
def withhold_disclosures(fleet):
    """Yield a function that restarts agent `c` without `--share`. The agent is restored after the test."""

    def restart_agent(disclosures=()):
        fleet.stop_agent("c")
        fleet.start_agent("c", disclosures)
        # The runs wait for only two devices, so they could end before this agent has started.
        wait_until(lambda: "connected to" in fleet.read_log("c"))

    yield restart_agent
    restart_agent(DISCLOSURE_NAMES)


def get_required_step_count(method):
    # A FedMeta job has a single step.
    return 150 if method.startswith("fedmeta") else 900


def assert_converged(summary):
    assert summary.stopped_by == "steps"
    for device in summary.devices:
        assert device.updates > 0
        assert device.failures_in_a_row == 0
    personal_metrics = summary.held_out and summary.held_out.personal
    assert (personal_metrics or summary).accuracy > 0.75


@pytest.mark.parametrize("method", METHODS)
def test_method_converges_and_devices_serve_better_model(method, fleet):
    summary = fleet.run_method(method, stop__steps=get_required_step_count(method))
    assert_converged(summary)
    for device in summary.devices:
        predictor = covey.Predictor(fleet.directory / f"{device.name}.bundle")
        personal_score = device.score and device.score.personal
        if personal_score:
            assert personal_score.is_served == (personal_score.accuracy >= device.score.accuracy)
            assert predictor.is_personal == personal_score.is_served
        else:
            assert not predictor.is_personal


@pytest.mark.full
@pytest.mark.parametrize("method", METHODS)
def test_method_converges_after_coordinator_and_agent_are_killed(method, fleet):
    overrides = fleet.build_overrides(method) | {"stop.versions": None}
    previous_run_count = len(list(fleet.project.glob(".covey/runs/*")))

    def has_new_run_trained():
        summary = covey.status(fleet.project)
        return summary.run > previous_run_count and summary.updates >= 9

    coordinator = fleet.start_coordinator(overrides)
    wait_until(lambda: "trains by" in fleet.read_log("coordinator"))
    wait_until(has_new_run_trained)
    coordinator.kill()
    fleet.stop_agent("a", signal.SIGKILL)
    coordinator.wait()
    killed = covey.status(fleet.project)

    # `fleet.wait_for` delays only the start of a run. With a step limit, b and c could finish before a has rejoined.
    fleet.start_agent("a")
    rejoined = fleet.run_until(lambda run: run.devices[0].updates > killed.devices[0].updates, overrides)
    assert rejoined.devices[0].updates > killed.devices[0].updates
    step_limit = rejoined.steps + get_required_step_count(method)
    finished = covey.run(fleet.project, overrides=overrides | {"stop.steps": step_limit})
    assert finished.run == killed.run
    assert_converged(finished)


def test_device_serves_personal_model_only_while_it_is_better(fleet):
    fleet.run_method("default", stop__versions=4, data__held_out=0.2)
    is_personal, global_accuracy = fleet.evaluate_served_model("a")
    assert not is_personal

    fleet.run_method("finetune", stop__versions=4, method__adapt_steps=200)
    is_personal, personal_accuracy = fleet.evaluate_served_model("a")
    assert is_personal
    assert personal_accuracy > global_accuracy + 0.03

    summary = fleet.run_method("finetune", stop__steps=1500, method__adapt_rate=50.0)
    assert summary.held_out.personal.serving == 0
    is_personal, fallback_accuracy = fleet.evaluate_served_model("a")
    assert not is_personal
    assert fallback_accuracy > 0.75


def test_local_model_survives_agent_kill(fleet):
    def have_all_devices_trained(run):
        return len(run.devices) == len(DEVICE_NAMES) and all(device.updates > 20 for device in run.devices)

    overrides = fleet.build_overrides("alone")
    fleet.run_until(have_all_devices_trained, overrides, fresh=True)
    fleet.stop_agent("a", signal.SIGKILL)
    shutil.rmtree(fleet.directory / "a.bundle.state/served")
    fleet.start_agent("a")
    # At this learning rate, only a model that was restored from disk can be accurate.
    time_limit_s = covey.status(fleet.project).seconds + 4
    covey.run(fleet.project, overrides=overrides | {"training.learning_rate": 1e-9, "stop.seconds": time_limit_s})
    is_personal, accuracy = fleet.evaluate_served_model("a")
    assert is_personal
    assert accuracy > 0.9


def test_run_with_local_models_cannot_be_rolled_back(fleet):
    fleet.run_method("alone", stop__versions=3)
    with pytest.raises(covey.CoveyError, match="keeps no earlier one"):
        covey.rollback(fleet.project)


def test_device_without_trained_local_model_keeps_served_model(fleet, withhold_disclosures):
    fleet.run_method("default", stop__steps=900)
    withhold_disclosures()
    fleet.run_method("mutual-kl", stop__versions=1, method__distil_steps=0, fleet__wait_for=2)
    _, accuracy = fleet.evaluate_served_model("c")
    assert accuracy > 0.75


def test_device_without_required_disclosure_is_excluded(fleet, withhold_disclosures, caplog):
    withhold_disclosures()
    summary = fleet.run_method("fedftg", stop__seconds=4, fleet__wait_for=2)
    assert "reveal how many samples of each class it holds; only those with --share class-counts" in caplog.text
    assert [device.updates > 0 for device in summary.devices] == [True, True, False]
    assert "the method needs --share class-counts" in fleet.read_log("c")
