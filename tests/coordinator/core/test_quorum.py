"""No stop rule is met, and no privacy budget is spent, while only a minority of the enrolled devices takes part."""

import pytest

from coordinator.core.events import DeviceRevoked, EnrolmentCounts, SetPaused
from coordinator.server.control_commands import ControlCommand
from coordinator.state.summary import RunLabel, summarise_run
from covey.terminal_view import format_final_summary
from edge_agent.core.events import HardwarePolled, TrainingFailed, TrainingRequest
from tests.support.evaluation_fleet import EvaluationFleet
from tests.support.private_fleet import PRIVACY_BUDGET, PrivateFleet
from tests.support.quadratic_model import make_samples_with_optimum

TIMEOUT_S = 600
STOP_RULES = {"versions": 10, "steps": 20, "seconds": 10, "accuracy": 0.9}


class EnrolledFleet(EvaluationFleet):
    def __init__(self, settings=None, *, enrolled_count=3, token_use_count=0, **options):
        self.enrolment = EnrolmentCounts(enrolled_count, token_use_count)
        self.failing_names = set()
        super().__init__({"stop": {"versions": 10}} | (settings or {}), **options)

    def start_devices(self, names, **options):
        for name in names:
            self.add_device(name, make_samples_with_optimum(1.0, 100), **options)
        return self

    def get_summary(self):
        return summarise_run(RunLabel(1, "fleet", "fedbuff"), self.core.state, (), is_running=True)

    def get_update_count(self, name):
        return self.core.fleet.devices[name].update_count

    @property
    def stop_reason(self):
        return self.core.state.stop_reason

    def _start_coordinator(self, checkpoint):
        super()._start_coordinator(checkpoint)
        self.deliver_to_coordinator(self.enrolment)

    def _perform_action(self, name, action):
        if isinstance(action, TrainingRequest) and name in self.failing_names:
            return self._schedule_after(
                0.1, lambda: self.deliver_to_agent(name, TrainingFailed(action.job.id, "out of memory"))
            )
        return super()._perform_action(name, action)


@pytest.mark.parametrize("rule", STOP_RULES)
def test_minority_trains_but_meets_no_stop_rule(rule):
    fleet = EnrolledFleet({"stop": {rule: STOP_RULES[rule]}}).start_devices("a")
    assert fleet.run(duration_s=3).get_update_count("a") > 0
    assert fleet.run(duration_s=500).stop_reason is None


@pytest.mark.parametrize("rule", STOP_RULES)
def test_late_majority_trains_before_run_ends(rule):
    fleet = EnrolledFleet({"stop": {rule: STOP_RULES[rule]}}).start_devices("a").run(duration_s=100)
    for name in "bc":
        fleet.add_device(name, make_samples_with_optimum(1.3, 100))
    assert fleet.run(duration_s=100).stop_reason == rule
    assert fleet.get_update_count("b") and fleet.get_update_count("c")
    assert fleet.core.state.held_out_metrics.devices == 3


def test_minority_gets_no_jobs_after_reaching_stop_rule():
    assert EnrolledFleet().start_devices("a").run(duration_s=300).core.state.version == 10


def test_stop_rule_counts_from_first_update_of_slow_majority():
    fleet = EnrolledFleet().start_devices("a").start_devices("bc", job_duration_s=50)
    assert fleet.run(duration_s=45).stop_reason is None
    assert fleet.run().core.state.version == 20


def test_device_that_left_before_contributing_trains_on_return():
    fleet = EnrolledFleet().start_devices("a").start_devices("b", job_duration_s=5).run(duration_s=2)
    fleet.disconnect_device("b")
    fleet.run(duration_s=100).disconnected_devices.clear()
    assert fleet.start_devices("b").run().get_update_count("b") >= 4


def test_timeout_ends_wait_for_dead_devices():
    fleet = EnrolledFleet().start_devices("a").run()
    assert (fleet.stop_reason, fleet.core.state.version) == ("versions", 10)
    assert fleet.now == pytest.approx(TIMEOUT_S, abs=5)
    assert "Only 1 of a quorum of 2 devices took part." in format_final_summary(fleet.get_summary())


def test_timeout_is_a_setting():
    fleet = EnrolledFleet({"fleet": {"quorum_timeout_seconds": 30}}).start_devices("a").run()
    assert fleet.now == pytest.approx(30, abs=5)


def test_dead_minority_delays_nothing():
    fleet = EnrolledFleet().start_devices("ab")
    assert fleet.run(duration_s=15).stop_reason == "versions"
    assert (fleet.core.state.version, fleet.get_summary().quorum) == (10, None)


def test_status_names_missing_count_and_timeout():
    fleet = EnrolledFleet(enrolled_count=1, token_use_count=4).start_devices("a").run(duration_s=101.5)
    assert fleet.get_summary().waiting.startswith(
        "the run needs 2 more devices to take part before it can end ([fleet] quorum is 3, 1 enrolled, 4 more may "
        "join by token); it continues without them if none joins within 50"
    )


@pytest.mark.parametrize("settings", [{"wait_for": 1}, {"quorum": 1}])
def test_explicit_setting_replaces_majority(settings):
    assert EnrolledFleet({"fleet": settings}).start_devices("a").run(duration_s=15).stop_reason == "versions"


def test_enrolment_during_run_raises_quorum():
    fleet = EnrolledFleet(enrolled_count=1).start_devices("a").run(duration_s=5)
    fleet.deliver_to_coordinator(EnrolmentCounts(3))
    assert fleet.run(duration_s=100).stop_reason is None


def test_revoking_dead_devices_ends_wait():
    fleet = EnrolledFleet().start_devices("a").run(duration_s=100)
    fleet.deliver_to_coordinator(EnrolmentCounts(1))
    assert fleet.run(duration_s=2).stop_reason == "versions"


def test_revoked_device_leaves_quorum():
    fleet = EnrolledFleet(enrolled_count=3).start_devices("ab").run(duration_s=3)
    fleet.disconnect_device("b")
    fleet.deliver_to_coordinator(DeviceRevoked("b"))
    fleet.deliver_to_coordinator(EnrolmentCounts(2))
    assert fleet.run(duration_s=100).stop_reason is None


def test_unavailable_device_does_not_count():
    fleet = EnrolledFleet().start_devices("ab")
    fleet.deliver_to_agent("b", HardwarePolled(unavailable_reason="it is outside its hours"))
    assert fleet.run(duration_s=100).stop_reason is None
    fleet.deliver_to_agent("b", HardwarePolled())
    assert fleet.run(duration_s=20).stop_reason == "versions"
    assert fleet.get_update_count("b") >= 4


def test_failing_device_counts_once_repaired():
    fleet = EnrolledFleet()
    fleet.failing_names = {"b"}
    assert fleet.start_devices("ab").run(duration_s=100).stop_reason is None
    fleet.failing_names = set()
    assert fleet.start_devices("b").run(duration_s=20).stop_reason == "versions"
    assert fleet.get_update_count("b") >= 4


def test_reconnecting_device_cannot_extend_timeout():
    fleet = EnrolledFleet()
    fleet.failing_names = {"b"}
    fleet.start_devices("a")
    for _ in range(7):
        fleet.start_devices("b").run(duration_s=100)
    assert fleet.stop_reason == "versions"


def test_unselected_devices_count():
    settings = {"method": {"name": "fedavg", "fraction": 0.1}, "stop": {"versions": 2}}
    fleet = EnrolledFleet(settings, enrolled_count=10).start_devices("abcdefghij")
    assert fleet.run(duration_s=10).stop_reason == "versions"


def test_restart_keeps_wait_and_elapsed_timeout(tmp_path):
    fleet = EnrolledFleet(run_directory=tmp_path).start_devices("a").run(duration_s=400)
    fleet.restart_coordinator()
    assert fleet.run(duration_s=150).stop_reason is None
    assert fleet.run(duration_s=70).stop_reason == "versions"


def test_restart_keeps_stop_origin(tmp_path):
    fleet = (
        EnrolledFleet(run_directory=tmp_path).start_devices("a").run(duration_s=50).start_devices("b").run(duration_s=2)
    )
    fleet.restart_coordinator()
    assert fleet.run().core.state.version >= 20


def test_pause_suspends_timeout():
    fleet = EnrolledFleet().start_devices("a").run(duration_s=50)
    fleet.deliver_to_coordinator(SetPaused(True))
    fleet.run(duration_s=TIMEOUT_S).deliver_to_coordinator(SetPaused(False))
    assert fleet.run(duration_s=100).stop_reason is None


def test_minority_model_does_not_replace_model_of_earlier_run():
    served_models = EnrolledFleet({"stop": {"versions": 4}}).start_devices("abc").run().served_models
    earlier_snapshot = served_models["a"].snapshot
    fleet = (
        EnrolledFleet({"stop": {"versions": 100}}, served_models=served_models).start_devices("a").run(duration_s=400)
    )
    assert fleet.core.state.served_evaluation.accuracy > earlier_snapshot.selection_metric
    assert fleet.served_models["a"].snapshot == earlier_snapshot


def test_default_rollback_ignores_scores_from_before_quorum(tmp_path):
    fleet = EnrolledFleet({"stop": {"versions": 30}}, run_directory=tmp_path).start_devices("a").run(duration_s=100)
    minority_score = fleet.core.state.served_evaluation
    for name in "bc":
        fleet.add_device(name, make_samples_with_optimum(2.5, 100))
    assert fleet.run().core.state.served_evaluation.accuracy < minority_score.accuracy
    assert ControlCommand(kind="rollback").to_event(fleet.store).evaluation.version > minority_score.version
    assert (
        ControlCommand(kind="rollback", version=minority_score.version).to_event(fleet.store).evaluation
        == minority_score
    )


def create_private_minority():
    fleet = PrivateFleet(PRIVACY_BUDGET, [])
    fleet.deliver_to_coordinator(EnrolmentCounts(7))
    for name in "abc":
        fleet.add_device(name, make_samples_with_optimum(0))
    return fleet.run(duration_s=300)


def test_privacy_budget_is_not_spent_before_quorum():
    fleet = create_private_minority()
    assert (fleet.privacy_state.spent_by_device, fleet.core.state.stop_reason) == ({}, None)
    for name in "defg":
        fleet.add_device(name, make_samples_with_optimum(0))
    assert fleet.run(duration_s=60).core.state.stop_reason == "budget"
    assert len(fleet.privacy_state.spent_by_device) == 7


def test_privacy_budget_is_spent_after_timeout():
    assert create_private_minority().run(duration_s=TIMEOUT_S - 250).core.state.stop_reason == "budget"


def test_wait_under_privacy_budget_does_not_count_towards_time_limit():
    fleet = PrivateFleet(PRIVACY_BUDGET, [], settings_overrides={"stop": {"seconds": 300}})
    fleet.deliver_to_coordinator(EnrolmentCounts(3, token_use_count=47))
    for name in "abc":
        fleet.add_device(name, make_samples_with_optimum(0))
    state = fleet.run(duration_s=TIMEOUT_S + 100).core.state
    assert (state.stop_reason, state.version) == ("budget", PRIVACY_BUDGET["releases"])
