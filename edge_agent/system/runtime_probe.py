"""Tests the numerical libraries in a child process, since importing a wheel built for a newer CPU is fatal."""

import contextlib
import json
import os
import resource
import select
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from edge_agent.config.options import AgentOptions
from edge_agent.system.systemd import WATCHDOG_INTERVAL_S, notify_systemd
from fleet_protocol.errors import CoveyError

_PROBE_TIMEOUT_S = 300.0
_MATRIX_SIZE = 32
_SQUARING_GRAPH = bytes.fromhex(
    "08083a400a110a01780a017812017922064d61744d756c1201675a130a0178120e0a0c0801"
    "12080a0208200a02082062130a0179120e0a0c080112080a0208200a02082042040a001012"
)
"""This ONNX graph computes y = MatMul(x, x) for a float32 x of shape (32, 32)."""
_GPU_TEST_NAME = "CUDA"
_HINTS_BY_LIBRARY = {
    "numpy": "Install a NumPy that was built for this board, such as the system's own.",
    "onnxruntime": "Install a release of onnxruntime, 1.23 or later, that was built for this board and this NumPy.",
    "torch": "Install a torch that was built for this board, or leave out --torch-model.",
}


@dataclass(frozen=True)
class RuntimeCapabilities:
    """The libraries and the GPU support that passed their tests in the child process."""

    library_versions: dict[str, str]
    has_gpu: bool
    gpu_error: str | None
    """Why the GPU is unusable, if the library was built with GPU support."""


class RuntimeProbe:
    """Forks the child process immediately, so create it before starting any thread."""

    def __init__(self, options: AgentOptions) -> None:
        self._read_fd, write_fd = os.pipe()
        # A fork inherits the import path, avoids starting a second interpreter, and also works under an emulator.
        self._child_pid = os.fork()
        if not self._child_pid:
            _run_child(options, write_fd)
        os.close(write_fd)

    def wait_for_result(self, concurrent_task: Callable[[], object] = lambda: None) -> RuntimeCapabilities:
        """Run `concurrent_task`, then wait for the child.

        Raise `CoveyError` if the board cannot train even on its CPU.
        """
        try:
            concurrent_task()
            lines = self._read_to_end().splitlines()
        finally:
            os.close(self._read_fd)
            os.kill(self._child_pid, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(self._child_pid, 0)[1])
        outcomes = {key: value for line in lines for key, value in json.loads(line).items()}
        error = outcomes.pop("error", None)
        versions = {name: version for name, version in outcomes.items() if version and name != _GPU_TEST_NAME}
        failed_name = next((name for name, version in outcomes.items() if not version), None if outcomes else "numpy")
        if failed_name is None:
            return RuntimeCapabilities(versions, _GPU_TEST_NAME in outcomes, None)
        cause = f"{failed_name} fails here ({error})" if error else f"{failed_name} {_describe_exit_status(status)}"
        if failed_name == _GPU_TEST_NAME:
            return RuntimeCapabilities(versions, False, cause)
        raise CoveyError(f"{cause}.", hint=_HINTS_BY_LIBRARY[failed_name])

    def _read_to_end(self) -> bytes:
        output = b""
        deadline = time.monotonic() + _PROBE_TIMEOUT_S
        poller = select.poll()
        poller.register(self._read_fd, select.POLLIN)
        while time.monotonic() < deadline:
            if not poller.poll(WATCHDOG_INTERVAL_S * 1000):
                notify_systemd("WATCHDOG=1")
            elif chunk := os.read(self._read_fd, 4096):
                output += chunk
            else:
                break
        return output


def _describe_exit_status(status: int) -> str:
    if status == -signal.SIGILL:
        return "crashes with an illegal instruction: it was built for a newer processor than this one"
    if status == -signal.SIGKILL:
        return "hangs, or is killed for lack of memory"
    return f"crashes ({signal.strsignal(-status)})" if status < 0 else f"ends the process with status {status}"


def _run_child(options: AgentOptions, write_fd: int) -> NoReturn:
    """Write each test's name to `write_fd` before it runs, so that a test which kills the child can be identified."""
    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        for name, version in _test_libraries(options):
            os.write(write_fd, json.dumps({name: version}).encode() + b"\n")
    except BaseException as error:
        with contextlib.suppress(OSError):
            text = str(error) if isinstance(error, CoveyError) else f"{type(error).__name__}: {error}"
            os.write(write_fd, json.dumps({"error": " ".join(text.split())[:300]}).encode())
    finally:
        os._exit(0)


def _test_libraries(options: AgentOptions) -> Iterator[tuple[str, str | None]]:
    """Yield (name, None) before testing each library, and (name, version) after it passes."""
    yield "numpy", None
    import numpy as np

    ones = np.ones((_MATRIX_SIZE, _MATRIX_SIZE), np.float32)
    yield "numpy", np.__version__

    yield "onnxruntime", None
    from model_runtime import sessions

    _check_square_sum(sessions.open_session(_SQUARING_GRAPH).run(None, {"x": ones})[0].sum())
    yield "onnxruntime", sessions.ONNXRUNTIME_VERSION

    if options.torch_model:
        yield "torch", None
        import torch

        _check_square_sum(torch.ones(_MATRIX_SIZE, _MATRIX_SIZE).matrix_power(2).sum().item())
        yield "torch", str(torch.__version__)
        if options.gpu and torch.version.cuda:
            yield _GPU_TEST_NAME, None
            _check_square_sum(torch.ones(_MATRIX_SIZE, _MATRIX_SIZE, device="cuda").matrix_power(2).sum().item())
            yield _GPU_TEST_NAME, "works"
    elif options.gpu and sessions.has_cuda_provider():
        yield _GPU_TEST_NAME, None
        _check_square_sum(sessions.open_session(_SQUARING_GRAPH, use_gpu=True).run(None, {"x": ones})[0].sum())
        yield _GPU_TEST_NAME, "works"


def _check_square_sum(total: float) -> None:
    if total != _MATRIX_SIZE**3:
        raise CoveyError("its matrix product is incorrect")
