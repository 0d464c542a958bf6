"""Loads the data of simulated devices, trains on it, and evaluates model snapshots on it."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, lru_cache

from coordinator.export import ExportedModel
from covey.fault_injection import FaultInjector
from covey.fleet.emulated_device import EmulatedDevice
from covey.fleet.progress_checks import EMPTY_PHASE_ERROR
from edge_agent.core.events import EvaluateModel, TrainingCompleted, TrainingFailed, TrainingRequest
from edge_agent.data.change_detector import DataChangeDetector
from edge_agent.data.preparation import PreparedDataset, create_unavailable_dataset, prepare_dataset
from edge_agent.evaluation.personalisation import EvaluationFactories, PersonalisationResult, personalise_and_score
from edge_agent.training.client_state import ClientState
from edge_agent.training.job_runner import StepCallback, run_training_job
from edge_agent.training.privacy_enforcer import PrivacyEnforcer
from edge_agent.training.procedures import estimate_step_cost
from fleet_protocol.disclosures import DISCLOSURE_NAMES
from fleet_protocol.messages import EvaluationResult
from fleet_protocol.plans import TrainingPlan
from fleet_protocol.transfer import Blob
from model_runtime.data_config import DataConfig
from model_runtime.graph_trainer import GraphTrainer
from model_runtime.lazy_array import iterate_chunks

_MAX_CACHED_DATASETS = 256
_FORWARD_PASSES_PER_STEP = 3
"""A training step is assumed to cost three forward passes."""


class SimulatedWorker:
    def __init__(self, devices: list[EmulatedDevice], model: ExportedModel, batch_size: int) -> None:
        self._devices = {device.name: device for device in devices}
        self._model = model
        self._batch_size = batch_size
        self._parse_data_config = cache(DataConfig.from_bytes)
        self._get_cached_dataset = lru_cache(_MAX_CACHED_DATASETS)(self._prepare_dataset)
        self.has_ignored_labels = cache(self._has_ignored_labels)
        self.current_phases: dict[str, int] = {}
        """The current data phase of each device whose data has changed. Its agent may not have loaded it yet."""
        self._loaded_phases: dict[str, tuple[int, DataChangeDetector]] = {}
        """The phase that each agent last loaded, and that agent's change detector."""
        self.client_states: dict[str, ClientState] = defaultdict(ClientState)
        self.fault_injectors = {
            device.name: FaultInjector(device.fault_spec) for device in devices if device.fault_spec
        }
        self.gradient_count = 0.0
        """The total compute of all jobs, in units of one supervised step."""
        self.on_evaluation: Callable[[str, EvaluateModel, PersonalisationResult], None] = lambda *_: None
        """A benchmark sets this callback to obtain each device's personal model."""
        self._architecture_indices: dict[str, int | None] = {}
        self._get_cached_trainer = cache(
            lambda index, first_tensor: GraphTrainer(self._get_architecture(index).prune_train_graph(first_tensor))
        )

    def get_prepared_dataset(self, device_name: str, data_config: Blob | None) -> PreparedDataset:
        phase, change_detector = self._loaded_phases.get(device_name, (0, None))
        return self._get_cached_dataset(device_name, data_config, phase, change_detector.era if change_detector else 0)

    def _has_ignored_labels(self, device_name: str) -> bool:
        spec = self._model.spec.data
        labels = iterate_chunks(self._devices[device_name].load_targets()) if spec.class_count else ()
        return not all(spec.compute_labelled_mask(chunk).all() for chunk in labels)

    def reload_if_changed(self, device_name: str) -> bool:
        """Load the device's current phase, and return whether it differs from the one last loaded."""
        loaded_phase, change_detector = self._loaded_phases.get(device_name, (0, None))
        phase = self.current_phases.get(device_name, 0)
        if phase == loaded_phase:
            return False
        phases = (phase,) if change_detector else (loaded_phase, phase)
        change_detector = change_detector or DataChangeDetector()
        for samples in filter(len, map(self._devices[device_name].load_samples, phases)):
            change_detector.update_era(samples)
        self._loaded_phases[device_name] = phase, change_detector
        return True

    def run_training_job(
        self,
        device_name: str,
        data_config: Blob | None,
        request: TrainingRequest,
        step_callback: StepCallback,
        privacy_enforcer: PrivacyEnforcer | None = None,
    ) -> TrainingCompleted | TrainingFailed:
        plan = request.job.plan
        dataset = self.get_prepared_dataset(device_name, data_config)
        if dataset.split is None:
            return TrainingFailed(request.job.id, dataset.status.unavailable_reason or "")
        self._architecture_indices[device_name] = plan.architecture
        injector = self.fault_injectors.get(device_name)
        training_function = injector.run_training_job if injector else run_training_job
        result = training_function(
            self._get_trainer(plan),
            dataset.split.training,
            request,
            step_callback,
            self.client_states[device_name],
            DISCLOSURE_NAMES,
            dataset.status.era,
            self._devices[device_name].min_samples,
            privacy_enforcer=privacy_enforcer,
        )
        if isinstance(result, TrainingCompleted):
            self.gradient_count += estimate_step_cost(plan) * result.step_count
        return result

    def evaluate_snapshot(
        self, device_name: str, data_config: Blob | None, request: EvaluateModel
    ) -> tuple[EvaluationResult, float]:
        """Return the evaluation's result, and its cost in training steps."""
        snapshot = request.snapshot
        plan = snapshot.personal_model_spec.plan if snapshot.personal_model_spec else None
        factories = EvaluationFactories(
            lambda: self._model.evaluator,
            lambda: self.get_local_model(device_name).evaluator,
            lambda: self._get_trainer(plan),
        )
        split = self.get_prepared_dataset(device_name, data_config).split
        run_vectors = self.client_states[device_name].get_run_vectors(snapshot.run_id)
        evaluation = personalise_and_score(request, split, run_vectors, factories, DISCLOSURE_NAMES)
        self.on_evaluation(device_name, request, evaluation)
        score = evaluation.score
        model_count = 2 if score and score.personal else 1
        cost_in_steps = score.samples * model_count / self._batch_size / _FORWARD_PASSES_PER_STEP if score else 0.0
        cost_in_steps += plan.steps * estimate_step_cost(plan) if plan else 0
        result = EvaluationResult(weights_digest=snapshot.weights.digest, is_served=snapshot.is_served, score=score)
        return result, cost_in_steps

    def get_local_model(self, device_name: str) -> ExportedModel:
        return self._get_architecture(self._architecture_indices.get(device_name))

    def _get_architecture(self, index: int | None) -> ExportedModel:
        return self._model.architectures[index] if index else self._model

    def _get_trainer(self, plan: TrainingPlan | None) -> GraphTrainer:
        assert plan is not None
        return self._get_cached_trainer(plan.architecture, plan.first_tensor)

    def _prepare_dataset(self, device_name: str, config_blob: Blob | None, phase: int, era: int) -> PreparedDataset:
        samples = self._devices[device_name].load_samples(phase)
        config_digest = config_blob.ref.short_digest if config_blob else None
        if not len(samples):
            return create_unavailable_dataset(EMPTY_PHASE_ERROR, config_digest, era)
        data_config = (
            self._parse_data_config(config_blob.data) if config_blob else DataConfig(data_spec=self._model.spec.data)
        )
        return prepare_dataset(
            samples, data_config, config_digest, DISCLOSURE_NAMES, era, self._devices[device_name].min_samples
        )
