"""LeNet for 28 x 28 greyscale images, with 44,426 parameters."""

import torch
from torch import nn


class LeNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 6, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(6, 16, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(256, 120),
            nn.ReLU(),
            nn.Linear(120, 84),
            nn.ReLU(),
            nn.Linear(84, 10),
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        # Standardise with the training set's mean and standard deviation, as part of the exported model.
        return self.layers((pixels - 72.9) / 90.0)


def build() -> nn.Module:
    return LeNet()
