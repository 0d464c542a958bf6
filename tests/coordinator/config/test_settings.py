"""Tests how `covey.toml` and `--set` overrides are parsed and validated."""

import re

import pytest

import covey
from coordinator.config.settings import Settings
from coordinator.project import Project, parse_override


def load_settings(tmp_path, text, *overrides):
    (tmp_path / "covey.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Project.load(tmp_path, dict(map(parse_override, overrides))).settings


def test_empty_file_gives_default_settings(tmp_path):
    assert load_settings(tmp_path, "") == Settings()


def test_byte_order_mark_and_crlf_are_accepted(tmp_path):
    assert load_settings(tmp_path, "\ufeffseed = 3\r\n[stop]\r\nversions = 2\r\n").stop.versions == 2


def test_override_value_is_parsed_as_toml(tmp_path):
    settings = load_settings(tmp_path, "", "seed=4", "fleet.slowdown=[1, 3]", "data.test='a=b.npz'")
    assert settings.seed == 4
    assert settings.fleet.slowdown == (1, 3)
    assert settings.data.test == "a=b.npz"


def test_override_value_that_is_not_toml_is_read_as_a_string(tmp_path):
    settings = load_settings(tmp_path, "", "method.name=fedasync", "training.learning_rate=.5")
    assert settings.method.name == "fedasync"
    assert settings.training.learning_rate == 0.5


def test_override_sets_option_of_preset(tmp_path):
    settings = load_settings(tmp_path, "", "method.name=fedasync", "method.staleness='hinge'")
    assert settings.method.create_preset().staleness == "hinge"


def test_empty_override_removes_setting(tmp_path):
    assert load_settings(tmp_path, "[stop]\naccuracy = 0.5", "stop.accuracy=").stop.accuracy is None


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("[training]\nlearnig_rate = 0.1", "no setting training.learnig_rate. Did you mean learning_rate?"),
        ("[trainig]\nbatch_size = 1", "no setting trainig. Did you mean training?"),
        ("batch_size = 8", "It belongs under [training]."),
        ("[stop]\naccuracy = 80", "stop.accuracy cannot be 80. It should be less than or equal to 1."),
        ("[training]\nlearning_rate = nan", "finite number"),
        ("[training]\nbatch_size = true", "training.batch_size cannot be True"),
        ("[training]\nbatch_size = 1e9", "training.batch_size cannot be 1000000000.0. It should be less than or equal"),
        ("[training]\nsteps = 1e20", "training.steps cannot be 1e+20"),
        ("[training]\nsteps = 10_000_000_000", "It should be less than or equal to 1000000000."),
        ("[training]\nepochs = 1e9", "It should be less than or equal to 100000."),
        ("[stop]\nsteps = 1e15", "stop.steps cannot be 1000000000000000.0"),
        ("[method]\njob_steps = 100_000_000_000_000_000_000", "method.job_steps cannot be"),
        ("[training]\nsteps = 1\nepochs = 1", "keep one"),
        ("method = 'fedavg'", "method is a section"),
        ("[method]\nname = 'FedAvg'", "no method 'FedAvg'. Did you mean fedavg?"),
        ("[method]\nname = 'fedbuff'\nbuffer = 3", "no setting method.buffer. Did you mean buffer_size?"),
        ("[broker]\nurl = 'localhost:1883'", "such as mqtts://"),
        ("[broker]\nurl = 'mqtt://broker.example'", "use mqtts://"),
        ("[fleet]\ncrashes_at = 3", "a list"),
        ("seed = 1\n[stop\n", "line 2"),
        ("[stop]\nversions = 1\n[stop]\nseconds = 1\n", "merge the two"),
        ("seed = " + "[" * 5000, "not valid TOML"),
        ("seed = 1".encode("utf-16"), "Save it again as UTF-8"),
        ("#" * 70_000, "too large"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_setting_is_reported_with_name_or_hint(tmp_path, text, expected_text):
    with pytest.raises(covey.CoveyError, match=re.escape(expected_text)):
        load_settings(tmp_path, text)


def test_error_does_not_contain_password_from_broker_url(tmp_path):
    with pytest.raises(covey.CoveyError) as error:
        load_settings(tmp_path, "", "broker.url=mqtts://me:hunter2@broker.example")
    assert "hunter2" not in str(error.value)
