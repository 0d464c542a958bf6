"""Scores a model snapshot on the held-out samples, and saves it as the served model."""

import logging
from collections.abc import Callable
from functools import partial

from edge_agent.config.options import AgentOptions
from edge_agent.core.events import EvaluateModel
from edge_agent.data.dataset_watcher import DatasetWatcher
from edge_agent.evaluation.personalisation import EvaluationFactories, PersonalisationResult, personalise_and_score
from edge_agent.storage.served_model_store import ServedModelRecord, ServedModelStore
from edge_agent.storage.state_store import AgentStateStore
from edge_agent.training.client_state import ClientState
from edge_agent.training.procedures import Trainer
from fleet_protocol import tensors
from fleet_protocol.log_deduplicator import LogDeduplicator
from fleet_protocol.messages import EvaluationResult, ModelSnapshot
from fleet_protocol.transfer import BytesLike
from fleet_protocol.wire_types import BlobRef
from model_runtime.evaluator import GraphEvaluator
from model_runtime.spec import Vector

logger = logging.getLogger("covey.agent")

TrainerLoader = Callable[[BlobRef, Callable[[], bytes], BytesLike], Trainer]
"""Takes a graph's reference, a function that loads its payload, and weights for that graph."""


class SnapshotEvaluator:
    def __init__(
        self,
        dataset_watcher: DatasetWatcher,
        state_store: AgentStateStore,
        client_state: ClientState,
        served_model_store: ServedModelStore,
        options: AgentOptions,
        load_trainer: TrainerLoader,
    ) -> None:
        self._dataset_watcher = dataset_watcher
        self._state_store = state_store
        self._client_state = client_state
        self._served_model_store = served_model_store
        self._options = options
        self._load_trainer = load_trainer
        self._scorers: dict[BlobRef, GraphEvaluator] = {}
        self._logged_errors = LogDeduplicator(capacity=1, evict_oldest=True)

    def evaluate_snapshot(self, request: EvaluateModel) -> EvaluationResult:
        snapshot = request.snapshot
        result = PersonalisationResult()
        for graph in request.downloaded_graphs:
            self._state_store.save_snapshot_graph(snapshot, graph)
        if request.downloaded_graphs:
            self._scorers = {}
        factories = EvaluationFactories(
            partial(self._load_scorer, request),
            partial(self._load_local_scorer, request),
            partial(self._load_personal_trainer, request),
        )
        # A failure in either step must not stop training, and the global model is saved even if scoring fails.
        try:
            split = self._dataset_watcher.dataset.split
            client_state = self._client_state.get_run_vectors(snapshot.run_id)
            result = personalise_and_score(request, split, client_state, factories, self._options.share)
        except Exception as error:
            self._log_error(f"could not score version {snapshot.version}", error)
        try:
            if request.should_save and _is_servable(snapshot, result):
                self._save_served_model(request, result.personal_weights)
        except Exception as error:
            self._log_error(f"could not save version {snapshot.version}", error)
        return EvaluationResult(
            weights_digest=snapshot.weights.digest, is_served=snapshot.is_served, score=result.score
        )

    def _log_error(self, description: str, error: Exception) -> None:
        if self._logged_errors.try_add(repr(error)):
            logger.warning("%s: %s", description, error)

    def _save_served_model(self, request: EvaluateModel, personal_weights: Vector | None) -> None:
        snapshot = request.snapshot
        personal_spec = snapshot.personal_model_spec
        weights = request.weights if personal_weights is None else tensors.encode_weights(personal_weights)
        if not (
            self._state_store.try_consume_write_budget(weights.ref.size_bytes)
            or snapshot.is_final
            or not self._served_model_store.model_path.exists()
        ):
            return
        changes: dict[str, object] = {
            "weights": weights.ref,
            "personal_model_spec": None if personal_weights is None else personal_spec,
        }
        if personal_weights is not None and personal_spec and personal_spec.local_model_graphs:
            refs = personal_spec.local_model_graphs
            changes |= {"graph": refs[0], "backbone": refs[1] if len(refs) > 1 else None}
            graphs = [self._load_payload(request, ref) for ref in refs]
        else:
            graphs = self._state_store.load_snapshot_graphs(snapshot)
        snapshot = snapshot.model_copy(update=changes)
        self._served_model_store.save_model(
            ServedModelRecord(snapshot, self._dataset_watcher.data_config_bytes, bytes(weights.data)), graphs
        )
        model_prefix = "" if personal_weights is None else "the personal model of "
        logger.info("predictions now use %sversion %d", model_prefix, snapshot.version)

    def _load_scorer(self, request: EvaluateModel) -> GraphEvaluator:
        return self._get_cached_scorer(
            request.snapshot.graph, lambda: self._state_store.load_snapshot_graphs(request.snapshot)
        )

    def _load_local_scorer(self, request: EvaluateModel) -> GraphEvaluator:
        assert request.snapshot.personal_model_spec is not None
        refs = request.snapshot.personal_model_spec.local_model_graphs
        return self._get_cached_scorer(refs[0], lambda: [self._load_payload(request, ref) for ref in refs])

    def _get_cached_scorer(self, graph_ref: BlobRef, load_payloads: Callable[[], list[bytes]]) -> GraphEvaluator:
        """Return the evaluator for `graph_ref`, from a cache of at most two."""
        if graph_ref not in self._scorers:
            self._scorers = dict(list(self._scorers.items())[-1:])
            self._scorers[graph_ref] = GraphEvaluator.from_payloads(load_payloads(), self._options.threads)
        return self._scorers[graph_ref]

    def _load_personal_trainer(self, request: EvaluateModel) -> Trainer:
        personal_spec = request.snapshot.personal_model_spec
        assert personal_spec and personal_spec.training_graph
        return self._load_trainer(
            personal_spec.training_graph,
            partial(self._load_payload, request, personal_spec.training_graph),
            request.weights.data,
        )

    def _load_payload(self, request: EvaluateModel, ref: BlobRef) -> bytes:
        """Return the payload of `ref` from `request.personalisation_blobs`, or else the saved training graph."""
        blob = request.personalisation_blobs.get(ref.digest)
        return self._state_store.load_graph() if blob is None else bytes(blob.data)


def _is_servable(snapshot: ModelSnapshot, result: PersonalisationResult) -> bool:
    """Return whether to serve `snapshot`.

    In a run with local models the global model may be untrained, so it is served only if it scores better than the
    local model.
    """
    has_local_model = snapshot.personal_model_spec and snapshot.personal_model_spec.local_model_graphs
    was_compared = bool(result.score and result.score.personal)
    return not has_local_model or result.personal_weights is not None or was_compared
