"""Loads a project directory's `covey.toml`, and reports each invalid setting with a remedy."""

import base64
import difflib
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

import tomlkit
from pydantic import BaseModel, ValidationError
from tomlkit.exceptions import TOMLKitError

from coordinator.config import public_set
from coordinator.config.settings import MethodSettings, Settings
from coordinator.methods.custom_parts import CUSTOMIZABLE_SLOTS, CustomPartReference
from coordinator.methods.preset import Preset
from coordinator.methods.registry import PRESETS
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import write_atomically
from model_runtime.data import Samples
from model_runtime.layout import Layout
from model_runtime.names import format_name_list
from model_runtime.readers import read_samples

logger = logging.getLogger("covey")

SETTINGS_FILE = "covey.toml"
_MAX_SETTINGS_BYTES = 65_536
_MAX_METHOD_FILE_BYTES = 16 * 2**20
_MAX_REPORTED_ERROR_COUNT = 3

SettingOverrides = Mapping[str, Any]
"""Values by dotted setting name, such as `{"stop.accuracy": 0.9}`. The value `None` removes the setting."""


@dataclass(frozen=True)
class Project:
    directory: Path
    settings: Settings

    @classmethod
    def load(cls, project_directory: str | Path, overrides: SettingOverrides | None = None) -> Project:
        """Read the project's settings with `overrides` applied, and its public set if the method needs one."""
        project = cls(Path(project_directory).resolve(), read_settings(Path(project_directory), overrides))
        if not project.settings.build_recipe().needs_public_set:
            return project
        # The inferred layout is not stored in the settings, because an emulated fleet's data may add classes later.
        return project._load_public_set(project.infer_layout())

    def path(self, name: str) -> Path:
        """Resolve `name`, a path in the settings, against the project directory."""
        return self.directory / Path(name).expanduser()

    def read(self, path: Path) -> Samples:
        """Read the samples at `path` with the layout that `[data]` specifies."""
        return read_samples(path, self.settings.data.get_layout(), self.directory)

    def with_inferred_layout(self) -> Project:
        """Return a copy in which the columns and classes that `[data]` omits are inferred from the project's data."""
        layout = self.infer_layout()
        test_name = self.settings.data.test
        if layout.data_format != "arrays" and test_name and not self.path(test_name).exists():
            raise CoveyError(f"The data file {self.path(test_name)} does not exist.", hint="Check [data] test.")
        if layout.data_format == "table" and not layout.columns:
            raise CoveyError(
                "Every device must read the same columns in the same order, and the project has no table to infer "
                "them from.",
                hint="Set [data] columns, and classes if the labels are names; or set [data] test to a sample table.",
            )
        has_data = any(path.exists() for path in self._list_data_paths())
        if layout.data_format == "images" and not (layout.classes or layout.own_target or has_data):
            raise CoveyError(
                "Every device must use the same class indices, and the project has no images to infer them from.",
                hint="Set [data] classes, or test to a sample directory; for an autoencoder, set own_target = true.",
            )
        return self.apply_layout(layout)

    def infer_layout(self, device_data_paths: Sequence[Path] = ()) -> Layout:
        """Return the `[data]` layout, completed from the project's data files and from `device_data_paths`."""
        from model_runtime.readers import survey

        data = self.settings.data
        split_column = self.settings.split.column
        excluded_columns = [split_column] if isinstance(split_column, str) else []
        paths = [*self._list_data_paths(), *device_data_paths]
        layout = survey(paths, data.get_layout(), excluded_columns=excluded_columns)
        if layout.label and layout.classes and not data.classes:
            logger.info("the classes are %.300s", format_name_list(layout.classes))
        return layout

    def apply_layout(self, layout: Layout) -> Project:
        """Return a project whose `[data]` has `layout`. A public set is read again with that layout."""
        if layout == self.settings.data.get_layout():
            return self
        settings = self.settings.model_copy(update={"data": self.settings.data.with_layout(layout)})
        project = Project(self.directory, settings)
        return project if settings.public_set is None else project._load_public_set(layout)

    def _list_data_paths(self) -> list[Path]:
        data = self.settings.data
        return [self.path(name) for name in (data.test, data.train, data.public) if name]

    def _load_public_set(self, layout: Layout) -> Project:
        from model_runtime.readers import read_inputs

        data = self.settings.data
        public_path = self.path(data.public) if data.public else None
        test_path = self.path(data.test) if data.test else None
        if self.settings.build_recipe().sends_public_inputs:
            samples = public_set.read_public_inputs(
                public_path, test_path, lambda path: read_inputs(path, layout, self.directory)
            )
        else:
            load_samples = partial(read_samples, layout=layout, code_directory=self.directory)
            train_path = self.path(data.train)
            samples = public_set.read_public_set(public_path, train_path, test_path, self.settings.seed, load_samples)
        return Project(self.directory, self.settings.with_public_set(samples))


def read_settings(project_directory: Path, overrides: SettingOverrides | None = None) -> Settings:
    """Return the validated settings with `overrides` applied. No data file is opened."""
    table = _read_table(project_directory / SETTINGS_FILE)
    for name, value in (overrides or {}).items():
        apply_override(table, name, value)
    return _validate_settings(table, project_directory)


def write_settings(project_directory: Path, changes: SettingOverrides) -> None:
    """Validate `changes` and write them to `covey.toml`, preserving the file's comments and formatting."""
    read_settings(project_directory, changes)
    path = (project_directory / SETTINGS_FILE).resolve()
    document = tomlkit.parse(path.read_text(encoding="utf-8-sig"))
    for name, value in changes.items():
        apply_override(document, name, value)
    write_atomically(path, tomlkit.dumps(document).encode())


def parse_override(text: str) -> tuple[str, Any]:
    """Parse `section.key=value`. The value is TOML or an unquoted string; an empty value removes the setting."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not name:
        raise CoveyError(f"--set takes section.key=value, such as stop.accuracy=0.9, not {text!r}.")
    try:
        return name, tomlkit.parse(f"value = {value}").unwrap()["value"]
    except TOMLKitError, RecursionError:
        return name, value or None


def _read_table(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_SETTINGS_BYTES:
            raise CoveyError(
                f"{path} is over 64 KiB, which is too large for settings.", hint="Check that it is the right file."
            )
        return tomlkit.parse(path.read_text(encoding="utf-8-sig")).unwrap()
    except FileNotFoundError, NotADirectoryError:
        raise CoveyError(
            f"{path.parent} is not a project: it has no {SETTINGS_FILE}.",
            hint="Check the path, or create a project with `covey init`.",
        ) from None
    except UnicodeDecodeError:
        raise CoveyError(f"{path} is not UTF-8 text.", hint="Save it again as UTF-8.") from None
    except (TOMLKitError, RecursionError) as error:
        # For a duplicate key or table, tomlkit reports a line after the duplicate.
        is_duplicate = "already exists" in str(error)
        hint = "Look above that line, and merge the two definitions." if is_duplicate else "Correct that line."
        raise CoveyError(f"{path} is not valid TOML: {error}.", hint=hint) from None


def apply_override(table: dict[str, Any], name: str, value: Any) -> None:
    """Set the dotted key `name` in `table` to `value`, or remove the key if `value` is `None`."""
    *sections, key = name.split(".")
    for section in sections:
        table = table.setdefault(section, {})
        if not isinstance(table, dict):
            raise CoveyError(f"{name} cannot be set, because {section} is a value and not a section.")
    if value is not None:
        table[key] = value
    else:
        table.pop(key, None)


def _validate_settings(table: dict[str, Any], project_directory: Path) -> Settings:
    try:
        settings = Settings.model_validate(table)
    except ValidationError as error:
        raise CoveyError(_format_validation_error(error, Settings)) from None
    method_name = settings.method.name
    if method_name not in PRESETS:
        raise CoveyError(f"There is no method {method_name!r}.", hint=suggest_closest_name(method_name, PRESETS))
    if reserved_keys := settings.method.model_fields_set & {"sources", "files"}:
        raise CoveyError(
            f"There is no setting method.{min(reserved_keys)}.", hint="Put custom parts in a file of the project."
        )
    try:
        settings = settings.model_copy(update={"method": _attach_method_files(settings.method, project_directory)})
        recipe = settings.build_recipe()
    except ValidationError as error:
        details = _format_validation_error(error, PRESETS[method_name], "method")
        raise CoveyError(f"With the method {method_name}: {details}") from None
    if settings.model.smaller and not recipe.own_models:
        raise CoveyError(
            f"[model] smaller lists other architectures, but the method {method_name} trains one model for all.",
            hint="Choose mutual-kl or fccl, which exchange only outputs, or remove that setting.",
        )
    return settings


def _attach_method_files(method: MethodSettings, project_directory: Path) -> MethodSettings:
    """Return `method` with the source of its custom parts and the content of its preset's input files."""
    references = method.list_part_references()
    if sources := {reference.file_name: _read_part_source(project_directory, reference) for reference in references}:
        method = method.model_copy(update={"sources": sources})
    paths = {name: project_directory / name for name in method.create_preset().list_input_files()}
    if files := {name: _read_method_file(path) for name, path in paths.items() if path.exists()}:
        method = method.model_copy(update={"files": files})
    return method


def _read_method_file(path: Path) -> str:
    """Return the content of `path` in base64."""
    try:
        if path.stat().st_size > _MAX_METHOD_FILE_BYTES:
            raise CoveyError(
                f"{path} is over 16 MiB, too large for a method's file.", hint="Check that it is the right file."
            )
        return base64.b64encode(path.read_bytes()).decode()
    except OSError as error:
        raise CoveyError(
            f"Cannot read {path}, which the method needs: {error.strerror}.", hint="Repair or remove the file."
        ) from None


def _read_part_source(project_directory: Path, reference: CustomPartReference) -> str:
    path = project_directory / reference.file_name
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "it is not UTF-8 text")
        raise CoveyError(
            f"Cannot read {path}, which method.{reference.slot} names: {reason}.",
            hint="Put that file in the project directory, or correct the setting.",
        ) from None


def suggest_closest_name(unknown_name: str, valid_names: Iterable[str]) -> str:
    """Return a hint that suggests the valid name closest to `unknown_name`, or lists all if none is close."""
    names = list(valid_names)
    matches = difflib.get_close_matches(unknown_name.lower(), names, n=1)
    return f"Did you mean {matches[0]}?" if matches else f"Choose from: {', '.join(names)}."


def _format_validation_error(error: ValidationError, model: type[BaseModel], *parent_sections: str) -> str:
    """Describe the first errors of validating `model`, a table that `covey.toml` has under `parent_sections`."""
    sentences = []
    for details in error.errors()[:_MAX_REPORTED_ERROR_COUNT]:
        key_path = [key for key in details["loc"] if isinstance(key, str)]
        name = ".".join((*parent_sections, *key_path))
        match details["type"]:
            case "extra_forbidden":
                sentence = f"There is no setting {name}. {_suggest_key(model, key_path)}"
            case "value_error":
                sentence = f"In {name}, {details['msg'].removeprefix('Value error, ')}."
            case "tuple_type" if isinstance(details["input"], dict):
                sentence = f"{name} is an array of tables, so head each with double brackets: [[{name}]]."
            case "model_type":
                sentence = f"{name} is a section: write [{name}] on a separate line, with its settings below."
            case _:
                constraint = details["msg"].replace("Input should", "It should")
                constraint = constraint.replace("valid tuple", "list, such as [1, 2]")
                sentence = f"The setting {name} cannot be {details['input']!r:.60}. {constraint}."
        sentences.append(sentence)
    return " ".join(sentences)


def _suggest_key(model: type[BaseModel], key_path: list[str]) -> str:
    """Return a hint for the unknown key at `key_path`: the section that has such a key, or a similar key."""
    *parent_path, key = key_path
    sections = [section for section in model.model_fields if key in _list_keys(model, [section])]
    hint = (
        f"It belongs under [{sections[0]}]." if sections else suggest_closest_name(key, _list_keys(model, parent_path))
    )
    similar_slots = difflib.get_close_matches(key, CUSTOMIZABLE_SLOTS, n=1, cutoff=0.85)
    if issubclass(model, Preset) and similar_slots:
        hint += f" A custom part goes in method.{similar_slots[0]}."
    return hint


def _list_keys(model: type[BaseModel], section_path: list[str]) -> list[str]:
    """Return the keys of the section of `model` at `section_path`, or an empty list if that is not a section."""
    if not section_path:
        return list(model.model_fields)
    annotation = model.model_fields[section_path[0]].annotation
    for field_type in (annotation, *get_args(annotation)):
        if isinstance(field_type, type) and not get_args(field_type) and issubclass(field_type, BaseModel):
            return _list_keys(field_type, section_path[1:])
    return []
