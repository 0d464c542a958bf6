"""Validates a project's model and data on this machine, and estimates their resource use on a board."""

import logging
import math
import sys
import tempfile
from collections import Counter
from pathlib import Path

from coordinator.config.fleet_settings import HARDWARE_PROFILES
from coordinator.config.label_validation import validate_labels
from coordinator.config.settings import Settings
from coordinator.export import ExportedModel
from coordinator.project import Project, SettingOverrides
from coordinator.server.launcher import read_test_set, validate_evaluation_settings
from coordinator.subprocesses import ProcessGroup, read_last_log_line
from coordinator.workspace.project_workspace import export_model
from covey.fleet.cast import Cast
from covey.preflight import job_profiler
from covey.preflight.results import (
    BoardEstimate,
    DataCheckResult,
    ModelCheckResult,
    ProjectCheckResult,
    TrainingCheckResult,
)
from covey.preflight.traffic_estimator import estimate_traffic
from edge_agent.config.options import DEFAULT_MIN_SAMPLES
from fleet_protocol import tensors
from fleet_protocol.errors import CoveyError
from fleet_protocol.messages import Job, JobId
from fleet_protocol.transfer import Blob
from model_runtime.data import Samples, count_classes
from model_runtime.data_config import DataConfig, TrainValidationSplit, compute_feature_statistics
from model_runtime.names import format_name_list
from model_runtime.readers.file_samples import SkipReason

logger = logging.getLogger("covey")

_PROFILED_STEP_COUNT = 100
_MAX_REPORTED_FILE_ERRORS = 5
# These three thresholds are changes in the loss, as fractions of the initial loss.
_MIN_LOSS_DECREASE = 0.02
_MAX_LOSS_INCREASE = 1.0
_MAX_LOSS_SPIKE = 20.0
_AVAILABLE_MEMORY_FRACTION = 0.7
"""The fraction of a board's memory that its operating system is assumed to leave free."""


def check(
    folder: str | Path, data: str | Path | None = None, *, overrides: SettingOverrides | None = None
) -> ProjectCheckResult:
    """Export the model and train it briefly on one device's `data`: by default `[data] train`, or else the test set.

    Nothing is written to the project, so this can run during a live run. A failed check raises `CoveyError`.
    """
    project = Project.load(folder, overrides).with_inferred_layout()
    settings = project.settings
    test_set = read_test_set(project)
    data_path = _resolve_data_path(project, data)
    samples = project.read(data_path)
    with tempfile.TemporaryDirectory(prefix="covey-check-") as temporary_directory, ProcessGroup() as process_group:
        work_directory = Path(temporary_directory)
        model = export_model(project, data_path, work_directory, process_group)
        validate_evaluation_settings(settings, model, test_set)
        samples.validate(model.spec.data)
        validate_labels([samples], settings.data.get_layout(), is_classifier=bool(model.spec.data.class_count))
        labelled = samples.require_labelled(model.spec.data)
        sample_scaling = (
            compute_feature_statistics(samples, model.spec.data).to_scaling() if settings.data.standardise else None
        )
        data_config = DataConfig(
            data_spec=model.spec.data,
            layout=settings.data.get_layout(),
            held_out_fraction=settings.held_out_fraction,
            scaling=model.initial_scaling or sample_scaling,
        )
        split = TrainValidationSplit.from_samples(samples, data_config)
        if not len(split.training):
            raise CoveyError(
                f"{data_path} has no sample to train on besides those held out.",
                hint="Add data, or lower [data] held_out.",
            )
        logger.info("training on %s", data_path)
        profile = _run_profiler(project, model, data_path, data_config, work_directory, process_group)
        training = evaluate_loss_trend(profile)
        traffic = estimate_traffic(
            _remove_simulation_limits(settings),
            model,
            labelled.apply_scaling(data_config.scaling),
            profile.uncached_step_seconds or profile.step_seconds,
        )
    result = ProjectCheckResult(
        model=_build_model_result(project, model, samples),
        data=_build_data_result(project, model, samples, split),
        training=training,
        memory_mb=round(profile.peak_memory_mb, 1),
        step_seconds=profile.step_seconds,
        uncached_step_seconds=profile.uncached_step_seconds,
        estimated_boards=_estimate_boards(
            Cast([], settings, data_path).estimate_step_seconds(model), profile.peak_memory_mb
        ),
        traffic=traffic,
        warnings=[],
    )
    result.warnings = [*map(str, samples.file_errors[:_MAX_REPORTED_FILE_ERRORS]), *_collect_warnings(project, result)]
    return result


def _remove_simulation_limits(settings: Settings) -> Settings:
    """Return `settings` without a privacy budget or buffer size, which would stop or stall the traffic simulation."""
    if settings.build_recipe().buffering is None:
        return settings
    privacy = settings.privacy.model_copy(update={"epsilon": None})
    method = settings.method.model_copy(update={"buffer_size": None})
    return settings.model_copy(update={"privacy": privacy, "method": method})


def _resolve_data_path(project: Project, explicit_path: str | Path | None) -> Path:
    if explicit_path is not None:
        return Path(explicit_path).resolve()
    data_settings = project.settings.data
    train_path = project.path(data_settings.train).resolve()
    if train_path.exists():
        return train_path
    if data_settings.test and "train" not in data_settings.model_fields_set:
        return project.path(data_settings.test)
    raise CoveyError(
        f"There is no data to check: {train_path} does not exist.",
        hint="Pass one device's data with --data, or set [data] train.",
    )


def _run_profiler(
    project: Project,
    model: ExportedModel,
    data_path: Path,
    data_config: DataConfig,
    work_directory: Path,
    process_group: ProcessGroup,
) -> job_profiler.JobProfile:
    settings = project.settings
    graph = model.build_graph_payload(0)
    weights = tensors.encode_weights(model.initial_weights)
    plan = settings.training.create_plan(_PROFILED_STEP_COUNT, settings.seed)
    plan = plan.model_copy(update={"upload": settings.build_recipe().compression.upload_codec, "deadline_s": None})
    job = Job(
        id=JobId(run_id="0" * 12, number=1), version=0, graph=Blob.from_bytes(graph).ref, weights=weights.ref, plan=plan
    )
    evaluator_payload, needs_backbone = model.build_evaluator_payload()
    request = job_profiler.JobProfileRequest(
        data_path=data_path,
        code_directory=project.directory,
        data_config=data_config,
        job=job,
        evaluator_needs_graph=needs_backbone,
    )
    files = {
        job_profiler.REQUEST_FILE: request.model_dump_json().encode(),
        job_profiler.GRAPH_FILE: graph,
        job_profiler.WEIGHTS_FILE: weights.data,
        job_profiler.EVALUATOR_FILE: evaluator_payload,
    }
    for name, content in files.items():
        (work_directory / name).write_bytes(content)
    # The agent sets the same variable, because each idle BLAS thread uses memory.
    command = ["env", "OPENBLAS_NUM_THREADS=1", sys.executable, "-m", job_profiler.__name__, str(work_directory)]
    log_path = work_directory / "device.log"
    if exit_status := process_group.start_process(command, log_path).wait():
        raise CoveyError(
            f"The trial job exited with status {exit_status}. {read_last_log_line(log_path)}",
            hint="If it ran out of memory, lower [training] batch_size.",
        )
    profile = job_profiler.JobProfile.model_validate_json((work_directory / job_profiler.RESULT_FILE).read_bytes())
    if profile.error:
        raise CoveyError(profile.error)
    return profile


def evaluate_loss_trend(profile: job_profiler.JobProfile) -> TrainingCheckResult:
    """Report whether the loss decreased. Raise `CoveyError` if training diverged."""
    loss_before = profile.loss_before
    loss_after = profile.loss_after
    # A custom loss may be negative, or start near zero.
    scale = max(abs(loss_before), 1e-3)
    loss_falls = loss_after < loss_before - _MIN_LOSS_DECREASE * scale
    # After a spike many ReLUs are often permanently inactive, and the final loss looks normal.
    has_spiked = profile.max_loss > loss_before + _MAX_LOSS_SPIKE * scale and not loss_falls
    if not math.isfinite(loss_after) or loss_after > loss_before + _MAX_LOSS_INCREASE * scale or has_spiked:
        raise CoveyError(
            f"Training diverges: the loss began at {loss_before:.4g} and reached "
            f"{max(loss_after, profile.max_loss):.4g} within {profile.step_count} steps.",
            hint="Lower [training] learning_rate, or scale x in the model.",
        )
    return TrainingCheckResult(
        steps=profile.step_count, loss_before=loss_before, loss_after=loss_after, loss_falls=loss_falls
    )


def _build_model_result(project: Project, model: ExportedModel, samples: Samples) -> ModelCheckResult:
    data_spec = model.spec.data
    return ModelCheckResult(
        file=project.settings.model.file,
        task="classification"
        if data_spec.class_count
        else ("reconstruction" if samples.y is samples.x else "regression"),
        input_shape=data_spec.input_shape,
        trainable_weights=model.spec.trainable_size,
    )


def _build_data_result(
    project: Project, model: ExportedModel, samples: Samples, split: TrainValidationSplit
) -> DataCheckResult:
    class_names = project.settings.data.classes
    class_counts = count_classes(samples.y, model.spec.data).tolist()
    return DataCheckResult(
        path=samples.source,
        samples=len(samples) - split.unlabelled_count,
        training=len(split.training),
        held_out=len(split.held_out or ()),
        classes={
            class_names[label] if label < len(class_names) else str(label): count
            for label, count in enumerate(class_counts)
        },
        skipped=dict(Counter(samples.skipped) + Counter({SkipReason.IGNORED_LABELS: split.unlabelled_count})),
    )


def _estimate_boards(reference_step_s: float, memory_mb: float) -> dict[str, BoardEstimate]:
    return {
        name: BoardEstimate(
            step_seconds=reference_step_s * (board.slowdown or (1,))[0],
            fits_memory=memory_mb <= _AVAILABLE_MEMORY_FRACTION * board.memory_mb,
        )
        for name, board in HARDWARE_PROFILES.items()
    }


def _collect_warnings(project: Project, result: ProjectCheckResult) -> list[str]:
    settings = project.settings
    warnings = []
    if not result.training.loss_falls:
        warnings.append(
            "the loss did not fall. Try another [training] learning_rate, and check the labels and scaling."
        )
    if missing_classes := [name for name, count in result.data.classes.items() if not count]:
        warnings.append(
            f"this data has no sample of {format_name_list(missing_classes)}. That is fine if other devices have them."
        )
    if result.data.training < DEFAULT_MIN_SAMPLES:
        warnings.append(
            f"a device with these {result.data.training} training samples waits for {DEFAULT_MIN_SAMPLES}. "
            "Add data, or lower its --min-samples."
        )
    if undersized_boards := [name for name, board in result.estimated_boards.items() if not board.fits_memory]:
        warnings.append(
            f"this may not fit the memory of: {format_name_list(undersized_boards)}. "
            "Lower [training] batch_size, or use less data."
        )
    if (
        not settings.data.test
        and settings.model.input_shape is None
        and settings.data.data_format in ("arrays", "reader")
    ):
        classes_setting = f" and classes = {len(result.data.classes)}" if result.data.classes else ""
        warnings.append(
            f"`covey run` has no data to take shapes from. Set [model] input_shape = {list(result.model.input_shape)}"
            f"{classes_setting}, or [data] test."
        )
    if settings.data.standardise and not settings.data.test:
        warnings.append("[data] standardise makes a run wait for a device that has --share feature-sums.")
    return warnings
