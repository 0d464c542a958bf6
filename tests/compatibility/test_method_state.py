"""A resumed run uses each stored key of `notes` and `memory`.

These keys are plain strings, so a renamed one would be loaded and saved unchanged, and never read. So each key in turn
is deleted from the database, and the run is resumed in virtual time. It must then fail, differ from the run with the
key, or write the key again. No results of the released code are compared, so a method's arithmetic may change.
"""

import json
import re
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.compatibility import internals
from tests.compatibility.stored_data import (
    assert_preserved,
    extract_fixture,
    get_devices,
    get_state,
    read_database,
    read_json,
)

METHODS = [
    "default",
    "fedbuff",
    "scaffold",
    "specialists",
    "mutual-kl",
    "fedavgm",
    "fedadam",
    "fednova",
    "ca2fl",
    "fadas",
    "fedfix",
    "fedcompass",
    "pisces",
    "sageflow",
    "median",
    "feddc",
    "fedmeta-sgd",
    "meta-backward",
    "dual-distill",
    "null-space",
]
# Their runs also hold the keys of `default`, which are checked once.
METHODS_BASED_ON_DEFAULT = {"specialists", "dual-distill", "null-space"}
UPDATE_COUNT = 14
# `specialists` regroups every five rounds of six updates.
SPECIALISTS_UPDATE_COUNT = 40
# This matches any device's name or any list index in a key path.
WILDCARD = "*"
# The code that uses each of these keys runs only if the other entry is absent.
PRECONDITIONS = {
    ("state", "notes", "unjudged"): ("state", "notes", "peers"),
    ("state", "notes", "exploration"): ("devices", WILDCARD, "updates"),
    ("devices", WILDCARD, "notes", "moved_in_job"): ("devices", WILDCARD, "notes", "group"),
    ("arrays", "memory/lasting/covariances"): ("devices", WILDCARD, "notes", "null-space"),
}


class StoredRun:
    def __init__(self, directory, method):
        self.method = method
        self.update_count = SPECIALISTS_UPDATE_COUNT if method == "specialists" else UPDATE_COUNT
        (self._run_directory,) = directory.glob(f"runs/{method}/*-simulated")
        tables = read_database(self._run_directory / "run.db")
        self._files = tables["run"][0]["files"]
        self.stored = {"state": get_state(tables), "devices": get_devices(tables), "arrays": self._files["arrays"]}
        overrides = read_json(directory / f"runs/{method}/overrides.json")
        self._simulator = internals.StoredRunSimulator(directory / "project", directory / "devices", overrides)
        self.checkpoints = self.resume_without()

    def resume_without(self, *key_paths):
        """Resume a copy of the run that lacks the entries at `key_paths`, and return its checkpoints."""
        checkpoint = copy_without(self.stored, key_paths)
        cells = [json.dumps(checkpoint["state"]), json.dumps(self._files | {"arrays": checkpoint["arrays"]})]
        with tempfile.TemporaryDirectory() as temporary_directory:
            run_directory = shutil.copytree(self._run_directory, Path(temporary_directory) / self._run_directory.name)
            with closing(sqlite3.connect(run_directory / "run.db")) as database, database:
                database.execute("UPDATE run SET state = ?, files = ?", cells)
                for name, device in checkpoint["devices"].items():
                    database.execute("UPDATE devices SET record = ? WHERE name = ?", [json.dumps(device), name])
            return self._simulator.resume_run(run_directory, self.update_count)


def normalize_key(key):
    return re.sub(r"device-\d+", WILDCARD, key) if isinstance(key, str) else WILDCARD


def list_keys(value):
    if isinstance(value, list):
        return range(len(value))
    return list(value) if isinstance(value, dict) else []


def list_key_paths(value, prefix=()):
    for key in list_keys(value):
        path = (*prefix, normalize_key(key))
        yield path
        yield from list_key_paths(value[key], path)


def find_entries(value, key_path):
    """Yield the container and the key of each entry of `value` at `key_path`."""
    for key in list_keys(value):
        if normalize_key(key) != key_path[0]:
            continue
        if len(key_path) == 1:
            yield value, key
        else:
            yield from find_entries(value[key], key_path[1:])


def copy_without(checkpoint, key_paths):
    checkpoint = json.loads(json.dumps(checkpoint))
    for key_path in key_paths:
        for container, key in list(find_entries(checkpoint, key_path)):
            del container[key]
    return checkpoint


def list_method_keys(checkpoint):
    paths = {path for path in list_key_paths(checkpoint) if path[-1] != WILDCARD}
    note_paths = {path for path in paths if "notes" in path[:-1]}
    array_paths = {path for path in paths if path[0] == "arrays" and path[-1].startswith(("memory/", "tables/"))}
    return note_paths | array_paths


def are_runs_equal(first_checkpoints, second_checkpoints, *ignored_paths):
    ignored_paths = [*ignored_paths, ("devices", WILDCARD, "session")]  # Session IDs are random.
    first = [copy_without(checkpoint, ignored_paths) for checkpoint in first_checkpoints]
    second = [copy_without(checkpoint, ignored_paths) for checkpoint in second_checkpoints]
    return first == second


def is_key_used(run, key_path):
    preconditions = [PRECONDITIONS[key_path]] if key_path in PRECONDITIONS else []
    baseline = run.resume_without(*preconditions) if preconditions else run.checkpoints
    try:
        checkpoints = run.resume_without(key_path, *preconditions)
    except KeyError, ValueError:
        return True
    is_written_again = any(list(find_entries(checkpoint, key_path)) for checkpoint in checkpoints)
    return is_written_again or not are_runs_equal(checkpoints, baseline, key_path)


@pytest.fixture(scope="module")
def methods_directory(tmp_path_factory):
    return extract_fixture("methods", tmp_path_factory.mktemp("compatibility"))


@pytest.fixture(scope="module", params=METHODS)
def run(request, methods_directory):
    return StoredRun(methods_directory, request.param)


@pytest.fixture(scope="module")
def default_method_keys(methods_directory):
    return list_method_keys(StoredRun(methods_directory, "default").stored)


def test_run_resumes_and_publishes_versions(run):
    state = run.checkpoints[-1]["state"]
    assert state["updates"] == run.stored["state"]["updates"] + run.update_count
    assert state["version"] > run.stored["state"]["version"]


def test_notes_and_buffer_are_loaded(run):
    stored = {key: run.stored["state"][key] for key in ("notes", "buffer", "rounds", "grid")}
    assert_preserved(stored, run.checkpoints[0]["state"])


def test_every_stored_array_is_loaded(run):
    assert run.stored["arrays"].keys() <= run.checkpoints[0]["arrays"].keys()


def test_every_stored_key_is_used(run, default_method_keys):
    key_paths = list_method_keys(run.stored)
    if run.method in METHODS_BASED_ON_DEFAULT:
        key_paths -= default_method_keys
    assert key_paths
    assert are_runs_equal(run.resume_without(), run.checkpoints), "a random difference would count as a use of any key"
    assert [key_path for key_path in sorted(key_paths) if not is_key_used(run, key_path)] == []


def test_update_statistics_are_read_by_their_stored_positions():
    row = ["device-0", 2, 0.5, 0.25, -0.125]
    assert internals.parse_update_statistics(row) == row
