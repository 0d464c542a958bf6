"""A perceptron of 11.3 million weights, or 45 MB, in 24 tensors."""

from torch import nn

_WIDTH = 1024


def build() -> nn.Module:
    hidden_layers = (layer for _ in range(10) for layer in (nn.Linear(_WIDTH, _WIDTH), nn.ReLU()))
    return nn.Sequential(nn.Flatten(), nn.Linear(784, _WIDTH), nn.ReLU(), *hidden_layers, nn.Linear(_WIDTH, 10))
