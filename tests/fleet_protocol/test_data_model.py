"""Tests the key check in `DataModel.model_copy`."""

import pytest

from fleet_protocol.messages import JobId

JOB_ID = JobId(run_id="a" * 12, number=1)


def test_model_copy_applies_known_key():
    assert JOB_ID.model_copy(update={"number": 2}) == JobId(run_id="a" * 12, number=2)


@pytest.mark.parametrize("key", ["misspelt", pytest.param("run", id="alias")])
def test_model_copy_rejects_unknown_key(key):
    with pytest.raises(TypeError, match=f"JobId has no field named {key}"):
        JOB_ID.model_copy(update={key: "b" * 12})
