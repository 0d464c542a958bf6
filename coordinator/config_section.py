"""The base class of every table of `covey.toml`."""

from typing import Any

from pydantic import ConfigDict, ValidationInfo, field_validator
from pydantic_core import PydanticCustomError, PydanticKnownError

from fleet_protocol.data_model import DataModel

MAX_INTEGER = 10**12
"""The maximum of every integer setting: above any useful count, and low enough that sums fit a 48-bit wire field."""


class ConfigSection(DataModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _reject_misplaced_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[info.field_name or ""].annotation is not bool:
            raise PydanticCustomError(
                "unexpected_boolean", "This setting is not a switch, so it does not take a boolean"
            )
        return value

    @field_validator("*")
    @classmethod
    def _check_integer_range(cls, value: Any) -> Any:
        if isinstance(value, int) and value > MAX_INTEGER:
            raise PydanticKnownError("less_than_equal", {"le": MAX_INTEGER})
        return value
