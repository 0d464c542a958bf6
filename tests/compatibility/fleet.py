"""A fleet of the installed commands, which runs on an extracted fixture."""

import itertools
import re

from tests.compatibility import internals
from tests.support.processes import BIN_DIRECTORY, wait_until

EXIT_TIMEOUT_S = 90
PLAIN_DEVICES = ["alpha", "beta", "till"]
# The agents of the plain run were started with these disclosures.
PLAIN_AGENT_OPTIONS = ["--share=class-scores", "--share=feature-sums", "--step-seconds=0.005"]
PRIVATE_DEVICES = ["alpha", "beta", "gamma"]
PRIVATE_RELEASE_COUNT = 6


class FixtureFleet:
    """A fixture's processes. The broker listens on a free port, not the one in the stored identity and bundles."""

    def __init__(self, directory, process_group):
        self.directory = directory
        self.project = directory / "project"
        self._process_group = process_group
        self._port = internals.find_free_port()
        self._broker_option = f"--broker=mqtt://127.0.0.1:{self._port}"
        self._log_numbers = itertools.count()

    def start_coordinator(self, *settings):
        options = [f"--set={setting}" for setting in (f"broker.port={self._port}", *settings)]
        return self._start([BIN_DIRECTORY / "covey", "run", self.project, *options])

    def start_agent(self, name, *options, program=(BIN_DIRECTORY / "covey-agent",)):
        arguments = ["run", self.directory / f"{name}.bundle", "--data", self.directory / f"{name}.csv"]
        return self._start([*program, *arguments, self._broker_option, *options])

    def start_keyholder(self):
        return self._start(
            [BIN_DIRECTORY / "covey", "keyholder", "run", self.directory / "keyholder.bundle", self._broker_option]
        )

    def _start(self, arguments):
        log_path = self.directory / f"process-{next(self._log_numbers)}.log"
        process = self._process_group.start_process(list(map(str, arguments)), log_path)
        process.log_path = log_path
        return process


def wait_for_success(process):
    assert process.wait(EXIT_TIMEOUT_S) == 0, process.log_path.read_text()


def list_accepted_jobs(agent):
    return [int(number) for number in re.findall(r"job (\d+) accepted", agent.log_path.read_text())]


def wait_for_accepted_jobs(agent, job_count):
    """Return the numbers of the accepted jobs of `agent`, once there are at least `job_count`."""
    wait_until(lambda: agent.poll() is not None or len(list_accepted_jobs(agent)) >= job_count)
    numbers = list_accepted_jobs(agent)
    assert len(numbers) >= job_count, agent.log_path.read_text()
    return numbers
