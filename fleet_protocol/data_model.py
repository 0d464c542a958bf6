"""The base class of every pydantic model in Covey."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from typing import Self


class DataModel(BaseModel):
    """A model whose serialised keys are the aliases of its fields.

    Stored files and wire messages keep their keys for ever, so a field that is renamed in Python takes its former name
    as `Field(alias=...)`.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True, defer_build=True)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> "Self":
        """Return a copy with `update` applied. Unlike pydantic, raise `TypeError` for a key that is not a field."""
        if update and (unknown_keys := update.keys() - self.__pydantic_fields__.keys() - set(self.model_extra or ())):
            raise TypeError(f"{type(self).__name__} has no field named {', '.join(sorted(unknown_keys))}")
        return super().model_copy(update=update, deep=deep)
