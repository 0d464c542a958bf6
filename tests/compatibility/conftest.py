"""Fixtures that each extract a fresh copy of one directory of the stored state."""

import pytest

from tests.compatibility.stored_data import extract_fixture


@pytest.fixture
def plain(tmp_path):
    return extract_fixture("plain", tmp_path)


@pytest.fixture
def private(tmp_path):
    return extract_fixture("private", tmp_path)


@pytest.fixture
def records(tmp_path):
    return extract_fixture("records", tmp_path)
