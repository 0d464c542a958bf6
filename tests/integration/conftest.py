"""Fixtures that run a fleet of real processes on a project whose model is already exported."""

import shutil

import pytest

import covey
from coordinator.subprocesses import ProcessGroup
from scripts.benchmarks.harness import COORDINATOR, ENDLESS, FleetHarness


class AutoResumeHarness(FleetHarness):
    """Resumes the paused run after the first coordinator has opened it.

    Resuming earlier would lose the export, because the coordinator replaces a run that is neither paused nor trained.
    """

    _is_resumed = False

    def start_coordinator(self, *arguments, **options):
        super().start_coordinator(*arguments, **options)
        if not self._is_resumed:
            self.wait_for_status(lambda run: run.running)
            self._is_resumed = not covey.resume(self.project).paused


@pytest.fixture(scope="session")
def create_paused_project(digits_template, tmp_path_factory):
    """Return a factory of digits projects whose run is exported and paused, so that copies need no export."""

    def create(settings, edit_project=None):
        work_directory = tmp_path_factory.mktemp("paused")
        project = shutil.copytree(digits_template, work_directory / "project")
        if edit_project:
            edit_project(project)
        with ProcessGroup() as process_group:
            harness = FleetHarness(project, work_directory, process_group)
            harness.start_coordinator(settings)
            harness.wait_for_status(lambda run: run.running)
            covey.pause(project)
            assert harness.stop(COORDINATOR) == 0
        # Without an identity, each copy generates its own keys and selects its own port.
        for identity_file in project.glob(".covey/identity.json*"):
            identity_file.unlink()
        return project

    return create


@pytest.fixture
def create_harness(tmp_path, children):
    """Return a function that copies a paused project and creates a harness for the copy."""
    return lambda template: AutoResumeHarness(shutil.copytree(template, tmp_path / "project"), tmp_path, children)


@pytest.fixture(scope="session")
def exported_digits(create_paused_project):
    return create_paused_project(ENDLESS)


@pytest.fixture
def harness(exported_digits, create_harness):
    """Return a harness for a paused `fedbuff` run, which `start_coordinator` resumes."""
    return create_harness(exported_digits)
