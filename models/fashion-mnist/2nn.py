"""The 2NN of the FedAvg paper (McMahan et al. 2017), with 199,210 parameters."""

import torch
from torch import nn


class TwoHiddenLayers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(),
            nn.Linear(784, 200),
            nn.ReLU(),
            nn.Linear(200, 200),
            nn.ReLU(),
            nn.Linear(200, 10),
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        # Standardise with the training set's mean and standard deviation, as part of the exported model.
        return self.layers((pixels - 72.9) / 90.0)


def build() -> nn.Module:
    return TwoHiddenLayers()
