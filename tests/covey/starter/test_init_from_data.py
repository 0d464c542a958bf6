"""Tests of `covey init --from-data`."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris

import covey
from coordinator.project import Project
from tests.support import sample_datasets
from tests.support.processes import build_set_arguments, run_command, run_json_command

SAMPLE_CASES = [
    (sample_datasets.write_labelled_table, {}, "classification", (3,)),
    (sample_datasets.write_integer_label_table, {}, "classification", (3,)),
    (sample_datasets.write_regression_table, {}, "regression", (3,)),
    (sample_datasets.write_integer_regression_table, {}, "regression", (3,)),
    (sample_datasets.write_unlabelled_table, {"unlabelled": True}, "reconstruction", (4,)),
    (sample_datasets.write_sensor_logs, {"window": 16}, "classification", (2, 16)),
    (sample_datasets.write_sensor_logs, {"window": 16, "unlabelled": True}, "reconstruction", (2, 16)),
    (sample_datasets.write_sensor_logs, {"window": 8, "label": "shake"}, "regression", (1, 8)),
    (sample_datasets.write_image_dataset, {}, "classification", (3, 16, 24)),
    (sample_datasets.write_image_dataset, {"unlabelled": True}, "reconstruction", (3, 16, 24)),
    (sample_datasets.write_greyscale_arrays, {}, "classification", (8, 8)),
    (sample_datasets.write_channels_last_images, {}, "classification", (8, 8, 3)),
    (sample_datasets.write_channels_last_signals, {}, "classification", (20, 2)),
    (sample_datasets.write_multi_target_arrays, {}, "regression", (3,)),
]
parametrize_samples = pytest.mark.parametrize(
    ("write_sample", "options", "task", "shape"),
    SAMPLE_CASES,
    ids=[f"{kind[0].__name__}-{kind[2]}" for kind in SAMPLE_CASES],
)


def load_project_data(directory):
    project = Project.load(directory).with_inferred_layout()
    return project.settings.data, project.read(project.path(project.settings.data.train))


@parametrize_samples
def test_generated_model_accepts_sample_with_initial_loss_near_one(tmp_path, write_sample, options, task, shape):
    directory = covey.init(tmp_path / "project", sample=write_sample(tmp_path), **options)
    data = load_project_data(directory)[1]
    model_globals = sample_datasets.load_model_globals(directory)
    assert data.x.shape[1:] == shape
    output = model_globals["build"]()(torch.tensor(data.x[:], dtype=torch.float32))
    y = torch.tensor(data.y[:])
    if task == "classification":
        assert "loss" not in model_globals and output.shape == (len(data), y.max() + 1)
        loss = torch.nn.functional.cross_entropy(output, y.long())
    elif task == "regression":
        loss = model_globals["loss"](output, y.reshape(output.shape))
    else:
        assert output[0].shape == (len(data),)
        loss = model_globals["loss"](output, y)
    assert 0.1 < loss < 1.5


@pytest.mark.full
@parametrize_samples
def test_generated_project_trains_after_sample_is_moved(tmp_path, start, write_sample, options, task, shape):
    sample = write_sample(tmp_path)
    directory = covey.init(tmp_path / "project", sample=sample, **options)
    check_result = covey.check(directory)
    assert (check_result.model.task, check_result.model.input_shape) == (task, shape)
    sample = sample.rename(tmp_path / f"moved-{sample.name}")
    bundle = covey.enroll(directory, "pi", tmp_path / "pi.bundle")
    agent = start("run", bundle, "--data", sample, "--stay", program="covey-agent")
    summary = run_json_command("run", directory, *build_set_arguments(stop__seconds=60))
    assert (summary["stopped_by"], summary["refused"]) == ("versions", 0), agent.log.read_text()
    header, *lines = run_command("predict", bundle, "--data", sample, program="covey-agent").stdout.splitlines()
    assert len(lines) >= check_result.data.samples
    assert task != "reconstruction" or header.count(",") == 1  # The source location and the anomaly score.
    if task == "classification":
        assert summary["accuracy"] > 0.93
    elif options.get("label") != "shake":  # No other column predicts that one.
        assert summary["loss"] < 0.6 * check_result.training.loss_before


def test_unscaled_columns_train_without_shared_statistics(tmp_path):
    directory = covey.init(tmp_path / "project", sample=sample_datasets.write_regression_table(tmp_path))
    assert not load_project_data(directory)[0].standardise
    # The loss is half the squared standardised error. Always predicting the mean would give about 0.4.
    assert covey.simulate(directory, overrides={"stop.versions": 30}).loss < 0.01


def test_special_characters_in_names_are_escaped(tmp_path):
    header = ['a"] [stop] seconds = 1 #', "b''': exit() #\\", "größe {x} \x1b[2J\x7f\u202e😀", "<script>"]
    classes = ['"""+__import__("sys").exit()+"""', "=1+1"]
    result = run_command(
        "init", tmp_path / "p", "--from-data", sample_datasets.write_labelled_table(tmp_path, classes, header)
    )
    assert result.returncode == 0, result.stderr
    assert "\x1b" not in result.stdout + result.stderr
    settings = Project.load(tmp_path / "p").settings
    data = load_project_data(tmp_path / "p")[1]
    assert [" ".join(name.split()) for name in settings.data.columns] == [" ".join(name.split()) for name in header[:3]]
    assert (settings.data.label, sorted(settings.data.classes), settings.stop.seconds) == ("<script>", classes, None)
    assert len(data) == sample_datasets.ROW_COUNT
    assert tuple(sample_datasets.load_model_globals(tmp_path / "p")["FEATURE_STATISTICS"]) == settings.data.columns


def test_line_breaks_in_names_are_escaped(tmp_path):
    # Names are matched ignoring case and whitespace, so these still match the file's.
    header = ("# a", "exit ()", "c", "state")
    classes = ["x [stop] seconds=1", "y"]
    overrides = {"data.columns": ["#\na", "exit\r\n()"], "data.classes": [classes[0].replace(" ", "\n"), "y"]}
    directory = covey.init(
        tmp_path / "p", sample=sample_datasets.write_labelled_table(tmp_path, classes, header), overrides=overrides
    )
    settings, data = load_project_data(directory)
    assert [list(settings.columns), list(settings.classes)] == list(overrides.values())
    assert list(sample_datasets.load_model_globals(directory)["FEATURE_STATISTICS"]) == overrides["data.columns"]
    assert len(data) == sample_datasets.ROW_COUNT


def test_init_prints_assumptions_and_next_commands(tmp_path):
    sample_datasets.write_sensor_logs(tmp_path)
    output = run_command("init", "my project", "--from-data", "logs", "--window", 16, cwd=tmp_path).stdout
    for expected in ("'label' as the label", "columns: shake, drift", "classes: fast, slow", "windows: 16 rows"):
        assert expected in output
    assert output.count("fast, slow") == 1
    assert "covey check 'my project'\n" in output and "covey emulate 'my project' --data-dir logs " in output
    assert Project.load(tmp_path / "my project").settings.data.train == "../logs"


def test_classes_are_logged_only_when_inferred(tmp_path, caplog):
    caplog.set_level("INFO", "covey")
    directory = covey.init(tmp_path / "project", sample=sample_datasets.write_labelled_table(tmp_path))
    load_project_data(directory)
    assert "the classes are" not in caplog.text
    Project.load(directory, {"data.classes": None}).with_inferred_layout()
    assert "the classes are fault, ok" in caplog.text


def test_overrides_determine_model_inputs_and_outputs(tmp_path):
    overrides = {"data.columns": ["heat", "pressure"], "data.classes": ["ok", "fault", "off"], "stop.versions": 7}
    directory = covey.init(tmp_path / "a", sample=sample_datasets.write_labelled_table(tmp_path), overrides=overrides)
    assert list(sample_datasets.load_model_globals(directory)["FEATURE_STATISTICS"]) == ["heat", "pressure"]
    assert sample_datasets.load_model_globals(directory)["build"]()(torch.zeros(1, 2)).shape == (1, 3)
    assert Project.load(directory).settings.stop.versions == 7

    def test_standardise_override_omits_scaling_from_model(tmp_path):
        sample = sample_datasets.write_labelled_table(tmp_path)
        directory = covey.init(tmp_path / "project", sample=sample, overrides={"data.standardise": True})
        assert "FEATURE_STATISTICS" not in sample_datasets.load_model_globals(directory)

    def test_empty_classes_override_selects_regression(tmp_path):
        sample = sample_datasets.write_integer_label_table(tmp_path)
        directory = covey.init(tmp_path / "project", sample=sample, overrides={"data.classes": []})
        assert "TARGET_MEAN" in sample_datasets.load_model_globals(directory)

    def test_window_of_one_row_is_a_plain_table(tmp_path):
        directory = covey.init(tmp_path / "project", sample=sample_datasets.write_sensor_logs(tmp_path), window=1)
        assert load_project_data(directory)[1].x.shape[1:] == (2,)


def test_numbered_image_directories_are_devices(tmp_path):
    for name, missing_class in (("pi-1", "one"), ("pi-2", "two")):
        shutil.rmtree(
            sample_datasets.write_image_dataset(tmp_path / "all").rename(tmp_path / "all" / name) / missing_class
        )
    result = run_json_command("init", tmp_path / "project", "--from-data", tmp_path / "all")
    assert load_project_data(tmp_path / "project")[0].classes == ("one", "two", "zero")
    assert f"--data-dir {tmp_path / 'all'} " in result["next"][-1]


def test_init_supports_custom_reader(tmp_path):
    (tmp_path / "reader.py").write_text(
        "import numpy as np\n\ndef read(path):\n    x = np.fromfile(path).reshape(-1, 4)\n    return x, x[:, 0] > 0\n"
    )
    np.random.default_rng(0).standard_normal(400).tofile(tmp_path / "dump.bin")
    covey.init(tmp_path, sample=tmp_path / "dump.bin", overrides={"data.reader": "reader.py"})
    assert sample_datasets.load_model_globals(tmp_path)["build"]()(torch.zeros(1, 4)).shape == (1, 2)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("location", ["outside", "inside", "project directory"])
def test_sample_is_ignored_by_git(tmp_path, location):
    directory = tmp_path / "project"
    table = sample_datasets.write_labelled_table(tmp_path if location == "outside" else directory)
    table = table.rename(table.with_name("#pump [1].csv"))
    covey.init(directory, sample=directory if location == "project directory" else table)
    subprocess.run(["git", "init", "--quiet"], cwd=directory, check=True)
    untracked_files = subprocess.check_output(
        ["git", "ls-files", "--others", "--exclude-standard"], cwd=directory, text=True
    )
    assert untracked_files.split() == [".gitignore", "covey.toml", "model.py"]


def test_existing_files_are_not_overwritten(tmp_path):
    (tmp_path / "model.py").write_text("mine")
    result = run_command("init", tmp_path, "--from-data", sample_datasets.write_labelled_table(tmp_path))
    assert result.returncode == 1 and "already contains model.py" in result.stderr
    assert not result.stdout  # The command fails before it reads the sample.
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.py", "pump.csv"]
    assert (tmp_path / "model.py").read_text() == "mine"


@pytest.mark.parametrize(
    ("write_sample", "options", "message"),
    [
        (lambda directory: directory / "nothing.csv", {}, "does not exist"),
        (sample_datasets.write_labelled_table, {"label": "stat"}, "state"),
        (sample_datasets.write_labelled_table, {"task": "digits"}, "not both"),
        (sample_datasets.write_labelled_table, {"window": 0}, "window"),
        (
            sample_datasets.write_labelled_table,
            {"overrides": {"data.stride": 2}},
            "stride has no effect without window",
        ),
        (sample_datasets.write_labelled_table, {"overrides": {"stop.verions": 2}}, "Did you mean versions?"),
        (lambda directory: sample_datasets.write_labelled_table(directory, ("ok", "ok")), {}, "only one class"),
        (sample_datasets.write_unlabelled_table, {}, "--no-label"),
        (sample_datasets.write_wide_table, {}, "save the data as arrays"),
        (sample_datasets.write_greyscale_arrays, {"window": 4}, "Omit --window"),
        (lambda directory: None, {"label": "state"}, "Pass one with --from-data"),
    ],
)
def test_invalid_input_fails_without_creating_project(tmp_path, write_sample, options, message):
    with pytest.raises(covey.CoveyError, match=message):
        covey.init(tmp_path / "project", sample=write_sample(tmp_path), **options)
    assert not (tmp_path / "project").exists()


def test_no_label_flag_is_not_suggested_for_missing_file(tmp_path):
    with pytest.raises(covey.CoveyError, match="does not exist") as raised:
        covey.init(tmp_path / "project", sample=tmp_path / "rows--labelled.csv")
    assert "--no-label" not in str(raised.value)


def test_init_does_not_import_torch(tmp_path):
    code = "import covey, sys; covey.init(sys.argv[1], sample=sys.argv[2]); print('torch' in sys.modules)"
    command = [sys.executable, "-c", code, tmp_path / "project", sample_datasets.write_labelled_table(tmp_path)]
    assert subprocess.check_output(command, text=True) == "False\n"


def test_every_device_of_small_sample_trains_and_scores(tmp_path):
    iris = load_iris()
    rows = [[*features, iris.target_names[label]] for features, label in zip(iris.data, iris.target, strict=True)]
    sample = sample_datasets.write_table(tmp_path / "iris.csv", ["a", "b", "c", "d", "species"], rows)
    summary = covey.simulate(covey.init(tmp_path / "project", sample=sample), overrides={"stop.versions": 10})
    assert [device.updates > 0 for device in summary.devices] == [True] * 3
    assert summary.held_out.samples == sum(device.stock.held_out for device in summary.devices)
    assert summary.held_out.samples + sum(device.samples for device in summary.devices) == 150
