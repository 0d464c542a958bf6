"""Opens onnxruntime sessions for a graph, on the CPU or on a GPU."""

import contextlib
import ctypes
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import onnxruntime

from fleet_protocol.errors import CoveyError
from model_runtime.backbone import Backbone
from model_runtime.errors import GpuError
from model_runtime.graph_container import FEATURES_INPUT_NAME, GraphContainer
from model_runtime.lazy_array import Array

ONNXRUNTIME_VERSION: str = onnxruntime.__version__
MAX_CACHE_BYTES = 256_000_000
_CPU_PROVIDER = "CPUExecutionProvider"
_CUDA_PROVIDER = "CUDAExecutionProvider"
# TF32 has a 10-bit mantissa, so a GPU's gradients would differ by 0.1 % from the verified ones.
_CUDA_OPTIONS = {"use_tf32": "0", "arena_extend_strategy": "kSameAsRequested"}
_backbones: weakref.WeakValueDictionary[tuple[str, int, bool], Backbone] = weakref.WeakValueDictionary()
_backbones_lock = threading.Lock()
_cache_bytes = MAX_CACHE_BYTES


def has_cuda_provider() -> bool:
    """Return whether this onnxruntime build includes the CUDA provider, which may still fail to load."""
    return _CUDA_PROVIDER in onnxruntime.get_available_providers()


def set_backbone_cache_limit(limit_bytes: int) -> None:
    """Set the feature cache limit of each backbone that this process has open or opens later."""
    global _cache_bytes
    with _backbones_lock:
        _cache_bytes = min(limit_bytes, MAX_CACHE_BYTES)
        for backbone in _backbones.values():
            backbone.set_cache_limit(_cache_bytes)


def open_session(
    graph: bytes, thread_count: int = 1, *, use_gpu: bool = False, low_memory: bool = False
) -> onnxruntime.InferenceSession:
    """Return a session whose `run` takes `x`, whether or not `graph` has a backbone."""
    backbone, head = open_backbone_and_head(graph, thread_count, use_gpu=use_gpu, low_memory=low_memory)
    return _ChainedSession(backbone, head) if backbone else head


def open_backbone_and_head(
    graph: bytes, thread_count: int = 1, *, use_gpu: bool = False, low_memory: bool = False
) -> tuple[Backbone | None, onnxruntime.InferenceSession]:
    """Return the backbone of `graph`, if it has one, and a session for its head.

    Open graphs with the same backbone share its session and cache. With `low_memory`, the head allocates only the
    memory that a step needs, and frees it afterwards.
    """
    container = GraphContainer.from_bytes(graph)
    if container.backbone_digest is None:
        model = bytes(container.head) if container.auxiliary_graphs else graph
        return None, _create_session(model, thread_count, use_gpu=use_gpu, low_memory=low_memory)
    key = (container.backbone_digest, thread_count, use_gpu)
    with _backbones_lock:
        backbone = _backbones.get(key)
        if backbone is None:
            if not container.backbone:
                raise CoveyError(
                    "The model's frozen layers have not reached this device yet.",
                    hint="Wait until it has received a job.",
                )
            session = _create_session(
                bytes(container.backbone), thread_count, use_gpu=use_gpu, low_memory=False, optimise=True
            )
            backbone = _backbones[key] = Backbone(session, _cache_bytes)
            _trim_heap()
    return backbone, _create_session(bytes(container.head), thread_count, use_gpu=use_gpu, low_memory=low_memory)


def _trim_heap() -> None:
    """Return freed heap memory to the OS.

    glibc would retain the graph optimiser's two temporary copies of the constants.
    """
    with contextlib.suppress(AttributeError, OSError, TypeError):  # Other C libraries have no such call.
        ctypes.CDLL(None).malloc_trim(0)


class _ChainedSession:
    """Runs a backbone and then its head, with the interface of one session."""

    def __init__(self, backbone: Backbone, head: onnxruntime.InferenceSession) -> None:
        self._backbone = backbone
        self._head = head
        self._input_names = {node.name for node in head.get_inputs()}

    def run(self, output_names: Sequence[str], feed: Mapping[str, Array]) -> Any:
        # Evaluation reuses its samples, so their features are cached. Prediction inputs are new each time.
        get_features = self._backbone.get_features if "loss" in output_names else self._backbone.compute_features
        head_feed = {name: value for name, value in feed.items() if name in self._input_names}
        return self._head.run(output_names, {FEATURES_INPUT_NAME: get_features(feed["x"]), **head_feed})


def _create_session(
    model: bytes, thread_count: int, *, use_gpu: bool, low_memory: bool, optimise: bool = False
) -> onnxruntime.InferenceSession:
    """Return a session for the ONNX `model`.

    Unless `optimise` is set, the model runs unmodified, so that every onnxruntime release runs the verified nodes. A
    backbone is ordinary inference on standard operators, which onnxruntime's optimiser is designed for.
    """
    options = onnxruntime.SessionOptions()
    levels = onnxruntime.GraphOptimizationLevel
    options.intra_op_num_threads = thread_count
    options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_mem_pattern = False  # One preallocated block per batch size raises peak memory for little gain.
    options.enable_cpu_mem_arena = not low_memory
    options.log_severity_level = 4  # Failures are raised as exceptions.
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimise else levels.ORT_DISABLE_ALL
    if use_gpu:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            providers = [(_CUDA_PROVIDER, _CUDA_OPTIONS), _CPU_PROVIDER]
            session = onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=False)
        # If the CUDA libraries are missing, onnxruntime omits the provider without raising an error.
        if _CUDA_PROVIDER not in session.get_providers():
            raise GpuError(f"onnxruntime {ONNXRUNTIME_VERSION} could not load its CUDA provider")
    else:
        session = onnxruntime.InferenceSession(model, options, providers=[_CPU_PROVIDER], enable_fallback=False)
    session._model_bytes = None  # This second copy of every constant is needed only to change the provider.
    return session
