"""An autoencoder that scores smartwatch sensor windows by their reconstruction error."""

import torch
from torch import nn

COLUMN_COUNT = 6
WINDOW_LENGTH = 20
# Each column's rounded standard deviation; the means are near zero. Scaling here includes it in the exported model.
FEATURE_STD = [1.2, 0.5, 0.8, 1.2, 3.5, 1.4]


class Autoencoder(nn.Module):
    """Encodes a window as 8 values, which can reconstruct only the movements seen in training."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("deviation", torch.tensor(FEATURE_STD)[:, None])
        self.encode = nn.Sequential(
            nn.Flatten(), nn.Linear(COLUMN_COUNT * WINDOW_LENGTH, 64), nn.ReLU(), nn.Linear(64, 8)
        )
        self.decode = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, COLUMN_COUNT * WINDOW_LENGTH))

    def forward(self, windows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each window's anomaly score, which is the output that devices serve, and its reconstruction."""
        scaled = windows / self.deviation
        reconstruction = self.decode(self.encode(scaled)).view_as(scaled)
        return (reconstruction - scaled).square().mean((1, 2)), reconstruction * self.deviation


def build() -> nn.Module:
    return Autoencoder()


def loss(output: tuple[torch.Tensor, torch.Tensor], target: torch.Tensor) -> torch.Tensor:
    scores, _ = output
    return scores.mean()
