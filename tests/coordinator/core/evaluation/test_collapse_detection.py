"""Collapse detection: a model has collapsed if its per-class recalls are at chance level."""

import pytest

from coordinator.core.evaluation.collapse_detection import has_collapsed
from coordinator.state.checkpoint import EvaluationRecord, RunState


def make_score(accuracy, recalls):
    counters = dict.fromkeys(("version", "seconds", "updates", "steps", "bytes_up", "bytes_down"), 0)
    return EvaluationRecord(**counters, accuracy=accuracy, loss=1.0, recalls=recalls)


STATE = RunState(run_id="a" * 12, best_evaluation=make_score(0.9, (0.9, 0.9)))


def test_score_that_predicts_one_class_has_collapsed():
    assert has_collapsed(make_score(0.5, (1.0, 0.0)), STATE)


@pytest.mark.parametrize("recalls", [(), (None, None)])
def test_score_without_recalls_has_not_collapsed(recalls):
    assert not has_collapsed(make_score(0.89, recalls), STATE)
