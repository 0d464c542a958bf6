"""The held-out score and the status of a device whose data has rows that produce no samples."""

import numpy as np
import pytest

from coordinator.state.fleet import Device
from coordinator.state.summary import describe_device_error
from coordinator.state.unusable_labels import add_unusable_samples, score_devices_without_classes
from edge_agent.config.options import AgentOptions
from edge_agent.data.dataset_watcher import DatasetWatcher
from fleet_protocol.messages import DatasetStats, HeldOutScore, PersonalScore
from model_runtime.data import Samples
from model_runtime.data_config import DataConfig
from model_runtime.layout import Layout
from tests.support.data_files import TABLE_LAYOUT, make_csv_log, make_csv_rows, write_backdated_file
from tests.support.evaluation_fleet import CLASSIFIER_SPEC, EvaluationFleet

PERFECT_SCORE = HeldOutScore(version=1, samples=20, loss=0.1, accuracy=1.0)


def make_device(skipped):
    """Return a device that holds out a fifth of its 100 samples."""
    return Device(name="pi", sample_count=80, dataset_stats=DatasetStats(held_out=20, skipped=skipped))


@pytest.mark.parametrize(
    ("skipped", "layout"),
    [
        ({"unknown labels": 100}, Layout()),
        ({"unknown labels": 800}, TABLE_LAYOUT.copy_with(window=16, stride=8)),
        ({"events of a class with no window": 100}, TABLE_LAYOUT.copy_with(window=16)),
    ],
    ids=["rows", "windows", "events"],
)
def test_held_out_share_of_lost_samples_counts_as_errors(skipped, layout):
    score = add_unusable_samples(PERFECT_SCORE, make_device(skipped), layout)
    assert (score.samples, score.accuracy) == (40, 0.5)


def test_personal_score_counts_the_same_errors():
    score = PERFECT_SCORE.model_copy(update={"personal": PersonalScore(accuracy=0.9, is_served=False)})
    assert add_unusable_samples(score, make_device({"unknown labels": 100}), Layout()).personal.accuracy == 0.45


def test_ignored_labels_are_not_errors():
    assert add_unusable_samples(PERFECT_SCORE, make_device({"ignored labels": 100}), Layout()) == PERFECT_SCORE


@pytest.mark.parametrize(
    ("kind", "remedy"), [("unknown labels", "[data] classes"), ("events of a class with no window", "[data] window")]
)
def test_status_gives_the_count_and_the_remedy(kind, remedy):
    description = describe_device_error(make_device({kind: 37}))
    assert description.startswith("37 ")
    assert remedy in description


def load_dataset(path, layout, input_shape):
    data_spec = CLASSIFIER_SPEC.data.model_copy(
        update={"input_shape": input_shape, "target_shape": (), "class_count": 3}
    )
    return DatasetWatcher(
        path, AgentOptions(min_samples=1), DataConfig(layout=layout, data_spec=data_spec).to_bytes()
    ).reload_if_due()


def test_device_reports_the_count_of_unknown_labels_and_logs_their_names(tmp_path):
    dataset = load_dataset(
        write_backdated_file(tmp_path / "log.csv", make_csv_log(0, 9) + make_csv_rows(9, 14, "swim")),
        TABLE_LAYOUT,
        (2,),
    )
    assert dataset.status.dataset_stats.skipped == {"unknown labels": 5}
    assert "swim" in dataset.warnings[0]
    assert "swim" not in repr(dataset.status)


def test_device_with_only_unknown_labels_reports_their_count(tmp_path):
    dataset = load_dataset(write_backdated_file(tmp_path / "log.csv", make_csv_log(0, 9, "swim")), TABLE_LAYOUT, (2,))
    assert dataset.status.dataset_stats.skipped == {"unknown labels": 9}


def test_device_reports_the_events_of_a_class_with_no_window(tmp_path):
    path = write_backdated_file(
        tmp_path / "log.csv", make_csv_log(0, 9) + 2 * (make_csv_rows(0, 3, "run") + make_csv_rows(0, 9))
    )
    dataset = load_dataset(path, TABLE_LAYOUT.copy_with(window=4), (2, 4))
    assert dataset.status.dataset_stats.skipped["events of a class with no window"] == 2
    assert "run (longest event: 3 rows)" in dataset.warnings[0]


def make_samples(unknown_count):
    return Samples(np.arange(100.0)[:, None], np.zeros((100, 1)), skipped={"unknown labels": unknown_count})


def test_aggregated_accuracy_includes_device_with_unknown_labels():
    fleet = EvaluationFleet({}).add_device("complete", make_samples(0)).add_device("partial", make_samples(200))
    assert fleet.run(60).core.state.held_out_metrics.accuracy == pytest.approx(0.5, abs=0.03)


def test_device_with_only_unknown_labels_scores_zero():
    device = Device(name="pi", sample_count=0, dataset_stats=DatasetStats(skipped={"unknown labels": 100}))
    scores = score_devices_without_classes([PERFECT_SCORE], [make_device({}), device], Layout(), held_out_fraction=0.2)
    assert scores == [HeldOutScore(version=1, samples=20, loss=0.1, accuracy=0.0)]
