"""The models whose training step is timed. The exporter loads this file by its path."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

_CLASS_COUNT = 10
_VOCABULARY_SIZE = 1000
_TASKS_DIRECTORY = Path(__file__).resolve().parents[3] / "models"


def build_2nn() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, _CLASS_COUNT)
    )


def build_lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, _CLASS_COUNT)),
    )


def build_fedavg_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, _CLASS_COUNT)),
    )


def build_cnn_1d() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv1d(9, 32, 5, padding=2), nn.GroupNorm(4, 32), nn.ReLU(), nn.MaxPool1d(2)),
        *(nn.Conv1d(32, 64, 5, padding=2), nn.GroupNorm(4, 64), nn.ReLU()),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, _CLASS_COUNT)),
    )


def build_depthwise_cnn() -> nn.Module:
    """Return the small DS-CNN for keyword spotting, on 49 frames of 10 coefficients."""
    convolutions = [nn.Conv2d(1, 64, (10, 4), stride=2, padding=(5, 1))]
    for _ in range(4):
        convolutions += [nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.Conv2d(64, 64, 1)]
    blocks = (nn.Sequential(convolution, nn.BatchNorm2d(64), nn.ReLU()) for convolution in convolutions)
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, _CLASS_COUNT))


def build_resnet_8() -> nn.Module:
    block = _load_from_task("image-folders", "ResidualBlock")
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(block(16, 16, 1), block(16, 32, 2), block(32, 64, 2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, _CLASS_COUNT)),
    )


class TransformerClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY_SIZE, 64)
        self.encoder = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
        self.head = nn.Linear(64, _CLASS_COUNT)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.embedding(tokens)).mean(1))


class GruClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(6, 64, batch_first=True)
        self.head = nn.Linear(64, _CLASS_COUNT)

    def forward(self, windows: Tensor) -> Tensor:
        outputs, _ = self.gru(windows.transpose(1, 2))
        return self.head(outputs[:, -1])


def _load_from_task(task: str, name: str = "build") -> Any:
    return runpy.run_path(str(_TASKS_DIRECTORY / task / "model.py"))[name]


# Each model's factory and input shape.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "2nn": (build_2nn, (1, 28, 28)),
    "lenet": (build_lenet, (1, 28, 28)),
    "fedavg-cnn": (build_fedavg_cnn, (1, 28, 28)),
    "cnn-1d": (build_cnn_1d, (9, 128)),
    "depthwise-cnn": (build_depthwise_cnn, (1, 49, 10)),
    "transformer": (TransformerClassifier, (32,)),
    "gru": (GruClassifier, (6, 50)),
    "residual-cnn": (build_resnet_8, (3, 32, 32)),
    "digits": (_load_from_task("digits"), (8, 8)),
    "table": (_load_from_task("table"), (30,)),
    "sensors": (_load_from_task("sensors"), (6, 100)),
    "spoken-digits": (_load_from_task("spoken-digits"), (13, 24)),
}
