"""Reads a stored run, which may be live. `covey status` is polled often, so training-only modules are not imported."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from coordinator.state.checkpoint import EvaluationRecord
from coordinator.state.summary import RunLabel, RunSummary, summarise_run
from coordinator.workspace.project_workspace import Workspace
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import is_directory_locked, write_atomically

if TYPE_CHECKING:
    from coordinator.project import SettingOverrides

logger = logging.getLogger("covey")


def status(folder: str | Path, *, run: int | None = None, overrides: SettingOverrides | None = None) -> RunSummary:
    """Return the summary of `run`: by default the real fleet's latest or, if there is none, the latest of any kind."""
    with open_workspace(folder, overrides).open_run(run) as store:
        is_running = is_directory_locked(store.run_directory)
        return summarise_run(
            store.label, store.read_state(), store.read_devices(), is_running=is_running, failure=store.read_failure()
        )


def history(folder: str | Path, *, run: int | None = None) -> list[EvaluationRecord]:
    """Return the run's evaluations, oldest first."""
    with open_workspace(folder, None).open_run(run) as store:
        return store.read_evaluations()


def kept_versions(folder: str | Path, *, run: int | None = None) -> list[EvaluationRecord]:
    """Return the versions that `rollback` can restore, oldest first."""
    with open_workspace(folder, None).open_run(run) as store:
        return [point.evaluation for point in store.read_manifest().rollback_points]


def export(
    folder: str | Path, output: str | Path, *, run: int | None = None, overrides: SettingOverrides | None = None
) -> Path:
    """Write the served model to `output` as `.onnx` or `.safetensors`. The run may be live.

    The served model is the version that devices use for inference.
    """
    write_served_model(folder, Path(output), run, overrides)
    return Path(output)


def write_served_model(
    project_directory: str | Path, output_path: Path, run_number: int | None, overrides: SettingOverrides | None
) -> RunLabel:
    """Implement `export`, and return the label of the run that was exported."""
    import numpy as np

    from coordinator.config.data_settings import DataSettings
    from coordinator.export import ExportedModel

    serialisers = {".onnx": ExportedModel.to_onnx, ".safetensors": ExportedModel.to_safetensors}
    serialise_model = serialisers.get(output_path.suffix.lower())
    if serialise_model is None:
        raise CoveyError(
            f"The output file {output_path.name} has an unsupported extension.", hint="Use .onnx or .safetensors."
        )
    with open_workspace(project_directory, overrides).open_run(run_number) as store:
        label = store.label
        logger.info("exporting the served model of run %d (%s)", label.number, label.kind)
        state, weights = store.read_served_model()
        model = ExportedModel(store.model_directory)
        if state.uses_local_models:
            is_untrained = np.array_equal(weights, model.initial_weights)
            description = "is untrained" if is_untrained else "was distilled from their outputs"
            logger.warning("in run %d each device has a model of its own; this one %s", label.number, description)
        elif state.served_evaluation is None or state.served_evaluation.version == state.initial_version:
            hint = "; --run N exports an earlier run's" if label.number > 1 else ""
            logger.warning(
                "run %d serves version %d, so this model is untrained%s", label.number, state.initial_version, hint
            )
        layout = DataSettings.model_validate(store.info.settings.get("data", {})).get_layout()
        content = serialise_model(model, weights, state.scaling, layout)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(output_path, content)
    return label


def open_workspace(project_directory: str | Path, overrides: SettingOverrides | None) -> Workspace:
    """Return the project's workspace. `covey.toml` is validated only if there are `overrides` or no stored runs."""
    workspace = Workspace(Path(project_directory))
    if overrides or not workspace.list_runs():
        from coordinator.project import Project

        Project.load(project_directory, overrides)
    return workspace
