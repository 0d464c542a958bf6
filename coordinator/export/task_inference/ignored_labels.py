"""Detects which labels a custom loss ignores, as torch's losses do with `ignore_index`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from model_runtime.spec import IGNORE_INDEX, VOID_LABEL
from model_runtime.torch_backend.outputs import LossFunction

_CONVENTIONAL_LABELS = (IGNORE_INDEX, -1, VOID_LABEL)
_MAX_PROBED_LABELS = 16


class _IgnoreIndexRecorder(torch.overrides.TorchFunctionMode):
    """Records the `ignore_index` argument of each torch function that is called."""

    def __init__(self) -> None:
        super().__init__()
        self.labels: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "ignore_index" in kwargs:
            self.labels.add(int(kwargs["ignore_index"]))
        return func(*args, **kwargs)


def find_ignored_labels(
    loss: LossFunction, output: Any, target: Tensor, sample_labels: Any, class_count: int
) -> tuple[int, ...]:
    """Return the labels at which `loss` does not depend on the model's output.

    `target` is a batch that `loss` accepts with `output`. The candidates are the `ignore_index` that `loss` passes to
    torch, the conventional values, and the values of `sample_labels` outside `range(class_count)`.
    """
    with _IgnoreIndexRecorder() as recorder:
        loss(output, target)
    values = np.unique(sample_labels).astype(np.int64)
    sampled = values[(values < 0) | (values >= class_count)][:_MAX_PROBED_LABELS].tolist()
    conventional = [label for label in _CONVENTIONAL_LABELS if label not in range(class_count)]
    candidates = sorted({*recorder.labels, *sampled, *conventional})
    valid_target = torch.full_like(target, 1 if 0 in recorder.labels else 0)
    return tuple(label for label in candidates if _is_ignored(loss, output, valid_target, label))


def _is_ignored(loss: LossFunction, output: Any, valid_target: Tensor, label: int) -> bool:
    """Return whether a sample that has only `label` gets no gradient, while the other samples of its batch do."""
    target = valid_target.clone()
    target[0] = label
    output = tree_map_only(Tensor, lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), output)
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]
    batched = [tensor for tensor in tensors if tensor.shape[:1] == target.shape[:1]]
    try:
        value = loss(output, target)
        gradients = torch.autograd.grad(value, batched, materialize_grads=True)
    except Exception:  # A loss may reject the label with any exception type.
        return False
    has_gradient = [any(gradient[row].any() for gradient in gradients) for row in range(len(target))]
    return bool(value.isfinite()) and not has_gradient[0] and all(has_gradient[1:])
