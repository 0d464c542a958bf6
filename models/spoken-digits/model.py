"""A 1-D CNN over MFCC frames, with 7,146 parameters."""

import torch
from torch import nn

# Each coefficient's rounded mean and standard deviation. Scaling here includes it in the exported model.
FEATURE_MEAN = [-303, 26, -5, -19, -38, -20, -18, -10, -14, -8, -12, -11, -12]
FEATURE_STD = [144, 51, 39, 29, 30, 25, 19, 15, 16, 15, 14, 13, 13]


class SpokenDigits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(FEATURE_MEAN, dtype=torch.float32)[:, None])
        self.register_buffer("deviation", torch.tensor(FEATURE_STD, dtype=torch.float32)[:, None])
        self.layers = nn.Sequential(
            nn.Conv1d(13, 32, 5, padding=2),
            nn.ReLU(),
            nn.MaxPool1d(2),
            nn.Conv1d(32, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool1d(2),
            nn.Flatten(),
            nn.Linear(32 * 6, 10),
        )

    def forward(self, coefficients: torch.Tensor) -> torch.Tensor:
        return self.layers((coefficients - self.mean) / self.deviation)


def build() -> nn.Module:
    return SpokenDigits()
