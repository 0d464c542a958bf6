"""Writes the task's data. `covey init` runs this script, and copies neither it nor `source`."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

_EXERCISE_NAMES = {
    "ABD": "abduction",
    "ER": "external-rotation",
    "FEL": "forward-elevation",
    "IR": "internal-rotation",
    "PEN": "pendulum",
    "TRAP": "trapezius-extension",
    "ROW": "upright-row",
}
_SAMPLE_RATE_HZ = 10
_RECORDING_GAP_S = 30
_PREDICTION_ROW_COUNT = 40


class Recording(NamedTuple):
    person: int
    arm: str
    exercise: str
    readings: np.ndarray


def prepare(project_directory: Path, download: bool) -> None:
    logs: dict[str, list[Recording]] = {}
    prediction_recordings = []
    for recording in load_recordings():
        segments = [recording]
        if (recording.person, recording.arm) == (1, "right"):
            middle = len(recording.readings) // 2
            before, excerpt, after = np.split(recording.readings, [middle, middle + _PREDICTION_ROW_COUNT])
            segments = [recording._replace(readings=before), recording._replace(readings=after)]
            prediction_recordings.append(recording._replace(readings=excerpt))
        logs.setdefault(f"logs/watch-{recording.person:02d}/{recording.arm}.csv", []).extend(segments)
    for name, recordings in logs.items():
        write_log(project_directory / name, recordings, labelled=True)
    write_log(project_directory / "new.csv", prediction_recordings, labelled=False)


def load_recordings() -> list[Recording]:
    """Return the recordings, sorted by person, arm and exercise."""
    with np.load(Path(__file__).parent / "source/recordings.npz") as data:
        readings = np.split(data["hundredths"].T / 100, np.cumsum(data["lengths"])[:-1])
        unsorted_recordings = map(
            Recording,
            data["person"].tolist(),
            data["arm"].tolist(),
            map(_EXERCISE_NAMES.get, data["exercise"]),
            readings,
        )
        return sorted(unsorted_recordings, key=lambda recording: recording[:3])


def write_log(path: Path, recordings: Iterable[Recording], *, labelled: bool) -> None:
    """Write `recordings` as one CSV log. The source has no timestamps, so consecutive ones are generated with gaps."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["time", "ax", "ay", "az", "wx", "wy", "wz", *(["exercise"] if labelled else [])])
        tick = 0
        for recording in recordings:
            label_cells = [recording.exercise] if labelled else []
            for row in recording.readings.tolist():
                writer.writerow([tick / _SAMPLE_RATE_HZ, *row, *label_cells])
                tick += 1
            tick += _RECORDING_GAP_S * _SAMPLE_RATE_HZ
