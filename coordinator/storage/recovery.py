"""Opens a run whose files may be corrupt, recovers as much of it as possible, and logs what was lost."""

import itertools
import logging
from dataclasses import replace
from functools import cache
from pathlib import Path

from coordinator.state.checkpoint import (
    ATTACHMENT_PREFIX,
    CANDIDATE_KEY,
    SERVED_KEY,
    TABLES_PREFIX,
    WEIGHTS_KEY,
    Checkpoint,
    EvaluationRecord,
    RunState,
)
from coordinator.storage.blob_store import BlobManifest
from coordinator.storage.run_store import (
    BACKUP_INTERVAL_VERSIONS,
    DATABASE_FILE,
    CorruptDatabaseError,
    RunStore,
    list_backups,
    read_save_marker,
)
from fleet_protocol import tensors
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import fsync_directory, remove_temporary_files, write_atomically
from fleet_protocol.keys import generate_id
from model_runtime.data import Array

logger = logging.getLogger("covey")

RESTORED_MARKER_FILE = "restored"
"""This file marks a database as restored from its backup, until the run has been renumbered and saved."""


def open_for_reading(run_directory: Path) -> RunStore:
    """Open the run's database, or its newest backup if the database is corrupt. No file is changed."""
    try:
        return _open_database(run_directory)
    except CorruptDatabaseError as error:
        store = _open_verified(_find_newest_backup(run_directory, error))
        database_path = run_directory / DATABASE_FILE
        logger.warning("%s is corrupt; this is its backup, of version %d", database_path, store.read_state().version)
        return store


def open_backup(run_directory: Path) -> RunStore:
    """Open the run's newest backup. A backup is replaced atomically and never modified."""
    error = CorruptDatabaseError(f"The run in {run_directory} has no backup yet.", hint="Try again shortly.")
    return _open_verified(_find_newest_backup(run_directory, error))


def open_for_writing(run_directory: Path) -> RunStore:
    """Open the run's database, after replacing it with its newest backup if it is corrupt.

    The caller must hold the workspace lock, and call `recover_checkpoint` before it saves a checkpoint.
    """
    remove_temporary_files(run_directory)
    try:
        return _open_database(run_directory)
    except CorruptDatabaseError as error:
        backup_path = _find_newest_backup(run_directory, error)
    with _open_verified(backup_path):
        write_atomically(run_directory / RESTORED_MARKER_FILE, b"")
    _quarantine_database(run_directory)
    write_atomically(run_directory / DATABASE_FILE, backup_path.read_bytes())
    return RunStore(run_directory)


def recover_checkpoint(store: RunStore) -> Checkpoint:
    """Return the last checkpoint if it is intact, and otherwise the newest one that the intact files yield."""
    store.enable_writes()
    run_directory = store.run_directory
    manifest = store.read_manifest()
    checkpoint = _read_intact_blobs(store, manifest)
    state = checkpoint.state
    next_version = state.version + 1
    was_restored = (run_directory / RESTORED_MARKER_FILE).exists()
    if was_restored:
        _log_restored_backup(run_directory, state)
        next_version = max(next_version, max(list_backups(run_directory), default=0) + BACKUP_INTERVAL_VERSIONS)
    lost_keys = manifest.array_digests.keys() - checkpoint.arrays.keys() - checkpoint.per_device_vectors.keys()
    is_training_state_lost = bool(lost_keys - {CANDIDATE_KEY, SERVED_KEY})
    if is_training_state_lost:
        checkpoint = _reset_to_intact_weights(store, checkpoint, manifest)
    elif lost_keys or len(checkpoint.versions) < len(manifest.version_digests):
        logger.warning("a weight file in %s is corrupt; it is replaced, with no update lost", run_directory)
    checkpoint.arrays.setdefault(CANDIDATE_KEY, checkpoint.arrays[WEIGHTS_KEY])
    if SERVED_KEY in lost_keys:
        _replace_served_model(store, checkpoint, manifest)
    if was_restored or is_training_state_lost or state.version not in checkpoint.versions:
        checkpoint = _renumber_checkpoint(checkpoint, next_version)
        store.save_checkpoint(checkpoint)
        (run_directory / RESTORED_MARKER_FILE).unlink(missing_ok=True)
    return checkpoint


def _read_intact_blobs(store: RunStore, manifest: BlobManifest) -> Checkpoint:
    """Return the stored checkpoint without the versions and arrays whose files are missing or corrupt."""
    checkpoint = Checkpoint(store.read_state(), {}, {}, store.read_devices())
    for version, digest in manifest.version_digests.items():
        if blob := store.blob_store.read_blob(digest):
            checkpoint.versions[version] = blob
    read_array = cache(store.blob_store.read_array)
    for key, digest in manifest.array_digests.items():
        if key.startswith((TABLES_PREFIX, ATTACHMENT_PREFIX)):
            if vector := store.blob_store.read_spillable_vector(digest):
                checkpoint.per_device_vectors[key] = vector
        elif (array := read_array(digest)) is not None:
            checkpoint.arrays[key] = array
    return checkpoint


def _quarantine_database(run_directory: Path) -> None:
    """Move the corrupt database and its write-ahead log to a new `corrupt-N` directory, for later inspection."""
    # The database moves first, so that a crash cannot leave a seemingly intact one without its write-ahead log.
    paths = [path for suffix in ("", "-wal", "-shm") if (path := run_directory / f"{DATABASE_FILE}{suffix}").exists()]
    if not paths:
        return
    candidates = (run_directory / f"corrupt-{number}" for number in itertools.count(1))
    quarantine_directory = next(path for path in candidates if not path.exists())
    quarantine_directory.mkdir()
    for path in paths:
        path.rename(quarantine_directory / path.name)
    fsync_directory(quarantine_directory)
    logger.warning("moved the corrupt database to %s", quarantine_directory)


def _open_database(run_directory: Path) -> RunStore:
    # The marker is read before the database, because a running coordinator advances both.
    was_restored = (run_directory / RESTORED_MARKER_FILE).exists()
    min_save_count = 0 if was_restored else read_save_marker(run_directory)[0]
    return _open_verified(run_directory / DATABASE_FILE, min_save_count)


def _find_newest_backup(run_directory: Path, error_if_missing: CorruptDatabaseError) -> Path:
    backups = list_backups(run_directory)
    if not backups:
        raise error_if_missing
    return backups[max(backups)]


def _open_verified(database_path: Path, min_save_count: int = 0) -> RunStore:
    store = RunStore(database_path.parent, database_path.name)
    try:
        store.check_integrity(min_save_count)
    except CoveyError:
        store.__exit__()
        raise
    return store


def _log_restored_backup(run_directory: Path, state: RunState) -> None:
    _, saved_update_count = read_save_marker(run_directory)
    logger.warning(
        "%s was corrupt; resuming from its backup, of version %d. Lost: %d updates, which came after update %d",
        run_directory / DATABASE_FILE,
        state.version,
        max(0, saved_update_count - state.update_count),
        state.update_count,
    )


def _reset_to_intact_weights(store: RunStore, checkpoint: Checkpoint, manifest: BlobManifest) -> Checkpoint:
    """Return `checkpoint` with the newest intact weights, and without its buffer and the method's state."""
    state = checkpoint.state
    weights, version, update_count = _find_newest_weights(store, checkpoint, manifest)
    logger.warning(
        "weight files in %s are corrupt; resuming from version %d. Lost: %d updates, and the method's state",
        store.run_directory,
        version,
        state.update_count - update_count,
    )
    state.buffer = []
    state.builtin_notes = {}
    state.custom_notes = {}
    arrays = {WEIGHTS_KEY: weights}
    if SERVED_KEY in checkpoint.arrays:
        arrays[SERVED_KEY] = checkpoint.arrays[SERVED_KEY]
    return replace(checkpoint, arrays=arrays, per_device_vectors={})


def _find_newest_weights(store: RunStore, checkpoint: Checkpoint, manifest: BlobManifest) -> tuple[Array, int, int]:
    """Return the newest intact weights, their version, and the number of updates that they include."""
    state = checkpoint.state
    published_blob = checkpoint.versions.get(state.version)
    published_weights = tensors.view_weights(published_blob.data) if published_blob else None
    for weights in (checkpoint.arrays.get(WEIGHTS_KEY), published_weights, checkpoint.arrays.get(CANDIDATE_KEY)):
        if weights is not None:
            return weights, state.version, state.update_count - len(state.buffer)
    if rollback_point := _read_newest_rollback_point(store, manifest):
        weights, evaluation = rollback_point
        return weights, evaluation.version, evaluation.updates
    raise CoveyError(
        f"Every weight file in {store.run_directory} is corrupt.", hint="Start a new run with `covey run --fresh`."
    )


def _read_newest_rollback_point(store: RunStore, manifest: BlobManifest) -> tuple[Array, EvaluationRecord] | None:
    for point in reversed(manifest.rollback_points):
        if (weights := store.blob_store.read_array(point.digest)) is not None:
            return weights, point.evaluation
    return None


def _replace_served_model(store: RunStore, checkpoint: Checkpoint, manifest: BlobManifest) -> None:
    """Serve the newest intact rollback point, because the newest version may have collapsed.

    The newest version is evaluated again, and is served only if there is no rollback point.
    """
    state = checkpoint.state
    weights, evaluation = _read_newest_rollback_point(store, manifest) or (checkpoint.arrays[CANDIDATE_KEY], None)
    checkpoint.arrays[SERVED_KEY] = weights
    state.served_evaluation = state.last_evaluation = state.best_evaluation = evaluation
    logger.warning("the served model is corrupt; serving version %d", (evaluation or state).version)


def _renumber_checkpoint(checkpoint: Checkpoint, version: int) -> Checkpoint:
    """Return `checkpoint` with a new run ID and the number `version`.

    Devices may have seen versions and jobs whose records are lost, and their numbers must not be reused.
    """
    state = checkpoint.state.model_copy(
        update={"run_id": generate_id(), "version": version, "quantization_steps": None}
    )
    # The skipped numbers represent no training, so they do not count towards `[stop] versions`.
    skipped_count = version - checkpoint.state.version
    state.stop_origin = state.stop_origin.model_copy(update={"version": state.stop_origin.version + skipped_count})
    devices = [device.copy_after_renumbering() for device in checkpoint.devices]
    versions = {version: tensors.encode_weights(checkpoint.arrays[WEIGHTS_KEY])}
    return replace(checkpoint, state=state, versions=versions, devices=devices)
