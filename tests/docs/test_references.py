"""Checks that the docs reference only existing pages, options and settings, and omit no command, method or setting."""

import annotationlib
import re
from pathlib import Path
from typing import get_args

import click
import pytest

from coordinator.config.settings import Settings
from coordinator.methods.recipe import ClientUpdate, RunContext
from coordinator.methods.registry import PRESETS
from coordinator.state.fleet import Device
from covey.cli import cli
from edge_agent.cli import main as agent
from fleet_protocol.messages import Message
from fleet_protocol.plans import TrainingPlan
from fleet_protocol.provisioning_messages import ProvisioningMessage

ROOT = Path(__file__).parents[2]
PAGES = {page: page.read_text(encoding="utf-8") for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))}
MANUAL = "\n".join(PAGES.values())
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def iterate_commands(group, prefix):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield f"{prefix} {name}", command
        if isinstance(command, click.Group):
            yield from iterate_commands(command, f"{prefix} {name}")


COMMANDS = dict([*iterate_commands(cli, "covey"), *iterate_commands(agent, "covey-agent")])
SECTIONS = {name: field.annotation for name, field in Settings.model_fields.items() if name != "seed"}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.stem)
def test_link_targets_exist(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = (page.parent / name).resolve() if name else page
        assert target.exists() and (not anchor or anchor in get_anchors(target)), link


@parametrize_pages
def test_command_lines_use_existing_options(page):
    for line in re.findall(r"(?:^\s*|`)(covey(?:-agent)? [a-z][^`#|\n]*)", PAGES[page], re.MULTILINE):
        name = max((name for name in COMMANDS if f"{line} ".startswith(f"{name} ")), key=len, default=None)
        assert name, line
        valid_options = {
            option for parameter in COMMANDS[name].params for option in (*parameter.opts, *parameter.secondary_opts)
        }
        assert set(re.findall(r"(?<= )--[a-z-]+", line)) <= {*valid_options, "--help"}, line


@parametrize_pages
def test_referenced_settings_exist(page):
    for section, key in re.findall(r"`\[(\w+)\]\s+(\w+)", PAGES[page]):
        keys = {*SECTIONS[section].model_fields}
        keys |= {key for preset in PRESETS.values() for key in preset.model_fields if section == "method"}
        assert key in keys, (section, key)


def test_every_command_method_and_setting_is_documented():
    internal_settings = {"sources", "files"}
    settings = {key for section in SECTIONS.values() for key in section.model_fields} - internal_settings
    names = {*(name.rpartition(" ")[2] for name in COMMANDS), *PRESETS, *settings}
    assert not [
        name for name in names if not re.search(rf"(?:`[^`\n]*|^(?:covey .*)?)\b{name}\b", MANUAL, re.MULTILINE)
    ]


def test_readme_links_every_page():
    linked_pages = {ROOT / link for link in re.findall(r"\]\(([^)#]+)", PAGES[ROOT / "README.md"])}
    assert {page for page in PAGES if page.is_relative_to(ROOT / "docs")} <= linked_pages


def test_protocol_page_lists_wire_keys_of_every_message():
    page = PAGES[ROOT / "docs/reference/protocol.md"]
    for message_class in (*get_args(Message), *get_args(ProvisioningMessage)):
        fields = dict(message_class.model_fields)
        kind = fields.pop("kind").default
        (row,) = re.findall(rf"^\| `{kind}` \| `{message_class.__name__}` \|.*", page, re.MULTILINE)
        documented_keys = set(re.findall(r"`(\w+)`", row.split("|")[-2])) - {"status"}
        assert documented_keys == {field.alias or name for name, field in fields.items()}, kind


@pytest.mark.parametrize(
    ("argument", "argument_class"),
    [("run", RunContext), ("update", ClientUpdate), ("device", Device), ("plan", TrainingPlan)],
)
def test_documented_custom_part_attributes_exist(argument, argument_class):
    section = PAGES[ROOT / "docs/reference/custom-parts.md"].partition(f"## `{argument}`")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
    documented_names = set(re.findall(r"(?:^| )`(\w+)", first_cells))
    annotations = annotationlib.get_annotations(argument_class, format=annotationlib.Format.STRING)
    assert documented_names
    assert documented_names <= {*annotations, *dir(argument_class)}
