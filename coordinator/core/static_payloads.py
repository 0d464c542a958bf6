"""The payloads that never change during a run: the graphs, and the initial weights of local models."""

from functools import cache

from coordinator.export import ExportedModel
from fleet_protocol import tensors
from fleet_protocol.plans import TrainingPlan
from fleet_protocol.transfer import Blob


class StaticPayloads:
    """Builds each payload on first use, and caches it. Architecture 0 is the main model."""

    def __init__(self, model: ExportedModel) -> None:
        models = self._models = model.architectures
        self._get_graph = cache(
            lambda index, first_tensor: Blob.from_bytes(models[index].build_graph_payload(first_tensor))
        )
        self.get_initial_weights = cache(lambda index: tensors.encode_weights(models[index].initial_weights))
        self.get_evaluation_graphs = cache(self._build_evaluation_graphs)

    def get_training_graph(self, plan: TrainingPlan) -> Blob:
        return self._get_graph(plan.architecture or 0, plan.first_tensor)

    def select_architecture(self, max_weight_count: int | None) -> int:
        """Return the index of the largest model within `max_weight_count`, or of the smallest if none fits."""
        sizes = [model.spec.trainable_size for model in self._models]
        fitting_sizes = [size for size in sizes if max_weight_count is None or size <= max_weight_count]
        return sizes.index(max(fitting_sizes, default=min(sizes)))

    def _build_evaluation_graphs(self, architecture: int) -> list[Blob]:
        """Return the evaluation graph, followed by the training graph if it needs that graph's backbone."""
        payload, needs_backbone = self._models[architecture].build_evaluator_payload()
        graphs = [Blob.from_bytes(payload)]
        if needs_backbone:
            graphs.append(self._get_graph(architecture, 0))
        return graphs
