"""Writes the task's data. `covey init` runs this script and does not copy it."""

import csv
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer

_TEST_SAMPLE_COUNT = 114


def prepare(project_directory: Path, download: bool) -> None:
    table = load_breast_cancer()
    permutation = np.random.default_rng(0).permutation(len(table.target))
    for name, rows in (("test", permutation[:_TEST_SAMPLE_COUNT]), ("train", permutation[_TEST_SAMPLE_COUNT:])):
        with (project_directory / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow([*table.feature_names, "diagnosis"])
            writer.writerows([*table.data[row].tolist(), table.target_names[table.target[row]]] for row in rows)
