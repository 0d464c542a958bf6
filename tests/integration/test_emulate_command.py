"""Tests `demo`, `emulate`, `status` and `export` through the installed commands."""

import contextlib
import os
import pty
import runpy
import signal
import subprocess

import numpy as np
import onnxruntime
import psutil
import pytest
import safetensors.torch
import torch

import covey
from tests.support.processes import (
    BIN_DIRECTORY,
    BROKER_PROGRAMS,
    build_set_arguments,
    filter_running_processes,
    needs_fashion_mnist,
    needs_mosquitto,
    run_command,
    run_failing_command,
    run_json_command,
    wait_until,
)

TWO_DEVICE_OPTIONS = build_set_arguments(fleet__devices=2)
SHORT_RUN_OPTIONS = build_set_arguments(fleet__devices=2, stop__seconds=1.5, stop__accuracy="")
DIGITS_MODEL_BYTES = 4 * 4810
BATCH_NORM_MODEL_SOURCE = """
from torch import nn
print("output of the model file must not appear in --json")

def build():
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 10)]
    layers[0].bias.requires_grad_(False)
    return nn.Sequential(*layers)
"""


def compute_onnx_accuracy(model_path, project):
    test_set = np.load(project / "test.npz")
    (logits,) = onnxruntime.InferenceSession(model_path).run(None, {"x": test_set["x"].astype(np.float32)})
    return (logits.argmax(1) == test_set["y"]).mean()


def read_update_count(project):
    try:
        return covey.status(project).updates
    except covey.CoveyError:
        return 0


def test_demo_learns_digits_on_eight_agents():
    summary = run_json_command("demo")
    assert summary["accuracy"] >= 0.9
    assert len(summary["devices"]) == 8


@needs_mosquitto
@needs_fashion_mnist
def test_lenet_reaches_80_percent_and_export_has_same_accuracy(tmp_path):
    run_json_command("init", tmp_path, "--from", "fashion-mnist")
    options = build_set_arguments(broker__program="mosquitto", stop__seconds=150)
    summary = run_json_command("emulate", tmp_path, *options)
    assert summary["stopped_by"] == "accuracy"
    assert summary["accuracy"] >= 0.8
    assert run_json_command("status", tmp_path) == summary
    run_json_command("export", tmp_path, "-o", tmp_path / "model.onnx")
    assert compute_onnx_accuracy(tmp_path / "model.onnx", tmp_path) == pytest.approx(summary["accuracy"], abs=2e-4)


@pytest.mark.parametrize("program", BROKER_PROGRAMS)
@pytest.mark.parametrize("method", ["fedavg", "fedasync", "fedbuff"])
def test_method_reaches_target_accuracy_on_each_broker(digits, method, program):
    options = build_set_arguments(method__name=method, broker__program=program, stop__accuracy=0.8, fleet__devices=3)
    summary = run_json_command("emulate", digits, *options)
    assert summary["stopped_by"] == "accuracy"
    assert summary["refused"] == 0
    assert min(summary["bytes_up"], summary["bytes_down"]) > DIGITS_MODEL_BYTES
    assert covey.history(digits)[0].accuracy < 0.3


def test_one_device_reproduces_local_torch_training(digits, tmp_path):
    (digits / "model.py").write_text(BATCH_NORM_MODEL_SOURCE)
    train_set = np.load(digits / "train.npz")
    # Twenty samples fit in one batch, so shuffling cannot make the two results differ.
    x = train_set["x"][:20]
    y = train_set["y"][:20]
    (tmp_path / "data").mkdir()
    np.savez(tmp_path / "data" / "only one.npz", x=x, y=y)
    options = build_set_arguments(
        seed=5, method__name="fedavg", stop__versions=3, training__steps=4, training__momentum=0.9
    )
    summary = run_json_command("emulate", digits, "--data-dir", tmp_path / "data", *options)
    run_json_command("export", digits, "-o", tmp_path / "model.safetensors")

    build_model = runpy.run_path(str(digits / "model.py"))["build"]
    torch.manual_seed(5)
    local_model = build_model()
    for _ in range(3):
        optimiser = torch.optim.SGD(local_model.parameters(), lr=0.05, momentum=0.9)
        for _ in range(4):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(local_model(torch.tensor(x).float()), torch.tensor(y)).backward()
            optimiser.step()
    federated_model = build_model()
    federated_model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close(federated_model.state_dict(), local_model.state_dict(), atol=1e-4, rtol=1e-4)
    assert federated_model[1].num_batches_tracked == 3 * 4
    assert [device["name"] for device in summary["devices"]] == ["only-one"]


def test_regression_without_test_set_recovers_coefficients(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 2))
    np.savez(tmp_path / "train.npz", x=x, y=x @ [2, -1] + 3)
    (tmp_path / "model.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(2, 1)")
    (tmp_path / "covey.toml").write_text("[stop]\nversions = 40\n[fleet]\ndevices = 2")
    summary = covey.emulate(tmp_path)
    assert (summary.accuracy, summary.versions, summary.stopped_by) == (None, 40, "versions")
    assert summary.loss < 0.01
    state_dict = safetensors.torch.load_file(covey.export(tmp_path, tmp_path / "model.safetensors"))
    assert [*state_dict["weight"][0], *state_dict["bias"]] == pytest.approx([2, -1, 3], abs=0.05)


@pytest.mark.parametrize(
    ("stop_signal", "expected_status", "cleanup_timeout_s"),
    [(signal.SIGINT, 0, 0), (signal.SIGTERM, 0, 0), (signal.SIGKILL, -signal.SIGKILL, 10)],
)
def test_signal_leaves_no_child_process(digits, start, stop_signal, expected_status, cleanup_timeout_s):
    emulation = start("emulate", digits, *build_set_arguments(fleet__devices=2, stop__accuracy="", stop__versions=""))
    wait_until(lambda: read_update_count(digits))
    assert covey.status(digits).running
    descendants = psutil.Process(emulation.pid).children(recursive=True)
    assert len(descendants) >= 3
    emulation.send_signal(stop_signal)
    assert emulation.wait(30) == expected_status
    wait_until(lambda: not filter_running_processes(descendants), timeout_s=cleanup_timeout_s)
    assert covey.status(digits).stopped_by == "interrupted"


def test_sigint_during_export_leaves_no_child_process(digits, start):
    emulation = start("emulate", digits)
    wait_until(lambda: (digits / ".covey/scratch/run/model/export.log").exists())
    descendants = psutil.Process(emulation.pid).children(recursive=True)
    emulation.send_signal(signal.SIGINT)
    assert emulation.wait(30) == 130
    assert not filter_running_processes(descendants)
    assert "Traceback" not in emulation.log.read_text()


def test_piped_output_has_no_escape_sequences(digits):
    output = run_command("emulate", digits, *SHORT_RUN_OPTIONS).stdout
    assert "\x1b" not in output
    assert "device-1 joined" in output
    assert output.count("accuracy") >= 2


def test_terminal_output_shows_live_view(digits):
    controller_fd, terminal_fd = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
    command = [BIN_DIRECTORY / "covey", "emulate", digits, *SHORT_RUN_OPTIONS]
    process = subprocess.Popen(command, stdout=terminal_fd, stderr=terminal_fd, env=environment)
    os.close(terminal_fd)
    output = b""
    with contextlib.suppress(OSError), os.fdopen(controller_fd, "rb", buffering=0) as reader:
        while block := reader.read(65_536):
            output += block
    assert process.wait() == 0
    for expected in (b"\x1b[2K", b"accuracy", b"version", b"device-2", b"training"):
        assert expected in output


def test_divergence_error_names_learning_rate(digits):
    options = build_set_arguments(training__learning_rate=1e30)
    assert "lower [training] learning_rate" in run_failing_command("emulate", digits, *TWO_DEVICE_OPTIONS, *options)


def test_incompatible_data_file_is_reported_before_training(digits, tmp_path):
    (tmp_path / "data").mkdir()
    np.savez(tmp_path / "data/pi.npz", x=np.zeros((5, 28, 28)), y=np.zeros(5))
    assert "pi.npz does not fit the model" in run_failing_command("emulate", digits, "--data-dir", tmp_path / "data")
