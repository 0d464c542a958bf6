"""Functions that read and compare the stored formats without any of Covey's code."""

import hashlib
import json
import math
import shutil
import sqlite3
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import safetensors.numpy

FIXTURE_DIRECTORY = Path(__file__).parent / "format_v1"
JSON_COLUMNS = {"info", "state", "files", "record"}
CHECKSUM_SIZE_BYTES = 32


def extract_fixture(name, output_directory):
    """Extract the archive's top-level directory `name` into `output_directory`, and return its path."""
    with tarfile.open(FIXTURE_DIRECTORY / "state.tar.xz") as archive:
        members = [member for member in archive if member.name.startswith(f"{name}/")]
        archive.extractall(output_directory, members, filter="data")
    return output_directory / name


def read_json(path):
    return json.loads(path.read_bytes())


def find_run_directory(project_directory):
    (run_directory,) = project_directory.glob(".covey/runs/*")
    return run_directory


def read_database(path):
    """Return each table as a list of rows by column name, with the JSON columns parsed.

    The function reads a copy, because closing a connection merges the write-ahead log into the database.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        for source in path.parent.glob(f"{path.name}*"):
            shutil.copy(source, temporary_directory)
        with closing(sqlite3.connect(Path(temporary_directory) / path.name)) as database:
            database.row_factory = sqlite3.Row
            names = [row["name"] for row in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
            return {name: list(map(parse_row, database.execute(f"SELECT * FROM {name}"))) for name in names}


def parse_row(row):
    return {column: json.loads(value) if column in JSON_COLUMNS else value for column, value in dict(row).items()}


def read_run(project_directory):
    return read_database(find_run_directory(project_directory) / "run.db")


def get_state(tables):
    return tables["run"][0]["state"]


def get_devices(tables):
    return {row["name"]: row["record"] for row in tables["devices"]}


def parse_container(content):
    """Return the arrays of a file that is a SHA-256 followed by safetensors, with its JSON arrays parsed."""
    body = content[CHECKSUM_SIZE_BYTES:]
    assert hashlib.sha256(body).digest() == content[:CHECKSUM_SIZE_BYTES]
    arrays = safetensors.numpy.load(body)
    return {
        name: json.loads(array.tobytes()) if name in ("record", "edition") else array.tobytes()
        for name, array in arrays.items()
    }


def read_privacy_ledger(path):
    header, _, body = path.read_bytes().partition(b"\n")
    assert header.decode() == f"covey-ledger 1 {hashlib.sha256(body).hexdigest()}"
    return json.loads(body)


def find_differences(stored, current, path="$"):
    """Describe each value of `stored` that `current` lacks or changes. `current` may add keys and trailing elements."""
    if isinstance(stored, list) and isinstance(current, list):
        return find_differences(dict(enumerate(stored)), dict(enumerate(current)), path)
    if isinstance(stored, dict) and isinstance(current, dict):
        differences = [f"{path}.{key} is missing" for key in stored if key not in current]
        for key in stored.keys() & current.keys():
            differences += find_differences(stored[key], current[key], f"{path}.{key}")
        return differences
    if isinstance(stored, float) and isinstance(current, float) and math.isclose(stored, current, rel_tol=1e-9):
        return []
    return [] if stored == current else [f"{path} is {current!r:.80}; expected {stored!r:.80}"]


def assert_preserved(stored, current):
    assert stored, "the stored value is empty, so the comparison would check nothing"
    differences = find_differences(stored, current)
    assert not differences, "\n".join(sorted(differences))
