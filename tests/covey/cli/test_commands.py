"""Tests the output, the errors and the imports of the `covey` command."""

import shutil
import subprocess
import sys

import pytest

import covey
from covey import terminal_tables
from covey.terminal_view import print_table
from fleet_protocol.bundle import DeviceBundle
from tests.support.processes import build_set_arguments, run_command, run_failing_command, run_json_command
from tests.support.quadratic_model import make_samples_with_optimum
from tests.support.stored_runs import create_persistent_fleet


def test_methods_command_lists_options():
    methods = {method["name"]: method for method in run_json_command("methods")}
    assert {"default", "fedavg", "fedasync", "fedbuff"} <= methods.keys()
    assert methods["fedbuff"]["options"]["buffer_size"] == 10
    assert "buffer_size = 10" in run_command("methods").stdout


def test_init_writes_overrides(tmp_path):
    run_json_command("init", tmp_path, *build_set_arguments(method__name="fedavg", training__batch_size=8))
    text = (tmp_path / "covey.toml").read_text()
    assert 'name = "fedavg"' in text and "batch_size = 8" in text and text.startswith("# Handwritten")


def test_init_extends_existing_gitignore(tmp_path):
    (tmp_path / ".gitignore").write_text("existing")
    covey.init(tmp_path)
    assert {"existing", ".covey/", "*.bundle"} <= set((tmp_path / ".gitignore").read_text().split())


def test_init_does_not_overwrite_project(digits):
    text = (digits / "covey.toml").read_text()
    assert "already contains covey.toml" in run_failing_command("init", digits)
    assert (digits / "covey.toml").read_text() == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["init", "--from", "fashion"], "Did you mean fashion-mnist?"),
        (["run", *build_set_arguments(training__learnig_rate=1)], "Did you mean learning_rate?"),
        (["run", "--set", "seed"], "--set takes section.key=value"),
        (["run", *build_set_arguments(model__file="nothing.py")], "nothing.py"),
        (["run", *build_set_arguments(data__test="nothing.npz")], "nothing.npz does not exist"),
        (["run", *build_set_arguments(data__test="", data__held_out=0)], "needs something to score on"),
        (["emulate", *build_set_arguments(data__train="nothing.npz")], "pass --data-dir"),
        (["emulate", "--data-dir", "/nonexistent"], "is not a directory"),
        (["status"], "has no run yet"),
        (["export", "-o", "model.pt"], "Use .onnx or .safetensors"),
        (["enroll", "../pi"], "cannot name a device"),
        (["enroll", "pi/#"], "cannot name a device"),
        (["enroll", "pi", "-o", "/proc/nowhere/pi.bundle"], "/proc/nowhere"),
    ],
)
def test_invalid_input_prints_one_paragraph(digits, arguments, message):
    assert message in run_failing_command(arguments[0], digits, *arguments[1:])


def test_directory_without_project_is_rejected_unmodified(tmp_path):
    assert "has no covey.toml" in run_failing_command("status", tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def bundle_path(digits, tmp_path):
    return covey.enroll(digits, "pi", tmp_path / "pi.bundle")


def test_enroll_rejects_enrolled_name(digits, bundle_path):
    with pytest.raises(covey.CoveyError, match="already enrolled"):
        covey.enroll(digits, "pi", bundle_path.with_name("again.bundle"))


def test_enroll_rejects_existing_output_file(digits, bundle_path):
    with pytest.raises(covey.CoveyError, match="already exists"):
        covey.enroll(digits, "other", bundle_path)


def test_replacing_enrolment_issues_new_key_that_project_does_not_store(digits, bundle_path):
    old_bundle = DeviceBundle.read(bundle_path)
    new_bundle = DeviceBundle.read(covey.enroll(digits, "pi", bundle_path, replace=True))
    assert old_bundle.private_key != new_bundle.private_key
    assert (old_bundle.project, old_bundle.broker) == (new_bundle.project, new_bundle.broker)
    assert all(new_bundle.private_key not in path.read_text() for path in (digits / ".covey").rglob("*.*"))


def test_bundle_with_byte_order_mark_and_crlf_is_read(bundle_path):
    expected = DeviceBundle.read(bundle_path)
    bundle_path.write_text("\ufeff" + bundle_path.read_text(), newline="\r\n")
    assert DeviceBundle.read(bundle_path) == expected


def test_truncated_bundle_is_rejected_without_printing_key(digits, bundle_path):
    private_key = DeviceBundle.read(bundle_path).private_key
    bundle_path.write_text(bundle_path.read_text()[:-40])
    message = run_failing_command("run", bundle_path, "--data", digits / "train.npz", program="covey-agent")
    assert "not a valid bundle" in message and private_key not in message


@pytest.mark.parametrize(
    ("module", "forbidden_modules"),
    [
        ("edge_agent.cli, edge_agent.service", {"torch", "onnx", "coordinator", "covey", "rich"}),
        ("edge_agent.service", {"model_runtime.readers.table", "cryptography.hazmat.primitives.serialization"}),
        ("model_runtime.sessions", {"pydantic"}),
        ("covey.cli", {"torch", "numpy", "pydantic"}),
        ("covey.runner", {"torch", "sklearn"}),
    ],
)
def test_module_does_not_import_heavy_dependencies(module, forbidden_modules):
    loaded_modules = subprocess.check_output(
        [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"], text=True
    )
    assert forbidden_modules.isdisjoint(loaded_modules.split())


def test_help_and_status_do_not_import_heavy_dependencies(tmp_path, monkeypatch):
    def list_imported_modules(*arguments):
        result = run_command(*arguments)
        assert result.returncode == 0, result.stderr
        return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}

    fleet = create_persistent_fleet(tmp_path)
    fleet.add_device("pi", make_samples_with_optimum(1.0))
    fleet.run(duration_s=2)
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    help_modules = list_imported_modules("--help")
    status_modules = list_imported_modules("status", tmp_path)
    assert "click" in help_modules and help_modules.isdisjoint({"torch", "numpy", "pydantic", "rich"})
    forbidden_modules = {
        "torch",
        "onnxruntime",
        "onnx",
        "scipy",
        "sklearn",
        "paho",
        "coordinator.core.state_machine",
        "coordinator.config.settings",
    }
    assert "coordinator.storage.run_store" in status_modules and status_modules.isdisjoint(forbidden_modules)


def test_every_public_name_can_be_imported():
    assert all(getattr(covey, name) for name in covey.__all__) and not hasattr(covey, "nothing")


def test_padded_table_matches_fitted_table(monkeypatch, capsys):
    rows = [["device", "samples", "loss"], ["[bold]pi", "7", "0.25"], ["温度計", "123456789", "1"]]
    print_table(rows)
    fitted_output = capsys.readouterr().out
    monkeypatch.setattr(terminal_tables, "MAX_AUTO_FIT_ROW_COUNT", 1)
    print_table(rows)
    assert capsys.readouterr().out == fitted_output and "[bold]pi" in fitted_output


@pytest.fixture(scope="module")
def finished_run(digits_template, tmp_path_factory):
    """Return the directory of a project with one finished run, and that run's summary."""
    project = shutil.copytree(digits_template, tmp_path_factory.mktemp("finished") / "project")
    return project, covey.emulate(project, overrides={"fleet.devices": 1, "stop.versions": 2})


@pytest.fixture
def workspace_copy(finished_run, tmp_path):
    """Return a directory that contains only a copy of the project's `.covey`."""
    project, _ = finished_run
    return shutil.copytree(project / ".covey", tmp_path / "copy/.covey").parent


def test_finished_run_opens_without_project_files(finished_run, workspace_copy, tmp_path):
    project, summary = finished_run
    assert covey.status(workspace_copy) == summary
    expected = covey.export(project, tmp_path / "original.onnx").read_bytes()
    assert covey.export(workspace_copy, tmp_path / "copy.onnx").read_bytes() == expected
    assert "device-1" in run_command("status", workspace_copy).stdout


def test_export_reports_corrupt_weights(workspace_copy, tmp_path):
    for path in workspace_copy.glob(".covey/runs/*/weights/*"):
        path.write_bytes(path.read_bytes()[:-4])
    assert "is corrupt" in run_failing_command("export", workspace_copy, "-o", tmp_path / "model.onnx")


def test_status_reads_backup_of_corrupt_database(workspace_copy):
    (database_path,) = workspace_copy.glob(".covey/runs/*/run.db")
    database_path.write_bytes(b"not a database")
    assert "this is its backup" in run_command("status", workspace_copy).stderr
