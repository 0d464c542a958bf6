"""The CNN of the FedAvg paper (McMahan et al. 2017), with 1,663,370 parameters."""

import torch
from torch import nn


class Cnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 32, 5, padding=2),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(32, 64, 5, padding=2),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(3136, 512),
            nn.ReLU(),
            nn.Linear(512, 10),
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        # Standardise with the training set's mean and standard deviation, as part of the exported model.
        return self.layers((pixels - 72.9) / 90.0)


def build() -> nn.Module:
    return Cnn()
