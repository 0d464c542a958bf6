"""The base class of the named methods."""

from abc import abstractmethod
from typing import Annotated

from pydantic import Field, PrivateAttr

from coordinator.config_section import ConfigSection
from coordinator.methods.recipe import Recipe

PositiveFraction = Annotated[float, Field(gt=0, le=1)]
DecayFactor = Annotated[float, Field(ge=0, lt=1)]


class Preset(ConfigSection):
    """A named method. Its fields are its options in `[method]`, and `covey methods` shows its docstring."""

    _file_contents: dict[str, bytes] = PrivateAttr(default_factory=dict)

    @abstractmethod
    def recipe(self) -> Recipe: ...

    def list_input_files(self) -> tuple[str, ...]:
        """Return the project files that the preset reads if they exist. Their contents are stored in the settings."""
        return ()

    def get_file_content(self, file_name: str) -> bytes | None:
        return self._file_contents.get(file_name)

    def attach_files(self, file_contents: dict[str, bytes]) -> Preset:
        self._file_contents.update(file_contents)
        return self
