"""Tests the devices and the timeline that `[fleet]` generates."""

import itertools
import re

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import covey
from coordinator.config.fleet_settings import DeviceConditions
from coordinator.project import Project
from covey.fleet.cast import EmulatedDevice, build_fleet
from covey.fleet.timeline import TimelineEventKind, generate_timeline


def build_devices(digits, text, data_dir=None):
    with (digits / "covey.toml").open("a") as file:
        file.write(text)
    return build_fleet(Project.load(digits), data_dir).devices


def list_timeline_events(seconds=np.inf, seed=0, **conditions):
    events = generate_timeline([EmulatedDevice("pi", [], DeviceConditions(**conditions), 1)], seed)
    return [(event.time_s, event.kind) for event in itertools.takewhile(lambda event: event.time_s < seconds, events)]


def test_groups_inherit_from_fleet_and_profile(digits):
    devices = build_devices(
        digits,
        """
        [fleet]
        latency_ms = 150
        [[fleet.group]]
        profile = "pi-4"
        count = 2
        [[fleet.group]]
        name = "shed"
        profile = "pi-zero-2w"
        slowdown = [7, 8]
        latency_ms = 1
        count = 3
        """,
    )
    assert [
        (device.name, device.slowdown, device.conditions.latency_ms, device.conditions.rate_mbit) for device in devices
    ] == [
        ("pi-4-1", 3, 150, 60),
        ("pi-4-2", 3, 150, 60),
        ("shed-3", 7, 1, 20),
        ("shed-4", 8, 1, 20),
        ("shed-5", 7, 1, 20),
    ]


def test_device_files_are_sorted_numerically(digits, tmp_path):
    (tmp_path / "data/pi 2").mkdir(parents=True)
    for name in ("pi-10.npz", "pi-2.npz", "pi 2/monday.npz", "é.npz"):
        np.savez(tmp_path / "data" / name, x=np.zeros(3), y=np.zeros(3))
    (tmp_path / "data/notes.txt").touch()
    names = [device.name for device in build_devices(digits, "", tmp_path / "data")]
    assert names == ["pi-2", "pi-2-2", "pi-10", "device-4"]


def test_pooling_device_files_is_logged_unless_split_is_configured(tmp_path, caplog):
    logs = tmp_path / "logs"
    logs.mkdir()
    for name in ("pi-1", "pi-2"):
        np.savez(logs / name, x=np.zeros((40, 2)), y=np.arange(40) % 2)
    (tmp_path / "covey.toml").write_text('[data]\ntrain = "logs"')

    def is_pooling_logged(overrides, data_dir=None):
        caplog.clear()
        with caplog.at_level("INFO", "covey"):
            build_fleet(Project.load(tmp_path, overrides), data_dir)
        return f"--data-dir {logs}" in caplog.text

    assert is_pooling_logged({})
    assert not (
        is_pooling_logged({}, logs)
        or is_pooling_logged({"split.kind": "iid"})
        or is_pooling_logged({"data.train": "logs/pi-1.npz"})
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[fleet]\ndevices = 3\n[[fleet.group]]\ncount = 2", "devices is 3 but the groups hold 2"),
        ("[[fleet.group]]\ncuont = 2", "no setting fleet.group.cuont. Did you mean count?"),
        ("[[fleet.group]]\nprofile = 'pi4'", "'pi-4'"),
        ("[fleet.group]\ncount = 2", "[[fleet.group]]"),
        ("[fleet]\njoins_at = 5", "some device must have joins_at = 0"),
        ("[fleet]\nleaves_at = 5\n[[fleet.group]]\n[[fleet.group]]\njoins_at = 9", "leaves_at must come after"),
        ("[fleet]\noffline = [[9, 5]]", "the smaller number comes first"),
    ],
)
def test_invalid_fleet_settings_are_rejected(digits, text, message):
    with pytest.raises(covey.CoveyError, match=re.escape(message)):
        build_devices(digits, text)


def test_timeline_is_ordered_and_merges_overlapping_intervals():
    assert list_timeline_events(
        joins_at=5, crashes_at=[1, 10, 11, 29], offline=[(20, 25), (14, 22), (40, 50)], leaves_at=30
    ) == [
        (5, TimelineEventKind.START),
        (10, TimelineEventKind.CRASH),
        (13, TimelineEventKind.START),
        (14, TimelineEventKind.LINK_DOWN),
        (25, TimelineEventKind.LINK_UP),
        (29, TimelineEventKind.CRASH),
        (30, TimelineEventKind.LEAVE),
    ]


def test_offline_share_holds_from_time_zero():
    devices = [EmulatedDevice(f"pi-{number}", [], DeviceConditions(offline_share=1 / 3), 1) for number in range(900)]
    events = generate_timeline(devices, seed=0)
    offline_names = set()
    for time_s in (0, 20, 300):
        for event in events:
            offline_names ^= {event.device.name}
            if event.time_s > time_s:
                break
        assert len(offline_names) == pytest.approx(300, abs=45)


@example(seed=0, share=5e-324, crash_interval_s=1, start_times=[])
@given(
    seed=st.integers(0, 2**32),
    share=st.floats(0, 0.9),
    crash_interval_s=st.floats(1, 100),
    start_times=st.lists(st.floats(0, 200)),
)
def test_each_outage_and_crash_ends_before_the_next_begins(seed, share, crash_interval_s, start_times):
    conditions = {"offline_share": share, "crash_every_seconds": crash_interval_s, "crashes_at": start_times}
    events = list_timeline_events(200, seed, offline=[(time_s, time_s + 3) for time_s in start_times], **conditions)
    assert events == sorted(events, key=lambda entry: entry[0])
    for pair in (
        (TimelineEventKind.LINK_DOWN, TimelineEventKind.LINK_UP),
        (TimelineEventKind.CRASH, TimelineEventKind.START),
    ):
        kinds = [kind for _, kind in events if kind in pair]
        assert kinds == list(itertools.islice(itertools.cycle(pair), len(kinds)))
