"""Checks that a device can join its fleet and train.

The checks change nothing, so they can run while the agent does.
"""

import os
import platform
import struct
import sys
from pathlib import Path

from edge_agent.config.options import AgentOptions
from edge_agent.config.training_hours import get_local_time, is_clock_plausible
from edge_agent.doctor.broker_checks import check_broker_and_certificate
from edge_agent.doctor.report import DiagnosticReport, DiagnosticResult
from edge_agent.provisioning.credentials import load_device_key, load_effective_bundle
from edge_agent.system import memory
from edge_agent.system.hardware_sensors import HardwareSensors
from edge_agent.system.runtime_probe import RuntimeProbe
from fleet_protocol import keys
from fleet_protocol.errors import CoveyError
from fleet_protocol.reasons import describe_sample_shortage

_SUPPORTED_MACHINES = ("aarch64", "arm64", "x86_64")
_SMALL_MODEL_MB = 60
"""The memory that onnxruntime and a model of LeNet's size add to this process."""
_TORCH_MB = 250


def run_diagnostics(
    bundle_path: Path, data_path: Path, state_directory: Path, options: AgentOptions
) -> DiagnosticReport:
    sensors = HardwareSensors(options.max_temperature, options.sysfs)
    runtime = _check_runtime(options)
    try:
        broker = load_effective_bundle(bundle_path, state_directory, options.broker).broker
    except CoveyError as error:
        clock = _check_clock(options, min_timestamp=0)
        access_results = [
            DiagnosticResult("broker", "skipped", "the bundle names it"),
            DiagnosticResult.from_error("certificate", error),
        ]
    else:
        clock = _check_clock(options, broker.issued_at)
        access_results = check_broker_and_certificate(broker, is_clock_set=clock.verdict == "ok")
    if runtime.verdict == "fault":
        data_results = [DiagnosticResult("data", "skipped", "reading it requires the runtime"), _check_memory(options)]
    else:
        data_results = _check_data_and_memory(data_path, state_directory, options)
    results = [_check_architecture(sensors), runtime, clock, *access_results, *data_results]
    return DiagnosticReport([*results, _check_state_directory(state_directory), _check_sensors(sensors)])


def _check_architecture(sensors: HardwareSensors) -> DiagnosticResult:
    # A Pi runs a 64-bit kernel under a 32-bit system, so the machine type alone is not enough.
    machine = platform.machine()
    bits = 8 * struct.calcsize("P")
    detail = (
        f"{sensors.board_model}, with a {bits}-bit Python {platform.python_version()} for {sys.platform} on {machine}"
    )
    if bits != 64:
        return DiagnosticResult(
            "architecture", "fault", detail, "Install a 64-bit system: onnxruntime has no 32-bit wheel."
        )
    if machine not in _SUPPORTED_MACHINES:
        return DiagnosticResult(
            "architecture", "warning", detail, "Build onnxruntime here: it has no wheel for this processor."
        )
    return DiagnosticResult("architecture", "ok", detail)


def _check_runtime(options: AgentOptions) -> DiagnosticResult:
    try:
        runtime = RuntimeProbe(options).wait_for_result()
    except CoveyError as error:
        return DiagnosticResult.from_error("runtime", error)
    libraries = ", ".join(f"{name} {version}" for name, version in runtime.library_versions.items())
    detail = f"{libraries}; trains on {options.get_backend_name(on_gpu=runtime.has_gpu)}"
    if options.torch_model and not options.torch_model.is_file():
        remedy = "Copy the project's model file there, or leave out --torch-model."
        return DiagnosticResult("runtime", "fault", f"{options.torch_model} does not exist", remedy)
    if runtime.gpu_error:
        remedy = "Install the wheel that matches this system's CUDA and cuDNN, and let this user open the GPU."
        return DiagnosticResult("runtime", "warning", f"{detail}, because {runtime.gpu_error}", remedy)
    return DiagnosticResult("runtime", "ok", detail)


def _check_clock(options: AgentOptions, min_timestamp: int) -> DiagnosticResult:
    now = get_local_time()
    time_text = f"{now:%Y-%m-%d %H:%M %Z}"
    if is_clock_plausible(now, min_timestamp, options.sysfs):
        reason = options.hours and options.hours.get_unavailable_reason(now, is_clock_set=True)
        return DiagnosticResult("clock", "ok", f"{time_text}; {reason}" if reason else time_text)
    remedy = "Let the board reach a time server, or set the clock with `timedatectl set-ntp false` and `set-time`."
    if options.hours:
        return DiagnosticResult(
            "clock", "fault", f"it is not set ({time_text}), so with --hours no job is taken", remedy
        )
    return DiagnosticResult(
        "clock", "warning", f"it is not set ({time_text}), which affects only the log and --hours", remedy
    )


def _check_data_and_memory(data_path: Path, state_directory: Path, options: AgentOptions) -> list[DiagnosticResult]:
    from edge_agent.data.dataset_watcher import has_non_array_files
    from edge_agent.storage.state_store import read_saved_data_config, read_saved_graph
    from fleet_protocol.codecs import decompress_graph
    from model_runtime.data import DataError
    from model_runtime.data_config import DataConfig
    from model_runtime.readers import read_samples

    try:
        data_config = DataConfig.from_bytes(read_saved_data_config(state_directory))
        samples = read_samples(data_path, data_config.layout, options.code).apply_scaling(data_config.scaling)
    except DataError as error:
        has_joined_run = read_saved_data_config(state_directory) or read_saved_graph(state_directory)
        if not has_joined_run and has_non_array_files(data_path):
            return [
                DiagnosticResult("data", "skipped", "no run has sent its data configuration yet"),
                _check_memory(options),
            ]
        return [DiagnosticResult.from_error("data", error), _check_memory(options)]
    memory_result = _check_memory(options)
    detail = f"{len(samples)} samples of shape {samples.x.shape[1:]}"
    detail += "".join(f"; {reason}: {count}" for reason, count in samples.skipped.items())
    training_count = len(samples.split_held_out(data_config.held_out_fraction)[0])
    if training_count < options.min_samples:
        shortage = describe_sample_shortage(training_count, options.min_samples)
        return [
            DiagnosticResult("data", "warning", f"{detail}; {shortage}", "Add data, or lower --min-samples."),
            memory_result,
        ]
    from model_runtime.graph_trainer import GraphTrainer

    try:
        graph = GraphTrainer(decompress_graph(read_saved_graph(state_directory)))
    except Exception:  # No graph has been downloaded yet, or it is corrupt and the agent will download it again.
        return [DiagnosticResult("data", "ok", detail), memory_result]
    try:
        samples.validate(graph.spec.data)
    except DataError as error:
        return [DiagnosticResult.from_error("data", error), memory_result]
    results = [DiagnosticResult("data", "ok", f"{detail}, which fit the model last received"), memory_result]
    if options.torch_model:
        from model_runtime.torch_backend.trainer import load_verified_model

        try:
            load_verified_model(options.torch_model, graph, samples, options.threads)
            results.append(DiagnosticResult("model", "ok", f"{options.torch_model} matches the model last received"))
        except CoveyError as error:
            results.append(DiagnosticResult.from_error("model", error))
    return results


def _check_memory(options: AgentOptions) -> DiagnosticResult:
    """Check memory. The estimate assumes that any data is already loaded and that no model is."""
    model_mb = _SMALL_MODEL_MB + (_TORCH_MB if options.torch_model else 0)
    required_mb = memory.read_resident_mb() + model_mb
    free_mb = memory.read_available_mb()
    limit_mb = options.max_memory_mb
    if free_mb is None:
        return DiagnosticResult("memory", "skipped", "this system does not report available memory")
    detail = f"about {required_mb:.0f} MB needed with a small model; {free_mb:.0f} MB free"
    if limit_mb and limit_mb < required_mb:
        return DiagnosticResult(
            "memory", "fault", f"{detail}; limit {limit_mb} MB", "Raise --max-memory-mb, or keep less data."
        )
    if free_mb < model_mb:
        return DiagnosticResult("memory", "fault", detail, "Stop other programs, or keep less data on this device.")
    return DiagnosticResult("memory", "ok", detail)


def _check_state_directory(directory: Path) -> DiagnosticResult:
    # Unlike Path.exists, os.path.exists never raises.
    existing_path = next(filter(os.path.exists, (directory, *directory.parents)))
    if existing_path.is_dir() and os.access(existing_path, os.W_OK | os.X_OK):
        detail = f"{directory} can be written"
        if device_key := load_device_key(directory):
            detail += (
                f"; its fingerprint for a key holder is {keys.compute_fingerprint(keys.derive_public_key(device_key))}"
            )
        return DiagnosticResult("state", "ok", detail)
    remedy = "Run this as the agent's user, or name another directory with --state."
    return DiagnosticResult("state", "fault", f"{directory} cannot be written", remedy)


def _check_sensors(sensors: HardwareSensors) -> DiagnosticResult:
    temperature_c = sensors.read_temperature_c()
    if reason := sensors.get_stop_reason() or ("it is throttled" if sensors.is_throttled() else None):
        remedy = "Use the manufacturer's power supply." if sensors.has_undervoltage() else "Cool the board."
        return DiagnosticResult("sensors", "warning", reason, remedy)
    return DiagnosticResult(
        "sensors", "ok", "no temperature sensor, and no alarm" if temperature_c is None else f"{temperature_c:.0f} C"
    )
