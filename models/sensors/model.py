"""A 1-D CNN that classifies shoulder exercises from smartwatch sensor windows."""

import torch
from torch import nn

# Each column's rounded standard deviation; the means are near zero. Scaling here includes it in the exported model.
FEATURE_STD = [0.9, 0.5, 0.5, 0.9, 2.5, 1.0]


class ExerciseClassifier(nn.Module):
    """The input has the shape (batch, columns, rows)."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("deviation", torch.tensor(FEATURE_STD)[:, None])
        self.features = nn.Sequential(
            nn.Conv1d(6, 32, 5, padding=2),
            nn.ReLU(),
            nn.MaxPool1d(2),
            nn.Conv1d(32, 32, 5, padding=2),
            nn.ReLU(),
        )
        self.scores = nn.Linear(32, 7)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        # A window may start anywhere in a repetition, so the features are averaged over time.
        return self.scores(self.features(windows / self.deviation).mean(2))


def build() -> nn.Module:
    return ExerciseClassifier()
