"""Tests of when a cached export is reused, and when it must not be."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from coordinator.export import ExportedModel, ExportRequest
from coordinator.project import Project
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace import export_cache, export_inputs
from coordinator.workspace.export_cache import (
    CACHE_MANIFEST_FILE,
    CacheManifest,
    ExportCache,
    compute_output_digests,
    write_cache_manifest,
)
from coordinator.workspace.export_inputs import compute_cache_key
from coordinator.workspace.project_workspace import Workspace, export_model

MODEL = """
import os, pathlib, sys, torch
sys.path.append(str(pathlib.Path(__file__).parent.parent / "library"))
from external_sizes import WIDTH

def build():
    width = WIDTH + int(os.environ.get("EXTRA_WIDTH", 0))
    return torch.nn.Linear(4, 3 + 0 * width)
"""
FILES = {
    "project/covey.toml": '[model]\nweights = "../start.safetensors"\n[data]\ntest = "../test"\n',
    "project/model.py": MODEL,
    "project/config/sizes.json": "1",
    "library/external_sizes.py": "WIDTH = 1",
}


class ExportStartedError(Exception):
    pass


class RejectingProcessGroup:
    def start_process(self, *_):
        raise ExportStartedError


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


def append_to_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write("\n")


def create_run(project_directory, process_group):
    workspace = Workspace(project_directory)
    with workspace.acquire_lock():
        return workspace.create_run(Project.load(project_directory), "simulated", process_group)


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    """A project whose weights, test set and one imported module are outside it."""
    root = tmp_path_factory.mktemp("root")
    write_files(root, FILES)
    tensors = {"weight": np.ones((3, 4), np.float32), "bias": np.ones(3, np.float32)}
    safetensors.numpy.save_file(tensors, root / "start.safetensors")
    (root / "test").mkdir()
    np.savez(root / "test/a.npz", x=np.random.default_rng(0).random((9, 4)), y=np.arange(9) % 3)
    return root / "project"


@pytest.fixture
def is_cache_hit(project_directory, tmp_path):
    """Cache the project's export unless it is cached, and return a function that probes the cache."""
    with ProcessGroup() as process_group:
        create_run(project_directory, process_group)

    def is_cache_hit(overrides=None):
        try:
            export_model(Project.load(project_directory, overrides), None, tmp_path, RejectingProcessGroup())
        except ExportStartedError:
            return False
        return True

    return is_cache_hit


@pytest.fixture
def export_request(tmp_path):
    write_files(tmp_path, FILES | {"start.pt": "", "test/x.npy": "", "test/y.npy": ""})
    return ExportRequest(
        model_file=tmp_path / "project/model.py",
        project_directory=tmp_path / "project",
        weights_path=tmp_path / "start.pt",
        sample_path=tmp_path / "test/x.npy",
        seed=0,
        batch_size=8,
    )


def compute_key(request):
    return compute_cache_key(request, request.project_directory)


@pytest.mark.usefixtures("is_cache_hit")
def test_new_run_reuses_cached_export(project_directory):
    first_export = min(project_directory.glob(".covey/runs/*")) / "model"
    second_export = create_run(project_directory, RejectingProcessGroup()) / "model"
    assert compute_output_digests(second_export) == compute_output_digests(first_export)
    assert ExportedModel(second_export).spec.size == 15
    assert not (second_export / CACHE_MANIFEST_FILE).exists()


def test_cache_hit_writes_nothing_in_project(project_directory, is_cache_hit):
    modification_times = {path: path.stat().st_mtime_ns for path in project_directory.rglob("*")}
    assert is_cache_hit()
    assert {path: path.stat().st_mtime_ns for path in project_directory.rglob("*")} == modification_times


def test_only_settings_in_request_cause_miss(is_cache_hit):
    assert is_cache_hit({"training.learning_rate": 0.5})
    for overrides in ({"seed": 1}, {"training.batch_size": 7}, {"model.freeze": ["bias"]}):
        assert not is_cache_hit(overrides)


def test_only_named_environment_variable_causes_miss(is_cache_hit, monkeypatch):
    monkeypatch.setenv("UNREAD", "1")
    assert is_cache_hit()
    monkeypatch.setenv("EXTRA_WIDTH", "1")
    assert not is_cache_hit()


def test_corrupt_entry_causes_miss(project_directory, is_cache_hit):
    entry_directory = max(project_directory.glob(".covey/exports/*"), key=os.path.getmtime)
    for file in list(entry_directory.iterdir()):
        content = file.read_bytes()
        file.write_bytes(content[:-1])
        assert not is_cache_hit()
        file.write_bytes(content)
    assert is_cache_hit()


def test_incomplete_entry_is_replaced(project_directory, is_cache_hit):
    for file in project_directory.glob(".covey/exports/*/train.onnx"):
        file.unlink()
    assert not is_cache_hit()
    with ProcessGroup() as process_group:
        create_run(project_directory, process_group)
    assert is_cache_hit()


def test_edited_external_module_causes_miss(project_directory, is_cache_hit):
    append_to_file(project_directory.parent / "library/external_sizes.py")
    assert not is_cache_hit()


@pytest.mark.parametrize(
    "name",
    [
        *("project/model.py", "project/config/sizes.json", "project/new.py", "project/.hidden/new.bin"),
        *("start.pt", "test/x.npy", "test/y.npy"),
    ],
)
def test_edited_or_added_input_changes_key(name, export_request, tmp_path):
    key = compute_key(export_request)
    append_to_file(tmp_path / name)
    assert compute_key(export_request) != key


def test_edit_that_keeps_size_and_modification_time_changes_key(export_request):
    file = export_request.project_directory / "config/sizes.json"
    original_stat = file.stat()
    key = compute_key(export_request)
    while file.stat().st_ctime_ns == original_stat.st_ctime_ns:  # The file system's clock is coarse.
        file.write_text("2")
        os.utime(file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert compute_key(export_request) != key


def test_sample_file_with_output_suffix_changes_key(export_request):
    sample_file = export_request.project_directory / "data/sensor.log"
    append_to_file(sample_file)
    request = export_request.model_copy(update={"sample_path": sample_file.parent})
    key = compute_key(request)
    append_to_file(sample_file)
    assert compute_key(request) != key


def test_file_behind_symbolic_link_changes_key(export_request, tmp_path):
    (export_request.project_directory / "link").symlink_to(tmp_path)  # This link also forms a cycle.
    key = compute_key(export_request)
    append_to_file(tmp_path / "library/external_sizes.py")
    assert compute_key(export_request) != key


def test_outputs_and_settings_file_do_not_change_key(export_request):
    key = compute_key(export_request)
    names = ["covey.toml", ".covey/run.db", "model.onnx", "pi.bundle", "report.html", "comparison/scores.csv"]
    for name in [*names, ".git/index", "config/__pycache__/sizes.pyc", "venv/pyvenv.cfg"]:
        append_to_file(export_request.project_directory / name)
    assert compute_key(export_request) == key


def test_library_upgrade_changes_key(export_request, tmp_path, monkeypatch):
    metadata_directory = tmp_path / "site-packages/torch-1.0.dist-info"
    metadata_directory.mkdir(parents=True)
    monkeypatch.syspath_prepend(metadata_directory.parent)
    key = compute_key(export_request)
    metadata_directory.rename(metadata_directory.with_name("torch-1.1.dist-info"))
    assert compute_key(export_request) != key


def test_edited_exporter_changes_key(export_request, tmp_path, monkeypatch):
    assert any((directory / "operators/pooling.py").exists() for directory in export_inputs.EXPORTER_DIRECTORIES)
    monkeypatch.setattr(export_inputs, "EXPORTER_DIRECTORIES", [tmp_path / "library"])
    key = compute_key(export_request)
    append_to_file(tmp_path / "library/external_sizes.py")
    assert compute_key(export_request) != key


def test_project_with_too_many_files_has_no_key(export_request, monkeypatch):
    monkeypatch.setattr(export_inputs, "MAX_INPUT_FILE_COUNT", 3)
    assert compute_key(export_request) is None


@pytest.mark.parametrize("name", ["covey.toml", "teacher.onnx", "../external.json", "{root}/external.json"])
def test_edit_to_file_named_in_string_invalidates_manifest(name, export_request, tmp_path):
    name = name.format(root=tmp_path)
    append_to_file(export_request.project_directory / name)
    export_request.model_file.write_text(f"open({name!r})")
    write_cache_manifest("key", export_request, tmp_path / "test", time.time_ns())
    manifest = CacheManifest.read(tmp_path / "test")
    assert manifest.is_up_to_date()
    append_to_file(export_request.project_directory / name)
    assert not manifest.is_up_to_date()


def test_export_whose_input_changed_meanwhile_is_not_cached(export_request, tmp_path):
    start_time_ns = export_request.model_file.stat().st_ctime_ns - 1
    write_cache_manifest("key", export_request, tmp_path / "test", start_time_ns)
    assert not Path(tmp_path, "test", CACHE_MANIFEST_FILE).exists()


@pytest.mark.parametrize(("limit_name", "limit"), [("MAX_ENTRY_COUNT", 2), ("MAX_CACHE_BYTES", 25_000)])
def test_least_recently_used_entry_is_evicted(limit_name, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(export_cache, limit_name, limit)
    cache_directory = tmp_path / "exports"
    export_directory = tmp_path / "export"
    for key, is_hit in (("a", False), ("b", False), ("a", True), ("c", False)):
        export_directory.mkdir()
        (export_directory / "graph").write_bytes(bytes(10_000))
        CacheManifest(
            cache_key=key,
            input_paths=[],
            variable_names=[],
            input_digest="",
            output_digests=compute_output_digests(export_directory),
            is_cache_hit=is_hit,
        ).write(export_directory)
        for entry in cache_directory.glob("*"):  # The file system's clock may not advance between two iterations.
            os.utime(entry, (0, entry.stat().st_mtime - 10))
        ExportCache(cache_directory).store_exports(export_directory)
        shutil.rmtree(export_directory)
    assert sorted(entry.name for entry in cache_directory.iterdir()) == ["a", "c"]
