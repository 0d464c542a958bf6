"""Selects the training backend: onnxruntime or torch, on a GPU if a test step succeeds there, or else on the CPU."""

import logging
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from edge_agent.config.options import AgentOptions
from edge_agent.system.memory import read_available_mb, read_resident_mb
from edge_agent.training.procedures import Trainer
from model_runtime.data import Array, Samples
from model_runtime.errors import GpuError
from model_runtime.graph_trainer import GraphTrainer
from model_runtime.sessions import MAX_CACHE_BYTES, set_backbone_cache_limit
from model_runtime.spec import Vector

logger = logging.getLogger("covey.agent")

_TEST_BATCH_SIZE = 16
_CACHE_MEMORY_FRACTION = 0.25
"""The feature cache's fraction of the memory that is free once the model is loaded.

The rest is for training steps and new data.
"""
_GPU_TOLERANCE = 0.05
"""The maximum relative error of the GPU's gradient.

It detects a faulty driver or kernel, and allows for the rounding error of a deep network.
"""


def load_trainer(graph: bytes, weights: Vector, samples: Samples, options: AgentOptions) -> tuple[Trainer, bool]:
    """Return a trainer and whether it uses the GPU, which requires a successful test step there at `weights`."""
    trainer, on_gpu = _select_backend(graph, weights, samples, options)
    if isinstance(trainer, GraphTrainer):
        trainer.frozen_tensors.clear()
    set_backbone_cache_limit(_compute_cache_limit_bytes(options.max_memory_mb, len(graph)))
    return trainer, on_gpu


def _compute_cache_limit_bytes(max_memory_mb: int | None, graph_bytes: int) -> int:
    used_mb = read_resident_mb() - graph_bytes / 1e6  # The caller is about to free the graph.
    headrooms_mb = (read_available_mb(), None if max_memory_mb is None else max_memory_mb - used_mb)
    limits = [
        int(max(0, headroom_mb) * _CACHE_MEMORY_FRACTION * 1e6)
        for headroom_mb in headrooms_mb
        if headroom_mb is not None
    ]
    return min([MAX_CACHE_BYTES, *limits])


def _select_backend(graph: bytes, weights: Vector, samples: Samples, options: AgentOptions) -> tuple[Trainer, bool]:
    reference = GraphTrainer(graph, options.threads, low_memory=options.max_memory_mb is not None)
    samples.validate(reference.spec.data)
    create_trainer: Callable[..., Trainer] = partial(GraphTrainer, graph, options.threads)
    if options.torch_model and reference.capabilities:
        logger.warning("this method needs more of a model than --torch-model offers; training without torch instead")
    torch_model = None if reference.capabilities else options.torch_model
    if torch_model:
        from model_runtime.torch_backend.trainer import TorchTrainer, load_verified_model

        model = load_verified_model(torch_model, reference, samples, options.threads)
        create_trainer = partial(TorchTrainer, model, is_stochastic=reference.is_stochastic)
    if options.gpu:
        batch = samples.get_batch(np.arange(_TEST_BATCH_SIZE) % len(samples), reference.spec.data)
        # torch draws different dropout masks, so its gradient for a stochastic model cannot match the graph's.
        is_comparable = not (torch_model and reference.is_stochastic)
        try:
            trainer = create_trainer(use_gpu=True)
            _verify_gpu_gradient(trainer, reference, weights, batch, is_comparable=is_comparable)
        except Exception as error:  # The exceptions of these libraries have no narrower common base.
            logger.warning("the GPU cannot train this model (%.300s); training on the CPU instead", error)
        else:
            return trainer, True
    return create_trainer() if torch_model else reference, False


def _verify_gpu_gradient(
    trainer: Trainer, reference: Trainer, weights: Vector, batch: tuple[Array, Array], *, is_comparable: bool
) -> None:
    for backend in (trainer, reference):
        backend.weights[:] = weights
        backend.compute_gradient(*batch, np.random.default_rng(0))
    error = _compute_norm(trainer.gradient - reference.gradient)
    if not error <= (_GPU_TOLERANCE * _compute_norm(reference.gradient) + 1e-4 if is_comparable else math.inf):
        raise GpuError("its gradient differs from the CPU's")


def _compute_norm(vector: Vector) -> float:
    return math.sqrt(np.square(vector).sum(dtype=np.float64))
