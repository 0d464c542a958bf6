"""Reads the public set: data on the coordinator with which a method evaluates updates or compares devices' outputs.

The public set is never the test set.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from fleet_protocol.errors import CoveyError
from model_runtime.data import PredictionInputs, Samples

_DEFAULT_SAMPLE_COUNT = 200
_MIN_INPUT_COUNT = 8


def read_public_set(
    public_path: Path | None,
    train_path: Path,
    test_path: Path | None,
    seed: int,
    load_samples: Callable[[Path], Samples],
) -> Samples:
    """Return the samples at `public_path` or, if that is `None`, a random subset of those at `train_path`.

    The subset discloses nothing, because the coordinator already has the file `train_path`.
    """
    hint = "Set [data] public to a small labelled set that the coordinator may hold."
    if not public_path and not train_path.exists():
        raise CoveyError("This method evaluates updates on a public set, and there is none.", hint=hint)
    source_path = public_path or train_path
    _reject_test_set(source_path, test_path, hint)
    samples = load_samples(source_path)
    if public_path:
        return samples.load_into_memory()
    row_indices = np.random.default_rng(seed).permutation(len(samples))[:_DEFAULT_SAMPLE_COUNT]
    return samples.select_rows(row_indices)


def read_public_inputs(
    public_path: Path | None, test_path: Path | None, load_inputs: Callable[[Path], PredictionInputs]
) -> Samples:
    """Return the inputs at `public_path` as samples whose labels are all 0.

    There is no fallback to the training data, because these inputs are sent to every device.
    """
    hint = "Set [data] public to inputs that resemble the devices' and that every device may read; labels are optional."
    if not public_path:
        raise CoveyError("This method compares the devices' outputs on a public set, and there is none.", hint=hint)
    _reject_test_set(public_path, test_path, hint)
    x = load_inputs(public_path).x
    if len(x) < _MIN_INPUT_COUNT:
        raise CoveyError(
            f"{public_path} holds {len(x)} samples, and this method needs {_MIN_INPUT_COUNT}.", hint="Add samples."
        )
    return Samples(x, np.zeros(len(x), np.int64), str(public_path)).load_into_memory()


def _reject_test_set(source_path: Path, test_path: Path | None, hint: str) -> None:
    if test_path and source_path.resolve() == test_path.resolve():
        raise CoveyError(
            "The public set would be the test set, and training on it would inflate the metrics.", hint=hint
        )
