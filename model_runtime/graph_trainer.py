"""Trains a model from its exported ONNX graph, without torch.

The graph's inputs are `x`, `y`, every tensor of the weights, and its random numbers. Its outputs are `loss`, a gradient
for each trainable tensor and a new value for each statistic. A head takes its backbone's `features`, and takes `x` only
if it also needs the raw input.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from pydantic import ValidationError

from fleet_protocol.errors import CoveyError
from model_runtime.data import Array, Samples
from model_runtime.graph_container import FEATURES_INPUT_NAME, GraphContainer, read_initializers
from model_runtime.graph_interface import (
    FROZEN_METADATA_KEY,
    HEADER_METADATA_KEY,
    SEED_METADATA_KEY,
    FrozenLayerMetadata,
    GraphHeader,
    build_weight_feed,
    get_result_output_name,
    sample_random_inputs,
    wrap_runtime_errors,
)
from model_runtime.sessions import ONNXRUNTIME_VERSION, open_backbone_and_head, open_session
from model_runtime.spec import ModelSpec, Vector

if TYPE_CHECKING:  # An agent that runs the default method imports neither.
    from model_runtime.auxiliary_graphs import AuxiliaryGraphRunner
    from model_runtime.steering import Capability, LayerInput, LayerSpec, LogitGradientFunction


class GraphTrainer:
    """Computes gradients at `weights`. Modify `weights` and `gradient` only in place: the session binds their memory.

    If the graph has capabilities, this class also implements `steering.ExtendedTrainer`.
    """

    def __init__(self, graph: bytes, thread_count: int = 1, *, use_gpu: bool = False, low_memory: bool = False) -> None:
        try:
            self.backbone, self._session = open_backbone_and_head(
                graph, thread_count, use_gpu=use_gpu, low_memory=low_memory
            )
        except CoveyError:
            raise
        except Exception as error:  # onnxruntime's exceptions have no more specific base class.
            raise CoveyError(
                f"onnxruntime {ONNXRUNTIME_VERSION} cannot load the training graph ({error}).",
                hint="Install the same release of Covey here as on the coordinator.",
            ) from error
        metadata = self._session.get_modelmeta().custom_metadata_map
        try:
            header = GraphHeader.model_validate_json(metadata[HEADER_METADATA_KEY])
            frozen_metadata = FrozenLayerMetadata.model_validate_json(metadata.get(FROZEN_METADATA_KEY, "{}"))
        except (KeyError, ValidationError):
            raise CoveyError(
                "The training graph is not in a format that this release of Covey reads.",
                hint="Install the same release here as on the coordinator.",
            ) from None
        self.spec: ModelSpec = header.spec
        self.seed = int(metadata.get(SEED_METADATA_KEY, 0))
        self.frozen_layer_names = frozen_metadata.layers
        initializers = read_initializers(graph) if frozen_metadata.tensors else {}
        self.frozen_tensors = {
            name: np.frombuffer(initializers[key], dtype) for name, (key, dtype) in frozen_metadata.tensors.items()
        }
        """Flat views of `graph`, which keep it in memory until this dict is cleared."""
        self._takes_x = any(node.name == "x" for node in self._session.get_inputs())
        self.is_stochastic = bool(header.random_inputs)
        self._random_inputs = header.random_inputs
        self._use_gpu = use_gpu
        self.weights: Vector = np.zeros(self.spec.size, np.float32)
        self._results: Vector = np.zeros(self.spec.size, np.float32)
        self.gradient: Vector = self._results[: self.spec.trainable_size]
        self._loss: Vector = np.zeros((), np.float32)

        self._binding = self._session.io_binding()
        # A binding stores only an address, so these references keep the views alive.
        self._bound_weights = build_weight_feed(self.spec, self.weights)
        self._bind_weights()
        results = {
            get_result_output_name(name): view for name, view in self.spec.get_tensor_views(self._results).items()
        }
        output_names = [output.name for output in self._session.get_outputs()]
        self.trained_tensor_names = [
            tensor.name for tensor in self.spec.trainable if get_result_output_name(tensor.name) in output_names
        ]
        """The tensors that have a gradient. A graph that trains part of the model omits the others."""
        for name in output_names:
            view = self._loss if name == "loss" else results[name]
            self._binding.bind_output(name, "cpu", 0, np.float32, view.shape, view.ctypes.data)

        self._auxiliary_graphs = {
            name: bytes(content) for name, content in GraphContainer.from_bytes(graph).auxiliary_graphs.items()
        }
        self._open_session = partial(open_session, thread_count=thread_count, use_gpu=use_gpu, low_memory=low_memory)
        self.capabilities: frozenset[Capability] = (
            self._auxiliary_runner.capabilities if self._auxiliary_graphs else frozenset()
        )

    def compute_gradient(self, x: Array, y: Array, rng: np.random.Generator) -> float:
        """Fill `gradient`, update the statistics in `weights`, and return the loss of this batch."""
        x = np.ascontiguousarray(x)
        backbone = self.backbone
        inputs = {"y": np.ascontiguousarray(y)} | ({"x": x} if self._takes_x else {})
        if backbone is None:
            return self._run_step(lambda: inputs, len(x), rng)
        return self._run_step(lambda: inputs | {FEATURES_INPUT_NAME: backbone.get_features(x)}, len(x), rng)

    def compute_gradient_for_rows(self, samples: Samples, row_indices: Array, rng: np.random.Generator) -> float:
        """Call `compute_gradient` on `row_indices`, without reading the inputs whose cached features suffice."""
        data_spec = self.spec.data
        backbone = self.backbone
        if backbone is None or self._takes_x or samples.y is samples.x:
            return self.compute_gradient(*samples.get_batch(row_indices, data_spec), rng)

        def load_inputs() -> dict[str, Array]:
            features, y = backbone.get_features_and_targets(samples, row_indices, data_spec)
            return {FEATURES_INPUT_NAME: features, "y": y}

        return self._run_step(load_inputs, len(row_indices), rng)

    def compute_logits(self, x: Array, weights: Vector | None = None) -> Array:
        return self._auxiliary_runner.compute_logits(self.weights if weights is None else weights, x)

    def compute_injected_gradient(
        self, x: Array, y: Array | None, logit_gradient_fn: LogitGradientFunction, rng: np.random.Generator
    ) -> float:
        loss, results = self._auxiliary_runner.compute_injected_gradient(self.weights, x, y, logit_gradient_fn, rng)
        views = self.spec.get_tensor_views(self._results)
        for name, result in results.items():
            views[name][...] = result
        if y is not None:
            self._update_statistics()
        return loss

    def compute_input_gradient(self, x: Array, logit_gradient: Array, weights: Vector | None = None) -> Array:
        return self._auxiliary_runner.compute_input_gradient(
            self.weights if weights is None else weights, x, logit_gradient
        )

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        return self._auxiliary_runner.get_layers()

    def compute_layer_inputs(self, x: Array) -> Iterator[LayerInput]:
        return self._auxiliary_runner.compute_layer_inputs(self.weights, x)

    @cached_property
    def _auxiliary_runner(self) -> AuxiliaryGraphRunner:
        from model_runtime.auxiliary_graphs import AuxiliaryGraphRunner

        return AuxiliaryGraphRunner(self._auxiliary_graphs, self.spec, self.backbone, self._open_session)

    def _run_step(
        self, load_inputs: Callable[[], dict[str, Array]], batch_size: int, rng: np.random.Generator
    ) -> float:
        """Run the graph on `load_inputs()` and return the loss. On `MemoryError`, halve the feature cache and retry."""
        random_feed = sample_random_inputs(self._random_inputs, batch_size, rng)
        while True:
            try:
                with wrap_runtime_errors("A batch"):
                    self._run(load_inputs() | random_feed)
                break
            except MemoryError:
                if self.backbone is None or not self.backbone.cache_bytes:
                    raise
                self.backbone.set_cache_limit(self.backbone.cache_bytes // 2)
        self._update_statistics()
        return float(self._loss)

    def _update_statistics(self) -> None:
        statistics = slice(len(self.gradient), None)
        self.weights[statistics] = self._results[statistics]

    def _run(self, inputs: dict[str, Array]) -> None:
        if self._use_gpu:  # On a GPU, binding copies the input, so later writes to `weights` need a new binding.
            self._bind_weights()
        for name, array in inputs.items():
            self._binding.bind_cpu_input(name, array)
        self._session.run_with_iobinding(self._binding)

    def _bind_weights(self) -> None:
        for name, view in self._bound_weights.items():
            self._binding.bind_input(name, "cpu", 0, np.float32, view.shape, view.ctypes.data)
