"""Defines the agent's options. This module imports no numerical library, so it can load before the runtime probe."""

from dataclasses import dataclass
from pathlib import Path

from edge_agent.config.training_hours import TrainingHours

DEFAULT_WRITE_BUDGET_MB = 128
DEFAULT_MIN_SAMPLES = 16
"""An update of a small dense network reveals most of 8 training samples, but about 3 % of 16."""
SERVED_DIRECTORY_NAME = "served"
"""The name of the default served model directory, inside the state directory."""
FLASHED_SERVED_DIRECTORY = "/var/lib/covey-model"
"""The served model directory on a board that `covey flash` has prepared."""


@dataclass(frozen=True)
class AgentOptions:
    """Holds the options that `covey-agent run --help` describes."""

    stay: bool = False
    broker: str | None = None
    threads: int = 1
    max_memory_mb: int | None = None
    hours: TrainingHours | None = None
    gpu: bool = False
    torch_model: Path | None = None
    code: Path | None = None
    share: tuple[str, ...] = ()
    require: tuple[str, ...] = ()
    keyholder: str | None = None
    epsilon: float | None = None
    delta: float | None = None
    served: Path | None = None
    step_seconds: float = 0.0
    max_weights: int | None = None
    min_samples: int = DEFAULT_MIN_SAMPLES
    max_temperature: float = 80.0
    write_budget_mb: float = DEFAULT_WRITE_BUDGET_MB
    sysfs: Path = Path("/sys")

    def get_backend_name(self, *, on_gpu: bool) -> str:
        return f"{'torch' if self.torch_model else 'onnxruntime'}-{'cuda' if on_gpu else 'cpu'}"
