"""Downloads model snapshots, which the agent scores on its held-out samples or saves for predictions."""

import logging
import math
from collections.abc import Iterable

from edge_agent.core.downloaders import JobDownloader, describe_memory_shortage
from edge_agent.core.events import EvaluateModel
from fleet_protocol.events import LogMessage
from fleet_protocol.messages import ChunkRequest, EvaluationResult, ModelSnapshot
from fleet_protocol.transfer import Blob, Chunk, DownloadTracker


class SnapshotDownloader:
    def __init__(
        self,
        cached_graph_digests: Iterable[str | None] = (),
        served_snapshot: ModelSnapshot | None = None,
        memory_limit_bytes: float = math.inf,
    ) -> None:
        """`cached_graph_digests` identify the last snapshot's graphs. `served_snapshot` describes the served model."""
        self.downloads = DownloadTracker()
        self._cached_graph_digests = set(cached_graph_digests)
        self._served_snapshot = served_snapshot
        self._memory_limit_bytes = memory_limit_bytes
        self._downloaded_graphs: list[Blob] = []
        self._weights: Blob | None = None
        self._personal_blobs: dict[str, Blob] = {}
        self._offered_snapshot: ModelSnapshot | None = None
        self._result: EvaluationResult | None = None
        self._should_score = self._is_evaluating = False

    def handle_offer(
        self, snapshot: ModelSnapshot, has_held_out_samples: bool, job_downloader: JobDownloader, now: float
    ) -> EvaluateModel | EvaluationResult | ChunkRequest | LogMessage | None:
        """Return the next action for `snapshot`, if any.

        The coordinator repeats an offer until it gets a result, so an offer can be ignored.
        """
        if self._is_evaluating:
            # An empty request tells the coordinator that the evaluation is still in progress.
            return ChunkRequest(digest=snapshot.weights.digest, byte_ranges=())
        if snapshot == self._offered_snapshot:
            return self._result
        personal_spec = snapshot.personal_model_spec
        personal_refs = personal_spec.payloads if personal_spec else []
        shared_graphs = (snapshot.backbone, personal_spec and personal_spec.training_graph)
        if any(ref and ref.digest in job_downloader.downloads for ref in shared_graphs):
            return None
        has_scored = self._result and self._result.score and self._result.weights_digest == snapshot.weights.digest
        self._offered_snapshot = snapshot
        self._result = None
        self._should_score = has_held_out_samples and bool(personal_refs or not has_scored)
        empty_result = EvaluationResult(weights_digest=snapshot.weights.digest, is_served=snapshot.is_served)
        if not self._should_score and not self._should_save(snapshot):
            self.downloads.clear()
            return self.record_result(empty_result)
        refs = [*snapshot.graphs, snapshot.weights, *personal_refs]
        if reason := describe_memory_shortage("the model", refs, self._memory_limit_bytes):
            self.downloads.clear()
            # The repeated offer gets this result, so that the coordinator does not wait.
            self.record_result(empty_result)
            return LogMessage(f"declined version {snapshot.version}: {reason}", logging.WARNING)
        if self._weights and self._weights.ref != snapshot.weights:
            self._weights = None
        self._cached_graph_digests &= {graph.digest for graph in snapshot.graphs}
        cached_digests = {*self._cached_graph_digests, job_downloader.cached_graph_digest}
        required_refs = [graph for graph in snapshot.graphs if graph.digest not in cached_digests]
        cached_blobs = dict(self._personal_blobs)
        if self._weights:
            cached_blobs[self._weights.ref.digest] = self._weights
        self._personal_blobs = {
            ref.digest: cached_blobs[ref.digest] for ref in personal_refs if ref.digest in cached_blobs
        }
        cached_digests = {*self._personal_blobs, job_downloader.cached_graph_digest}
        required_refs += [ref for ref in personal_refs if ref.digest not in cached_digests]
        self.downloads.set_downloads(required_refs if self._weights else [*required_refs, snapshot.weights], now)
        return self._evaluate_if_ready(snapshot)

    def handle_chunk(self, chunk: Chunk, now: float) -> EvaluateModel | None:
        snapshot = self._offered_snapshot
        if not (snapshot and (blob := self.downloads.receive_chunk(chunk, now))):
            return None
        if snapshot.personal_model_spec and blob.ref in snapshot.personal_model_spec.payloads:
            self._personal_blobs[blob.ref.digest] = blob
        if blob.ref in snapshot.graphs and blob.ref.digest not in self._cached_graph_digests:
            self._downloaded_graphs.append(blob)
            self._cached_graph_digests.add(blob.ref.digest)
        elif blob.ref == snapshot.weights:
            self._weights = blob
        return self._evaluate_if_ready(snapshot)

    def record_result(self, result: EvaluationResult) -> EvaluationResult:
        self._result = result
        self._is_evaluating = False
        # Scored weights may be served next. Served weights are already on disk.
        self._weights = None if result.is_served else self._weights
        return result

    def reset_run_state(self) -> None:
        self.downloads.clear()
        self._weights = self._offered_snapshot = self._result = None
        self._personal_blobs = {}

    def _evaluate_if_ready(self, snapshot: ModelSnapshot) -> EvaluateModel | None:
        if self.downloads or not self._weights:
            return None
        request = EvaluateModel(
            snapshot,
            self._weights,
            self._downloaded_graphs,
            self._should_score,
            self._should_save(snapshot),
            dict(self._personal_blobs),
        )
        self._downloaded_graphs = []
        self._is_evaluating = True
        # The write budget may skip saving any snapshot except the final one.
        self._served_snapshot = snapshot if request.should_save else self._served_snapshot
        return request

    def _should_save(self, snapshot: ModelSnapshot) -> bool:
        """Return whether to serve `snapshot`. A new run's early versions must not replace a better served model."""
        served = self._served_snapshot
        if not snapshot.is_served or served is None:
            return snapshot.is_served
        if served.run_id == snapshot.run_id:
            return (snapshot.version, snapshot.is_final) > (served.version, served.is_final)
        is_comparable = snapshot.personal_model_spec is not None or served.personal_model_spec is None
        return snapshot.is_final or (is_comparable and _get_selection_metric(snapshot) >= _get_selection_metric(served))


def _get_selection_metric(snapshot: ModelSnapshot) -> float:
    return -math.inf if snapshot.selection_metric is None else snapshot.selection_metric
