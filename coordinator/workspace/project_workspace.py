"""Manages a project's `.covey/` directory: its lock, its runs and the export subprocess."""

import logging
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from coordinator.export import ERROR_FILE, ExportRequest
from coordinator.state.checkpoint import Checkpoint
from coordinator.storage.recovery import RESTORED_MARKER_FILE, open_for_reading, open_for_writing
from coordinator.storage.run_store import RunInfo, RunKind, RunStore, parse_run_number
from coordinator.subprocesses import ProcessGroup, read_last_log_line
from coordinator.workspace.export_cache import ExportCache, compute_output_digests, write_cache_manifest
from coordinator.workspace.export_inputs import compute_cache_key
from coordinator.workspace.resume_checks import (
    compute_model_digest,
    find_incompatible_change,
    get_required_capabilities,
    hash_dependencies,
    hash_part_files,
)
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import acquire_directory_lock, fsync_directory, is_directory_locked, write_atomically
from fleet_protocol.keys import generate_id
from model_runtime.spec import ModelSpec, Vector

if TYPE_CHECKING:  # `covey status` imports this module, and needs neither onnxruntime nor the settings.
    from coordinator.export import ExportedModel
    from coordinator.project import Project
    from model_runtime.steering import Capability

logger = logging.getLogger("covey")

MAX_NON_FLEET_RUN_COUNT = 10
"""The number of emulated runs that are retained, and likewise of simulated runs. Fleet runs are never deleted."""


class Workspace:
    def __init__(self, project_directory: Path) -> None:
        self.directory = project_directory.resolve() / ".covey"
        self.scratch_directory = self.directory / "scratch"
        """Holds the logs and temporary files of the processes that the last command started."""
        self.export_cache = ExportCache(self.directory / "exports")
        self._runs_directory = self.directory / "runs"
        self._lock_error_message = (
            f"Another coordinator is already running in {project_directory}. Stop it first, or watch it with "
            "`covey status`."
        )

    def create_directories(self) -> None:
        self.directory.mkdir(mode=0o700, exist_ok=True)
        self._runs_directory.mkdir(exist_ok=True)
        (self.directory / ".gitignore").write_text("*\n")

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other coordinators from this project, and empty the scratch directory."""
        self.create_directories()
        with acquire_directory_lock(self._runs_directory, self._lock_error_message):
            shutil.rmtree(self.scratch_directory, ignore_errors=True)
            self.scratch_directory.mkdir()
            yield

    def is_locked(self) -> bool:
        return is_directory_locked(self._runs_directory)

    def list_runs(self, kind: str = "*") -> dict[int, Path]:
        """Return the directories of the runs of `kind` by run number, oldest first."""
        return dict(sorted((parse_run_number(path), path) for path in self._runs_directory.glob(f"[0-9]*-{kind}")))

    def open_run(self, run_number: int | None = None) -> RunStore:
        """Open a run for reading. The default is the latest fleet run or, if there is none, the latest of any kind."""
        runs = self.list_runs()
        if not runs:
            raise CoveyError(
                f"{self.directory.parent} has no run yet.", hint="Start one with `covey run` or `covey emulate`."
            )
        if run_number is not None and run_number not in runs:
            raise CoveyError(f"There is no run {run_number}.", hint=f"Choose from: {', '.join(map(str, runs))}.")
        return open_for_reading(runs[run_number or max(self.list_runs("fleet") or runs)])

    @contextmanager
    def open_run_exclusively(self, run_directory: Path) -> Iterator[RunStore]:
        """Open a run for writing, and lock `run_directory` so that `covey status` reports the run as running."""
        with acquire_directory_lock(run_directory, self._lock_error_message), open_for_writing(run_directory) as store:
            yield store

    def find_resumable_run(self, project: Project) -> Path | None:
        """Return the directory of the latest fleet run if it is unfinished. A run that has no progress is deleted.

        Raise `CoveyError` if `project` has changed in a way that prevents resuming the run.
        """
        runs = self.list_runs("fleet")
        if not runs:
            return None
        run_number = max(runs)
        run_directory = runs[run_number]
        with open_for_writing(run_directory) as store:
            state = store.read_state()
            info = store.info
            has_open_jobs = any(device.job for device in store.read_devices())
            has_failed = store.read_failure() is not None
        if state.stop_reason:
            return None
        change = find_incompatible_change(info, project, has_failed=has_failed)
        is_empty = not (state.update_count or state.is_paused or (run_directory / RESTORED_MARKER_FILE).exists())
        if is_empty and (change or not has_open_jobs):
            # No update is lost, and the user may have corrected the model since the run was created.
            shutil.rmtree(run_directory.rename(self.scratch_directory / "empty-run"))
            return None
        if change:
            raise CoveyError(
                f"Run {run_number} is unfinished, and {change}.",
                hint="Undo that to resume it, or start a new run with `covey run --fresh`.",
            )
        part_digests = hash_part_files(project)
        if part_digests != info.part_digests:
            with open_for_writing(run_directory) as store:
                store.save_info(info.model_copy(update={"part_digests": part_digests}))
        return run_directory

    def cache_export(self, export_directory: Path) -> None:
        """Cache what `export_model` wrote to `export_directory`, for later commands. No lock is needed."""
        self.create_directories()
        self.export_cache.store_exports(export_directory)

    def repair_export(self, project: Project, run_directory: Path, process_group: ProcessGroup) -> None:
        """Replace the run's corrupt export files from a new export. The model file must be the run's original one."""
        with open_for_reading(run_directory) as store:
            expected_digests = store.info.export_digests
        model_directory = run_directory / "model"
        model_directory.mkdir(exist_ok=True)
        corrupt_entries = expected_digests.items() - compute_output_digests(model_directory).items()
        if not corrupt_entries:
            return
        logger.warning("the run's exported model is corrupt; exporting it again, with no update lost")
        export_directory = self.scratch_directory / "model"
        export_directory.mkdir()
        export_model(project, None, export_directory, process_group)
        if corrupt_entries - compute_output_digests(export_directory).items():
            raise CoveyError(
                f"The model in {run_directory} is corrupt, and a new export differs from it.",
                hint="Restore the settings that the run began with, or start a new run with `covey run --fresh`.",
            )
        for name, _ in corrupt_entries:
            write_atomically(model_directory / name, (export_directory / name).read_bytes())

    def create_run(
        self,
        project: Project,
        kind: RunKind,
        process_group: ProcessGroup,
        sample_path: Path | None = None,
        get_initial_weights: Callable[[ExportedModel], Vector] = lambda model: model.initial_weights,
    ) -> Path:
        """Export the model, store it as version 0 of a new run, and return the run's directory. This is atomic."""
        settings = project.settings
        temporary_directory = self.scratch_directory / "run"
        model_directory = temporary_directory / "model"
        info = RunInfo(
            kind=kind,
            method=settings.method.name,
            model_digest=compute_model_digest(project),
            part_digests=hash_part_files(project),
            settings=settings.model_dump(mode="json", exclude_none=True),
        )
        model_directory.mkdir(parents=True)
        start_time_ns = time.time_ns()
        model = export_model(project, sample_path, model_directory, process_group)
        self.cache_export(model_directory)
        info.export_digests = compute_output_digests(model_directory)
        info.dependency_digests = hash_dependencies(project, model_directory, start_time_ns)
        checkpoint = Checkpoint.from_initial_weights(generate_id(), get_initial_weights(model))
        checkpoint.state.scaling = model.initial_scaling
        RunStore.create_run(temporary_directory, info, checkpoint)
        fsync_directory(temporary_directory)
        run_number = max(self.list_runs(), default=0) + 1
        run_directory = temporary_directory.rename(self._runs_directory / f"{run_number:04d}-{kind}")
        fsync_directory(self._runs_directory)
        if kind != "fleet":
            for expired_directory in list(self.list_runs(kind).values())[:-MAX_NON_FLEET_RUN_COUNT]:
                shutil.rmtree(expired_directory)
        return run_directory


def export_model(
    project: Project,
    sample_path: Path | None,
    output_directory: Path,
    process_group: ProcessGroup,
    capabilities: Collection[Capability] | None = None,
) -> ExportedModel:
    """Export the project's models in a subprocess, so that the coordinator loads neither torch nor user code.

    The test set, or else `sample_path`, determines the shapes and verifies the export. A cached export is reused if its
    inputs are unchanged. Only `output_directory` is written. `capabilities` overrides those that the method requires.
    """
    from coordinator.export.exported_model import ExportedModel, get_smaller_model_prefix

    settings = project.settings
    request = ExportRequest(
        model_file=project.path(settings.model.file),
        seed=settings.seed,
        batch_size=settings.training.batch_size,
        sample_path=project.path(settings.data.test) if settings.data.test else sample_path,
        layout=settings.data.get_layout(),
        project_directory=project.directory,
        standardise=settings.data.standardise,
        input_shape=settings.model.input_shape,
        input_type=settings.model.input_type,
        class_count=settings.model.classes,
        weights_path=project.path(settings.model.weights) if settings.model.weights else None,
        fresh_patterns=settings.model.fresh,
        freeze_patterns=settings.model.freeze,
        capabilities=get_required_capabilities(project) if capabilities is None else tuple(sorted(capabilities)),
    )
    main_model = _export_model_file(project, settings.model.file, request, output_directory, process_group)
    for model_index, name in enumerate(settings.model.smaller, 1):
        smaller_request = request.model_copy(
            update={"model_file": project.path(name), "weights_path": None, "fresh_patterns": (), "freeze_patterns": ()}
        )
        with tempfile.TemporaryDirectory(dir=output_directory) as temporary_directory:
            try:
                smaller_model = _export_model_file(
                    project, name, smaller_request, Path(temporary_directory), process_group
                )
            except CoveyError as error:
                raise CoveyError(f"In {name}, which [model] smaller names: {error}") from None
            _validate_smaller_model(name, smaller_model.spec, main_model.spec)
            for file in Path(temporary_directory).iterdir():
                file.rename(output_directory / (get_smaller_model_prefix(model_index) + file.name))
        fsync_directory(output_directory)
    return ExportedModel(output_directory) if settings.model.smaller else main_model


def _export_model_file(
    project: Project, name: str, request: ExportRequest, output_directory: Path, process_group: ProcessGroup
) -> ExportedModel:
    from coordinator.export import ExportedModel

    start_time_ns = time.time_ns()
    cache_key = compute_cache_key(request, project.directory)
    if cache_key and Workspace(project.directory).export_cache.restore_export(cache_key, output_directory):
        logger.info("reusing the last export of %s, because its inputs are unchanged", name)
        return ExportedModel(output_directory)
    logger.info("exporting %s and checking it against torch", name)
    log_path = output_directory / "export.log"
    exporter = process_group.start_process(
        [sys.executable, "-m", "coordinator.export", str(output_directory)], log_path, subprocess.PIPE
    )
    exporter.communicate(request.model_dump_json().encode())
    if (output_directory / ERROR_FILE).exists():
        raise CoveyError((output_directory / ERROR_FILE).read_text(encoding="utf-8").strip())
    if exporter.returncode:
        raise CoveyError(
            f"The export of {name} ended with status {exporter.returncode}. {read_last_log_line(log_path)}"
        )
    if cache_key:
        write_cache_manifest(cache_key, request, output_directory, start_time_ns)
    return ExportedModel(output_directory)


def _validate_smaller_model(name: str, spec: ModelSpec, main_spec: ModelSpec) -> None:
    # The serialized keys are used because the error must name `[model] classes` as the user writes it.
    actual = spec.data.model_dump()
    expected = main_spec.data.model_dump()
    for key in ("input_shape", "input_type", "classes", "target_shape"):
        if actual[key] != expected[key]:
            raise CoveyError(
                f"{name} has {key} {actual[key]}, and the main model {expected[key]}.",
                hint="Give every model in [model] smaller the main model's inputs and outputs, or remove it from that "
                "list.",
            )
    if spec.trainable_size >= main_spec.trainable_size:
        raise CoveyError(
            f"{name} trains {spec.trainable_size:,} weights, and the main model only {main_spec.trainable_size:,}.",
            hint="Set [model] file to the largest model, and list the others in [model] smaller.",
        )
