"""Write `format_v1/` with the code of commit 61f7325. The README beside this directory gives the command."""

import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from compression import zstd
from pathlib import Path

import fleet_runs
import method_runs
import records
import wire

import covey

RELEASED_COMMIT = "61f7325"
OUTPUT_DIRECTORY = Path(__file__).resolve().parent.parent / "format_v1"
ZSTANDARD_MAGIC = b"\x28\xb5\x2f\xfd"
# Logs, the export cache and its manifests contain absolute paths. No run needs them to resume.
EXCLUDED_NAMES = {"scratch", "exports", "receipt.json", "export.log", "__pycache__", "run.db-shm"}


def check_released_commit():
    checkout = Path(covey.__file__).parent
    command = ["git", "describe", "--always", "--dirty", "--abbrev=7", "--exclude=*"]
    commit = subprocess.check_output(command, cwd=checkout, text=True).strip()
    if commit != RELEASED_COMMIT:
        sys.exit(f"covey is imported from commit {commit}; expected a clean checkout of {RELEASED_COMMIT}.")


def check_no_local_names(name, content):
    if content.startswith(ZSTANDARD_MAGIC):
        content = zstd.decompress(content)
    directories = [tempfile.gettempdir(), sys.prefix, sys.base_prefix, Path.home(), Path(covey.__file__).parent]
    patterns = [re.escape(f"{directory}/") for directory in directories]
    patterns.append(f'["/ ]{re.escape(os.uname().nodename)}[".: ][ -~]{{4}}')
    if match := re.search("|".join(patterns).encode(), content):
        sys.exit(f"{name} contains the local path or host name {match[0]!r}.")


def write_archive(root, output_path):
    """Write only names and contents, because tar headers would otherwise hold the local user's name."""
    with tarfile.open(output_path, "w:xz", preset=9) as archive:
        for path in sorted(root.rglob("*")):
            relative_path = path.relative_to(root)
            if path.is_dir() or EXCLUDED_NAMES.intersection(relative_path.parts):
                continue
            content = path.read_bytes()
            check_no_local_names(relative_path, content)
            member = tarfile.TarInfo(str(relative_path))
            member.size = len(content)
            member.mode = path.stat().st_mode & 0o777
            archive.addfile(member, io.BytesIO(content))


def main():
    check_released_commit()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory) / "fixtures"
        work_directory = Path(temporary_directory) / "work"
        work_directory.mkdir()
        os.environ["XDG_CONFIG_HOME"] = str(root / "config")
        fleet_runs.write_plain_run(root / "plain", work_directory)
        fleet_runs.write_private_run(root / "private", work_directory)
        method_runs.write_method_runs(root / "methods")
        records.write_records(root / "records")
        write_archive(root, OUTPUT_DIRECTORY / "state.tar.xz")
    (OUTPUT_DIRECTORY / "wire.json").write_text(json.dumps(wire.build_wire_fixture(), indent=1) + "\n")


main()
