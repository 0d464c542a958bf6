"""Defines how files are converted to samples. The whole fleet shares one layout, so columns and labels always match."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, PositiveFloat, field_validator, model_validator

from fleet_protocol.data_model import DataModel
from model_runtime.names import normalise_class_name, normalise_column_name

DataFormat = Literal["arrays", "table", "images", "reader"]
_RowCount = Annotated[int, Field(ge=1, le=100_000)]
_PixelCount = Annotated[int, Field(ge=1, le=4096)]
_NUMBER_PATTERN = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_TABLE_SETTINGS = ("columns", "label", "window", "time", "decimal")
_IMAGE_SETTINGS = ("image_size", "image_mode")
_REQUIRED_SETTINGS = {
    "ignore_labels": ("classes",),
    "label_encoding": ("classes",),
    "stride": ("window",),
    "window_label": ("window", "label"),
    "gap_seconds": ("window", "time"),
    "time_format": ("window", "time"),
    "time_unit": ("gap_seconds",),
}


class Layout(DataModel):
    """The `[data]` settings that the readers use. The defaults describe arrays that need no conversion."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    columns: tuple[str, ...] = ()
    """A table's feature columns, in the order of the model's inputs."""
    label: str | None = None
    """A table's label column. Without one, the input is also the target, as for an autoencoder."""
    classes: tuple[str, ...] = ()
    """The class names, in index order. Without them, a label is read as a number."""
    ignore_labels: tuple[str, ...] = ()
    """Labels that are deliberately not classes. Their samples are neither trained on nor evaluated."""
    label_encoding: Literal["value", "one-hot"] | None = None
    """How labels are stored, if not as indices: as the values in `classes` (arrays), or one-hot (arrays and tables)."""
    own_target: bool = False
    """Whether the input is also the target.

    Arrays, a custom reader and images in subdirectories need it set explicitly.
    """
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a file from whose numbers it cannot be detected."""
    window: _RowCount | None = None
    """The number of consecutive rows in each sample of a time series."""
    stride: _RowCount | None = None
    window_label: Literal["same", "last"] | None = None
    """Whether all rows of a window must have the same label (the default), or the window takes that of its last row."""
    time: str | None = None
    """The name of a table's timestamp column."""
    time_format: str | None = None
    time_unit: Literal["s", "ms", "us", "ns"] | None = None
    gap_seconds: PositiveFloat | None = None
    """The longest interval between two rows that a window may span."""
    image_size: tuple[_PixelCount, _PixelCount] | None = None
    """The height and width in pixels."""
    image_mode: Literal["rgb", "grey"] | None = None
    reader: str | None = None
    """The name of a Python file that is already on the device. Code is never sent to a device."""

    @property
    def data_format(self) -> DataFormat:
        if self.reader:
            return "reader"
        if self._filter_configured(_IMAGE_SETTINGS):
            return "images"
        return "table" if self._filter_configured(_TABLE_SETTINGS) else "arrays"

    @property
    def has_input_as_target(self) -> bool:
        is_unlabelled_by_format = {"table": self.label is None, "images": not self.classes}
        return self.own_target or is_unlabelled_by_format.get(self.data_format, False)

    @property
    def effective_stride(self) -> int:
        return self.stride or max(1, (self.window or 1) // 2)

    def get_label(self, class_index: int) -> str | int:
        """Return the label of `class_index` as stored: a string for tables and images, an integer for arrays."""
        if not self.classes:
            return class_index
        name = self.classes[class_index]
        is_integer = self.label_encoding and self.data_format != "table" and name.removeprefix("-").isdecimal()
        return int(name) if is_integer else name

    def copy_with(self, **settings: Any) -> "Layout":
        """Return a copy with `settings` replaced. Unlike `model_copy`, this method validates the result."""
        return Layout(**{name: getattr(self, name) for name in Layout.model_fields} | settings)

    def _filter_configured(self, settings: Iterable[str]) -> list[str]:
        return [name for name in settings if getattr(self, name)]

    @field_validator("classes", "ignore_labels", mode="before")
    @classmethod
    def _convert_numbers_to_names(cls, names: Any) -> Any:
        if not isinstance(names, list | tuple):
            return names
        return [str(name) if isinstance(name, int | float) else name for name in names]

    @model_validator(mode="after")
    def _validate_consistency(self) -> "Layout":
        _validate_unique_names("columns, label and time", [*self.columns, self.label, self.time], normalise_column_name)
        _validate_unique_names("classes", self.classes, normalise_class_name)
        _validate_unique_names("classes and ignore_labels", [*self.classes, *self.ignore_labels], normalise_class_name)
        groups = [self._filter_configured(group) for group in (_TABLE_SETTINGS, _IMAGE_SETTINGS, ["reader"])]
        format_settings = [group[0] for group in groups if group]
        if len(format_settings) > 1:
            raise ValueError(
                f"{format_settings[0]} and {format_settings[1]} apply to different data formats. Remove one of them"
            )
        for name in self._filter_configured(_REQUIRED_SETTINGS):
            if missing := [other for other in _REQUIRED_SETTINGS[name] if not getattr(self, other)]:
                raise ValueError(f"{name} has no effect without {missing[0]}. Set that too, or remove {name}")
        if self.own_target and (target_settings := self._filter_configured(["label", "classes"])):
            raise ValueError(f"own_target conflicts with {target_settings[0]}. Remove one of them")
        if self.classes and self.data_format == "table" and self.label is None:
            raise ValueError("classes requires label, the column that contains them. Set that too")
        if self.label_encoding == "value" and (
            self.data_format in ("table", "images")
            or not all(map(_NUMBER_PATTERN.fullmatch, [*self.classes, *self.ignore_labels]))
        ):
            raise ValueError('label_encoding = "value" applies only to arrays whose classes are numbers. Remove it')
        if self.reader is not None and not re.fullmatch(r"\w[\w.-]{0,60}\.py", self.reader):
            raise ValueError(
                f"reader is {self.reader!r}; expected the name of a Python file in the project directory, such as "
                '"reader.py"'
            )
        return self


def _validate_unique_names(setting_names: str, names: Iterable[str | None], normalise: Callable[[str], str]) -> None:
    names_by_key: dict[str, str] = {}
    for name in names:
        if name is None:
            continue
        if not (key := normalise(name)):
            raise ValueError(f"there is an empty name in {setting_names}. Remove it")
        if key in names_by_key:
            raise ValueError(
                f"{name!r} occurs twice in {setting_names}, also as {names_by_key[key]!r}. Remove one of them"
            )
        names_by_key[key] = name
