"""Creates recordings.npz from seglearn 1.2.5's data: `python adapt.py seglearn/data/watch_dataset.npy`."""

import hashlib
import io
import sys
from pathlib import Path

import numpy as np

_SHA256 = "eb122f23cdf06ef6bd6c6c5312958ec5cf9d038e2e6d457b8081662c75a42537"
_DOWNSAMPLING_FACTOR = 5


def convert_dataset(source_path: Path) -> None:
    content = source_path.read_bytes()
    # The file is a pickle, which can execute code, so only the known content is loaded.
    if hashlib.sha256(content).hexdigest() != _SHA256:
        sys.exit(f"{source_path} is not the watch_dataset.npy of seglearn 1.2.5. Take it from that release's wheel.")
    data = np.load(io.BytesIO(content), allow_pickle=True).item()
    truncated = (readings[: len(readings) - len(readings) % _DOWNSAMPLING_FACTOR] for readings in data["X"])
    downsampled = [readings.reshape(-1, _DOWNSAMPLING_FACTOR, 6).mean(1) for readings in truncated]
    np.savez_compressed(
        Path(__file__).with_name("recordings.npz"),
        hundredths=np.ascontiguousarray(np.rint(100 * np.concatenate(downsampled).T), np.int16),
        lengths=[len(readings) for readings in downsampled],
        exercise=np.array(data["y_labels"])[data["y"]],
        person=data["subject"],
        arm=np.where(data["side"], "right", "left"),
    )


if __name__ == "__main__":
    convert_dataset(Path(sys.argv[1]))
