import pytest

from fleet_protocol.reasons import Reason, decode_reason, describe_sample_shortage


@pytest.mark.parametrize("reason", Reason)
def test_display_text_decodes_to_its_code(reason):
    assert decode_reason(reason.value) is reason


def test_detail_does_not_affect_the_code():
    assert decode_reason(describe_sample_shortage(15, 16)) is Reason.TOO_FEW_SAMPLES


def test_sample_shortage_of_released_agent_is_decoded():
    assert decode_reason("it has too few samples to train: 3, and its --min-samples is 16") is Reason.TOO_FEW_SAMPLES


@pytest.mark.parametrize("text", [None, "", "it is too hot"])
def test_free_form_text_has_no_code(text):
    assert decode_reason(text) is None
