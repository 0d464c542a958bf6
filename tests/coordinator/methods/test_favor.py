"""The method favor: its device features, its stored count sketches and its selector network file."""

import base64

import numpy as np
import pytest
import safetensors.numpy

import covey
from coordinator.methods.count_sketch import SKETCH_SIZE, compute_count_sketch
from coordinator.methods.selection.favor import SELECTOR_FILE, GreedyPolicy, PolicyRoundSelection
from coordinator.methods.selection.features import FEATURE_DESCRIPTIONS, DeviceFeatureExtractor, compute_principal_axes
from coordinator.methods.selection.network import HIDDEN_UNIT_COUNT, SelectorNetwork
from coordinator.project import Project
from tests.coordinator.methods.fleet_operations import (
    run_until_update_count,
)
from tests.support.method_harness import AggregatorHarness, collect_sent_jobs, create_quadratic_fleet

SELECTED_COSINE = "cosine of its residual and the selected devices' mean residual"


def create_network(feature, sign=1):
    """Return a network whose score is tanh(sign * feature)."""
    weights = np.zeros((HIDDEN_UNIT_COUNT, len(FEATURE_DESCRIPTIONS)), np.float32)
    weights[0, FEATURE_DESCRIPTIONS.index(feature)] = sign
    return SelectorNetwork(weights, np.zeros(HIDDEN_UNIT_COUNT), np.eye(HIDDEN_UNIT_COUNT)[0])


def create_method_section(network, fraction):
    files = {SELECTOR_FILE: base64.b64encode(network.to_bytes()).decode()}
    return {"name": "favor", "fraction": fraction, "files": files}


def list_round_members(fleet):
    rounds = {}
    for (name, _), job in collect_sent_jobs(fleet).items():
        rounds.setdefault(job.version, set()).add(name)
    return [rounds[version] for version in sorted(rounds)]


def run_one_round(deltas, sample_counts=None):
    harness = AggregatorHarness(
        "favor", sample_counts=sample_counts or [1] * len(deltas), initial_weights=np.zeros(len(deltas[0]))
    )
    for index, delta in enumerate(deltas):
        harness.add_update(index, delta)
    harness.apply_server_step()
    return harness


def test_count_sketch_preserves_inner_products():
    x, y = np.random.default_rng(0).random((2, 100_000), np.float32)
    x_sketch = compute_count_sketch(x)
    y_sketch = compute_count_sketch(y)
    expected = np.array([x @ x, x @ y])  # These are about 1/3 and 1/4 of the vector length.
    actual = np.array([x_sketch @ x_sketch, x_sketch @ y_sketch])
    relative_deviation = (2 / SKETCH_SIZE) ** 0.5
    assert actual == pytest.approx(expected, rel=3 * relative_deviation)


def test_principal_axes_are_sorted_by_variance_and_omit_constant_directions():
    rows = np.array([[1.0, 0, 7], [-1, 0, 7], [0, 2, 7], [0, -2, 7]])
    assert np.abs(compute_principal_axes(rows)) == pytest.approx(np.array([[0, 1, 0], [1, 0, 0]]))


def test_features_are_cosines_between_residuals():
    # The mean delta is (5, 5), so the residuals are (1, 0), (-1, 0), (0, 2) and (0, -2).
    harness = run_one_round([(6, 5), (4, 5), (5, 7), (5, 3)])
    extractor = DeviceFeatureExtractor(harness.devices, harness.run)
    rows = extractor.compute_features([1, 2, 3], selected_indices=[0], round_size=2)
    features = dict(zip(FEATURE_DESCRIPTIONS, rows.T, strict=True))
    assert features[SELECTED_COSINE] == pytest.approx([-1, 0, 0], abs=1e-6)
    assert features["norm of its residual"] == pytest.approx([-1, 1, 1])  # 1, 1, 2 and 2, standardised
    assert features["cosine of its residual and the model's recent steps"] == pytest.approx(
        np.array([-1, 1, -1]) / 2**0.5
    )
    assert features["fraction of the round already selected"] == pytest.approx([0.5] * 3)


def test_identical_devices_have_zero_features():
    harness = run_one_round([(0.1, 0.7)] * 3)
    extractor = DeviceFeatureExtractor(harness.devices, harness.run)
    assert not extractor.compute_features([0, 1, 2], selected_indices=[], round_size=1).any()


def test_negative_similarity_weight_selects_opposite_devices():
    harness = run_one_round([(1, 0), (-1, 0), (0, 1), (0, -1)])
    select = PolicyRoundSelection(0.5, GreedyPolicy(create_network(SELECTED_COSINE, -1)))
    selections = {frozenset(device.name for device in select(harness.run)) for _ in range(30)}
    assert selections == {frozenset("01"), frozenset("23")}


def test_every_device_trains_once_before_selection_applies():
    fleet = create_quadratic_fleet("favor", [(0.3, 1)] * 20).run(duration_s=4.5)
    fleet.add_device("new", fleet.agents["0"][2])
    rounds = list_round_members(fleet.run(duration_s=3))
    join_round = next(index for index, names in enumerate(rounds) if "new" in names)
    assert [len(names) for names in rounds[: join_round + 2]] == [20, *[2] * (join_round - 1), 3, 2]


def test_state_size_is_independent_of_model_size():
    harness = run_one_round([np.ones(50_000)] * 2)
    assert [vector.load_vector().size for vector in harness.run.tables.values()] == [2 * SKETCH_SIZE + 2] * 2
    assert [array.size for array in harness.run.builtin_arrays.values()] == [SKETCH_SIZE]


def test_sketch_of_excluded_device_is_deleted():
    harness = run_one_round([np.ones(2)] * 2)
    harness.devices[1].is_excluded = True
    harness.run.fleet.file(harness.devices[1])
    harness.add_update(0, np.ones(2))
    harness.apply_server_step()
    assert len(harness.run.tables) == 1


def test_selection_is_unchanged_by_restart(tmp_path):
    def list_selections(restart_update_counts):
        # The device with the highest loss is the one furthest from the model, so the selection is deterministic.
        devices = [(optimum, 1) for optimum in (-1, -0.4, 0.1, 0.5, 1.3)]
        run_directory = tmp_path / str(len(restart_update_counts))
        run_directory.mkdir()
        fleet = create_quadratic_fleet(
            create_method_section(create_network("loss"), 0.4), devices, learning_rate=0.1, run_directory=run_directory
        )
        for update_count in range(1, 16):
            run_until_update_count(fleet, update_count)
            if update_count in restart_update_counts:
                fleet.restart_coordinator()
        fleet.store.__exit__()
        return list_round_members(fleet)[:6]

    uninterrupted_selections = list_selections(())
    assert uninterrupted_selections[:2] == [set("01234"), set("04")]
    assert list_selections((2, 6, 10)) == uninterrupted_selections


def test_round_completes_after_preferred_device_disconnects():
    method = create_method_section(create_network("loss"), 0.3)
    fleet = create_quadratic_fleet(method, [(0, 1), (0.1, 1), (5, 1)]).run(duration_s=2.5)
    assert list_round_members(fleet)[-1] == {"2"}
    fleet.disconnect_device("2")
    initial_version = fleet.core.state.version
    assert fleet.run(duration_s=3.5).core.state.version == initial_version + 3


def load_notices(project_directory):
    recipe = Project.load(project_directory, {"method.name": "favor"}).settings.build_recipe()
    return " ".join(recipe.notices)


def test_notice_reports_random_selection_without_network(digits):
    notices = load_notices(digits)
    assert "at random" in notices
    assert "covey train-selector" in notices


def test_notice_reports_loaded_network(digits):
    (digits / SELECTOR_FILE).write_bytes(create_network("loss").to_bytes())
    assert "picked by the network" in load_notices(digits)


def test_network_file_round_trips():
    network = SelectorNetwork.from_bytes(create_network("loss", -1).to_bytes(), "a file")
    assert network.compute_scores(np.full((1, len(FEATURE_DESCRIPTIONS)), 0.5)) == pytest.approx([-np.tanh(0.5)])


def serialize_network(**arrays):
    """Return a network file in which `arrays` replace the arrays of the same names."""
    return safetensors.numpy.save(safetensors.numpy.load(create_network("loss").to_bytes()) | arrays)


INVALID_FILES = {
    "empty": (b"", "is corrupt"),
    "text": (b"hello, this is no selector", "is corrupt"),
    "truncated": (serialize_network()[:-4], "is corrupt"),
    "a model": (safetensors.numpy.save({"layers.1.weight": np.ones((2, 2), np.float32)}), "not a selector"),
    "another size": (serialize_network(hidden_biases=np.ones(3, np.float32)), "not a selector"),
    "newer": (serialize_network(selector_format=np.array([2], np.uint32)), "of format 2"),
    "not finite": (serialize_network(output_weights=np.full(HIDDEN_UNIT_COUNT, np.nan, np.float32)), "not finite"),
}


@pytest.mark.parametrize("kind", INVALID_FILES)
def test_invalid_file_is_rejected_only_by_favor(kind, digits):
    content, reason = INVALID_FILES[kind]
    (digits / SELECTOR_FILE).write_bytes(content)
    with pytest.raises(covey.CoveyError, match=f"{SELECTOR_FILE} .*{reason}.*covey train-selector"):
        covey.simulate(digits, overrides={"method.name": "favor"})
    assert Project.load(digits).settings.method.name == "default"
