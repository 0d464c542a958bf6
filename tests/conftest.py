"""The pytest hooks and the fixtures that all test packages share."""

import itertools
import os
import shutil

import pytest

import covey
import tests.support.hypothesis_profile  # noqa: F401
from coordinator.export import ExportedModel
from coordinator.project import Project
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace import project_workspace
from covey.simulation import comparison
from tests.support.processes import BIN_DIRECTORY

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow checks")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Fail a skipped test in CI, which installs every test dependency, so a skip there means a broken set-up."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"only GPU tests may skip in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True, scope="session")
def isolate_config_directory(tmp_path_factory):
    """Keep the release keys that tests generate out of the home directory."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("configuration"))


@pytest.fixture(scope="session")
def digits_template(tmp_path_factory):
    return covey.init(tmp_path_factory.mktemp("template"), "digits")


@pytest.fixture
def digits(digits_template, tmp_path):
    """Return a new digits project, in a directory whose name needs quoting in a shell and in a URI."""
    return shutil.copytree(digits_template, tmp_path / "my digits #1?")


@pytest.fixture
def children():
    with ProcessGroup() as process_group:
        yield process_group


@pytest.fixture
def start(children, tmp_path):
    """Return a function that starts an installed command in the background. `process.log` is its log's path."""
    process_numbers = itertools.count()

    def start_command(*arguments, program="covey"):
        log_path = tmp_path / f"{program}-{next(process_numbers)}.log"
        process = children.start_process([str(BIN_DIRECTORY / program), *map(str, arguments)], log_path)
        process.log = log_path
        return process

    return start_command


@pytest.fixture(scope="session")
def digits_export(digits_template, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("export")
    with ProcessGroup() as process_group:
        project_workspace.export_model(Project.load(digits_template), None, output_directory, process_group)
    return output_directory


@pytest.fixture
def one_export(digits_export, monkeypatch):
    """Make runs in this process copy `digits_export`, because each new export takes seconds to import torch."""

    def copy_export(project, sample_path, output_directory, process_group, capabilities=None):
        return ExportedModel(shutil.copytree(digits_export, output_directory, dirs_exist_ok=True))

    for module in (project_workspace, comparison):
        monkeypatch.setattr(module, "export_model", copy_export)
    return digits_export
