"""Installs `fake_docker.py` on a PATH as `docker`, so that no test uses a real engine."""

import json
import os
import random
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from coordinator.broker.mosquitto import find_mosquitto
from tests.support.processes import BIN_DIRECTORY

SHELL_SPECIAL_TEXT = """it's $HOME "quoted" ${x} #1"""

_REQUIRED_EXECUTABLES = ["env", "mv", "sleep", "grep", "dirname"]


def build_path_without_engines(bin_directory):
    bin_directory.mkdir(parents=True)
    for executable in filter(None, [*map(shutil.which, _REQUIRED_EXECUTABLES), find_mosquitto()]):
        (bin_directory / Path(executable).name).symlink_to(executable)
    return f"{bin_directory}{os.pathsep}{BIN_DIRECTORY}"


class FakeContainerEngine:
    def __init__(self, state_directory, extra_search_path="", **config):
        self.state_directory = state_directory
        self.executable = state_directory / "bin" / "docker"
        self.search_path = os.pathsep.join(
            filter(None, [build_path_without_engines(state_directory / "bin"), extra_search_path])
        )
        # Each engine gets a random loopback address, because all fleets use the same ports.
        self._config = {"address": ".".join(map(str, [127, *random.SystemRandom().choices(range(1, 255), k=3)]))}
        self.configure(**config)
        command = [sys.executable, str(Path(__file__).with_name("fake_docker.py")), str(state_directory)]
        self.executable.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        self.executable.chmod(0o700)

    def configure(self, **config):
        self._config |= config
        (self.state_directory / "config.json").write_text(json.dumps(self._config))

    def run(self, *arguments, check=True):
        environment = os.environ | {"PATH": self.search_path}
        result = subprocess.run(
            [self.executable, *map(str, arguments)], capture_output=True, text=True, env=environment
        )
        assert not (check and result.returncode), result.stdout + result.stderr
        return result

    def get_calls(self, subcommand):
        """Return the remaining arguments of each recorded call of `subcommand`."""
        calls = map(json.loads, (self.state_directory / "calls.jsonl").read_text().splitlines())
        return [arguments[1:] for arguments in calls if arguments[0] == subcommand]

    def list_containers(self):
        return sorted(directory.name for directory in self.state_directory.glob("containers/*"))

    def find_container(self, name_suffix):
        return next(name for name in self.list_containers() if name.endswith(name_suffix))

    def is_healthy(self, name):
        spec = json.loads((self.state_directory / "containers" / name / "spec.json").read_text())
        return self.run("exec", name, *spec["healthcheck"]["test"][1:], check=False).returncode == 0
