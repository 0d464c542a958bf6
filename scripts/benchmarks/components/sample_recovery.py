"""Counts the training samples that can be reconstructed from the update of one SGD step."""

import itertools
import statistics
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.results import Measurement

_SAMPLE_COUNTS = ("1", "5", "8", "10", "12", "16", "20", "32")
_TRIAL_COUNT = 150
_FEATURE_COUNT = 30
_HIDDEN_UNIT_COUNT = 64
_CLASS_COUNT = 10
_MIN_COSINE = 0.95


def measure_recovery(context: SuiteContext) -> Iterator[Measurement]:
    torch.set_num_threads(1)
    for seed, sample_count in itertools.product(context.seeds, context.select_cases(_SAMPLE_COUNTS)):
        torch.manual_seed(seed)
        fraction = statistics.mean(_run_trial(int(sample_count)) for _ in range(_TRIAL_COUNT))
        yield Measurement("Recovered, %", {sample_count: 100 * fraction}, "Samples in the update")


def compute_recovered_fraction(samples: Tensor, weight_delta: Tensor, bias_delta: Tensor) -> float:
    """Return the fraction of `samples` with a cosine above 0.95 to some unit's weight delta / bias delta."""
    is_active = bias_delta != 0
    candidates = weight_delta[is_active] / bias_delta[is_active, None]
    cosines = nn.functional.cosine_similarity(samples[:, None], candidates[None], dim=2)
    return (cosines > _MIN_COSINE).any(1).float().mean().item()


def _run_trial(sample_count: int) -> float:
    hidden_layer = nn.Linear(_FEATURE_COUNT, _HIDDEN_UNIT_COUNT)
    model = nn.Sequential(hidden_layer, nn.ReLU(), nn.Linear(_HIDDEN_UNIT_COUNT, _CLASS_COUNT))
    x = torch.randn(sample_count, _FEATURE_COUNT)
    y = torch.randint(_CLASS_COUNT, (sample_count,))
    nn.functional.cross_entropy(model(x), y).backward()
    # An SGD step is the gradient times the learning rate, and that factor cancels in the quotient.
    return compute_recovered_fraction(x, hidden_layer.weight.grad, hidden_layer.bias.grad)
