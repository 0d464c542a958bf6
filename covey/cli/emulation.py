"""Defines the command that emulates a fleet."""

import dataclasses
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from covey.cli.options import data_dir_option, json_option, overrides_option, print_result, project_directory_argument
from covey.cli.training import run_with_progress
from fleet_protocol.errors import CoveyError

if TYPE_CHECKING:
    from coordinator.project import SettingOverrides
    from covey.containers.engine import ContainerEngineName
    from covey.containers.orchestration import GeneratedFleetFiles


def _parse_build_args(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    for text in texts:
        if not re.match(r"\w+=", text, re.ASCII):
            raise CoveyError(f"--build-arg takes NAME=VALUE, such as BASE_IMAGE=python:3.14-slim, not {text!r}.")
    return dict(text.split("=", 1) for text in texts)


@click.command()
@project_directory_argument
@data_dir_option
@click.option(
    "--engine",
    type=click.Choice(["processes", "compose", "kubernetes"]),
    default="processes",
    show_default=True,
    help="What the agents run as. For kubernetes, manifests are written and nothing is started.",
)
@click.option("--write-only", is_flag=True, help="Write the Compose project, and start nothing.")
@click.option("--runtime", type=click.Choice(["docker", "podman"]), help="For compose.  [default: the first available]")
@click.option("--agent-image", metavar="IMAGE", help="Use this image, instead of building one.")
@click.option("--coordinator-image", metavar="IMAGE", help="Use this image, instead of building one.")
@click.option("--registry", metavar="HOST/PATH", help="Where the cluster pulls the built images from.")
@click.option(
    "--build-arg",
    "build_args",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_parse_build_args,
    help="For the Dockerfile: BASE_IMAGE, PIP_INDEX_URL or TORCH_INDEX_URL.",
)
@overrides_option
@json_option
def emulate(
    project_directory: Path,
    data_dir: Path | None,
    engine: Literal["processes", "compose", "kubernetes"],
    write_only: bool,
    runtime: ContainerEngineName | None,
    agent_image: str | None,
    coordinator_image: str | None,
    registry: str | None,
    build_args: dict[str, str],
    overrides: SettingOverrides,
    as_json: bool,
) -> None:
    """Train with real agents, as processes or in containers."""
    from covey import emulation
    from covey.terminal_view import show_progress

    images = emulation.Images(agent_image, coordinator_image, registry, build_args)
    if engine == "processes" and (write_only or runtime or images != emulation.Images()):
        raise CoveyError(
            "--write-only, --runtime and the image options apply only to containers.",
            hint="Add --engine compose or --engine kubernetes.",
        )
    if engine == "kubernetes" and runtime:
        raise CoveyError(
            "--runtime applies only to --engine compose.",
            hint="For kubernetes, set ENGINE when you run the generated build script.",
        )
    if engine == "kubernetes" or (engine == "compose" and write_only):
        with show_progress(use_stderr=as_json):
            fleet_files = emulation.write_fleet(
                project_directory, data_dir, engine=engine, images=images, runtime=runtime, overrides=overrides
            )
        print_result(
            dataclasses.asdict(fleet_files) | {"folder": str(fleet_files.folder)},
            _format_start_instructions(fleet_files),
            as_json,
        )
    else:
        run_with_progress(
            lambda watch: emulation.emulate(
                project_directory,
                data_dir,
                engine=engine,
                images=images,
                runtime=runtime,
                overrides=overrides,
                watch=watch,
            ),
            as_json,
        )


def _format_start_instructions(fleet_files: GeneratedFleetFiles) -> str:
    commands = [f"cd {shlex.quote(str(fleet_files.folder))}", *fleet_files.commands]
    return "\n  ".join(
        [f"Wrote the fleet of run {fleet_files.run}. It contains keys, so keep it private. Start it:", *commands]
    )
