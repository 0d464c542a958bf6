"""The result models of `covey check`, and their text format."""

from typing import Literal

from rich.filesize import decimal

from fleet_protocol.data_model import DataModel
from model_runtime.names import format_name_list


class ModelCheckResult(DataModel):
    file: str
    task: Literal["classification", "regression", "reconstruction"]
    input_shape: tuple[int, ...]
    trainable_weights: int


class DataCheckResult(DataModel):
    path: str
    samples: int
    training: int
    held_out: int
    """Windows that overlap held-out windows count as neither `training` nor `held_out`."""
    classes: dict[str, int]
    """The sample count of each class, in the model's class order."""
    skipped: dict[str, int]


class TrainingCheckResult(DataModel):
    steps: int
    loss_before: float
    loss_after: float
    """`loss_before` and `loss_after` are measured on the same batches."""
    loss_falls: bool


class TrafficEstimate(DataModel):
    """The network traffic of one device, including MQTT headers and excluding TLS."""

    first_download_bytes: int
    """The size of the training graph, the evaluation graph and the initial weights."""
    job_up_bytes: int
    job_down_bytes: int
    served_model_bytes: int
    """The download size each time the device evaluates a version or receives one to serve."""


class BoardEstimate(DataModel):
    """An estimate from the model's operation count and the board's specification, not a measurement."""

    step_seconds: float
    fits_memory: bool


class ProjectCheckResult(DataModel):
    model: ModelCheckResult
    data: DataCheckResult
    training: TrainingCheckResult
    memory_mb: float
    """The peak memory of a process that imported the agent's libraries, read this data and trained on it."""
    step_seconds: float
    """The duration of one step on this machine, on one thread."""
    uncached_step_seconds: float | None
    """With a frozen backbone, the duration of a step on samples whose backbone outputs are not yet cached."""
    estimated_boards: dict[str, BoardEstimate]
    traffic: TrafficEstimate
    warnings: list[str]

    def to_text(self) -> str:
        data = self.data
        training = self.training
        traffic = self.traffic
        boards = (f"{name} {_format_milliseconds(board.step_seconds)}" for name, board in self.estimated_boards.items())
        uncached_step_s = self.uncached_step_seconds
        uncached_note = (
            f"; {_format_milliseconds(uncached_step_s)} until the frozen layers' outputs are cached"
            if uncached_step_s
            else ""
        )
        cache_note = "; once cached" if uncached_step_s else ""
        overlap_count = data.samples - data.training - data.held_out
        overlap_note = f"; the other {overlap_count:,} overlap those" if overlap_count else ""
        lines = {
            "model": f"{self.model.file} exports and agrees with torch: {self.model.task}, "
            f"input {list(self.model.input_shape)}, {self.model.trainable_weights:,} trainable weights",
            "data": f"{data.samples:,} samples in {data.path}: {data.training:,} to train on and {data.held_out:,} "
            f"held out{overlap_note}",
            "classes": _format_counts(data.classes),
            "skipped": _format_counts(data.skipped) or "nothing",
            "training": f"the loss {'falls' if training.loss_falls else 'does not fall'}: from "
            f"{training.loss_before:.4g} to {training.loss_after:.4g} in {training.steps} steps",
            "memory": f"about {self.memory_mb:.0f} MB for an agent with all this data",
            "step": f"{_format_milliseconds(self.step_seconds)} on this machine{uncached_note}",
            "boards": f"{', '.join(boards)} (estimated, not measured{cache_note})",
            "traffic": f"{decimal(traffic.first_download_bytes)} down at first; then {decimal(traffic.job_up_bytes)} "
            f"up and {decimal(traffic.job_down_bytes)} down for each job, and {decimal(traffic.served_model_bytes)} "
            "for each version that it scores or keeps",
        }
        table = [f"{title:<9} {line}" for title, line in lines.items() if line]
        return "\n".join([*table, *(f"Warning: {warning}" for warning in self.warnings)])


def _format_counts(counts: dict[str, int]) -> str:
    return format_name_list([f"{name}: {count:,}" for name, count in counts.items()])


def _format_milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.2g} ms" if seconds < 0.01 else f"{1000 * seconds:,.0f} ms"
