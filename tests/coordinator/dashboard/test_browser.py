"""Tests of the dashboard page in Chromium."""

import csv
import re
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

import covey
from coordinator.dashboard.snapshot import MAX_DEVICE_COUNT
from coordinator.state.event_log import MAX_EVENT_COUNTS, JobClosedEvent
from coordinator.state.fleet import Device
from coordinator.state.privacy_budget import PrivacyState
from tests.support.processes import build_set_arguments, wait_until
from tests.support.stored_runs import CSV_FORMULA_INJECTION, HTML_INJECTION, create_persistent_fleet

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PHONE_OPTIONS = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs the Debian package chromium")
expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS)


@pytest.fixture
def open_page(browser):
    """Return a function that opens a page. A script error, CSP violation or cross-origin request fails the test."""
    pages = []
    errors = []

    def open_page(url, **options):
        page = browser.new_page(**options)
        pages.append(page)
        origin = url if url.startswith("file:") else url.rpartition("/")[0]
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.on("console", lambda message: "Failed to load resource" in message.text or errors.append(message.text))
        page.on("request", lambda request: request.url.startswith((origin, "data:")) or errors.append(request.url))
        page.goto(url)
        expect(page.locator("#tiles")).to_be_visible()
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not errors


def get_tile_value(page, name):
    return page.locator(".tile", has=page.locator("dt", has_text=re.compile(f"^{name}$"))).locator(".value")


def get_column_cells(page, index):
    return page.locator(f"#devices td:nth-child({index})")


def test_live_page_and_report_match_final_status(digits, start, open_page, tmp_path):
    no_stop_arguments = build_set_arguments(stop__accuracy="", stop__versions="", fleet__step_seconds=0.01)
    process = start("emulate", digits, *build_set_arguments(fleet__devices=2, dashboard__port=0), *no_stop_arguments)
    page = open_page(wait_until(lambda: re.search(r"dashboard at (\S+)", process.log.read_text()))[1])
    expect(page.locator("#status")).to_have_text("Live")
    expect(page.locator("#shares .track")).to_have_count(2)
    expect(get_tile_value(page, "Updates")).not_to_have_text(get_tile_value(page, "Updates").inner_text())
    page.locator("#accuracy svg").hover()
    expect(page.locator("#tooltip")).to_contain_text("test set: ")
    assert b'"running":true' in covey.report(digits, tmp_path / "meanwhile.html").read_bytes()

    process.send_signal(signal.SIGINT)
    assert process.wait() == 0
    status = covey.status(digits)
    for current_page in (page, open_page(covey.report(digits, tmp_path / "report.html").as_uri())):
        expect(current_page.locator("#status")).to_have_text("Ended: interrupted")
        expect(get_tile_value(current_page, "Updates")).to_have_text(f"{status.updates:,}")
        assert float(get_tile_value(current_page, "Accuracy").inner_text()[:-1]) == pytest.approx(
            100 * status.accuracy, abs=0.051
        )
        expect(get_column_cells(current_page, 1)).to_have_text([device.name for device in status.devices])


def test_page_with_token_recovers_after_coordinator_restart(start_dashboard, open_page):
    server = start_dashboard("t" * 32)
    page = open_page(f"http://127.0.0.1:{server.port}/?token={'t' * 32}")
    with page.expect_download() as download:
        page.get_by_role("link", name="devices.csv").click()
    assert download.value.path().read_text().startswith("name,state,")
    server.stop()
    expect(page.locator("#status")).to_have_text("Coordinator gone")
    expect(get_tile_value(page, "Accuracy")).to_have_text("80.0%")
    start_dashboard("t" * 32, server.port)
    expect(page.locator("#status")).to_have_text("Live")
    expect(page.locator("#notice")).to_be_hidden()


@pytest.mark.parametrize(("source", "scheme"), [("live", "light"), ("report", "dark")])
def test_untrusted_strings_render_as_text_in_phone_layout(
    source, scheme, injection_project, start_dashboard, open_page, tmp_path
):
    url = (
        f"http://127.0.0.1:{start_dashboard().port}/"
        if source == "live"
        else covey.report(injection_project, tmp_path / "r.html").as_uri()
    )
    page = open_page(url, color_scheme=scheme, **PHONE_OPTIONS)
    expect(page.locator("h1")).to_have_text("<b>shop")
    for card in ("#devices", "#rejections", "#classes"):
        expect(page.locator(card)).to_contain_text(HTML_INJECTION)
        expect(page.locator(card)).to_contain_text(CSV_FORMULA_INJECTION)
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2
    expect(page.locator("#temperature li")).to_have_text(["pi-1", "pi-2", "pi-3"])
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    red = int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
    assert (red < 128) == (scheme == "dark")
    page.locator("#timeline canvas").tap(position={"x": 70, "y": 33})
    expect(page.locator("#tooltip p")).to_have_text(["pi-2", "accepted", "from 0 s, for 1 s", "0 versions behind"])


def test_run_without_devices_shows_empty_state(open_page, tmp_path):
    with create_persistent_fleet(tmp_path).store:
        page = open_page(covey.report(tmp_path, tmp_path / "report.html").as_uri())
    expect(page.locator("#timeline")).to_contain_text("No device has joined.")
    expect(page.locator("#accuracy")).to_be_hidden()
    assert not re.search("NaN|undefined|null|Infinity", page.locator("body").inner_text())


def test_page_shows_privacy_spent_and_discounted_device(open_page, tmp_path):
    fleet = create_persistent_fleet(tmp_path)
    reason = "ignored: its updates work against training"
    fleet.core.fleet.file(Device(name="pi-1", sample_count=1, is_online=True))
    fleet.core.fleet.file(Device(name="pi-2", sample_count=1, is_online=True, builtin_notes={"distrust": reason}))
    fleet.core.state.privacy = privacy = PrivacyState(epsilon_budget=8, delta=1e-5, spent_by_device={"pi-1": 1.0})
    with fleet.store as store:
        store.save_checkpoint(fleet.core.create_checkpoint())
    page = open_page(covey.report(tmp_path, tmp_path / "report.html").as_uri())
    expect(get_tile_value(page, "Epsilon")).to_have_text(f"{privacy.max_spent_epsilon:.2f}")
    expect(page.locator("#tiles")).to_contain_text("of 8, at delta 1e-5")
    expect(page.locator("#tiles")).to_contain_text("1 discounted")
    expect(page.locator("#devices tbody tr").first).to_contain_text(re.compile(f"pi-2.*{reason}"))
    table = covey.report(tmp_path, tmp_path / "devices.csv", table="devices").read_text().splitlines()
    assert [row["discounted"] for row in csv.DictReader(table)] == ["False", "True"]


def test_large_fleet_is_paginated_searchable_and_sortable(open_page, tmp_path):
    fleet = create_persistent_fleet(tmp_path)
    device_count = MAX_DEVICE_COUNT + 500
    for index in range(1, device_count + 1):
        fleet.core.fleet.file(Device(name=f"pi-{index}", sample_count=index, is_online=True))
    fleet.core.fleet.file(Device(name="shed", sample_count=0, unavailable_reason="it has no data yet"))
    for index in range(2 * MAX_EVENT_COUNTS[JobClosedEvent]):
        fleet.core.fleet.event_log.record_event(
            JobClosedEvent(f"pi-{1000 + index % 1000}", index, index + 500, 0, index % 90)
        )
    fleet.core.state.elapsed_s = 2 * MAX_EVENT_COUNTS[JobClosedEvent] + 500
    with fleet.store as store:
        store.save_checkpoint(fleet.core.create_checkpoint())
    page = open_page(covey.report(tmp_path, tmp_path / "report.html").as_uri())
    expect(get_tile_value(page, "Devices")).to_have_text("2,500 of 2,501")
    expect(page.locator("#timeline .body")).to_contain_text("jobs no longer kept")
    expect(page.locator("#timeline .note")).to_contain_text("2,000 of 2,501 devices counted")
    # One job starts each second and lasts 500 s.
    page.locator("#timeline .activity svg").hover(position={"x": 900, "y": 50})
    expect(page.locator("#tooltip")).to_contain_text("devices with a job: 500")
    expect(page.locator("#devices tbody tr").first).to_contain_text("it has no data yet")
    expect(get_column_cells(page, 1)).to_have_count(25)
    page.get_by_role("button", name="Show more").click()
    expect(get_column_cells(page, 1)).to_have_count(50)
    page.locator("#devices input").fill("pi-100")
    for _ in range(2):
        page.get_by_role("button", name="Samples").click()
    expect(get_column_cells(page, 1)).to_have_text([*(f"pi-{index}" for index in range(1009, 999, -1)), "pi-100"])
    page.locator("#timeline input").fill("pi-100")
    expect(page.locator("#timeline .note")).to_have_text("One row for each device")
    assert page.locator("*").count() < 2000
