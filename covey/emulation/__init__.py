"""Runs real agents and a real broker, with the speeds, links and failures that `[fleet]` configures."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from coordinator.project import Project, SettingOverrides
from coordinator.state.summary import RunSummary, SummaryCallback
from covey.containers.engine import ContainerEngineName
from covey.containers.images import Images
from covey.emulation.processes import emulate_on_processes
from covey.fleet.cast import build_fleet
from fleet_protocol.errors import CoveyError

if TYPE_CHECKING:
    # The container code is imported on use, so that an emulation on processes does not load it.
    from covey.containers.orchestration import GeneratedFleetFiles, OrchestratorFormat

__all__ = ["Images", "emulate", "write_fleet"]


def emulate(
    folder: str | Path,
    data_dir: str | Path | None = None,
    *,
    engine: Literal["processes", "compose"] = "processes",
    images: Images | None = None,
    runtime: ContainerEngineName | None = None,
    overrides: SettingOverrides | None = None,
    watch: SummaryCallback | None = None,
) -> RunSummary:
    """Train on real agents: one for each file or subdirectory of `data_dir`, or else on a split of `[data] train`.

    With `engine="compose"`, agents run in containers of `images`. `runtime` defaults to the first available one.
    """
    if engine not in ("processes", "compose"):
        raise CoveyError(
            f"engine is {engine!r}; expected processes or compose.", hint="For Kubernetes, use `write_fleet`."
        )
    project = Project.load(folder, overrides)
    if engine == "processes":
        return emulate_on_processes(project, build_fleet(project, data_dir), watch)
    from covey.containers.orchestration import emulate_on_compose

    return emulate_on_compose(project, build_fleet(project, data_dir), images or Images(), runtime, watch)


def write_fleet(
    folder: str | Path,
    data_dir: str | Path | None = None,
    *,
    engine: OrchestratorFormat = "compose",
    images: Images | None = None,
    runtime: ContainerEngineName | None = None,
    overrides: SettingOverrides | None = None,
) -> GeneratedFleetFiles:
    """Write the fleet of `emulate` to `.covey/`, as a Compose project or Kubernetes manifests, without starting it."""
    from covey.containers.orchestration import write_fleet_files

    if engine not in ("compose", "kubernetes"):
        raise CoveyError(f"engine is {engine!r}; expected compose or kubernetes.")
    project = Project.load(folder, overrides)
    return write_fleet_files(project, build_fleet(project, data_dir), engine, images or Images(), runtime)
