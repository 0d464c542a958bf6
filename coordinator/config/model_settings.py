"""The `[model]` section of `covey.toml`."""

from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from coordinator.config_section import ConfigSection
from model_runtime.spec import ElementType

PatternList = Annotated[tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)]


class ModelSettings(ConfigSection):
    file: str = "model.py"
    smaller: PatternList = ()
    """Model files for boards that cannot train `file`. `weights`, `fresh` and `freeze` do not apply to them."""
    weights: str | None = None
    fresh: PatternList = ()
    """Name patterns of the layers that are not loaded from `weights`."""
    freeze: PatternList = ()
    """Name patterns of the layers that are not trained."""
    input_shape: tuple[PositiveInt, ...] | None = None
    input_type: ElementType | None = None
    classes: Annotated[int, Field(ge=2)] | None = None

    @model_validator(mode="after")
    def _validate_combination(self) -> ModelSettings:
        if self.fresh and not self.weights:
            raise ValueError(
                "fresh names the layers that are not loaded from weights; set weights too, or remove fresh"
            )
        if len({self.file, *self.smaller}) <= len(self.smaller):
            raise ValueError("file and smaller name one model twice; name each once")
        return self
