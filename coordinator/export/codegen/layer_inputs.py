"""Records the calls of a module's trainable linear and convolution layers, with their inputs."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from model_runtime.auxiliary_graphs import ConvolutionWindow, LayerInvocation
from model_runtime.errors import ModelError
from model_runtime.steering import LayerSpec
from model_runtime.torch_backend.model import TorchModel

_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_ARGUMENT_NAMES = ("input", "weight", "bias", "stride", "padding", "dilation")


class LayerInputRecorder(torch.overrides.TorchFunctionMode):
    """Records each linear map and convolution with a trainable weight. Attention and recurrent layers are opaque."""

    def __init__(self, model: TorchModel) -> None:
        super().__init__()
        tensors = model.get_named_tensors()
        self._name_by_tensor_id = {id(tensors[name]): name for name in model.trained_tensor_names}
        self.layer_invocations: list[LayerInvocation] = []
        self.inputs: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear or func in _CONVOLUTIONS:
            arguments = dict(zip(_ARGUMENT_NAMES, args, strict=False)) | (kwargs or {})
            name = self._name_by_tensor_id.get(id(arguments["weight"]))
            if name and arguments["weight"].dim() > 1:
                shape = tuple(arguments["weight"].shape)
                layer = LayerSpec(name, self._name_by_tensor_id.get(id(arguments.get("bias"))), math.prod(shape[1:]))
                self.layer_invocations.append(
                    LayerInvocation(layer=layer, window=_get_window(shape[2:], arguments) if shape[2:] else None)
                )
                self.inputs.append(arguments["input"].clone())  # The model may modify the input in place later.
        return func(*args, **(kwargs or {}))


def _get_window(kernel: tuple[int, ...], arguments: Mapping[str, Any]) -> ConvolutionWindow:
    def expand_per_axis(setting: Any) -> tuple[int, ...]:
        return tuple(np.broadcast_to(setting, len(kernel)).tolist())

    dilation = expand_per_axis(arguments.get("dilation", 1))
    padding = arguments.get("padding", 0)
    if padding == "same":
        total_padding = [(size - 1) * spacing for size, spacing in zip(kernel, dilation, strict=True)]
    else:
        total_padding = [2 * side for side in expand_per_axis(0 if padding == "valid" else padding)]
    sides = tuple((total // 2, total - total // 2) for total in total_padding)
    return ConvolutionWindow(
        kernel=kernel, stride=expand_per_axis(arguments.get("stride", 1)), padding=sides, dilation=dilation
    )


def record_layer_inputs(model: TorchModel, x: Tensor) -> LayerInputRecorder:
    with LayerInputRecorder(model) as recorder:
        model.user_model.module(x)
    if not recorder.layer_invocations:
        raise ModelError(
            "This method works on the inputs of linear and convolution layers, and this model trains none.",
            hint="Leave one unfrozen, or choose another method.",
        )
    return recorder  # type: ignore[no-any-return]
