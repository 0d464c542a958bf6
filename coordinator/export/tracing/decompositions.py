"""Decomposes ATen calls into simpler calls during tracing, with torch's decompositions and custom ones."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch.nn import functional

aten = torch.ops.aten
DecompositionFunction = Callable[..., Any]
_MEAN_REDUCTION = 1  # This is ATen's code for reduction="mean".


def _decompose_one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    count = int(tensor.max()) + 1 if num_classes < 0 else num_classes
    return (tensor.unsqueeze(-1) == torch.arange(count)).long()


def _decompose_embedding_bag(tokens: Tensor, table: Tensor, **options: Any) -> Tensor:
    if tokens.dim() != 2 or options["mode"] == "max" or options["max_norm"] or options["sparse"]:
        return functional.embedding_bag(tokens, table, **options)  # The translator then rejects it by name.
    padding = options["padding_idx"]
    weights = options["per_sample_weights"]
    mask = (tokens != (-1 if padding is None else padding % len(table))).float()
    vectors = functional.embedding(tokens, table, scale_grad_by_freq=options["scale_grad_by_freq"])
    total = (vectors * (mask if weights is None else mask * weights).unsqueeze(-1)).sum(1)
    return total / mask.sum(1, keepdim=True).clamp(min=1) if options["mode"] == "mean" else total


def _decompose_gaussian_nll_loss(
    mean: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    var = torch.as_tensor(var)
    var = var.unsqueeze(-1) if var.dim() == mean.dim() - 1 else var
    var = var + (var.clamp(min=eps) - var).detach()
    losses = (var.log() + (mean - target) ** 2 / var + full * math.log(2 * math.pi)) / 2
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def _decompose_cdist(a: Tensor, b: Tensor, p: float = 2, compute_mode: str = "") -> Tensor:
    distances: Tensor = torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)
    return distances


# These functions are replaced before autograd records them.
PRE_AUTOGRAD_DECOMPOSITIONS: dict[Any, DecompositionFunction] = {
    functional.one_hot: _decompose_one_hot,
    functional.embedding_bag: _decompose_embedding_bag,
    functional.gaussian_nll_loss: _decompose_gaussian_nll_loss,
    torch.cdist: _decompose_cdist,
}


def _broadcast_per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.dim() - 2))


def _get_non_channel_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _compute_variance_mask(x: Tensor) -> Tensor | None:
    """Return 1 if the batch has several values per channel and 0 if not, or `None` if every batch has several."""
    return torch.full((), len(x) - 1).clamp(max=1).float() if x.shape[2:].numel() == 1 else None


def decompose_batch_norm(
    layer: nn.Module | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: Tensor | float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute batch norm in training mode.

    A single value per channel, which torch rejects, is normalised as in eval mode and leaves the statistics unchanged.
    """
    mean = x.mean(_get_non_channel_axes(x))
    variance_mask = _compute_variance_mask(x)
    if variance_mask is not None and running_mean is not None:
        mean = mean * variance_mask + running_mean * (1 - variance_mask)
    centred = x - _broadcast_per_channel(mean, x)
    variance = (centred * centred).mean(_get_non_channel_axes(x))
    if running_mean is not None and running_var is not None:
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.num_batches_tracked is not None:
            if layer.momentum is None:
                momentum = 1 / layer.num_batches_tracked.clamp(min=1)
            if variance_mask is not None:
                layer.num_batches_tracked.sub_(1 - variance_mask.long())
        if variance_mask is not None:
            variance = variance * variance_mask + running_var * (1 - variance_mask)
            momentum = momentum * variance_mask
        count = torch.full((), x.numel() // x.shape[1]).float()
        running_mean.add_((mean - running_mean) * momentum)
        running_var.add_((variance * (count / (count - 1).clamp(min=1)) - running_var) * momentum)
    inverse_std = (variance + eps).rsqrt()
    result = centred * _broadcast_per_channel(inverse_std if weight is None else inverse_std * weight, x)
    return (result if bias is None else result + _broadcast_per_channel(bias, x)), mean, inverse_std


def _decompose_batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    training: bool,
    eps: float,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    if not training:
        mean = running_mean
        inverse_std = (running_var + eps).rsqrt()
    centred = x - _broadcast_per_channel(mean, x)
    bias_grad = grad.sum(_get_non_channel_axes(x))
    weight_grad = (grad * centred).sum(_get_non_channel_axes(x)) * inverse_std
    if training:
        inverse_count = 1 / torch.full((), x.numel() // x.shape[1])
        variance_mask = _compute_variance_mask(x)
        if variance_mask is not None and running_mean is not None:
            inverse_count = inverse_count * variance_mask
        slope = _broadcast_per_channel(weight_grad * inverse_std * inverse_count, x)
        offset = _broadcast_per_channel(bias_grad * inverse_count, x)
        grad = grad - (centred * slope + offset)
    x_grad = grad * _broadcast_per_channel(inverse_std if weight is None else inverse_std * weight, x)
    return tuple(
        tensor if is_required else None
        for tensor, is_required in zip((x_grad, weight_grad, bias_grad), output_mask, strict=True)
    )


def _decompose_split(x: Tensor, sizes: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[axis] - start) for start in range(0, x.shape[axis], sizes)]
    return [x.narrow(axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


def _decompose_unsafe_split(*args: Any) -> list[Tensor]:
    # Recurrent cells overwrite each gate in place and never read the source again, so copies avoid the write-back.
    return [tensor.clone() for tensor in _decompose_split(*args)]


def _decompose_variance(
    x: Tensor, axes: list[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    centred = x - x.mean(axes, keepdim=True)
    total = (centred * centred).sum(axes, keepdim=keepdim)
    return total / (torch.full((), x.numel() // total.numel()) - (1 if correction is None else correction))


def _decompose_vector_norm(
    x: Tensor, order: float = 2, axes: list[int] | None = None, keepdim: bool = False, **_: Any
) -> Tensor:
    if order == torch.inf:
        return x.abs().amax(axes or (), keepdim)
    return (x.abs() ** order).sum(axes, keepdim) ** (1 / order)


def _decompose_trilinear(a: Tensor, b: Tensor, c: Tensor, *settings: Any) -> Tensor:
    """Compute the product of `nn.Bilinear`. `settings` lists the axes to insert in each factor, then those to sum."""
    factors = [a, b, c]
    for index, axes in enumerate(settings[:3]):
        for axis in sorted(axes):
            factors[index] = factors[index].unsqueeze(axis)
    return (factors[0] * factors[1] * factors[2]).sum(settings[3])


def _decompose_weight_norm_backward(
    grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, axis: int
) -> tuple[Tensor, Tensor]:
    g_grad = (grad * v).sum([other for other in range(v.dim()) if other != axis], keepdim=True) / norms
    return g / norms * (grad - v * g_grad / norms), g_grad


def _decompose_margin_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, p: int, margin: float, weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    is_target = target[:, None] == torch.arange(x.shape[1])
    excess = margin + x - x.gather(1, target[:, None])
    slopes = ((excess > 0) & ~is_target) * (2 * excess if p == 2 else 1.0) * grad.reshape(-1, 1) / x.shape[1]
    slopes = slopes if weight is None else slopes * weight[target][:, None]
    return (slopes - is_target * slopes.sum(1, keepdim=True)) / (len(x) if reduction == _MEAN_REDUCTION else 1)


def _decompose_nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, total: Tensor
) -> Tensor:
    classes = torch.arange(x.shape[1])
    scale = -(classes != ignore_index).float() * (1 if weight is None else weight)
    return (target[:, None] == classes) * scale * (grad / total if reduction == _MEAN_REDUCTION else grad.unsqueeze(-1))


_CUSTOM_DECOMPOSITIONS: dict[Any, DecompositionFunction] = {
    aten.native_batch_norm_backward: _decompose_batch_norm_backward,
    aten.split: _decompose_split,
    aten.split_with_sizes: _decompose_split,
    aten.unsafe_split: _decompose_unsafe_split,
    aten.unsafe_split_with_sizes: _decompose_unsafe_split,
    aten.unbind: lambda x, axis=0: [x.select(axis, index) for index in range(x.shape[axis])],
    aten.var: _decompose_variance,
    aten.std: lambda *args, **kwargs: _decompose_variance(*args, **kwargs).sqrt(),
    aten.var_mean: lambda x, axes=None, *, correction=None, keepdim=False: (
        _decompose_variance(x, axes, correction=correction, keepdim=keepdim),
        x.mean(axes, keepdim=keepdim),
    ),
    aten.linalg_vector_norm: _decompose_vector_norm,
    aten._trilinear: _decompose_trilinear,
    aten._weight_norm_interface_backward: _decompose_weight_norm_backward,
    aten.multi_margin_loss_backward: _decompose_margin_loss_backward,
    aten.nll_loss_backward: _decompose_nll_loss_backward,
    aten.softshrink_backward: lambda grad, x, width: grad * (x.abs() > width),
    aten.hardshrink_backward: lambda grad, x, width: grad * (x.abs() > width),
    aten.dot: lambda a, b: (a * b).sum(),
    aten.mv: lambda matrix, vector: (matrix * vector).sum(1),
}


@cache
def _get_torch_decompositions() -> dict[Any, DecompositionFunction]:
    return {**_core_aten_decompositions_post_autograd(), **get_decompositions([aten.addmv])}


def get_decomposition(func: Any) -> DecompositionFunction | None:
    """Return a function that computes `func` from other calls, if any. That function may return `NotImplemented`."""
    composite = func.decompose if func._can_decompose() else None
    return _CUSTOM_DECOMPOSITIONS.get(func.overloadpacket) or _get_torch_decompositions().get(func) or composite
