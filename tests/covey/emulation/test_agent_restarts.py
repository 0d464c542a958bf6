"""Tests the restart of an emulated agent that another process kills."""

import signal
import time

import psutil

import covey
from covey.fleet.restart_schedule import MAX_RESTARTS_WITHOUT_UPDATE, RestartSchedule
from tests.support.processes import build_set_arguments, wait_until


def find_agent(emulation, name):
    children = psutil.Process(emulation.pid).children()
    return next(
        child for child in children if any(argument.endswith(f"/{name}.bundle") for argument in child.cmdline())
    )


def get_device(project, name):
    try:
        return next((device for device in covey.status(project).devices if device.name == name), None)
    except covey.CoveyError:
        return None


def test_killed_agent_becomes_absent_and_trains_again(digits, start):
    emulation = start("emulate", digits, *build_set_arguments(fleet__devices=2, stop__accuracy="", stop__seconds=""))
    wait_until(lambda: (device := get_device(digits, "device-1")) and device.updates)
    for kill_signal in (signal.SIGKILL, signal.SIGTERM):
        find_agent(emulation, "device-1").send_signal(kill_signal)
        absent_device = wait_until(lambda: (device := get_device(digits, "device-1")).state == "absent" and device)
        wait_until(
            lambda absent_device=absent_device: get_device(digits, "device-1").updates > absent_device.updates + 1
        )
    emulation.terminate()
    assert emulation.wait(60) == 0


def test_restart_is_due_only_after_delay(monkeypatch):
    schedule = RestartSchedule()
    now = time.monotonic()
    schedule.schedule_restart("pi", 100, None)
    assert schedule.pop_due_restarts() == []
    monkeypatch.setattr(time, "monotonic", lambda: now + 200)
    assert schedule.pop_due_restarts() == ["pi"]
    assert schedule.pop_due_restarts() == []


def test_cancelled_restart_is_never_due():
    schedule = RestartSchedule()
    schedule.schedule_restart("pi", 0, None)
    schedule.cancel_restart("pi")
    assert schedule.pop_due_restarts() == []


def test_crash_loop_is_not_restarted():
    schedule = RestartSchedule()
    results = [schedule.schedule_restart("pi", 0, None) for _ in range(MAX_RESTARTS_WITHOUT_UPDATE + 1)]
    assert results == [True] * MAX_RESTARTS_WITHOUT_UPDATE + [False]
