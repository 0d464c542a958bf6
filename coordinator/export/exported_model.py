"""Reads a finished export, evaluates it and converts it for users. Neither torch nor `model.py` is needed."""

import copy
import json
import logging
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import Field, ValidationError

from coordinator.export import feature_scaling
from coordinator.export.feature_scaling import ScalingFold
from coordinator.export.metadata import ExportMetadata, get_class_names
from fleet_protocol import codecs
from fleet_protocol.data_model import DataModel
from fleet_protocol.errors import CoveyError
from model_runtime.data import Array, Samples
from model_runtime.evaluator import GraphEvaluator, ModelMetrics, serialise_evaluator
from model_runtime.graph_container import GraphContainer, restore_backbone
from model_runtime.graph_interface import build_weight_feed, get_result_output_name
from model_runtime.layout import Layout
from model_runtime.scaling import FeatureScaling
from model_runtime.spec import ModelSpec, Vector
from model_runtime.steering import GRAPH_NAMES_BY_CAPABILITY, Capability

logger = logging.getLogger("covey")

MANIFEST_FILE = "manifest.json"
TRAIN_FILE = "train.onnx"
EVALUATE_FILE = "evaluate.onnx"
INFERENCE_FILE = "inference.onnx"
STATE_FILE = "state.safetensors"
WEIGHTS_FILE = "weights.safetensors"


class ExportManifest(DataModel):
    format: Literal[1] = 1
    spec: ModelSpec
    tensor_name_by_state_key: dict[str, str] = Field(alias="owners")
    """Maps each `state_dict` key that training changes to its tensor in the weight vector. Tied keys share one."""
    operations_per_sample: int
    decision_threshold: float | None = Field(default=None, alias="threshold")
    """The output value above which a single-output classifier predicts class 1."""
    scaling_folds: tuple[ScalingFold, ...] = Field(default=(), alias="folds")
    """The layers into which the feature scaling can be folded. It is empty if there are none, or no scaling."""
    # Omitted by default, so that a repaired manifest of an older run has the digest that the run recorded.
    initial_scaling: FeatureScaling | None = Field(default=None, exclude_if=lambda scaling: scaling is None)
    """The scaling that `[model] weights` were trained with, which the run keeps."""


def get_smaller_model_prefix(model_number: int) -> str:
    """Return the file name prefix of entry `model_number` of `[model] smaller`, counted from 1."""
    return f"smaller-{model_number}."


class ExportedModel:
    """The files of an export, without the module that they were made from."""

    def __init__(self, export_directory: Path, file_prefix: str = "") -> None:
        self._directory = export_directory
        self._file_prefix = file_prefix
        try:
            self._manifest = ExportManifest.model_validate_json(self._read_file(MANIFEST_FILE))
        except ValidationError:
            raise self._make_read_error(f"{MANIFEST_FILE} is corrupt, or from another release of Covey") from None
        self.spec: ModelSpec = self._manifest.spec
        self.operations_per_sample = self._manifest.operations_per_sample
        self.train_graph: bytes = self._read_file(TRAIN_FILE)
        self.initial_weights: Vector = self._read_tensors(WEIGHTS_FILE)["weights"]
        self.initial_scaling = self._manifest.initial_scaling
        self._smaller_models: list[ExportedModel] = []
        while not file_prefix:
            smaller_prefix = get_smaller_model_prefix(len(self._smaller_models) + 1)
            if not (export_directory / (smaller_prefix + MANIFEST_FILE)).exists():
                break
            self._smaller_models.append(ExportedModel(export_directory, smaller_prefix))

    @property
    def architectures(self) -> list[ExportedModel]:
        """This model, followed by the models of `[model] smaller` in their configured order."""
        return [self, *self._smaller_models]

    @cached_property
    def evaluator(self) -> GraphEvaluator:
        return GraphEvaluator(
            restore_backbone(self._read_file(EVALUATE_FILE), self.train_graph),
            self.spec,
            self._manifest.decision_threshold,
        )

    def build_evaluator_payload(self) -> tuple[bytes, bool]:
        """Return the serialised evaluator, and whether it omits a backbone that the training graph contains."""
        graph = self._read_file(EVALUATE_FILE)
        container = GraphContainer.from_bytes(graph)
        omits_backbone = bool(container.backbone_digest and not container.backbone)
        return serialise_evaluator(graph, self.spec, self._manifest.decision_threshold), omits_backbone

    def evaluate(self, weights: Vector, samples: Samples, *, with_entropy: bool = False) -> ModelMetrics:
        return self.evaluator.compute_metrics(weights, samples, with_entropy=with_entropy)

    def prune_train_graph(self, first_tensor_index: int) -> bytes:
        """Return the training graph without the gradients of the tensors before `first_tensor_index`."""
        if not first_tensor_index:
            return self.train_graph
        container = GraphContainer.from_bytes(self.train_graph)
        dropped_outputs = {get_result_output_name(tensor.name) for tensor in self.spec.trainable[:first_tensor_index]}
        auxiliary_graphs = {
            name: _prune_outputs(graph, dropped_outputs) for name, graph in container.auxiliary_graphs.items()
        }
        return container._replace(
            head=_prune_outputs(container.head, dropped_outputs), auxiliary_graphs=auxiliary_graphs
        ).to_bytes()

    def build_graph_payload(self, first_tensor_index: int) -> bytes:
        """Return the pruned training graph, compressed for devices. Only the coordinator needs input gradients."""
        device_capabilities = GRAPH_NAMES_BY_CAPABILITY.keys() - {"input-gradient"}
        return codecs.compress_graph(
            _keep_capability_graphs(self.prune_train_graph(first_tensor_index), device_capabilities)
        )

    def restrict_to_capabilities(self, capabilities: Collection[Capability]) -> ExportedModel:
        """Return a copy that has only the auxiliary graphs of `capabilities`.

        A method that shares an export with other methods is then not charged for the transfer of their graphs.
        """
        model = copy.copy(self)
        model.train_graph = _keep_capability_graphs(self.train_graph, capabilities)
        model._smaller_models = [smaller.restrict_to_capabilities(capabilities) for smaller in self._smaller_models]
        return model

    def to_onnx(self, weights: Vector, scaling: FeatureScaling | None = None, layout: Layout | None = None) -> bytes:
        """Return a standard ONNX model with `weights` embedded, which maps raw `x` to `output` at any batch size."""
        import onnx  # Slow to import, and a run needs it only at its end.

        model = onnx.load_from_string(self._read_file(INFERENCE_FILE))
        used_inputs = {name for node in model.graph.node for name in node.input}
        del model.graph.input[1:]
        for name, view in build_weight_feed(self.spec, weights).items():
            if name in used_inputs:
                model.graph.initializer.append(onnx.numpy_helper.from_array(view, name))
        if scaling:
            feature_scaling.prepend_scaling_nodes(model.graph, scaling, len(self.spec.data.input_shape))
        onnx.helper.set_model_props(model, self._make_metadata(scaling, layout, folds=()))
        return bytes(model.SerializeToString())

    def to_safetensors(
        self, weights: Vector, scaling: FeatureScaling | None = None, layout: Layout | None = None
    ) -> bytes:
        """Return the module's whole `state_dict` with `weights`, for raw features (see `feature_scaling`)."""
        state_dict = self._read_tensors(STATE_FILE)
        views = self.spec.get_tensor_views(weights)
        for key, tensor_name in self._manifest.tensor_name_by_state_key.items():
            # Averaging leaves counters fractional.
            value = views[tensor_name] if state_dict[key].dtype.kind == "f" else np.rint(views[tensor_name])
            state_dict[key] = np.array(value, dtype=state_dict[key].dtype)
        folds = self._manifest.scaling_folds if scaling else ()
        if scaling:
            if not folds:
                logger.warning(feature_scaling.SCALING_NOT_FOLDED_WARNING)
            feature_scaling.store_scaling(state_dict, scaling, folds, len(self.spec.data.input_shape))
        return _sort_metadata(safetensors.numpy.save(state_dict, self._make_metadata(scaling, layout, folds)))

    def _make_metadata(
        self, scaling: FeatureScaling | None, layout: Layout | None, folds: tuple[ScalingFold, ...]
    ) -> dict[str, str]:
        layout = layout or Layout()
        class_names = get_class_names(layout.classes, self.spec.data.class_count)
        return ExportMetadata(
            class_names=class_names, column_names=layout.columns, scaling=scaling, folds=folds
        ).to_properties()

    def _read_tensors(self, name: str) -> dict[str, Array]:
        try:
            return safetensors.numpy.load(self._read_file(name))
        except safetensors.SafetensorError as error:
            raise self._make_read_error(f"{name} is corrupt: {error}") from None

    def _read_file(self, name: str) -> bytes:
        try:
            return (self._directory / (self._file_prefix + name)).read_bytes()
        except OSError as error:
            raise self._make_read_error(f"{name}: {error.strerror}") from None

    def _make_read_error(self, reason: str) -> CoveyError:
        return CoveyError(
            f"The exported model in {self._directory} cannot be read ({reason}).", hint="Start a fresh run."
        )


def _sort_metadata(content: bytes) -> bytes:
    """Sort the metadata keys, which safetensors writes in random order, so that equal models give equal files."""
    header_size = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + header_size])
    header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    return len(encoded).to_bytes(8, "little") + encoded + content[8 + header_size :]


def _keep_capability_graphs(graph: bytes, capabilities: Collection[Capability]) -> bytes:
    container = GraphContainer.from_bytes(graph)
    required_names = {name for capability in capabilities for name in GRAPH_NAMES_BY_CAPABILITY[capability]}
    auxiliary_graphs = {name: content for name, content in container.auxiliary_graphs.items() if name in required_names}
    return (
        graph
        if len(auxiliary_graphs) == len(container.auxiliary_graphs)
        else container._replace(auxiliary_graphs=auxiliary_graphs).to_bytes()
    )


def _prune_outputs(graph: memoryview, dropped_outputs: Collection[str]) -> memoryview:
    """Return `graph` without `dropped_outputs`, and without the nodes that only those outputs need."""
    import onnx

    model = onnx.load_from_string(bytes(graph))
    outputs = [output for output in model.graph.output if output.name not in dropped_outputs]
    required_names = {output.name for output in outputs}
    nodes = []
    for node in reversed(model.graph.node):
        if required_names.intersection(node.output):
            required_names.update(node.input)
            nodes.append(node)
    for field, items in ((model.graph.output, outputs), (model.graph.node, nodes[::-1])):
        del field[:]
        field.extend(items)
    return memoryview(model.SerializeToString())
