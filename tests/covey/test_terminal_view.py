"""Tests the live view of a fleet that is larger than the terminal."""

from rich.console import Console

from coordinator.state.fleet import Device
from coordinator.state.summary import summarise_run
from covey.terminal_view import _render_summary
from tests.support.stored_runs import create_persistent_fleet


def test_truncated_table_keeps_devices_with_errors(tmp_path):
    devices = [Device(name=f"pi-{number}", sample_count=1, is_online=True) for number in range(7)]
    devices.append(Device(name="pi-7", sample_count=1, is_online=True, builtin_notes={"distrust": "scaled down"}))
    devices.append(Device(name="pi-8", sample_count=0, unavailable_reason="it has no data yet"))
    fleet = create_persistent_fleet(tmp_path)
    console = Console(width=120)
    with fleet.store as store, console.capture() as capture:
        console.print(
            _render_summary(summarise_run(store.label, fleet.core.state, devices, is_running=True), max_rows=3)
        )
    assert all(text in capture.get() for text in ("scaled down", "it has no data yet", "and 6 more"))
