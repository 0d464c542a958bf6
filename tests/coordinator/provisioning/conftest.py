"""Fixtures that run a project's coordinator, broker and agents as real processes."""

import pytest

import covey
from coordinator.project import write_settings
from tests.support.processes import wait_until


class ProvisioningHarness:
    """A project whose broker uses mutual TLS, with the commands that its operator and its devices run."""

    def __init__(self, project, directory, start):
        self.project = project
        self.directory = directory
        self._start_process = start
        no_stop_rules = {"stop.accuracy": None, "stop.versions": None, "stop.seconds": None}
        self.update_settings({"broker.address": "127.0.0.1", **no_stop_rules})

    def update_settings(self, changes):
        write_settings(self.project, changes)

    def enroll(self, name, **options):
        return covey.enroll(self.project, name, self.directory / f"{name}.bundle", **options)

    def start_coordinator(self):
        process = self._start_process("run", self.project)
        self.wait_for_log(process, "trains by the method")
        return process

    def start_agent(self, bundle, *arguments, state=None):
        """Start an agent, throttled so that it leaves CPU time for the other processes."""
        state = self.directory / f"{state or bundle.stem}.state"
        arguments = ["--data", self.project / "train.npz", "--state", state, "--step-seconds", 0.02, *arguments]
        return self._start_process("run", bundle, *arguments, program="covey-agent")

    def wait_for_log(self, process, text, min_count=1):
        def is_logged():
            has_exited = process.poll() is not None
            log_text = process.log.read_text()
            assert log_text.count(text) >= min_count or not has_exited, log_text
            return log_text.count(text) >= min_count

        wait_until(is_logged)

    def get_device(self, name):
        return next(device for device in covey.status(self.project).devices if device.name == name)

    def wait_for_training(self, agent):
        self.wait_for_log(agent, "accepted", agent.log.read_text().count("accepted") + 2)


@pytest.fixture
def harness(digits, tmp_path, start):
    return ProvisioningHarness(digits, tmp_path, start)
