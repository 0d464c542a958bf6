"""Finds and runs Docker or Podman, using only the commands that both support."""

import json
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fleet_protocol.errors import CoveyError

ContainerEngineName = Literal["docker", "podman"]

_ENGINE_NAMES: tuple[ContainerEngineName, ...] = ("docker", "podman")
_PROBE_TIMEOUT_S = 20.0
_COMMAND_TIMEOUT_S = 300.0


@dataclass(frozen=True)
class ContainerExit:
    exit_code: int
    is_oom_killed: bool


@dataclass(frozen=True)
class ContainerEngine:
    executable: str
    compose_command: tuple[str, ...]
    is_rootless: bool
    supports_cpu_limit: bool
    supports_memory_limit: bool

    def run(self, *arguments: str) -> str:
        """Run the engine with `arguments`, and return its standard output."""
        return _run_command([self.executable, *arguments], _COMMAND_TIMEOUT_S)

    def get_exited_containers(self, container_names: Sequence[str]) -> dict[str, ContainerExit]:
        """Return the exit status of each of `container_names` that is not running."""
        states = [details["State"] for details in json.loads(self.run("container", "inspect", *container_names))]
        return {
            name: ContainerExit(state["ExitCode"], state["OOMKilled"])
            for name, state in zip(container_names, states, strict=True)
            if not state["Running"]
        }


def find_engine(engine_name: ContainerEngineName | None = None) -> ContainerEngine:
    """Return the first engine that responds and has Compose. Otherwise raise `CoveyError` with each engine's error."""
    errors = []
    for name in [engine_name] if engine_name else _ENGINE_NAMES:
        try:
            return _probe_engine(name)
        except CoveyError as error:
            errors.append(str(error))
    raise CoveyError(f"No container engine is available. {' '.join(errors)}")


def _probe_engine(name: ContainerEngineName) -> ContainerEngine:
    executable = shutil.which(name)
    if executable is None:
        raise CoveyError(f"There is no {name} on the PATH.")
    try:
        info: dict[str, Any] = json.loads(
            _run_command([executable, "info", "--format", "{{json .}}"], _PROBE_TIMEOUT_S)
        )
    except ValueError:
        raise CoveyError(f"`{name} info` did not print valid JSON.") from None
    if server_errors := info.get("ServerErrors"):
        raise CoveyError(f"`{name} info` reported: {server_errors[0].rstrip('.')}.")
    compose_command = _find_compose_command(name, executable)
    # Only Podman reports `host`. `name` is unreliable, because `docker` may be Podman's compatibility wrapper.
    if host := info.get("host"):
        controllers = host.get("cgroupControllers") or []
        return ContainerEngine(
            executable, compose_command, host["security"]["rootless"], "cpu" in controllers, "memory" in controllers
        )
    is_rootless = "name=rootless" in (info.get("SecurityOptions") or [])
    return ContainerEngine(
        executable, compose_command, is_rootless, bool(info.get("CpuCfsQuota")), bool(info.get("MemoryLimit"))
    )


def _find_compose_command(name: ContainerEngineName, executable: str) -> tuple[str, ...]:
    try:
        _run_command([executable, "compose", "version"], _PROBE_TIMEOUT_S)
    except CoveyError:
        if standalone_executable := shutil.which(f"{name}-compose"):
            return (standalone_executable,)
        raise CoveyError(f"Neither `{name} compose` nor {name}-compose is installed.") from None
    return executable, "compose"


def _run_command(command: list[str], timeout_s: float) -> str:
    label = f"`{Path(command[0]).name} {command[1]}`"
    try:
        # A new session does not receive the terminal's SIGINT, so the command always runs to completion.
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise CoveyError(f"{label} timed out after {timeout_s:.0f} s.") from None
    if result.returncode:
        error_lines = result.stderr.strip().splitlines() or [f"status {result.returncode}"]
        raise CoveyError(f"{label} failed: {error_lines[-1][:600].rstrip('.')}.")
    return result.stdout
