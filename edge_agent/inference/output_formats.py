"""Writes the output of `covey-agent predict` as CSV or JSON."""

import csv
import json
from typing import TextIO

import numpy as np

from edge_agent.inference.predictor import FilePredictions, Prediction
from fleet_protocol.csv_escaping import escape_csv_formula


def write_csv(predictions: FilePredictions, stream: TextIO) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    for row_index, prediction in enumerate(predictions):
        if predictions.is_classifier:
            cells = {
                "label": escape_csv_formula(prediction.label) if isinstance(prediction.label, str) else prediction.label
            }
            cells["confidence"] = f"{prediction.confidence:.4f}"
        else:
            values = prediction.output.ravel()
            cells = {f"output_{n}" if values.size > 1 else "output": f"{value:.7g}" for n, value in enumerate(values)}
        if not row_index:
            writer.writerow(["place", *cells])
        writer.writerow([escape_csv_formula(prediction.place or ""), *cells.values()])


def write_json(predictions: FilePredictions, stream: TextIO) -> None:
    metadata = {
        "version": predictions.version,
        "personal": predictions.is_personal,
        "skipped": dict(predictions.skipped),
    }
    stream.write(json.dumps(metadata | {"predictions": list(map(_to_json_record, predictions))}) + "\n")


def _to_json_record(prediction: Prediction) -> dict[str, object]:
    is_finite = np.isfinite(prediction.output).all()  # JSON cannot represent NaN or infinity.
    output = prediction.output.tolist() if is_finite else None
    confidence = prediction.confidence if is_finite else None
    return {"place": prediction.place, "label": prediction.label, "confidence": confidence, "output": output}
