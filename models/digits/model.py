"""A multilayer perceptron for 8 x 8 images of handwritten digits."""

import torch
from torch import nn


class Digits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        # Pixel values range from 0 to 16. Scaling here includes it in the exported model.
        return self.layers(pixels / 8 - 1)


def build() -> nn.Module:
    return Digits()
