"""Tests the message and the hint of `CoveyError`."""

import pickle

import pytest

from fleet_protocol.errors import CoveyError

HINT_CASES = [("Lower it.", "steps is 9. Lower it."), (None, "steps is 9.")]


@pytest.mark.parametrize(("hint", "expected_text"), HINT_CASES)
def test_error_keeps_message_and_hint(hint, expected_text):
    error = CoveyError("steps is 9.", hint=hint)
    assert (error.message, error.hint, str(error)) == ("steps is 9.", hint, expected_text)


@pytest.mark.parametrize(("hint", "expected_text"), HINT_CASES)
def test_pickled_error_keeps_message_and_hint(hint, expected_text):
    error = pickle.loads(pickle.dumps(CoveyError("steps is 9.", hint=hint)))
    assert (error.message, error.hint, str(error)) == ("steps is 9.", hint, expected_text)
