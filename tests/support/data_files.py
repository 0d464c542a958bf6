"""Creates small data files for the tests of the dataset readers."""

import os
import time

import numpy as np

from model_runtime.layout import Layout

TABLE_LAYOUT = Layout(columns=("a", "b c"), label="activity", classes=("walk", "run", "walk fast"))


def backdate_file(path):
    """Set the mtime of `path` to an hour ago.

    Each call sets a different time, even if the file system's clock is coarse.
    """
    mtime_ns = time.time_ns() - 3600 * 10**9
    os.utime(path, ns=(mtime_ns, mtime_ns))
    return path


def write_backdated_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return backdate_file(path)


def append_to_file(path, content):
    with path.open("ab") as file:
        file.write(content if isinstance(content, bytes) else content.encode())


def make_csv_rows(start, stop, label="walk"):
    """Return rows for `TABLE_LAYOUT` in which column `a` is the row index."""
    return "".join(f"{row},{row % 7}.5,{label}\n" for row in range(start, stop))


def make_csv_log(start, stop, label="walk"):
    return "a,b c,activity\n" + make_csv_rows(start, stop, label)


def snapshot_samples(samples):
    return np.asarray(samples.x).tolist(), np.asarray(samples.y).tolist(), dict(samples.skipped)
