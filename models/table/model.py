"""A multilayer perceptron for 30 tabular features."""

from torch import nn


def build() -> nn.Module:
    # `[data] standardise` standardises the features, both in training and in the exported model.
    return nn.Sequential(nn.Linear(30, 16), nn.ReLU(), nn.Linear(16, 2))
