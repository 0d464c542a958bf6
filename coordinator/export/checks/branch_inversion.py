"""Traces the comparisons that a model makes on a number, so that the branch not taken can be run."""

import operator
from collections.abc import Callable
from typing import Any

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_BINARY_OPERATIONS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")


class BranchInverter:
    """Counts the comparisons of its traced numbers, and inverts the outcome of the one at `inverted_index`."""

    def __init__(self, inverted_index: int | None = None) -> None:
        self.comparison_count = 0
        self.is_hashed = False
        """Whether a number was looked up in a dict or set, which has no alternative outcome to test."""
        self._inverted_index = inverted_index

    def trace_number(self, value: Any) -> Any:
        """Return `value` as a traced number, or unchanged if it is not an int or a float."""
        if isinstance(value, bool) or not isinstance(value, int | float):
            return value
        number = _TracedInt(value) if isinstance(value, int) else _TracedFloat(value)
        number.inverter = self
        return number

    def resolve_comparison(self, outcome: bool) -> bool:
        is_inverted = self.comparison_count == self._inverted_index
        self.comparison_count += 1
        return outcome != is_inverted


class _TracedNumber:
    inverter: BranchInverter

    def __bool__(self) -> bool:
        return self.inverter.resolve_comparison(bool(_untrace(self)))

    def __hash__(self) -> int:
        self.inverter.is_hashed = True
        return hash(_untrace(self))


class _TracedInt(_TracedNumber, int):
    pass


class _TracedFloat(_TracedNumber, float):
    pass


def _untrace(value: Any) -> Any:
    if isinstance(value, _TracedInt):
        return int.__add__(value, 0)
    return float.__add__(value, 0.0) if isinstance(value, _TracedFloat) else value


def _make_method(name: str, *, is_reflected: bool = False) -> Callable[[_TracedNumber, Any], Any]:
    def method(self: _TracedNumber, other: Any) -> Any:
        operands = (_untrace(self), _untrace(other))
        result = getattr(operator, name)(*(reversed(operands) if is_reflected else operands))
        if isinstance(result, bool):
            return self.inverter.resolve_comparison(result)
        return self.inverter.trace_number(result)

    return method


for _name in (*_COMPARISONS, *_BINARY_OPERATIONS):
    setattr(_TracedNumber, f"__{_name}__", _make_method(_name))
for _name in _BINARY_OPERATIONS:
    setattr(_TracedNumber, f"__r{_name}__", _make_method(_name, is_reflected=True))
