"""Writes the task's data. `covey init` runs this script and does not copy it."""

from collections import defaultdict
from pathlib import Path

from covey_tasks.sensors.prepare import load_recordings, write_log

_NORMAL_EXERCISES = ("abduction", "forward-elevation")
_TRAINING_PERSON_IDS = range(1, 8)


def prepare(project_directory: Path, download: bool) -> None:
    logs = defaultdict(list)
    for recording in load_recordings():
        is_normal = recording.exercise in _NORMAL_EXERCISES
        midpoint = len(recording.readings) // 2
        if recording.person in _TRAINING_PERSON_IDS:
            if is_normal:
                logs[f"logs/watch-{recording.person:02d}.csv"].append(recording)
        elif is_normal:
            logs["trial/calibration.csv"].append(recording._replace(readings=recording.readings[:midpoint]))
            logs["trial/normal.csv"].append(recording._replace(readings=recording.readings[midpoint:]))
        else:
            logs["trial/unusual.csv"].append(recording)
    for name, recordings in logs.items():
        write_log(project_directory / name, recordings, labelled=False)
