"""The directories and files that the benchmarks use."""

import os
import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
PAGE_FILE = REPOSITORY_ROOT / "docs/benchmarks.md"
RESULTS_DIRECTORY = REPOSITORY_ROOT / "docs/benchmarks"
CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "covey-benchmark"
COVEY_EXECUTABLE = Path(sys.executable).with_name("covey")
AGENT_EXECUTABLE = Path(sys.executable).with_name("covey-agent")
