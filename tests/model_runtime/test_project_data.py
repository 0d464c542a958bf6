"""Tests how a project's `[data]` settings apply to the data of its fleet."""

import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

import covey
from coordinator.project import Project
from covey.containers.staging import _copy_samples
from covey.fleet.cast import build_fleet
from fleet_protocol.errors import CoveyError
from model_runtime.layout import Layout
from model_runtime.readers import read_samples
from tests.support.data_files import TABLE_LAYOUT, make_csv_log, make_csv_rows, snapshot_samples, write_backdated_file

MODEL_SOURCE = "from torch import nn\n\ndef build():\n    return nn.Sequential(nn.Flatten(), nn.Linear(8, 3))\n"


def create_project(directory, data, **overrides):
    write_backdated_file(directory / "covey.toml", f"[data]\n{data}\n")
    return Project.load(directory, {name.replace("_", ".", 1): value for name, value in overrides.items()})


@pytest.fixture
def device_data_directory(tmp_path):
    write_backdated_file(tmp_path / "test.csv", make_csv_log(0, 40) + make_csv_rows(40, 80, "run"))
    write_backdated_file(tmp_path / "boards" / "pi-10.csv", make_csv_log(0, 40, "climb"))
    write_backdated_file(tmp_path / "boards" / "pi-2" / "log.csv", "activity;B C;A\n" + "WALK;2,5;1\n" * 40)
    return tmp_path / "boards"


def test_label_and_test_table_determine_the_layout(tmp_path, device_data_directory):
    project = create_project(tmp_path, 'label = "activity"\ntest = "test.csv"')
    assert project.with_inferred_layout().settings.data.get_layout() == TABLE_LAYOUT.copy_with(classes=("run", "walk"))
    fleet = build_fleet(project, device_data_directory)
    assert fleet.settings.data.classes == ("climb", "run", "walk")
    assert [(device.name, device.data.load_samples().y[0]) for device in fleet.devices] == [("pi-2", 2), ("pi-10", 0)]
    assert fleet.devices[0].data.load_samples().x[0].tolist() == [1, 2.5]


def test_public_set_uses_the_fleet_class_indices(tmp_path, device_data_directory):
    write_backdated_file(tmp_path / "public.csv", make_csv_log(0, 3))
    project = create_project(tmp_path, 'label = "activity"\npublic = "public.csv"', method_name="sageflow")
    assert build_fleet(project, device_data_directory).settings.public_set.y.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('label = "activity"', r"Set \[data\] columns"),
        ('label = "activity"\ntest = "absent.csv"', "does not exist"),
        ("image_size = [8, 8]", r"Set \[data\] classes"),
        ("stride = 4", "stride has no effect without window"),
        ('columns = ["a", "A "]', "occurs twice"),
        ('columns = ["a"]\nlabel = "a"', "occurs twice"),
        ('label = "y"\nclasses = [1, "1.0"]', "occurs twice"),
        ('columns = ["a"]\nclasses = ["b"]', "classes requires label"),
        ("window = 4\nimage_size = [8, 8]", "different data formats"),
        ('label = "y"\nown_target = true', "conflicts with label"),
        ('reader = "../reader.py"', "expected the name of a Python file"),
        ("window = true", "not a switch"),
    ],
)
def test_incomplete_or_inconsistent_layout_is_rejected(tmp_path, data, message):
    with pytest.raises(CoveyError, match=message):
        create_project(tmp_path, data).with_inferred_layout()


@pytest.mark.parametrize("data", ['label = "activity"', 'label = "activity"\nwindow = 4', "window = 4"])
def test_partitioned_files_match_in_memory_partition(tmp_path, device_data_directory, data):
    project = create_project(tmp_path, f'train = "test.csv"\n{data}\n[fleet]\ndevices = 2')
    covey.partition(tmp_path, tmp_path / "shards")
    partitioned = build_fleet(project)
    stored = build_fleet(project, tmp_path / "shards")
    for partitioned_device, stored_device in zip(partitioned.devices, stored.devices, strict=True):
        assert snapshot_samples(partitioned_device.data.load_samples()) == snapshot_samples(
            stored_device.data.load_samples()
        )
        for samples in (partitioned_device.data.load_samples(), stored_device.data.load_samples()):
            assert (samples.y is samples.x) == ("label" not in data)


def test_natural_split_names_devices_by_column(tmp_path):
    write_backdated_file(tmp_path / "train.csv", "who,a,y\n7,1,0\n8,,1\n8,3,1\n7.0,4,0\n")
    fleet = build_fleet(
        create_project(tmp_path, 'train = "train.csv"\nlabel = "y"', split_kind="natural", split_column="who")
    )
    assert {device.name: device.data.load_samples().x.tolist() for device in fleet.devices} == {
        "7": [[1], [4]],
        "8": [[3]],
    }


def test_in_memory_fleet_survives_file_deletion(tmp_path):
    directory = tmp_path / "boards"
    directory.mkdir()
    np.save(directory / "pi.x.npy", np.arange(40.0)[:, None])
    np.save(directory / "pi.y.npy", np.arange(40) % 2)
    project = create_project(tmp_path, 'train = "boards"', fleet_devices=1)
    fleets = pickle.dumps([build_fleet(project).load_into_memory(), build_fleet(project, directory).load_into_memory()])
    shutil.rmtree(directory)
    partitioned, stored = (fleet.devices[0] for fleet in pickle.loads(fleets))
    assert partitioned.data.load_samples().x.sum() == stored.data.load_samples().x.sum() == 780
    assert stored.name == "pi"


def test_container_copy_has_same_samples_as_original(tmp_path):
    (tmp_path / "pets" / "dog").mkdir(parents=True)
    Image.new("L", (2, 2), 9).save(tmp_path / "pets" / "dog" / "a.png")
    np.save(tmp_path / "a.x.npy", [[1.0]])
    np.save(tmp_path / "a.y.npy", [1])
    write_backdated_file(tmp_path / "log.txt", "a,y\n1,2\n3,4")
    layouts = Layout(image_size=(2, 2), classes=("cat", "dog")), Layout(), Layout(columns=("a",), label="y")
    for name, layout in zip(("pets", "a.x.npy", "log.txt"), layouts, strict=True):
        copy_path = tmp_path / "copies" / name
        _copy_samples(tmp_path / name, copy_path, layout)
        assert snapshot_samples(read_samples(copy_path, layout)) == snapshot_samples(
            read_samples(tmp_path / name, layout)
        )


@pytest.mark.full
def test_skew_compare_and_write_fleet_accept_windowed_logs(tmp_path, device_data_directory):
    create_project(tmp_path, 'label = "activity"\ntest = "test.csv"\nwindow = 4\n[stop]\nversions = 2')
    write_backdated_file(tmp_path / "model.py", MODEL_SOURCE)
    # 40 rows make 19 windows of 4, at a stride of 2.
    assert [device.class_counts for device in covey.skew(tmp_path, device_data_directory, output=None).devices] == [
        [0, 0, 19],
        [19, 0, 0],
    ]
    assert (
        len(covey.compare(tmp_path, ["default", "fedavg"], seeds=1, data_dir=device_data_directory, jobs=1).trials) == 2
    )
    staged = covey.write_fleet(tmp_path, device_data_directory, engine="compose").folder
    assert (staged / "agent-1-pi-2" / "data" / "log.csv").exists()
    assert (staged / "coordinator" / "test" / "test.csv").exists()
