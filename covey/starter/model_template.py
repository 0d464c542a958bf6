"""Renders a small `model.py` for a task. User-supplied strings are inserted only through `repr`, never as code."""

import itertools
import math
import textwrap
from collections.abc import Sequence

from covey.starter.task_inference import NormalisationConstants, Shape, StarterTaskSpec

_HIDDEN_SIZE = 64
_MAX_FINAL_FEATURE_MAP_SIZE = 4
_CONV_CHANNEL_COUNTS = (16, 32, 64, 64, 64, 64)
_MIN_POOLED_WINDOW_LENGTH = 16

_FILE_TEMPLATE = '''\
"""A starter model, generated from a sample of the data. Edit it freely, and validate it with `covey check`."""

import torch
from torch import nn

{constants}


class Model(nn.Module):
    """The input is a batch of shape {input_shape}."""

    def __init__(self) -> None:
        super().__init__()
{members}

{forward}


def build() -> nn.Module:
    return Model()
{loss}'''

_STATISTICS_COMMENT = "# The sample's (mean, standard deviation) pairs. Scaling here includes it in the exported model."
_CLIP_DEFINITION = (
    "CLIP_LIMIT = 10  # Standardised inputs are clipped to this, so that outliers cannot destabilise training."
)

_FORWARD_TEMPLATES = {
    "classification": '''\
def forward(self, x: torch.Tensor) -> torch.Tensor:
    """Return a logit for each class, in the order of the classes in covey.toml."""
    x = {scaled}
    return self.layers(x.clamp(-CLIP_LIMIT, CLIP_LIMIT))''',
    "regression": '''\
def forward(self, x: torch.Tensor) -> torch.Tensor:
    """Return the prediction, in the units of the target."""
    x = {scaled}
    return self.layers(x.clamp(-CLIP_LIMIT, CLIP_LIMIT)) * x.new_tensor(TARGET_STD) + x.new_tensor(TARGET_MEAN)''',
    "reconstruction": '''\
def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each sample's anomaly score, which is the output that devices serve, and its reconstruction errors."""
    x = {scaled}
    errors = self.layers(x.clamp(-CLIP_LIMIT, CLIP_LIMIT)) - x
    return errors.square().flatten(1).mean(1), errors''',
}

_LOSS_SOURCES = {
    "classification": "",
    "regression": '''

def loss(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Return the Huber loss of the standardised error, so that one learning rate suits targets in any units."""
    errors = (output - target) / output.new_tensor(TARGET_STD)
    return nn.functional.huber_loss(errors, torch.zeros_like(errors))
''',
    "reconstruction": '''

def loss(output: tuple[torch.Tensor, torch.Tensor], target: torch.Tensor) -> torch.Tensor:
    """Return the Huber loss, which is linear in large errors, so that anomalous training samples have little effect."""
    _, errors = output
    return nn.functional.huber_loss(errors, torch.zeros_like(errors))
''',
}


def render_model_source(task_spec: StarterTaskSpec, columns: Sequence[str], *, is_standardised: bool) -> str:
    constants = [_CLIP_DEFINITION]
    init_lines = []
    input_expression = task_spec.reshape_expression
    if not is_standardised:
        constants = [
            _STATISTICS_COMMENT,
            _render_feature_statistics(task_spec.input_normalisation, columns),
            *constants,
        ]
        shape = ", ".join(["-1", *["1"] * (len(task_spec.feature_shape) - 1)])
        statistics = "FEATURE_STATISTICS.values()" if columns else "FEATURE_STATISTICS"
        init_lines = [
            f"mean, deviation = zip(*{statistics}, strict=True)",
            *(f'self.register_buffer("{name}", torch.tensor({name}).view({shape}))' for name in ("mean", "deviation")),
        ]
        input_expression = f"({input_expression} - self.mean) / self.deviation"
    if task_spec.target_normalisation:
        constants += [
            f"TARGET_MEAN = {task_spec.target_normalisation.mean}",
            f"TARGET_STD = {task_spec.target_normalisation.std}",
        ]
    init_lines += ["self.layers = nn.Sequential(", *(f"    nn.{layer}," for layer in _render_layers(task_spec)), ")"]
    forward = _FORWARD_TEMPLATES[task_spec.task_type].format(scaled=input_expression).replace("    x = x\n", "")
    return _FILE_TEMPLATE.format(
        constants="\n".join(constants),
        input_shape=f"({', '.join(['batch', *map(str, task_spec.input_shape)])})",
        members=textwrap.indent("\n".join(init_lines), " " * 8),
        forward=textwrap.indent(forward, " " * 4),
        loss=_LOSS_SOURCES[task_spec.task_type],
    )


def _render_feature_statistics(normalisation: NormalisationConstants, columns: Sequence[str]) -> str:
    pairs = list(zip(normalisation.mean, normalisation.std, strict=True))
    if columns:
        entries = "".join(f"    {column!r}: {pair},\n" for column, pair in zip(columns, pairs, strict=True))
        return f"FEATURE_STATISTICS = {{\n{entries}}}"
    if len(pairs) <= 4:
        return f"FEATURE_STATISTICS = {pairs}"
    entries = "".join(f"    {pair},\n" for pair in pairs)
    return f"FEATURE_STATISTICS = [\n{entries}]"


def _render_layers(task_spec: StarterTaskSpec) -> list[str]:
    output_size = math.prod(task_spec.output_shape)
    if task_spec.task_type == "reconstruction":
        latent_size = min(16, max(1, round(math.sqrt(output_size))), max(1, output_size - 1))
        layers = [
            "Flatten()",
            *_render_dense_layers(output_size, _HIDDEN_SIZE, latent_size),
            *_render_dense_layers(latent_size, _HIDDEN_SIZE, output_size),
        ]
    elif len(task_spec.feature_shape) == 1:
        layers = _render_dense_layers(task_spec.feature_shape[0], _HIDDEN_SIZE, _HIDDEN_SIZE, output_size)
    elif len(task_spec.feature_shape) == 2:
        layers = _render_conv1d_layers(*task_spec.feature_shape, output_size)
    else:
        layers = _render_conv2d_layers(task_spec.feature_shape, output_size)
    if len(task_spec.output_shape) > 1:
        layers.append(f"Unflatten(1, {task_spec.output_shape})")
    return layers


def _render_dense_layers(*widths: int) -> list[str]:
    """Return `Linear` layers of the given `widths`, with a ReLU after each one except the last."""
    return [
        layer
        for in_features, out_features in itertools.pairwise(widths)
        for layer in (f"Linear({in_features}, {out_features})", "ReLU()")
    ][:-1]


def _render_conv1d_layers(column_count: int, window_length: int, output_size: int) -> list[str]:
    pooling = ["MaxPool1d(2)"] if window_length >= _MIN_POOLED_WINDOW_LENGTH else []
    return [
        f"Conv1d({column_count}, 32, 5, padding=2)",
        "ReLU()",
        *pooling,
        "Conv1d(32, 32, 5, padding=2)",
        "ReLU()",
        "AdaptiveAvgPool1d(1)",
        "Flatten()",
        *_render_dense_layers(32, output_size),
    ]


def _render_conv2d_layers(shape: Shape, output_size: int) -> list[str]:
    channels, height, width = shape
    layers = []
    for out_channels in _CONV_CHANNEL_COUNTS:
        layers += [
            f"Conv2d({channels}, {out_channels}, 3, stride=2, padding=1)",
            f"GroupNorm(4, {out_channels})",
            "ReLU()",
        ]
        channels = out_channels
        height = math.ceil(height / 2)
        width = math.ceil(width / 2)
        if max(height, width) <= _MAX_FINAL_FEATURE_MAP_SIZE:
            break
    return [*layers, "Flatten()", *_render_dense_layers(channels * height * width, output_size)]
