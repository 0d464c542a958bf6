"""Downloads the data configuration and a job's payloads: its graph, its weights or a patch, and its attachments."""

from collections.abc import Iterable, Mapping

from fleet_protocol import codecs, tensors
from fleet_protocol.errors import ProtocolError
from fleet_protocol.messages import Job
from fleet_protocol.transfer import Blob, Chunk, DownloadTracker
from fleet_protocol.wire_types import BlobRef

MAX_DATA_CONFIG_BYTES = 4 * 2**20


def describe_memory_shortage(description: str, refs: Iterable[BlobRef], memory_limit_bytes: float) -> str | None:
    """Return why `refs` do not fit in `memory_limit_bytes`, or None if they do.

    Each payload is briefly held twice, while its digest is verified.
    """
    sizes = [ref.size_bytes for ref in set(refs)]
    required_bytes = sum(sizes) + max(sizes, default=0)
    if required_bytes <= memory_limit_bytes:
        return None
    limit_mb = memory_limit_bytes / 1e6
    return f"{description} needs {required_bytes / 1e6:,.0f} MB of memory, and this device has {limit_mb:,.0f}"


def list_job_payloads(job: Job) -> list[BlobRef]:
    return [job.graph, job.weights, *([job.patch.payload] if job.patch else []), *(job.plan.attached or {}).values()]


class JobDownloader:
    def __init__(self, cached_graph_digest: str | None) -> None:
        self.cached_graph_digest = cached_graph_digest
        self.weights: Blob | None = None
        """The most recently verified weights. They belong to the current job once `downloads` is empty."""
        self.attachments: dict[str, bytes] = {}
        self._attachment_refs: Mapping[str, BlobRef] = {}
        self.downloads = DownloadTracker()

    def start_downloads(self, job: Job, now: float, attachments: Mapping[str, bytes] | None = None) -> None:
        """Request the payloads of `job` that are not cached. A download in progress continues if `job` needs it too."""
        required_refs = [] if job.graph.digest == self.cached_graph_digest else [job.graph]
        cached_digest = self.weights.ref.digest if self.weights else None
        if job.patch and job.patch.base_digest in (None, cached_digest) and cached_digest != job.weights.digest:
            required_refs.append(job.patch.payload)
        elif cached_digest != job.weights.digest:
            self.weights = None
            required_refs.append(job.weights)
        refs = job.plan.attached or {}
        cached_attachments = {self._attachment_refs[name]: data for name, data in self.attachments.items()}
        self.attachments = dict(
            attachments or {name: cached_attachments[ref] for name, ref in refs.items() if ref in cached_attachments}
        )
        self._attachment_refs = refs
        missing_attachments = [ref for name, ref in refs.items() if name not in self.attachments]
        pushed_ref = job.patch.payload if job.patch else job.weights
        is_pushed = job.are_weights_pushed and pushed_ref not in missing_attachments
        self.downloads.set_downloads(required_refs + missing_attachments, now, [pushed_ref] if is_pushed else [])

    def handle_chunk(self, job: Job, chunk: Chunk, now: float) -> Blob | None:
        """Return the graph if `chunk` completes it. After a `ProtocolError`, the download continues."""
        if (blob := self.downloads.receive_chunk(chunk, now)) is None:
            return None
        if blob.ref == job.graph:
            self.cached_graph_digest = blob.ref.digest
            return blob
        names = [name for name, ref in (job.plan.attached or {}).items() if ref == blob.ref]
        self.attachments |= {name: bytes(blob.data) for name in names}
        if names and blob.ref != job.weights:
            return None
        try:
            self.weights = blob if blob.ref == job.weights else self._apply_patch(job, blob)
        except ProtocolError:
            self.downloads.add_download(job.weights, now)
            raise
        return None

    def _apply_patch(self, job: Job, patch: Blob) -> Blob:
        base_weights = (
            tensors.view_weights(self.weights.data) if self.weights and job.patch and job.patch.base_digest else None
        )
        weights = patch.patched_weights or codecs.apply_patch(base_weights, patch.data, job.weights.size_bytes // 4)
        if weights.ref != job.weights:
            raise ProtocolError("the patched weights do not match job.weights, so the full weights will be fetched")
        return weights


class DataConfigDownloader:
    """Tracks a data configuration from its announcement until the dataset has been loaded with it."""

    def __init__(self) -> None:
        self.downloads = DownloadTracker()
        self._pending_tags: list[str | None] = []
        """The tag (short digest) of the pending configuration. It is in a list because None is the default's tag."""

    @property
    def is_pending(self) -> bool:
        return bool(self._pending_tags)

    def start_download(self, data_config_ref: BlobRef | None, current_tag: str | None, now: float) -> bool:
        """Return whether `data_config_ref` is new. It is not downloaded if it exceeds `MAX_DATA_CONFIG_BYTES`."""
        tag = data_config_ref.short_digest if data_config_ref else None
        if [tag] == (self._pending_tags or [current_tag]):
            return False
        self._pending_tags = [tag]
        self.downloads.clear()
        if data_config_ref and data_config_ref.size_bytes <= MAX_DATA_CONFIG_BYTES:
            self.downloads.add_download(data_config_ref, now)
        return True

    def mark_applied(self, tag: str | None) -> None:
        if self._pending_tags == [tag]:
            self._pending_tags = []
            self.downloads.clear()
