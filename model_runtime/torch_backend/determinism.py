"""Makes torch reproduce a graph's results, by using unfused kernels and the same random numbers."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from model_runtime.graph_interface import sample_random_values


def _sample_uniform(template: Tensor, low: float = 0.0, high: float = 1.0, **_: Any) -> Tensor:
    return torch.rand(template.shape) * (high - low) + low


def _sample_normal(template: Tensor, mean: float = 0.0, std: float = 1.0, **_: Any) -> Tensor:
    return torch.randn(template.shape) * std + mean


def _sample_bernoulli(template: Tensor, p: Tensor | float = 0.5, **_: Any) -> Tensor:
    return (torch.rand(template.shape) < p).to(template.dtype)


def _sample_broadcast_normal(
    mean: Tensor | float, std: Tensor | float = 1.0, size: Sequence[int] = (), **_: Any
) -> Tensor:
    shapes = [part.shape for part in (mean, std) if isinstance(part, Tensor)]
    return torch.randn(torch.broadcast_shapes(size, *shapes)) * std + mean


def _apply_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    p = 0.0 if train is False else p
    keep_mask = torch.rand(x.shape) < 1 - p
    return x * keep_mask * (1 / (1 - p) if p < 1 else 0.0), keep_mask


# Every random call is decomposed into `rand` and `randn`, whose numbers the graph takes as inputs.
RANDOM_OP_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "rand_like": _sample_uniform,
    "randn_like": _sample_normal,
    "normal": _sample_broadcast_normal,
    "native_dropout": _apply_dropout,
    "bernoulli": lambda x, p=None, **_: _sample_bernoulli(x, x if p is None else p),
    "bernoulli_": lambda x, *args, **kwargs: x.copy_(_sample_bernoulli(x, *args, **kwargs)),
    "uniform_": lambda x, *args, **kwargs: x.copy_(_sample_uniform(x, *args, **kwargs)),
    "exponential_": lambda x, rate=1.0, **_: x.copy_(-torch.rand(x.shape).clamp(min=1e-30).log() / rate),
    "normal_": lambda x, *args, **kwargs: x.copy_(_sample_normal(x, *args, **kwargs)),
}


@contextmanager
def disable_fused_kernels() -> Iterator[None]:
    """Disable torch's fused kernels, so that recurrent layers and attention dispatch their primitive operators."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    mkldnn = torch.backends.mkldnn.enabled
    torch.backends.mha.set_fastpath_enabled(False)
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        torch.backends.mkldnn.enabled = mkldnn


class EagerDispatchMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch imports its compiler, for a second or more, only to disable it.
        return False


class SeededRandomMode(EagerDispatchMode):
    """Supplies torch with the random numbers that the graph receives from a generator with the same seed."""

    def __init__(self) -> None:
        super().__init__()
        self._rng = np.random.default_rng(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = func.overloadpacket.__name__
        if op in ("rand", "randn"):
            values = sample_random_values("uniform" if op == "rand" else "normal", math.prod(args[0]), self._rng)
            return torch.from_numpy(values).reshape(args[0])
        if op in RANDOM_OP_DECOMPOSITIONS:
            with self:
                return RANDOM_OP_DECOMPOSITIONS[op](*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))
