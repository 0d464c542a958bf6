"""Chooses and evaluates an alarm threshold for the exported model: `python threshold.py model.onnx`."""

import sys
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from coordinator.project import Project
from model_runtime.sessions import open_session

FALSE_ALARM_RATE = 0.05
"""The fraction of normal windows that may raise an alarm."""


def main(model_path: Path) -> None:
    project = Project.load(Path(__file__).parent)
    session = open_session(model_path.read_bytes())

    def compute_scores(name: str) -> np.ndarray:
        windows = project.read(project.path(f"trial/{name}.csv")).x[:]
        return session.run(None, {"x": np.asarray(windows, np.float32)})[0].ravel()

    # Calibration needs no anomalies, only normal data from the same wearers that was not used for training.
    threshold = np.quantile(compute_scores("calibration"), 1 - FALSE_ALARM_RATE)
    normal_scores = compute_scores("normal")
    anomaly_scores = compute_scores("unusual")
    print(f"threshold: {threshold:.3f}")
    print(f"false alarms: {np.mean(normal_scores > threshold):.3f} of {len(normal_scores)} normal windows")
    print(f"caught: {np.mean(anomaly_scores > threshold):.3f} of {len(anomaly_scores)} unusual windows")
    is_anomaly = [0] * len(normal_scores) + [1] * len(anomaly_scores)
    print(f"ROC AUC: {roc_auc_score(is_anomaly, [*normal_scores, *anomaly_scores]):.3f}")


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_file():
        sys.exit("Pass the file that `covey export` wrote: python threshold.py model.onnx")
    main(Path(sys.argv[1]))
