"""Two real fleets, run by the installed commands and interrupted, with the outputs that those commands gave."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import covey
from coordinator.children import Children
from coordinator.dashboard.tables import TABLES
from coordinator.workspace import Workspace
from covey.keyholder.book import Book
from covey.keyholder.core import sum_of_masks
from edge_agent import work
from fleet_protocol.masking import Request

BIN = Path(sys.executable).parent
COLUMNS = ["temperature", "humidity", "pressure", "vibration"]
CLASSES = ["idle", "running", "faulty"]
MODEL = """\
from torch import nn


def build():
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3))
"""
DATA_SETTINGS = f'[data]\ncolumns = {json.dumps(COLUMNS)}\nlabel = "state"\nclasses = {json.dumps(CLASSES)}\n'
PLAIN_SETTINGS = f"""\
seed = 7
{DATA_SETTINGS}standardise = true
held_out = 0.25
[training]
batch_size = 8
weight_decay = 0.001
[fleet]
wait_for = 4
"""
PRIVATE_SETTINGS = f"""\
{DATA_SETTINGS}test = "test.csv"
[method]
name = "private"
job_steps = 5
[privacy]
masking = true
epsilon = 400
delta = 1e-5
local = true
releases = 6
[fleet]
wait_for = 3
"""


def run_command(*arguments, program="covey"):
    return subprocess.check_output([BIN / program, *map(str, arguments)], text=True)


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition was not met within {timeout_s} s.")
        time.sleep(0.02)
    return result


def write_table(path, seed, row_count=120):
    rng = np.random.default_rng(seed)
    lines = [",".join([*COLUMNS, "state"])]
    for label in rng.integers(0, 3, row_count):
        features = 3 + rng.normal(size=4) + 2 * np.eye(4)[label]
        lines.append(",".join([*(f"{value:.1f}" for value in features), CLASSES[label]]))
    path.write_text("\n".join(lines) + "\n")


def create_project(directory, settings):
    project = directory / "project"
    project.mkdir(parents=True)
    (project / "model.py").write_text(MODEL)
    (project / "covey.toml").write_text(settings)
    return project


def create_sysfs(directory):
    files = {
        "firmware/devicetree/base/model": "Raspberry Pi 5 Model B",
        "class/thermal/thermal_zone0/type": "cpu-thermal",
        "class/thermal/thermal_zone0/temp": "51000",
    }
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def start_agent(children, directory, work_directory, name, *options):
    sysfs = create_sysfs(work_directory / f"{directory.name}-{name}-sysfs")
    arguments = ["run", directory / f"{name}.bundle", "--data", directory / f"{name}.csv", "--sysfs", sysfs, *options]
    return children.start([BIN / "covey-agent", *arguments], work_directory / f"{directory.name}-{name}.log")


def read_run(project):
    with Workspace(project).open_run() as store, store.at_one_moment():
        return store.state(), {device.name: device for device in store.devices()}


def wait_for_version(project, version):
    wait_until(lambda: Workspace(project).runs() and read_run(project)[0].version >= version)


def suspend_with_buffered_update(coordinator, project):
    """Return whether `coordinator` is now suspended with a buffered update and an open job of `alpha`."""
    coordinator.send_signal(signal.SIGSTOP)
    os.waitpid(coordinator.pid, os.WUNTRACED)
    state, devices = read_run(project)
    if state.buffer and devices["alpha"].job:
        return True
    coordinator.send_signal(signal.SIGCONT)
    return False


def record_outputs(directory):
    """Run on a copy, because closing the last SQLite connection merges the write-ahead log into `run.db`."""
    expected_directory = directory / "expected"
    expected_directory.mkdir()
    with tempfile.TemporaryDirectory() as temporary_directory:
        project = shutil.copytree(directory / "project", Path(temporary_directory) / "project")
        for table in TABLES:
            covey.report(project, expected_directory / f"{table}.csv", table=table)
        outputs = {
            "status": json.loads(run_command("status", project, "--json")),
            "rollback_list": json.loads(run_command("rollback", project, "--list", "--json")),
            "history": [point.model_dump(mode="json") for point in covey.history(project)],
        }
    (expected_directory / "outputs.json").write_text(json.dumps(outputs))


def record_exports(directory):
    with tempfile.TemporaryDirectory() as temporary_directory:
        project = shutil.copytree(directory / "project", Path(temporary_directory) / "project")
        covey.export(project, directory / "expected/model.safetensors")
        session = onnxruntime.InferenceSession(covey.export(project, project / "model.onnx"))
    inputs = np.arange(12, dtype=np.float32).reshape(3, 4) % 5
    outputs = session.run(["output"], {"x": inputs})[0]
    (directory / "expected/onnx.json").write_text(json.dumps({"inputs": inputs.tolist(), "outputs": outputs.tolist()}))


def write_plain_run(directory, work_directory):
    project = create_project(directory, PLAIN_SETTINGS)
    tls_settings = {"broker.address": "127.0.0.1", "broker.fallbacks": ["localhost"]}
    covey.enroll(project, "alpha", directory / "alpha.bundle", allow_upgrades=True)
    covey.enroll(project, "beta", directory / "beta.bundle")
    covey.enroll(project, "stolen", directory / "stolen.bundle")
    covey.enroll(project, "tls", directory / "tls.bundle", overrides=tls_settings)
    covey.enroll(project, "revoked-tls", work_directory / "revoked-tls.bundle", overrides=tls_settings)
    covey.revoke(project, "revoked-tls")
    covey.enroll_fleet(project, "till", directory / "till.bundle", uses=5)
    step_seconds = {"alpha": "0.03", "beta": "0.01", "stolen": "0.01", "till": "0.02"}
    with Children() as children:
        coordinator = children.start([BIN / "covey", "run", project], work_directory / "plain.log")
        agents = {}
        for seed, (name, seconds) in enumerate(step_seconds.items()):
            write_table(directory / f"{name}.csv", seed)
            options = ["--stay", "--step-seconds", seconds, "--share=class-scores", "--share=feature-sums"]
            agents[name] = start_agent(children, directory, work_directory, name, *options)
        wait_for_version(project, 4)
        version = covey.rollback(project).versions
        wait_for_version(project, version + 2)
        agents["beta"].kill()
        wait_for_version(project, version + 5)
        agents["beta"] = start_agent(children, directory, work_directory, "beta", "--step-seconds=0.01")
        wait_until(lambda: read_run(project)[1]["beta"].present)
        covey.revoke(project, "stolen")
        wait_for_version(project, read_run(project)[0].version + 8)
        wait_until(lambda: suspend_with_buffered_update(coordinator, project))
        time.sleep(0.2)
        for agent in agents.values():
            agent.terminate()
        for agent in agents.values():
            agent.wait()
        coordinator.kill()
        coordinator.wait()
    shutil.rmtree(directory / "stolen.bundle.state")
    record_outputs(directory)
    record_exports(directory)
    with tempfile.TemporaryDirectory() as temporary_directory:
        _, devices = read_run(shutil.copytree(project, Path(temporary_directory) / "project"))
    pending_update = work.unpack((directory / "alpha.bundle.state/work.v1").read_bytes())
    assert isinstance(pending_update, work.Outbox)
    assert pending_update.job.id == devices["alpha"].job.id
    write_table(directory / "samples.csv", seed=9, row_count=6)
    arguments = ["predict", directory / "alpha.bundle", "--data", directory / "samples.csv", "--json"]
    predictions = run_command(*arguments, program="covey-agent").replace(f"{directory}/", "")
    (directory / "expected/predictions.json").write_text(predictions)


def get_closed_buffer(project):
    return next((buffer for buffer in read_run(project)[0].notes["buffers"] if buffer["seed"]), None)


def write_private_run(directory, work_directory):
    project = create_project(directory, PRIVATE_SETTINGS)
    write_table(project / "test.csv", seed=8)
    bundle = covey.enroll_keyholder(project, directory / "keyholder.bundle")
    with Children() as children:
        coordinator = children.start([BIN / "covey", "run", project], work_directory / "private.log")
        keyholder = children.start([BIN / "covey", "keyholder", "run", bundle], work_directory / "keyholder.log")
        for seed, name in enumerate(["alpha", "beta", "gamma"]):
            write_table(directory / f"{name}.csv", seed)
            covey.enroll(project, name, directory / f"{name}.bundle")
            options = ["--stay", "--step-seconds=0.1"]
            start_agent(children, directory, work_directory, name, *options)
            log_path = work_directory / f"private-{name}.log"
            match = wait_until(lambda path=log_path: re.search(r"this is \w+ (\w{32})", path.read_text()))
            run_command("keyholder", "approve", bundle, name, match[1])
        wait_for_version(project, 2)
        keyholder.kill()
        buffer = wait_until(lambda: get_closed_buffer(project))
        coordinator.terminate()
        coordinator.wait()
    record_outputs(directory)
    record_exports(directory)
    # Reproduce a lost reply: the key holder has recorded the seeds, and the coordinator must repeat the request.
    request = Request(seals=[(entry["seal"], entry["weight"]) for entry in buffer["entries"].values()])
    with Book(directory / "keyholder.bundle.state/book.v1") as book:
        masks = sum_of_masks(request, book)
    expected = {
        "terms": json.loads(run_command("keyholder", "show", bundle, "--json")),
        "request": request.model_dump(mode="json"),
        "masks": masks.tolist(),
    }
    (directory / "expected/keyholder.json").write_text(json.dumps(expected))
