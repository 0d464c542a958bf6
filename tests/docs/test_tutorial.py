"""Runs each code block of docs/tutorial.md with the installed commands."""

import contextlib
import csv
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import tomlkit

import covey
from coordinator.project import Project
from covey.cli import cli
from model_runtime.sessions import open_session
from tests.support import sample_datasets
from tests.support.processes import BIN_DIRECTORY

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```$", TUTORIAL.read_text(), re.MULTILINE | re.DOTALL)
FLASH_COMMAND = "covey flash"


class TutorialRunner:
    """Executes tutorial code blocks and records their standard output."""

    def __init__(self, working_directory, log_directory):
        self._working_directory = working_directory
        self._log_directory = log_directory
        self._process_group_ids = []
        self._output_by_block = {}

    def run_block(self, language, text):
        file_name_match = re.match(r"# (\S+\.(?:py|toml))\n", text)
        if language == "toml":
            self._add_settings(self._working_directory / file_name_match[1], tomlkit.parse(text))
        elif file_name_match:
            (self._working_directory / file_name_match[1]).write_text(text)
        else:
            self._run_program({"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}[language], text)

    def get_output(self, substring):
        (output,) = (output for text, output in self._output_by_block.items() if substring in text)
        return output

    def close(self):
        for process_group_id in self._process_group_ids:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process_group_id, signal.SIGKILL)

    def _run_program(self, program, text):
        # Output goes to files, because background agents would keep a pipe open.
        output, errors = (self._log_directory / f"{len(self._process_group_ids)}.{name}" for name in ("out", "err"))
        environment = os.environ | {"PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"}
        with output.open("w") as out, errors.open("w") as err:
            process = subprocess.Popen(
                [*program, text],
                cwd=self._working_directory,
                env=environment,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        self._process_group_ids.append(process.pid)
        assert process.wait(200) == 0, text + output.read_text() + errors.read_text()
        self._output_by_block[text] = output.read_text()

    @staticmethod
    def _add_settings(path, new_settings):
        document = tomlkit.parse(path.read_text())
        for section, settings in new_settings.items():
            document[section].update(settings)
        path.write_text(tomlkit.dumps(document))


def test_tutorial_produces_correct_predictions_from_csv_files(tmp_path):
    working_directory = sample_datasets.write_image_dataset(tmp_path / "afternoon").parent
    with contextlib.closing(TutorialRunner(working_directory, tmp_path)) as runner:
        for language, text in BLOCKS:
            if language != "text" and not text.startswith(FLASH_COMMAND):
                runner.run_block(language, text)

    assert "the loss falls" in runner.get_output("covey check")
    assert f": {covey.status(working_directory / 'watches').devices[0].samples} to train on" in runner.get_output(
        "covey check"
    )
    assert "[fleet] quorum is 10, 10 enrolled" in runner.get_output("covey run")
    assert covey.status(working_directory / "watches", run=1).kind == "emulated"
    summary = covey.status(working_directory / "watches")
    assert (summary.kind, summary.running, summary.refused) == ("fleet", False, 0)
    assert summary.accuracy > 0.9 and all(recall is not None for recall in summary.held_out.recalls)
    assert [bool(device.updates and device.score) for device in summary.devices] == [True] * 10
    assert "http://127.0.0.1:" in runner.get_output("covey run")
    assert "worst tenth" in runner.get_output("covey.status")
    assert "watch-10" in (working_directory / "report.html").read_text()

    # new.csv has 40 consecutive rows of each class, which give five windows.
    project = Project.load(working_directory / "watches")
    classes = project.settings.data.classes
    labels = [row["label"] for row in csv.DictReader(runner.get_output("covey-agent predict").splitlines())]
    assert np.mean(np.array(labels) == np.repeat(classes, 5)) >= 0.8
    assert runner.get_output("Predictor").startswith(f"now: {classes[-1]},")

    readings = np.loadtxt(working_directory / "example/new.csv", np.float32, delimiter=",", skiprows=1)[:, 1:]
    windows = np.array(
        [
            readings[40 * class_index + start :][:20].T
            for class_index in range(len(classes))
            for start in range(0, 21, 5)
        ]
    )
    (scores,) = open_session((working_directory / "model.onnx").read_bytes()).run(None, {"x": windows})
    assert [classes[class_index] for class_index in scores.argmax(1)] == labels
    assert Project.load(working_directory / "cameras").settings.data.classes == ("one", "two", "zero")


def test_skipped_flash_commands_have_valid_options():
    (text,) = (text for _, text in BLOCKS if text.startswith(FLASH_COMMAND))
    for line in text.splitlines():
        assert line.startswith(FLASH_COMMAND)
        assert cli.commands["flash"].make_context("flash", shlex.split(line)[2:]).params["project_directory"] == Path(
            "watches"
        )
