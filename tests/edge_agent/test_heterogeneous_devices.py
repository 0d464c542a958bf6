"""Tests agent processes with different hardware and limits, over a real broker."""

import re
import shutil
from datetime import datetime, timedelta
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil
import pytest

import covey
from scripts.benchmarks.harness import ENDLESS
from scripts.benchmarks.recovery.agent_storage import read_job_checkpoint
from tests.edge_agent.fake_sysfs import JETSON_SYSFS, RASPBERRY_PI_SYSFS, write_sysfs
from tests.support.processes import run_command, run_json_command


def has_loaded_torch(process):
    return any("torch" in library.path for library in psutil.Process(process.pid).memory_maps())


def test_torch_and_graph_devices_train_one_model_and_status_shows_each_board(harness):
    jetson_directory = harness.work_directory / "jetson"
    jetson_directory.mkdir()
    model_file = shutil.copy(harness.project / "model.py", jetson_directory)
    jetson_sysfs = write_sysfs(JETSON_SYSFS, jetson_directory)
    torch_options = ["--torch-model", model_file, "--sysfs", jetson_sysfs, "--max-temperature", 95]
    harness.start_agent("jetson", "--no-gpu", "--step-seconds", 0.002, *torch_options)
    pi_sysfs = write_sysfs(RASPBERRY_PI_SYSFS, harness.work_directory / "pi")
    harness.start_agent("pi", "--no-gpu", "--step-seconds", 0.002, "--sysfs", pi_sysfs)
    hours = "-".join(f"{datetime.now() + timedelta(hours=offset_h):%H:%M}" for offset_h in (3, 5))
    harness.start_agent("night", "--hours", hours)
    harness.start_coordinator(ENDLESS)
    run = harness.wait_for_status(
        lambda run: [device.updates > 10 for device in run.devices] == [True, False, True] and (run.accuracy or 0) > 0.9
    )
    assert run.refused == 0
    assert not any(device.problem for device in run.devices)
    assert (has_loaded_torch(harness.processes["jetson"]), has_loaded_torch(harness.processes["pi"])) == (True, False)

    jetson, night, pi = run_json_command("status", harness.project)["devices"]
    assert (jetson["board"]["backend"], jetson["board"]["temperature_c"]) == ("torch-cpu", 83)
    assert pi["board"] == {
        "model": "Raspberry Pi 4 Model B Rev 1.4",
        "version": metadata.version("covey"),
        "backend": "onnxruntime-cpu",
        "temperature_c": 52,
        "throttled": False,
        "undervoltage": False,
    }
    assert (night["state"], night["updates"]) == ("unavailable", 0)
    assert "declined" not in harness.read_log("night")
    table = run_command("status", harness.project).stdout
    assert all(text in table for text in ("Jetson Orin Nano", "torch-cpu", "52 C", f"outside its hours, {hours}"))


def test_job_is_declined_before_it_exceeds_memory_limit(harness):
    # The repeated digits take 29 MB as bytes, and over 400 MB in a step that uses them as one batch.
    with np.load(harness.project / "train.npz") as digits:
        rows = np.arange(450_000) % len(digits["y"])
        np.savez(harness.work_directory / "many.npz", x=digits["x"].astype(np.uint8)[rows], y=digits["y"][rows])
    harness.start_agent("large-data", "--no-gpu", "--max-memory-mb", 200, data=harness.work_directory / "many.npz")
    harness.start_agent("small-data", "--no-gpu", "--max-memory-mb", 200, "--threads", 4, "--step-seconds", 0.01)
    harness.start_agent("tiny-limit", "--max-memory-mb", 20)
    harness.start_coordinator(ENDLESS | {"training.batch_size": 450_000, "training.steps": 2})
    run = harness.wait_for_status(
        lambda run: [bool(device.problem or device.updates) for device in run.devices] == [True] * 3
    )
    large_data, small_data, tiny_limit = run.devices
    assert "limit of 200 MB" in large_data.problem
    assert "limit of 20 MB" in tiny_limit.problem
    assert small_data.updates
    status = Path(f"/proc/{harness.processes['large-data'].pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 < 200e6


@pytest.mark.full
def test_device_with_different_model_file_declines_jobs_until_corrected(harness):
    modified_model = harness.work_directory / "mine.py"
    modified_model.write_text((harness.project / "model.py").read_text().replace("/ 8", "/ 9"))
    harness.start_agent("jetson", "--torch-model", modified_model)
    harness.start_coordinator(ENDLESS)
    run = harness.wait_for_status(lambda run: run.devices and run.devices[0].problem)
    assert "mine.py is refused" in run.devices[0].problem
    assert not covey.status(harness.project).updates
    assert f"{modified_model} is not the coordinator's model" in harness.read_log("jetson")
    doctor_arguments = [
        "doctor",
        harness.work_directory / "jetson.bundle",
        "--state",
        harness.get_state_directory("jetson"),
        "--torch-model",
        modified_model,
    ]
    doctor_arguments += ["--data", harness.project / "train.npz"]
    assert "is not the coordinator's model" in run_command(*doctor_arguments, program="covey-agent").stdout
    shutil.copy(harness.project / "model.py", modified_model)
    assert harness.wait_for_updates(1).refused == 0
    assert run_command(*doctor_arguments, program="covey-agent").returncode == 0


@pytest.mark.full
def test_clock_loss_during_job_uploads_steps_and_pauses_training(harness):
    hours = "-".join(f"{datetime.now() + timedelta(hours=offset_h):%H:%M}" for offset_h in (-3, 3))
    harness.start_agent(
        "pi",
        "--hours",
        hours,
        "--step-seconds",
        0.01,
        "--sysfs",
        write_sysfs(RASPBERRY_PI_SYSFS, harness.work_directory),
    )
    harness.start_coordinator(ENDLESS | {"training.steps": 10**9})
    harness.wait_until(lambda: read_job_checkpoint(harness.get_state_directory("pi")))
    timesync_directory = harness.work_directory / "run/systemd/timesync"
    timesync_directory.mkdir(parents=True)
    (device,) = harness.wait_for_status(lambda run: run.devices[0].state == "unavailable").devices
    assert device.updates == 1
    assert device.cut_short == device.unavailable
    assert "clock is not set" in device.unavailable
    (timesync_directory / "synchronized").touch()
    harness.wait_for_status(lambda run: run.devices[0].state == "training")
