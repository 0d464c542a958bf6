"""Runs the parser and state machine properties in a subprocess whose memory limit makes a large allocation fail."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

_SUBPROCESS_SOURCE = """
import resource, sys, psutil, pytest
from hypothesis import HealthCheck, settings

class MemoryCapPlugin:
    def pytest_collection(self):
        seeded = settings.get_profile("seeded")
        settings.register_profile("capped", seeded, max_examples=int(sys.argv[1]), suppress_health_check=HealthCheck)
        settings.load_profile("capped")

    def pytest_collection_finish(self):
        cap = psutil.Process().memory_info().data + 256 * 2**20
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "--tb=short", *sys.argv[2:]], plugins=[MemoryCapPlugin()]))
"""


@pytest.mark.parametrize("example_count", [60, pytest.param(1000, marks=pytest.mark.full)])
def test_invalid_input_is_handled_within_256_mib(example_count):
    files = sorted(Path(__file__).parent.glob("*_properties.py"))
    result = subprocess.run(
        [sys.executable, "-c", _SUBPROCESS_SOURCE, str(example_count), *files],
        capture_output=True,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
