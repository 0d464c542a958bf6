"""Lists the methods that `[method] name` accepts."""

from dataclasses import dataclass
from typing import Any

from coordinator.methods.registry import PRESETS


@dataclass(frozen=True)
class MethodDescription:
    name: str
    summary: str
    options: dict[str, Any]
    """Each option's default value, by option name."""


def methods() -> list[MethodDescription]:
    """Return a description of each built-in or registered method."""
    return [
        MethodDescription(
            name, preset.__doc__ or "", {option: field.default for option, field in preset.model_fields.items()}
        )
        for name, preset in PRESETS.items()
    ]
