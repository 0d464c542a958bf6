"""Makes predictions with the newest served model, for other programs.

It needs neither a network nor a running agent.
"""

import logging
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from edge_agent.config.options import FLASHED_SERVED_DIRECTORY, SERVED_DIRECTORY_NAME
from edge_agent.storage.served_model_store import ServedModelStore
from fleet_protocol import tensors
from fleet_protocol.errors import CoveyError
from fleet_protocol.messages import ModelSnapshot
from model_runtime.data import Array, DataError
from model_runtime.data_config import DataConfig
from model_runtime.evaluator import EVAL_BATCH_SIZE, GraphEvaluator
from model_runtime.readers import convert_to_input_batch, read_inputs
from model_runtime.spec import Vector

logger = logging.getLogger("covey.agent")


@dataclass(frozen=True)
class Prediction:
    output: Array
    """The model's output for this sample."""
    version: int
    label: str | int | None = None
    """A classifier's predicted label as it appears in the data, or the class index if the classes have no names."""
    confidence: float | None = None
    place: str | None = None
    """The location of the sample in its file."""


@dataclass(frozen=True)
class FilePredictions:
    """Predictions from one model version. They are computed lazily, and can be iterated over only once."""

    version: int
    is_classifier: bool
    predictions: Iterator[Prediction]
    skipped: Mapping[str, int] = field(default_factory=dict)
    """The number of items that the reader skipped, by reason."""
    is_personal: bool = False

    def __iter__(self) -> Iterator[Prediction]:
        return self.predictions


class Predictor:
    """Makes each prediction with the newest model that the agent has saved. This class is thread-safe."""

    def __init__(self, folder: str | Path | None = None, *, threads: int = 1) -> None:
        """`folder` is the agent's `--served` or `--state` directory, or its bundle. A flashed board can omit it."""
        self._served_model_store = ServedModelStore(_resolve_served_directory(folder))
        self._threads = threads
        self._file_signature = self._read_file_signature()
        self._model = self._load_model(None)

    @property
    def version(self) -> int:
        return self._get_latest_model().snapshot.version

    @property
    def is_personal(self) -> bool:
        """Whether the model is specific to this device or its group, as opposed to the global model."""
        return self._get_latest_model().snapshot.personal_model_spec is not None

    @property
    def classes(self) -> tuple[str, ...]:
        return self._get_latest_model().data_config.layout.classes

    def predict(self, sample: Any) -> Prediction:
        """Return the prediction for one sample.

        `sample` is a row as a mapping of column to value, a window as a list of rows, a PIL image or an array.
        """
        model = self._get_latest_model()
        return next(model.predict(model.convert_sample(sample)))

    def predict_many(self, samples: Any) -> list[Prediction]:
        """Return predictions for each of `samples`.

        `samples` is a sequence of the values that `predict` accepts, or an array whose first axis is the batch.
        """
        model = self._get_latest_model()
        if not len(samples):
            return []
        x = samples if isinstance(samples, np.ndarray) else np.concatenate(list(map(model.convert_sample, samples)))
        return list(model.predict(x))

    def predict_file(self, path: str | Path, *, code: str | Path | None = None) -> FilePredictions:
        """Return predictions for a file or directory in the format of the device's data, with or without labels.

        `code` is the directory of the project's reader, if it has one.
        """
        model = self._get_latest_model()
        inputs = read_inputs(Path(path), model.data_config.layout, Path(code) if code else None)
        model.check_shape(inputs.x[:1], str(path))
        predictions = model.predict(inputs.x, inputs.source_locations)
        is_personal = model.snapshot.personal_model_spec is not None
        return FilePredictions(model.snapshot.version, model.is_classifier, predictions, inputs.skipped, is_personal)

    def _read_file_signature(self) -> tuple[int, int] | None:
        try:
            file_stat = self._served_model_store.model_path.stat()
        except OSError:
            return None
        return file_stat.st_ino, file_stat.st_mtime_ns

    def _get_latest_model(self) -> "_LoadedModel":
        if (signature := self._read_file_signature()) not in (None, self._file_signature):
            self._file_signature = signature
            try:
                self._model = self._load_model(self._model)
            except CoveyError as error:
                logger.warning("%s Until then, version %d stays in use.", error, self._model.snapshot.version)
        return self._model

    def _load_model(self, previous_model: "_LoadedModel | None") -> "_LoadedModel":
        while True:
            signature = self._read_file_signature()
            record = self._served_model_store.load_model()
            if previous_model and previous_model.snapshot.graphs == record.snapshot.graphs:
                scorer = previous_model.scorer
                break
            try:
                scorer = GraphEvaluator.from_payloads(
                    self._served_model_store.load_graphs(record.snapshot), self._threads
                )
                break
            except CoveyError:
                # The agent may have replaced the model with another run's between the two reads.
                if signature == self._read_file_signature():
                    raise
        return _LoadedModel(
            record.snapshot,
            DataConfig.from_bytes(record.data_config_bytes),
            scorer,
            tensors.view_weights(record.weights),
        )


@dataclass(frozen=True)
class _LoadedModel:
    snapshot: ModelSnapshot
    data_config: DataConfig
    scorer: GraphEvaluator
    weights: Vector

    @property
    def is_classifier(self) -> bool:
        """Whether the model classifies whole samples. The caller must decode labels for each token or pixel."""
        data_spec = self.scorer.spec.data
        return bool(data_spec.class_count) and math.prod(data_spec.target_shape) == 1

    def convert_sample(self, sample: Any) -> Array:
        is_numeric_sequence = isinstance(sample, list | tuple) and not any(isinstance(part, Mapping) for part in sample)
        if is_numeric_sequence or isinstance(sample, np.ndarray | float | int):
            return convert_to_input_batch([sample], self.data_config.layout)
        x = convert_to_input_batch(sample, self.data_config.layout)
        if len(x) != 1:
            raise DataError(f"The input contains {len(x)} samples, and predict takes one.", hint="Use predict_many.")
        return x

    def check_shape(self, x: Array, source: str) -> None:
        expected_shape = self.scorer.spec.data.input_shape
        if [n for n in x.shape[1:] if n != 1] != [n for n in expected_shape if n != 1] or x.dtype.kind not in "biuf":
            raise DataError(
                f"{source} does not fit the model, which takes numbers of shape {expected_shape} for each sample, not "
                f"{x.dtype} of shape {x.shape[1:]}.",
                hint="Reshape the input.",
            )

    def predict(self, x: Array, source_locations: Any = None) -> Iterator[Prediction]:
        version = self.snapshot.version
        for start in range(0, len(x), EVAL_BATCH_SIZE):
            outputs = self.scorer.compute_outputs(
                self.weights, self._prepare_inputs(x[start : start + EVAL_BATCH_SIZE])
            )
            locations = [
                None if source_locations is None else source_locations[start + row] for row in range(len(outputs))
            ]
            if not self.is_classifier:
                yield from (
                    Prediction(output, version, place=location)
                    for output, location in zip(outputs, locations, strict=True)
                )
                continue
            labels = self.scorer.decode_labels(outputs).ravel().tolist()
            confidences = self.scorer.compute_probabilities(outputs).reshape(len(outputs), -1).max(1).tolist()
            for output, label, confidence, location in zip(outputs, labels, confidences, locations, strict=True):
                yield Prediction(output, version, self.data_config.layout.get_label(label), confidence, location)

    def _prepare_inputs(self, rows: Array) -> Array:
        self.check_shape(rows, "The sample")
        data_spec = self.scorer.spec.data
        with np.errstate(all="ignore"):
            if not np.isfinite(rows.astype(np.float32, copy=False)).all():
                raise DataError(
                    "A sample holds a NaN or a value too large for float32.", hint="Pass only finite values."
                )
        x = np.ascontiguousarray(rows, data_spec.input_type).reshape(len(rows), *data_spec.input_shape)
        return self.data_config.scaling.apply(x) if self.data_config.scaling else x


def _resolve_served_directory(location: str | Path | None) -> Path:
    path = Path(location or os.environ.get("COVEY_SERVED") or FLASHED_SERVED_DIRECTORY)
    state_directory = Path(f"{path}.state") if os.path.isfile(path) else path  # noqa: PTH113  It never raises.
    served_directory = state_directory / SERVED_DIRECTORY_NAME
    return served_directory if state_directory != path or os.path.isdir(served_directory) else path  # noqa: PTH112
