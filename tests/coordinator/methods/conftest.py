"""Fixtures for the tests of the methods."""

import pytest

from tests.coordinator.methods.digits_fleet import DigitsTask


@pytest.fixture(scope="session")
def task(digits_template):
    return DigitsTask(digits_template)
