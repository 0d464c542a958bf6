"""Runs a model's exported graph in eval mode, to compute metrics or predictions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import ValidationError

from fleet_protocol import codecs
from fleet_protocol.data_model import DataModel
from fleet_protocol.errors import CoveyError
from fleet_protocol.messages import MAX_CLASS_COUNT
from model_runtime.data import Array, Samples
from model_runtime.graph_container import restore_backbone
from model_runtime.graph_interface import build_weight_feed, wrap_runtime_errors
from model_runtime.sessions import open_session
from model_runtime.spec import ModelSpec, Vector

# The batch is small enough for the input patches of a convolution to stay in the CPU cache.
EVAL_BATCH_SIZE = 32


@dataclass(frozen=True)
class ModelMetrics:
    loss: float
    accuracy: float | None
    recalls: tuple[float | None, ...] = ()
    """The recall of each class, or `None` for a class without samples. It is empty above `MAX_CLASS_COUNT` classes."""
    entropy: float = 0.0
    """If requested, the mean normalised entropy of the predictions: 0 for certainty, 1 for a uniform distribution."""
    class_counts: tuple[int, ...] = ()
    labelled_fraction: float = 1.0
    """The fraction of the evaluated labels, such as pixels, that are not ignored."""


class _EvaluatorHeader(DataModel):
    spec: ModelSpec
    threshold: float | None


def serialise_evaluator(graph: bytes, spec: ModelSpec, threshold: float | None) -> bytes:
    """Return the compressed wire format: one line of JSON, followed by `graph`."""
    return codecs.compress_graph(
        _EvaluatorHeader(spec=spec, threshold=threshold).model_dump_json().encode() + b"\n" + graph
    )


class GraphEvaluator:
    def __init__(self, graph: bytes, spec: ModelSpec, threshold: float | None, thread_count: int = 1) -> None:
        """A classifier with a single output predicts class 1 if that output exceeds `threshold`."""
        self.spec = spec
        self._session = open_session(graph, thread_count)
        self._threshold = threshold

    @classmethod
    def from_payloads(cls, payloads: Sequence[bytes], thread_count: int = 1) -> "GraphEvaluator":
        """Load the result of `serialise_evaluator`, which is `payloads[0]`.

        If it omits its backbone, `payloads[1]` must be the training graph.
        """
        header_json, _, graph = codecs.decompress_graph(payloads[0]).partition(b"\n")
        for training_payload in payloads[1:]:
            graph = restore_backbone(graph, codecs.decompress_graph(training_payload))
        try:
            header = _EvaluatorHeader.model_validate_json(header_json)
        except ValidationError:
            raise CoveyError(
                "The served model is from another release of Covey.", hint="Install that release here."
            ) from None
        return cls(graph, header.spec, header.threshold, thread_count)

    def compute_metrics(self, weights: Vector, samples: Samples, *, with_entropy: bool = False) -> ModelMetrics:
        """Evaluate the labels that are not ignored. The loss is the mean over batches, weighted by label count."""
        feed = build_weight_feed(self.spec, weights)
        class_count = self.spec.data.class_count
        samples = samples.require_labelled(self.spec.data)
        loss_sum = 0.0
        entropy_sum = 0.0
        correct_batches = []
        label_batches = []
        total_weight = 0.0
        for start in range(0, len(samples), EVAL_BATCH_SIZE):
            x, y = samples.get_batch(slice(start, start + EVAL_BATCH_SIZE), self.spec.data)
            with wrap_runtime_errors(samples.source):
                output, batch_loss = self._session.run(["output", "loss"], {"x": x, "y": y, **feed})
            is_labelled = self.spec.data.compute_labelled_mask(y)
            weight = len(x) * float(is_labelled.mean())
            loss_sum += float(batch_loss) * weight
            total_weight += weight
            if class_count:
                correct_batches.append((self.decode_labels(output) == y)[is_labelled])
                label_batches.append(y[is_labelled])
                if with_entropy:
                    entropy_sum += _compute_normalised_entropy(self.compute_probabilities(output)) * len(x)
        if not class_count:
            return ModelMetrics(loss_sum / len(samples), None)
        is_correct = np.concatenate(correct_batches)
        labels = np.concatenate(label_batches)
        is_correct_by_class = [
            is_correct[labels == class_index] for class_index in range(class_count) if class_count <= MAX_CLASS_COUNT
        ]
        recalls = tuple(round(float(results.mean()), 4) if results.size else None for results in is_correct_by_class)
        class_counts = tuple(results.size for results in is_correct_by_class)
        labelled_fraction = total_weight / len(samples)
        accuracy = float(is_correct.mean())
        return ModelMetrics(
            loss_sum / total_weight, accuracy, recalls, entropy_sum / len(samples), class_counts, labelled_fraction
        )

    def compute_outputs(self, weights: Vector, x: Array) -> Array:
        """Return the outputs for the batch `x`, which must have the model's input dtype and shape."""
        data_spec = self.spec.data
        y = np.zeros((len(x), *data_spec.target_shape), data_spec.target_type)  # The graph also computes a loss.
        with wrap_runtime_errors("The input"):
            feed = {"x": x, "y": y, **build_weight_feed(self.spec, weights)}
            return np.asarray(self._session.run(["output"], feed)[0])

    def decode_labels(self, output: Array) -> Array:
        shape = (len(output), *self.spec.data.target_shape)
        if self._threshold is not None:
            return (output > self._threshold).reshape(shape).astype(np.int64)
        return np.reshape(output.argmax(self._get_class_axis(output)), shape)

    def compute_probabilities(self, output: Array) -> Array:
        """Return a classifier's class probabilities, with the class axis last."""
        if self._threshold is not None:
            probability = output if self._threshold else (1 + np.tanh(output / 2)) / 2
            return np.stack([1 - probability, probability], axis=-1)
        scores = np.moveaxis(output, self._get_class_axis(output), -1)
        if scores.min() >= 0 and np.allclose(scores.sum(-1), 1, atol=1e-3):
            return scores
        exponentials = np.exp(scores - scores.max(-1, keepdims=True))
        return np.asarray(exponentials / exponentials.sum(-1, keepdims=True))

    def _get_class_axis(self, output: Array) -> int:
        # For per-position labels, the class axis is last, as in language models, or second, as in torch's losses.
        data_spec = self.spec.data
        return -1 if output.shape[1:] == (*data_spec.target_shape, data_spec.class_count) else 1


def _compute_normalised_entropy(probabilities: Array) -> float:
    return float(
        -(probabilities * np.log(np.maximum(probabilities, 1e-30))).sum(-1).mean() / np.log(probabilities.shape[-1])
    )
