"""The specialists method: each rule checked against values derived by hand, then whole fleets on the digits task."""

from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import covey
from coordinator.methods.recipe import ClientUpdate
from coordinator.methods.registry import PRESETS
from coordinator.methods.scaffold import CONTROL_VARIATES
from coordinator.methods.specialists import clustering, group_assignment, group_models
from coordinator.methods.specialists.gated_distillation import (
    GatedDistillation,
    compute_best_f1_weights,
    compute_gated_targets,
    compute_sampling_probabilities,
)
from coordinator.methods.specialists.mixing_matrix import (
    GroupMixingMatrix,
    compute_initial_logits,
    compute_mixing_weights,
)
from coordinator.methods.specialists.similarity import ClassDistributionMetric, UpdateCosineMetric
from edge_agent.training.procedures import ProcedureContext, load_procedure
from fleet_protocol.plans import GRADIENT_CORRECTION_KEY, START_WEIGHTS_KEY, TrainingPlan
from model_runtime.spec import TensorSpec
from model_runtime.steering import softmax
from tests.coordinator.methods.digits_fleet import DigitsFleet, shift_labels, snapshot_method_state
from tests.coordinator.methods.fleet_operations import (
    add_limited_device,
    roll_back_to_initial_weights,
    stop_saving_checkpoints,
)
from tests.support.method_harness import AggregatorHarness, collect_sent_jobs, create_quadratic_fleet, make_vector
from tests.support.quadratic_model import make_quadratic_spec

CLASS_COUNTS = np.array([[90, 10, 0], [80, 20, 0], [0, 10, 90], [0, 30, 70]])
DIVERGENCES = ClassDistributionMetric().compute_distances(CLASS_COUNTS, CLASS_COUNTS, make_quadratic_spec())
LABEL_SHIFTS = (0, 0, 0, 3, 3, 3, 6, 6, 6)
EXPECTED_GROUPS = ["012", "345", "678"]


def create_shifted_fleet(task, label_shifts=LABEL_SHIFTS, run_directory=None, sections=None, **options):
    """Return a fleet with one device for each of `label_shifts`, which is added to that device's labels."""
    shards = [task.get_shard(index, len(label_shifts), shift) for index, shift in enumerate(label_shifts)]
    return DigitsFleet(task, {"name": "specialists"} | options, shards, run_directory, **sections or {})


def list_groups(fleet):
    """Return each group as the concatenated names of its members."""
    members = defaultdict(str)
    for name, device in sorted(fleet.core.fleet.devices.items()):
        members[device.builtin_notes.get("group")] += name
    return sorted(names for group_id, names in members.items() if group_id)


def get_personal_weights(fleet, name):
    return fleet.settings.build_recipe().personalise(None, fleet.core.fleet.devices[name], fleet.method_run).start


def compute_line_distances(*positions):
    return np.abs(np.subtract.outer(positions, positions))


def test_class_distribution_distance_is_jensen_shannon_divergence():
    assert DIVERGENCES[[0, 2, 0], [1, 3, 2]] == pytest.approx([0.009125, 0.030089, 0.565565], abs=1e-6)


@pytest.mark.parametrize(
    ("cut_height", "expected"),
    [(0.02, [[0, 1], [2], [3]]), (0.1, [[0, 1], [2, 3]]), (0.52509, [[0, 1], [2, 3]]), (0.5251, [[0, 1, 2, 3]])],
)
def test_average_linkage_merges_clusters_below_cut_height(cut_height, expected):
    assert clustering.cluster_by_average_linkage(DIVERGENCES, cut_height) == expected


def test_pairs_are_too_small_to_be_groups():
    assert clustering.find_nested_groups(DIVERGENCES, (0.1, 0.3)) == []


def test_finest_large_enough_clusters_become_groups():
    distances = compute_line_distances(0, 0.01, 0.02, 0.2, 0.21, 0.22, 1, 1.01, 1.2, 1.21, 5)
    assert clustering.find_nested_groups(distances, (0.1, 0.3)) == [[0, 1, 2], [3, 4, 5], [6, 7, 8, 9]]
    assert clustering.find_nested_groups(distances, (0.3,)) == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9]]


def test_cluster_of_all_devices_is_not_group():
    assert clustering.find_nested_groups(compute_line_distances(0, 0.01, 0.02), (0.3,)) == []


def test_poorly_separated_clusters_are_not_groups():
    nearly_uniform = np.where(np.kron(np.eye(2), np.ones((3, 3))), 0.09, 0.11) * (1 - np.eye(6))
    assert clustering.find_nested_groups(nearly_uniform, (0.1, 0.3)) == []


def test_joining_group_needs_smaller_distance_than_staying():
    group_ids = np.array([1, 1, 2, 2])
    assert clustering.find_nearest_group(np.array([0.9, 0.9, 0.1, 0.3]), group_ids, None, cut_height=0.3) == 2
    assert clustering.find_nearest_group(np.array([0.9, 0.9, 0.5, 0.5]), group_ids, None, cut_height=0.3) is None
    assert clustering.find_nearest_group(np.array([0.9, 0.9, 0.5, 0.5]), group_ids, 2, cut_height=0.3) == 2
    assert clustering.find_nearest_group(np.array([0.9, 0.9, 0.5, 0.5]), group_ids, 1, cut_height=0.3) is None


def test_group_keeps_its_id_unless_merged():
    previous_ids = dict.fromkeys("abc", 1) | dict.fromkeys("def", 2) | dict.fromkeys("ghi", 3)
    expected_ids = dict.fromkeys("abcdef", 4) | dict.fromkeys("ghix", 3)
    assert clustering.assign_group_ids(["abcdef", "ghix"], previous_ids, (1, 2, 3)) == expected_ids


def test_new_group_starts_at_mean_of_member_models():
    run = AggregatorHarness("specialists", sample_counts=(1, 3, 4)).run
    group_models.create_group(1, make_vector(10), run)
    group_assignment.apply_assignments({"0": 1, "1": 1}, dict.fromkeys("012", 2), make_vector(2), run)
    assert group_models.list_group_ids(run) == [2]
    assert run.builtin_arrays == {"group/2/newest": [6], "group/2/served": [6]}  # (4 * 10 + 4 * 2) / 8


def test_mixing_weights_start_from_similarity():
    mixing_weights = compute_mixing_weights(
        compute_initial_logits(CLASS_COUNTS.sum(axis=1), DIVERGENCES, 0.1), np.zeros(4)
    )
    assert mixing_weights[0] == pytest.approx([0.520398, 0.475011, 0.001820, 0.002771], abs=1e-6)


def test_mixing_weights_discount_other_groups_by_age():
    assert compute_mixing_weights(np.zeros((2, 2)), np.array([0, 3])) == pytest.approx(
        np.array([[2 / 3, 1 / 3], [0.5, 0.5]])
    )


def test_each_layer_mixes_towards_model_along_its_delta():
    run = AggregatorHarness("specialists", initial_weights=[0, 0]).run
    matrix = GroupMixingMatrix(temperature=1, learning_rate=0.1)
    layers = (TensorSpec(name="a.w", shape=(1,)), TensorSpec(name="b.w", shape=(1,)))
    run.spec = run.spec.model_copy(update={"trainable": layers})
    for group_id in (1, 2):
        group_models.create_group(group_id, make_vector([0.5, 0.5]), run)
    matrix.initialize_state(np.ones(2), np.zeros((2, 2)), run)
    models = {1: make_vector([0, 0]), 2: make_vector([1, 1])}
    run.builtin_arrays |= {f"group/{group_id}/unmixed": model for group_id, model in models.items()}
    # The logits move by 0.1 * 0.5 * (0.5 * 0.2) / (0.2 * 0.5) in opposite directions.
    # The mixing weights are therefore sigmoid(0.1) and sigmoid(-0.1).
    assert matrix.mix_group_models({1: make_vector([0.2, -0.2])}, models, run)[1] == pytest.approx(
        [0.524979, 0.475021], abs=1e-6
    )


def test_group_is_teacher_only_for_its_classes():
    class_fractions = np.array([[1, 1, 0], [0, 0, 1]])
    group_probabilities = np.array([[[0.9, 0.1, 0]], [[0, 0, 1]]])
    targets = compute_gated_targets(class_fractions, np.array([[0.6, 0.2, 0.2]]), group_probabilities)
    assert targets[0] == pytest.approx([0.72, 0.08, 0.2])


def test_hard_samples_are_sampled_more_often():
    targets = np.array([[0.5, 0.5], [0.6, 0.4], [1, 0], [0.4, 0.6]])
    assert compute_sampling_probabilities(targets, np.log(np.full((4, 2), 0.5))) == pytest.approx(
        np.array([1, 1, 5, 1]) / 8
    )


def test_best_f1_score_selects_teacher():
    always_zero = np.eye(2)[[0] * 6]
    mostly_right = np.eye(2)[[0, 0, 1, 1, 1, 1]]
    teacher_weights = compute_best_f1_weights(np.array([always_zero, mostly_right]), np.repeat([0, 1], 3))
    assert teacher_weights.tolist() == [[0, 0], [1, 1]]


def test_distilled_model_is_published_only_if_no_worse(task):
    fleet = create_shifted_fleet(task).run_until_version(25)
    run = fleet.method_run
    distil = GatedDistillation(has_class_counts=False)
    correct_weights = get_personal_weights(fleet, "0")
    mislabelling_weights = get_personal_weights(fleet, "3")
    assert task.compute_accuracy(distil(run.weights, run)) > task.compute_accuracy(run.weights) + 0.1
    del run.builtin_notes["distilled_at"]
    for group_id in group_models.list_group_ids(run):
        run.builtin_arrays[f"group/{group_id}/served"] = mislabelling_weights
    assert distil(correct_weights, run) is correct_weights


def test_update_corrects_control_variates_only_in_its_group():
    harness = AggregatorHarness("specialists", sample_counts=(1, 1, 1), variates=True, variate_spread=0.5)
    for index, gradient in enumerate((1, 2, 5)):
        harness.add_update(index, -gradient)
    harness.aggregator._recipe = replace(harness.recipe, ready=lambda run: True)
    harness.apply_server_step()
    group_assignment.apply_assignments({}, {"0": 1, "1": 1}, make_vector(0), harness.run)
    harness.add_update(0, -3)
    harness.apply_server_step()
    assert [CONTROL_VARIATES.get_vector(name, harness.run)[0] for name in "012"] == [3, 3, 5]
    assert CONTROL_VARIATES.compute_mean(harness.run) == pytest.approx([11 / 3])


def test_anchor_mixes_global_predictions_into_target(task):
    trainer = task.trainer
    initial_weights = task.model.initial_weights
    published_weights = 3 * task.model.initial_weights
    samples = task.train_samples.select_rows(slice(8))
    x, y = samples.get_batch(slice(None), trainer.spec.data)
    target = 0.75 * np.eye(10)[y] + 0.25 * softmax(trainer.compute_logits(x, published_weights))
    plan = TrainingPlan(procedure="anchored", steps=1, batch_size=8, learning_rate=1, options={"anchor": 0.25})
    trainer.weights[:] = initial_weights
    list(load_procedure(plan).run_steps(trainer, samples, plan, ProcedureContext(initial_weights, published_weights)))
    bias_gradient = (softmax(trainer.compute_logits(x, initial_weights)) - target).mean(axis=0)
    assert (initial_weights - trainer.weights)[-10:] == pytest.approx(bias_gradient, abs=1e-6)


@pytest.fixture(
    scope="module", params=[{}, {"matrix": True}, {"variates": True, "distil": True, "anchor": 0.1}], ids=str
)
def trained_fleet(task, request):
    return create_shifted_fleet(task, **request.param).run_until_version(30)


def test_devices_with_same_labelling_form_group(trained_fleet):
    assert list_groups(trained_fleet) == EXPECTED_GROUPS


def test_group_models_learn_labellings_that_global_model_cannot(task, trained_fleet):
    for name in "036":
        assert task.compute_accuracy(get_personal_weights(trained_fleet, name), LABEL_SHIFTS[int(name)]) > 0.9
    assert np.mean([task.compute_accuracy(trained_fleet.weights, shift) for shift in LABEL_SHIFTS]) <= 1 / 3


def test_messages_do_not_name_groups(trained_fleet):
    assert not [message for _, message in trained_fleet.sent_messages if "group" in message.model_dump_json()]


@pytest.mark.parametrize(("shift", "expected"), [(5, ["01234", "56789"]), (0, [])])
def test_grouping_depends_on_label_meaning_not_label_distribution(task, shift, expected):
    shards = [task.get_class_shard(np.arange(2 * index, 2 * index + 6) % 10, index // 5, 2) for index in range(10)]
    shards[5:] = [shift_labels(shard, shift) for shard in shards[5:]]
    assert list_groups(DigitsFleet(task, {"name": "specialists"}, shards).run_until_version(20)) == expected


def test_regression_groups_reach_their_own_optima():
    fleet = create_quadratic_fleet("specialists", [(optimum, 1) for optimum in (-1, -1, -1, 2, 2, 2)])
    fleet.run(duration_s=100)
    devices = fleet.core.fleet.devices
    run = fleet.method_run
    models = [group_models.get_served_group_weights(devices[name].builtin_notes["group"], run)[0] for name in "012345"]
    assert models == pytest.approx([-1, -1, -1, 2, 2, 2], abs=0.02)


def test_embedding_removes_gradient_correction():
    harness = AggregatorHarness("specialists", initial_weights=[0, 0])
    metric = UpdateCosineMetric()
    # The delta is ten steps of 0.1 against the gradient (3, 4), whose first component the correction cancels.
    attached = {GRADIENT_CORRECTION_KEY: make_vector([-3, 0])}
    update = ClientUpdate("0", 0, 0, 10, 10, 1, 0, make_vector([0, -4]), learning_rate=0.1, attached=attached)
    assert np.abs(metric.compute_embedding(update, None, harness.run)[:2]) == pytest.approx([0.6, 0.8])


def test_device_can_fine_tune_group_model():
    harness = AggregatorHarness("specialists", (1, 1), adapt_steps=7)
    plan = TrainingPlan(steps=1, batch_size=1, learning_rate=1)
    group_assignment.apply_assignments({}, {"0": 1}, make_vector(5), harness.run)
    member, ungrouped = (harness.recipe.personalise(plan, device, harness.run) for device in harness.devices)
    assert (member.start, member.plan.steps, ungrouped.start, ungrouped.plan.steps) == ([5], 7, None, 7)


def test_equals_default_method_without_groups(task):
    fleet = create_shifted_fleet(task, [0] * 9).run_until_version(40)
    default_fleet = create_shifted_fleet(task, [0] * 9, name="default").run_until_version(40)
    assert not list_groups(fleet)
    assert fleet.weights.tolist() == default_fleet.weights.tolist()


@pytest.fixture(scope="module")
def class_count_fleet(task):
    """A trained fleet that is grouped by class counts, with three devices for each of three sets of classes."""
    class_sets = ([0, 1, 2], [3, 4, 5], [6, 7, 8, 9])
    shards = [task.get_class_shard(classes, index, 3) for classes in class_sets for index in range(3)]
    method = {"name": "specialists", "similarity": "class-counts", "distil": True}
    return DigitsFleet(task, method, shards).run_until_version(15)


def test_class_counts_group_devices_with_same_classes(class_count_fleet):
    assert list_groups(class_count_fleet) == EXPECTED_GROUPS


def test_distillation_runs_with_class_counts(class_count_fleet):
    assert "distilled_at" in class_count_fleet.method_run.builtin_notes


def test_notice_names_class_count_disclosure(class_count_fleet):
    assert any("--share class-counts" in message for message in class_count_fleet.log_messages)


@pytest.fixture(scope="module")
def late_join_run(task):
    """A run that devices "8" and "9" join at version 15. Device "9" can train only the last layer."""
    fleet = create_shifted_fleet(task, LABEL_SHIFTS[:8]).run_until_version(15)
    initial_groups = list_groups(fleet)
    fleet.add_device("8", task.get_shard(0, 7, 6))
    add_limited_device(fleet, "9", task.get_shard(1, 7, 3), max_weights=650)
    return SimpleNamespace(initial_groups=initial_groups, fleet=fleet.run_until_version(45))


def test_pair_forms_group_only_after_third_device_joins(late_join_run):
    assert late_join_run.initial_groups == EXPECTED_GROUPS[:2]
    assert list_groups(late_join_run.fleet) == ["012", "3459", "678"]


def test_last_layer_device_gets_model_of_its_labelling(task, late_join_run):
    assert collect_sent_jobs(late_join_run.fleet)["9", 1].plan.first_tensor == 2
    assert task.compute_accuracy(get_personal_weights(late_join_run.fleet, "9"), 3) > 0.9


def test_devices_outside_clustering_sample_are_assigned(task, monkeypatch):
    monkeypatch.setattr(group_assignment, "_MAX_CLUSTERED_DEVICE_COUNT", 8)
    assert list_groups(create_shifted_fleet(task, [0] * 5 + [5] * 5).run_until_version(12)) == ["01234", "56789"]


def test_device_moves_group_when_its_labels_change(task):
    fleet = create_shifted_fleet(task, [0] * 4 + [5] * 3).run_until_version(12)
    fleet.add_device("3", task.get_shard(3, 7, 5))
    assert list_groups(fleet.run_until_version(60)) == ["012", "3456"]


def test_group_survives_while_all_members_are_offline(task):
    fleet = create_shifted_fleet(task, sections={"membership": {"departs_after_seconds": 1e4}}).run_until_version(25)
    for name in "012":
        fleet.disconnect_device(name)
    group_weights = get_personal_weights(fleet.run_until_version(27), "0")
    assert list_groups(fleet.run_until_version(80)) == EXPECTED_GROUPS
    assert get_personal_weights(fleet, "0") is group_weights
    for name in "012":
        fleet.reconnect_device(name)
    assert list_groups(fleet.run_until_version(100)) == EXPECTED_GROUPS
    assert task.compute_accuracy(get_personal_weights(fleet, "0")) > 0.9


def test_group_dissolves_below_minimum_size(task):
    fleet = create_shifted_fleet(task).run_until_version(10)
    assert list_groups(fleet) == EXPECTED_GROUPS
    fleet.disconnect_device("8")
    fleet.core._membership.revoke_device(fleet.core.fleet.devices["8"])
    assert list_groups(fleet.run_until_version(20)) == EXPECTED_GROUPS[:2]
    assert len({name.split("/")[1] for name in fleet.method_run.builtin_arrays if name.startswith("group/")}) == 2


def test_slow_member_trains_both_global_and_group_model(task):
    fleet = create_shifted_fleet(task, sections={"training": {"steps": 10}}, global_every=2)
    fleet.add_device("0", task.get_shard(0, 9), job_duration_s=2)
    jobs = [job for (name, _), job in collect_sent_jobs(fleet.run_until_version(60)).items() if name == "0"]
    assert {START_WEIGHTS_KEY in (job.plan.attached or ()) for job in jobs[-4:]} == {True, False}


def test_groups_survive_restart(task, tmp_path):
    fleet = create_shifted_fleet(task, run_directory=tmp_path, variates=True, matrix=True).run_until_version(9)
    while len(fleet.method_run.buffer) < 4:
        fleet.process_next_event()
    arrays, notes = snapshot_method_state(fleet)
    assert {"matrix", "group/1/velocity"} <= set(arrays)
    fleet.restart_coordinator()
    assert snapshot_method_state(fleet) == (arrays, notes)
    stop_saving_checkpoints(fleet)
    assert list_groups(fleet.run_until_version(15)) == EXPECTED_GROUPS
    assert not fleet.core.state.rejected_update_count


def test_groups_are_rebuilt_after_rollback(task):
    fleet = create_shifted_fleet(task, variates=True, matrix=True).run_until_version(15)
    assert list_groups(fleet) == EXPECTED_GROUPS
    roll_back_to_initial_weights(fleet)
    assert not list_groups(fleet.run_until_version(18))
    assert list_groups(fleet.run_until_version(30)) == EXPECTED_GROUPS


def test_devices_serve_group_model(digits, one_export):
    split = {"split.kind": "iid", "split.concept_shift": "labels", "split.groups": 3, "fleet.devices": 9}
    held_out = covey.simulate(digits, overrides=split | {"method.name": "specialists", "stop.versions": 30}).held_out
    assert held_out.personal.serving == 9
    assert held_out.personal.accuracy > 0.85 > 0.45 > held_out.accuracy


def test_batch_norm_is_rejected():
    spec = make_quadratic_spec(statistics=(TensorSpec(name="running_var", shape=(1,)),))
    with pytest.raises(covey.CoveyError, match="BatchNorm"):
        PRESETS["specialists"]().recipe().check_model(spec)


def test_anchor_requires_classifier():
    with pytest.raises(covey.CoveyError, match="need a classifier"):
        PRESETS["specialists"](anchor=0.5).recipe().check_model(make_quadratic_spec())


def test_control_variates_require_sgd():
    plan = TrainingPlan(steps=1, batch_size=1, learning_rate=1, optimiser="adam")
    with pytest.raises(covey.CoveyError, match="sgd"):
        PRESETS["specialists"](variates=True).recipe().check_plan(plan)


def test_replacing_optimise_is_rejected():
    with pytest.raises(covey.CoveyError, match="do not replace them"):
        replace(PRESETS["specialists"]().recipe(), optimise=lambda direction, run: run.weights + direction)
