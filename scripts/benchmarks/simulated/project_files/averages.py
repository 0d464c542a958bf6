"""The moving averages of the weights that the baselines serve."""

from coordinator.methods.optimisers import ExponentialMovingAverage

for_rounds = ExponentialMovingAverage(0.5)
for_buffers = ExponentialMovingAverage(0.9)
