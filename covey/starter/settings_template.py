"""Writes a commented `covey.toml` for a fit. Users' text enters it only as TOML strings."""

import json
from collections.abc import Sequence

from covey.starter.task_inference import StarterTaskSpec
from edge_agent.config.options import DEFAULT_MIN_SAMPLES
from model_runtime.layout import Layout

_VERSIONS = 100
_WIDTH = 100
_COMMENT_AT = 24
_DEVICES, _SAMPLES_EACH = 8, 50
_SMALL_SAMPLE_COUNT = 3200
"""Below this, a skewed split often leaves a device with too few held-out samples to count in the score."""

_LAYOUT_COMMENTS = {
    "columns": "in the model's order; a file's may differ",
    "label": "the column to predict",
    "classes": "in the model's order; a device may lack some, but must have no other",
    "ignore_labels": "their samples are neither trained on nor scored",
    "label_encoding": "how the data stores the classes",
    "own_target": "there is no label: the model rebuilds each sample",
    "window_label": "a window takes the label of its last row",
    "time": "no window crosses a gap in it",
    "window": "rows in a sample",
    "stride": "rows from one window to the next",
    "image_size": "height and width; every picture is brought to it",
}


def render_settings_toml(task_spec: StarterTaskSpec, layout: Layout, train_path: str, sample_count: int) -> str:
    is_classifier = task_spec.task_type == "classification"
    lines = [
        "# Written by `covey init --from-data`. `covey check` tries any change.",
        "",
        "[model]",
        'file = "model.py"',
    ]
    if layout.data_format in ("arrays", "reader"):
        lines.append(_line("input_shape", task_spec.input_shape, "of one sample"))
        lines += [_line("classes", task_spec.output_shape[0])] * (is_classifier and not layout.classes)
    lines += ["", "[data]", _line("train", train_path, "for trials here; real devices have their own")]
    for name, value in layout.model_dump(exclude_defaults=True).items():
        lines.append(_line(name, value, _LAYOUT_COMMENTS.get(name, "")))
    # The error of each of a reconstruction's many values counts for little in their mean.
    rate = 0.2 if task_spec.task_type == "reconstruction" else 0.05
    lines += ["", "[training]", _line("learning_rate", rate), _line("batch_size", 32)]
    lines += ["", "[stop]".ljust(_COMMENT_AT) + "# whichever comes first", _line("versions", _VERSIONS)]
    lines += [_line("# accuracy", 0.95, "on the samples that devices hold out")] * is_classifier
    lines += ["", "[fleet]", _line("# quorum", 10, "boards that must take part; by default, most of those enrolled")]
    if (devices := max(1, sample_count // _SAMPLES_EACH)) < _DEVICES:
        lines.append(_line("devices", devices, "to emulate, as the sample is small"))
    if sample_count < _SMALL_SAMPLE_COUNT:
        lines.append(
            _line("min_samples", 1, f"for trials here; a real board needs {DEFAULT_MIN_SAMPLES} to train, and to score")
        )
    return "\n".join(lines) + "\n"


def _line(name: str, value: object, comment: str = "") -> str:
    line = f"{name} = {_toml(value)}"
    if isinstance(value, tuple) and len(line) > _WIDTH:
        return "\n".join([f"{name} = [".ljust(_COMMENT_AT) + f"# {comment}", *_wrapped(value), "]"])
    return f"{line + '  ':<{_COMMENT_AT}}# {comment}" if comment else line


def _wrapped(values: Sequence[object]) -> list[str]:
    rows = ["   "]
    for text in map(_toml, values):
        if rows[-1].strip() and len(rows[-1]) + len(text) > _WIDTH:
            rows.append("   ")
        rows[-1] += f" {text},"
    return rows


def _toml(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_toml, value))}]"
    # TOML reads JSON's strings and numbers, and what cannot be seen is better spelt out.
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(value, ensure_ascii=False))
