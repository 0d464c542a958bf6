"""Writes the task's data. `covey init` runs this script and does not copy it."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

_TEST_SAMPLE_COUNT = 360


def prepare(project_directory: Path, download: bool) -> None:
    digits = load_digits()
    permutation = np.random.default_rng(0).permutation(len(digits.target))
    for name, rows in (("test", permutation[:_TEST_SAMPLE_COUNT]), ("train", permutation[_TEST_SAMPLE_COUNT:])):
        np.savez(project_directory / f"{name}.npz", x=digits.images[rows, None].astype(np.uint8), y=digits.target[rows])
