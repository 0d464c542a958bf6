"""Fills a real file system during a run. The script mounts a tmpfs, so run it in a separate mount namespace."""

import contextlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import covey
from coordinator.subprocesses import ProcessGroup
from scripts.benchmarks.harness import COORDINATOR, ENDLESS, FleetHarness

BLOCK_BYTES = 4096


def fill_disk(path, free_bytes):
    """Write to `path` until only `free_bytes` remain on its file system."""
    with contextlib.suppress(OSError), path.open("wb", buffering=0) as file:
        for _ in range((shutil.disk_usage(path.parent).free - free_bytes) // BLOCK_BYTES):
            file.write(bytes(BLOCK_BYTES))


def assert_stopped_cleanly(harness):
    assert harness.wait_for_exit(COORDINATOR) == 1
    log = " ".join(harness.read_log(COORDINATOR).split())
    assert re.search("disk space|free space", log), log
    assert "Traceback" not in log, log


def main(template_directory, work_directory):
    mount_point = work_directory / "disk"
    mount_point.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", mount_point], check=True)
    project = shutil.copytree(template_directory, mount_point / "project")
    with ProcessGroup() as process_group:
        harness = FleetHarness(project, work_directory, process_group)
        harness.start_broker()
        harness.start_agent("pi", "--step-seconds", 0.001)
        harness.start_coordinator(ENDLESS)
        harness.wait_for_status(lambda run: run.running)
        update_count = covey.resume(project).updates
        # Each value makes a different write fail.
        for free_bytes in (0, 10_000, 30_000, 70_000):
            harness.wait_for_updates(update_count + 3)
            fill_disk(mount_point / "filler-1", free_bytes)
            assert_stopped_cleanly(harness)
            fill_disk(mount_point / "filler-2", 0)
            harness.restart(COORDINATOR)
            assert_stopped_cleanly(harness)
            for filler_file in mount_point.glob("filler-*"):
                filler_file.unlink()
            update_count = covey.status(project).updates
            harness.restart(COORDINATOR)
        harness.wait_for_updates(update_count + 3)
        assert harness.stop(COORDINATOR) == 0
        summary = covey.status(project)
        assert "corrupt" not in harness.read_log(COORDINATOR, all_launches=True)
        assert summary.run == 1
        assert summary.updates - harness.read_log("pi").count("accepted") in (0, 1)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
