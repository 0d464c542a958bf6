"""Simulates several methods on several seeds, in parallel, and summarises the trials."""

import logging
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

import joblib

from coordinator.methods.registry import PRESETS
from coordinator.project import Project, SettingOverrides, parse_override
from coordinator.server.launcher import read_test_set, validate_evaluation_settings
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace.project_workspace import Workspace, export_model
from covey.fleet.cast import build_fleet
from covey.simulation.comparison_results import MethodComparison
from covey.simulation.trial import TrialResult, TrialSetup, run_trial
from fleet_protocol.errors import CoveyError
from model_runtime.data import Samples

logger = logging.getLogger("covey")

_PER_METHOD_SECTIONS = ("method", "training", "compression", "membership", "stop", "evaluation", "privacy")


def compare(
    folder: str | Path,
    methods: Sequence[str],
    *,
    seeds: int = 3,
    data_dir: str | Path | None = None,
    mark: float | None = None,
    output: str | Path | None = None,
    jobs: int = -1,
    overrides: SettingOverrides | None = None,
) -> MethodComparison:
    """Simulate each method on `seeds` consecutive seeds from the project's, and write tables and plots to `output`.

    `mark` is the target accuracy, which defaults to `[stop] accuracy`, and `jobs` is the number of parallel trials.
    A method may have its own settings, as in `fedbuff:buffer_size=5:training.learning_rate=0.1`. Trials run
    through joblib, so inside `joblib.parallel_config(backend="dask")` they run on a cluster.
    """
    from covey.simulation.report import write_comparison_report

    overrides = dict(overrides or {})
    labels = list(dict.fromkeys(methods))
    project = _load_project(folder, overrides)
    if not labels or seeds < 1:
        raise CoveyError(
            f"The comparison has {len(labels)} methods and {seeds} seeds; expected at least one of each.",
            hint="For example, pass --methods default,fedavg.",
        )
    stop = project.settings.stop
    mark = mark or stop.accuracy
    if mark and stop.accuracy:
        overrides["stop.accuracy"] = max(mark, stop.accuracy)
    elif mark and not (stop.versions or stop.seconds or stop.steps):
        overrides["stop.accuracy"] = mark
    variants = {label: _load_variant(project, overrides, label) for label in labels}
    # All methods must hold out the same samples, so that they train on the same data.
    if held_out_fraction := max(variant.settings.held_out_fraction for variant in variants.values()):
        overrides["data.held_out"] = held_out_fraction
        variants = {label: _load_variant(project, overrides, label) for label in labels}
    for label, variant in variants.items():
        if not held_out_fraction and (not project.settings.data.test or variant.settings.build_recipe().own_models):
            alternative = "" if project.settings.data.test else ", or set [data] test"
            raise CoveyError(
                f"There is nothing to score {label} on.", hint=f"Set [data] held_out above 0{alternative}."
            )
        stop = variant.settings.stop
        if not (stop.accuracy or stop.versions or stop.seconds or stop.steps or variant.settings.privacy.epsilon):
            raise CoveyError("These trials would never end.", hint="Set [stop] accuracy, versions, steps or seconds.")
    output = Path(output or project.directory / "comparison")
    output.mkdir(parents=True, exist_ok=True)

    first_seed = project.settings.seed
    setups: dict[int, TrialSetup] = {}
    for seed in range(first_seed, first_seed + seeds):
        test_set = setups[first_seed].test_set if setups else None
        setups[seed] = _create_trial_setup(
            _load_project(folder, overrides | {"seed": seed}), variants.values(), data_dir, test_set
        )
    layout = setups[first_seed].fleet.settings.data.get_layout()
    variants = {label: variant.apply_layout(layout) for label, variant in variants.items()}
    tasks = [
        joblib.delayed(run_trial)(
            label, variant.settings.model_copy(update={"seed": seed}), PRESETS[variant.settings.method.name], setup
        )
        for label, variant in variants.items()
        for seed, setup in setups.items()
    ]
    trials = []
    logger.info("simulating %d trials", len(tasks))
    for trial in joblib.Parallel(n_jobs=jobs, return_as="generator_unordered", batch_size=1)(tasks):
        trials.append(trial)
        logger.info(
            "%d of %d: %s, seed %d%s", len(trials), len(tasks), trial.method, trial.seed, _describe_outcome(trial, mark)
        )
    trials.sort(key=lambda trial: (labels.index(trial.method), trial.seed))
    comparison = MethodComparison.from_trials(trials, mark)
    comparison.has_test_set = bool(project.settings.data.test)
    comparison.files = write_comparison_report(comparison, output)
    return comparison


def _load_project(project_directory: str | Path, overrides: SettingOverrides) -> Project:
    """Load the project without `[model] smaller` if its method trains one model, and so would reject that key."""
    project = Project.load(project_directory, {**overrides, "model.smaller": None})
    return Project.load(project_directory, overrides) if project.settings.build_recipe().own_models else project


def _load_variant(project: Project, overrides: SettingOverrides, label: str) -> Project:
    name, *override_texts = (part.strip() for part in label.split(":"))
    # The options in the project's `[method]` belong to its method, and another method would reject them.
    method = project.settings.method
    method_overrides = {} if name == method.name else {f"method.{option}": None for option in method.model_extra or {}}
    for key, value in map(parse_override, override_texts):
        key = key if "." in key else f"method.{key}"
        if key.partition(".")[0] not in _PER_METHOD_SECTIONS:
            raise CoveyError(
                f"{key} cannot differ between methods, because they share one fleet.", hint="Use --set for it."
            )
        method_overrides[key] = value
    return _load_project(project.directory, {**overrides, "method.name": name, **method_overrides})


def _create_trial_setup(
    project: Project, variants: Collection[Project], data_directory: str | Path | None, test_set: Samples | None
) -> TrialSetup:
    fleet = build_fleet(project, data_directory).load_into_memory()
    model_settings = max((variant.settings.model for variant in variants), key=lambda model: len(model.smaller))
    project = Project(project.directory, fleet.settings.model_copy(update={"model": model_settings}))
    if test_set is None and (stored_test_set := read_test_set(project)) is not None:
        test_set = stored_test_set.load_into_memory()
    capabilities = {capability for variant in variants for capability in variant.settings.build_recipe().abilities}
    with tempfile.TemporaryDirectory(prefix="covey-") as directory_name, ProcessGroup() as process_group:
        export_directory = Path(directory_name)
        model = export_model(
            project, fleet.sample_data_path, export_directory, process_group, capabilities=capabilities
        )
        Workspace(project.directory).cache_export(export_directory)
        for variant in variants:
            validate_evaluation_settings(variant.settings, model, test_set)
        files = {
            path.relative_to(export_directory).as_posix(): path.read_bytes()
            for path in export_directory.rglob("*")
            if path.is_file()
        }
        return TrialSetup(fleet, files, test_set)


def _describe_outcome(trial: TrialResult, target_accuracy: float | None) -> str:
    """Return a suffix for the trial's log line."""
    if target_accuracy and (record := trial.find_first_score_at_target(target_accuracy)):
        return f", reached {target_accuracy:.0%} in {record.seconds:.1f} s"
    if trial.problem:
        return f", ended early: {trial.problem}"
    return ", missed the target" if target_accuracy else ""
