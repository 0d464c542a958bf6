"""Model topologies: the fleet trains one shared model, or each device trains a local model.

`CoordinatorCore` selects one topology on construction. No other module of `coordinator.core` distinguishes the two.
"""

from typing import Literal, Protocol

from coordinator.config.settings import Settings
from coordinator.core.aggregation.validation import LocalModelUpdateValidator, UpdateValidator
from coordinator.core.aggregation.version_store import ModelVersionStore
from coordinator.core.sessions import JobOffer
from coordinator.core.static_payloads import StaticPayloads
from coordinator.methods.recipe import Recipe
from coordinator.state.checkpoint import (
    AggregatedMetrics,
    AggregatedPersonalMetrics,
    EvaluationRecord,
    compute_selection_metric,
)
from coordinator.state.fleet import Device
from coordinator.state.forgetting import Recalls
from fleet_protocol.messages import Job
from fleet_protocol.plans import TrainingPlan
from fleet_protocol.transfer import Blob
from model_runtime.spec import ModelSpec

DeviceEvaluationPolicy = Literal["none", "collapses", "all"]
"""The versions that devices evaluate even if there is a test set, which cannot score their personal models.

`collapses` selects the versions that appear to have collapsed on the test set.
"""

ServedMetrics = tuple[AggregatedMetrics | AggregatedPersonalMetrics, Recalls]


class ModelTopology(Protocol):
    validator: UpdateValidator
    """The validator of updates that are sent without privacy protection."""
    device_evaluation_policy: DeviceEvaluationPolicy

    def assign_model(self, plan: TrainingPlan, device: Device) -> TrainingPlan:
        """Return `plan` for the model, or the part of it, that fits the memory of `device`."""

    def get_base_weights(self, plan: TrainingPlan) -> Blob:
        """Return the weights that a new job with `plan` refers to."""

    def create_job_offer(self, job: Job, cached_version: int | None) -> JobOffer | None:
        """Return the offer for a device that has `cached_version`, or `None` if the job's weights were pruned."""

    def get_local_model_graphs(self, device: Device) -> list[Blob]:
        """Return the graphs that evaluate the local model of `device`. The list is empty if it has none."""

    def select_served_metrics(self, metrics: AggregatedMetrics) -> ServedMetrics:
        """Return the part of `metrics` that describes the models that devices serve, and the recall of each class."""

    def add_held_out_metrics(self, record: EvaluationRecord, metrics: AggregatedMetrics) -> EvaluationRecord:
        """Return a copy of `record` with those of `metrics` that describe a trained model."""

    def get_required_traffic(self, byte_count: int) -> int:
        """Return the bytes of training traffic that must precede the next snapshot, given the nominal `byte_count`."""


class SharedModelTopology:
    """Every job starts from a published version, and its update is a delta of the shared weights."""

    def __init__(self, settings: Settings, recipe: Recipe, spec: ModelSpec, version_store: ModelVersionStore) -> None:
        self.validator = UpdateValidator(spec)
        has_personal_scores = settings.data.test and recipe.is_personal and settings.held_out_fraction
        self.device_evaluation_policy: DeviceEvaluationPolicy = "collapses" if has_personal_scores else "none"
        self._spec = spec
        self._upload_codec = recipe.compression.upload_codec
        self._version_store = version_store

    def assign_model(self, plan: TrainingPlan, device: Device) -> TrainingPlan:
        limit = device.max_weight_count
        first_tensor = 0 if limit is None else self._spec.find_first_trained_tensor(limit)
        return plan.model_copy(update={"first_tensor": first_tensor, "upload": self._upload_codec})

    def get_base_weights(self, plan: TrainingPlan) -> Blob:
        return self._version_store.latest_blob

    def create_job_offer(self, job: Job, cached_version: int | None) -> JobOffer | None:
        store = self._version_store
        if (weights := store.versions.get(job.version)) is None:
            return None
        is_cached = job.version == cached_version
        if job.version == store.latest_version and not is_cached and (encoded_patch := store.get_patch(cached_version)):
            patch, payload = encoded_patch
            return JobOffer(job.model_copy(update={"patch": patch}), payload, should_push=True)
        return JobOffer(job, weights, should_push=not is_cached)

    def get_local_model_graphs(self, device: Device) -> list[Blob]:
        return []

    def select_served_metrics(self, metrics: AggregatedMetrics) -> ServedMetrics:
        # Each device serves the better of its two models, so the fleet does at least as well as the better aggregate.
        personal = metrics.personal
        if personal and compute_selection_metric(personal) >= compute_selection_metric(metrics):
            return personal, metrics.recalls
        return metrics, metrics.recalls

    def add_held_out_metrics(self, record: EvaluationRecord, metrics: AggregatedMetrics) -> EvaluationRecord:
        return record.with_held_out_metrics(metrics, uses_local_models=False)

    def get_required_traffic(self, byte_count: int) -> int:
        return byte_count


class LocalModelTopology:
    """Each device keeps its own weights, and returns only the vectors that its plan requests."""

    def __init__(self, settings: Settings, spec: ModelSpec, payloads: StaticPayloads) -> None:
        self.validator: UpdateValidator = LocalModelUpdateValidator(spec)
        self.device_evaluation_policy: DeviceEvaluationPolicy = "all" if settings.data.test else "none"
        self._payloads = payloads

    def assign_model(self, plan: TrainingPlan, device: Device) -> TrainingPlan:
        return plan.model_copy(update={"architecture": self._payloads.select_architecture(device.max_weight_count)})

    def get_base_weights(self, plan: TrainingPlan) -> Blob:
        return self._payloads.get_initial_weights(plan.architecture or 0)

    def create_job_offer(self, job: Job, cached_version: int | None) -> JobOffer | None:
        return JobOffer(job, self.get_base_weights(job.plan), should_push=False)

    def get_local_model_graphs(self, device: Device) -> list[Blob]:
        return self._payloads.get_evaluation_graphs(self._payloads.select_architecture(device.max_weight_count))

    def select_served_metrics(self, metrics: AggregatedMetrics) -> ServedMetrics:
        # The recalls are those of the global model, which is untrained.
        return metrics.personal or metrics, ()

    def add_held_out_metrics(self, record: EvaluationRecord, metrics: AggregatedMetrics) -> EvaluationRecord:
        return record.with_held_out_metrics(metrics, uses_local_models=True)

    def get_required_traffic(self, byte_count: int) -> int:
        # Training transfers no weights, so no positive threshold would ever be reached.
        return 0
