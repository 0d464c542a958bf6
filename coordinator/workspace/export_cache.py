"""Caches a project's most recently used exports. Entries are validated when they are read, so no lock is needed."""

import hashlib
import json
import logging
import os
import shutil
import tempfile
from pathlib import Path

from coordinator.export import ExportRequest
from coordinator.export.imported_modules import read_imported_modules
from coordinator.workspace.export_inputs import compute_input_digest, is_modified_since
from coordinator.workspace.source_dependencies import scan_sources
from fleet_protocol.data_model import DataModel
from fleet_protocol.filesystem import fsync_directory, write_and_fsync

logger = logging.getLogger("covey")

CACHE_MANIFEST_FILE = "cache-manifest.json"
MAX_ENTRY_COUNT = 8
MAX_CACHE_BYTES = 1_000_000_000


class CacheManifest(DataModel):
    """Describes an export's files, and those of its inputs that are known only after the model has been imported."""

    cache_key: str
    input_paths: list[str]
    """The user modules that the export imported, and the files that they name in string literals."""
    variable_names: list[str]
    """The string literals of those modules that could be names of environment variables."""
    input_digest: str
    output_digests: dict[str, str]
    is_cache_hit: bool = False
    """Whether this copy of the export was restored from the cache."""

    @classmethod
    def read(cls, export_directory: Path, file_prefix: str = "") -> CacheManifest:
        return cls.model_validate(json.loads((export_directory / (file_prefix + CACHE_MANIFEST_FILE)).read_bytes()))

    def write(self, export_directory: Path) -> None:
        # pydantic's JSON encoder rejects a file name that is not UTF-8.
        (export_directory / CACHE_MANIFEST_FILE).write_text(json.dumps(self.model_dump()))

    def is_up_to_date(self) -> bool:
        return compute_input_digest(self.input_paths, self.variable_names) == self.input_digest


def write_cache_manifest(cache_key: str, request: ExportRequest, export_directory: Path, start_time_ns: int) -> None:
    """Mark the export that began at `start_time_ns` as cacheable, unless one of its inputs has changed since."""
    project_directory = request.project_directory or request.model_file.parent
    source_files = [request.model_file, *read_imported_modules(export_directory, project_directory)]
    if request.layout.reader:
        source_files.append(project_directory / request.layout.reader)
    scan = scan_sources(source_files, project_directory)
    paths = scan.python_files | scan.named_files
    input_paths = sorted(map(str, paths))
    variable_names = sorted(filter(str.isidentifier, scan.string_literals))
    manifest = CacheManifest(
        cache_key=cache_key,
        input_paths=input_paths,
        variable_names=variable_names,
        input_digest=compute_input_digest(input_paths, variable_names),
        output_digests=compute_output_digests(export_directory),
    )
    if not any(is_modified_since(path, start_time_ns) for path in paths):
        manifest.write(export_directory)


def compute_output_digests(export_directory: Path) -> dict[str, str]:
    """Return the SHA-256 digest of each file of an export, by name. Logs and cache manifests are omitted."""
    return {
        file.name: hashlib.sha256(file.read_bytes()).hexdigest()
        for file in export_directory.iterdir()
        if not file.name.endswith((".log", CACHE_MANIFEST_FILE))
    }


class ExportCache:
    def __init__(self, cache_directory: Path) -> None:
        self._directory = cache_directory

    def restore_export(self, cache_key: str, output_directory: Path) -> bool:
        """Copy the entry for `cache_key` to `output_directory` if it is intact and current, and return whether it was.

        Nothing outside `output_directory` is written.
        """
        entry_directory = self._directory / cache_key
        try:
            manifest = CacheManifest.read(entry_directory)
            if manifest.cache_key != cache_key or not manifest.is_up_to_date():
                return False
            contents = {name: (entry_directory / name).read_bytes() for name in manifest.output_digests}
        except OSError, ValueError:
            return False
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
        if digests != manifest.output_digests:
            return False
        for name, content in contents.items():
            write_and_fsync(output_directory / name, content)
        manifest.model_copy(update={"is_cache_hit": True}).write(output_directory)
        fsync_directory(output_directory)
        return True

    def store_exports(self, export_directory: Path) -> None:
        """Cache each export in `export_directory` that has a cache manifest, and delete that manifest.

        A failure is only logged, because its only effect is that the model is exported again.
        """
        for manifest_file in sorted(export_directory.glob(f"*{CACHE_MANIFEST_FILE}")):
            try:
                self._store_export(export_directory, manifest_file.name.removesuffix(CACHE_MANIFEST_FILE))
                self._evict_entries()
            except (OSError, ValueError) as error:
                logger.warning("cannot store the export in the cache %s: %s", self._directory, error)
            manifest_file.unlink()

    def _store_export(self, export_directory: Path, file_prefix: str) -> None:
        manifest = CacheManifest.read(export_directory, file_prefix)
        entry_directory = self._directory / manifest.cache_key
        if manifest.is_cache_hit and entry_directory.is_dir():
            entry_directory.touch()
        elif _get_directory_size(export_directory) <= MAX_CACHE_BYTES:
            self._directory.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._directory) as temporary_directory:
                for name in (*manifest.output_digests, CACHE_MANIFEST_FILE):
                    shutil.copyfile(export_directory / (file_prefix + name), Path(temporary_directory, name))
                _remove_entry(entry_directory)
                Path(temporary_directory).rename(entry_directory)

    def _evict_entries(self) -> None:
        """Remove the least recently used entries, including temporary directories that a killed process left."""
        total_bytes = 0
        for rank, entry in enumerate(sorted(self._directory.glob("*"), key=os.path.getmtime, reverse=True)):
            total_bytes += _get_directory_size(entry)
            if rank >= MAX_ENTRY_COUNT or total_bytes > MAX_CACHE_BYTES:
                _remove_entry(entry)


def _get_directory_size(directory: Path) -> int:
    return sum(file.stat().st_size for file in directory.glob("*"))


def _remove_entry(entry: Path) -> None:
    shutil.rmtree(entry, ignore_errors=True)
    if entry.is_file():
        entry.unlink()
