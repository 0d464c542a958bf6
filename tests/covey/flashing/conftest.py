"""Defines the fixtures that the flashing tests share."""

import os

import pytest

from coordinator.project import write_settings
from tests.covey.flashing.emulated_boards import EmulatedBoard
from tests.support.package_index import make_package_index


@pytest.fixture(scope="session")
def stub_index(tmp_path_factory):
    """Return the directory of a package index, and a wheel cache directory that all tests share."""
    return make_package_index(tmp_path_factory.mktemp("index")), tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def package_index(request, monkeypatch):
    """Point pip at the stub index. Tests marked `full` use the real index instead."""
    if not request.node.get_closest_marker("full"):
        index_directory, cache_directory = request.getfixturevalue("stub_index")
        variables = {
            "PIP_NO_INDEX": 1,
            "PIP_FIND_LINKS": index_directory,
            "PIP_CONFIG_FILE": os.devnull,
            "XDG_CACHE_HOME": cache_directory,
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))


@pytest.fixture
def project(digits):
    """Return a project whose broker uses mutual TLS on loopback."""
    write_settings(digits, {"broker.address": "127.0.0.1"})
    return digits


@pytest.fixture
def start_board(tmp_path):
    """Return a function that starts a clean copy of a cached root file system."""
    boards = []

    def start_board(rootfs_name, **options):
        boards.append(EmulatedBoard(rootfs_name, tmp_path / f"board-{len(boards)}", **options))
        return boards[-1]

    yield start_board
    for board in boards:
        board.stop()
