"""Stored runs for dashboard and report tests, and a loopback HTTP client."""

import http.client
import sys
from contextlib import closing
from types import SimpleNamespace

from coordinator.state.checkpoint import AggregatedMetrics, EvaluationRecord
from coordinator.storage.run_store import RunInfo
from fleet_protocol.messages import DatasetStats, HardwareInfo, HeldOutScore
from tests.support.memory_fleet import MemoryFleet
from tests.support.quadratic_model import make_samples_with_optimum

FEDAVG_SETTINGS = {"method": {"name": "fedavg"}, "training": {"steps": 1}, "data": {"held_out": 0}}
HTML_INJECTION = "</script><img src=x onerror=alert(1)><!--"
CSV_FORMULA_INJECTION = "=1+1"
PROMETHEUS_LABEL_INJECTION = 'a"} 1\\'
INJECTION_CLASS_NAMES = [HTML_INJECTION, CSV_FORMULA_INJECTION, "two\nlines;@SUM(A1)", CSV_FORMULA_INJECTION]


def create_persistent_fleet(project_directory, settings=FEDAVG_SETTINGS):
    run_directory = project_directory / ".covey/runs/0001-fleet"
    run_directory.mkdir(parents=True)
    return MemoryFleet(settings, run_directory=run_directory)


def create_fleet_with_injection_strings(project_directory):
    """Return a fleet whose free-text fields all contain an HTML, CSV formula or Prometheus label injection."""
    fleet = create_persistent_fleet(project_directory)
    for name, sample_count in (("pi-1", 1), ("pi-2", 3), ("pi-3", 4)):
        fleet.add_device(name, make_samples_with_optimum(1.0, sample_count))
    fleet.run(duration_s=6)
    core = fleet.core
    devices = fleet.core.fleet.devices
    for device, text in zip(
        devices.values(), (HTML_INJECTION, CSV_FORMULA_INJECTION, PROMETHEUS_LABEL_INJECTION), strict=True
    ):
        device.hardware = HardwareInfo(model=text, version=text, backend=text, temperature_c=50 + device.sample_count)
        device.loss = sys.float_info.max
        device.dataset_stats = DatasetStats(held_out=5, skipped={text: 2})
        device.held_out_score = HeldOutScore(version=1, samples=5, loss=0.5, accuracy=0.8)
        core._sessions.start_backoff(device, "declined its job", text, fleet.now)
    core.state.held_out_metrics = AggregatedMetrics(
        version=1, devices=3, samples=15, accuracy=0.8, loss=0.5, worst_tenth=0.6, worst_tenth_loss=0.9
    )
    counters = {"updates": 3, "steps": 3, "bytes_up": 9, "bytes_down": 9}
    core.state.served_evaluation = EvaluationRecord(
        version=1, seconds=1, accuracy=0.8, loss=-0.5, recalls=(1, 0.5, 0, 0.25), **counters
    )
    checkpoint = core.create_checkpoint()
    checkpoint.evaluations.append(core.state.served_evaluation)
    fleet.store.save_checkpoint(checkpoint)
    info = RunInfo(
        kind="fleet", method="fedavg", model_digest="", settings={"data": {"classes": INJECTION_CLASS_NAMES}}
    )
    with fleet.store._db as database:
        database.execute("UPDATE run SET info = ?", [info.model_dump_json()])
    return fleet


def send_http_request(port, path, method="GET", **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, headers={name.replace("_", "-"): value for name, value in headers.items()})
        response = connection.getresponse()
        return SimpleNamespace(status=response.status, headers=response.headers, body=response.read())
