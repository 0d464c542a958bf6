"""An in-memory fleet whose devices evaluate each version on their held-out samples.

The accuracy on a device is exp(-(w - y)^2), where w is the model's only weight and y is the device's mean target.
"""

import math

import numpy as np

from coordinator.core.evaluation.scheduler import ServingOptions
from edge_agent.core.events import EvaluateModel, LoadDataset
from edge_agent.core.snapshot_downloader import SnapshotDownloader
from edge_agent.core.state_machine import AgentCore
from edge_agent.data.preparation import prepare_dataset
from fleet_protocol import tensors
from fleet_protocol.disclosures import DISCLOSURE_NAMES
from fleet_protocol.events import Connected
from fleet_protocol.keys import generate_id
from fleet_protocol.messages import EvaluationResult, HeldOutScore
from model_runtime.data_config import DataConfig
from tests.support.memory_fleet import MemoryFleet
from tests.support.quadratic_model import make_quadratic_spec

CLASSIFIER_SPEC = make_quadratic_spec(weight_count=1)
CLASSIFIER_SPEC = CLASSIFIER_SPEC.model_copy(
    update={"data": CLASSIFIER_SPEC.data.model_copy(update={"class_count": 2})}
)


class EvaluationFleet(MemoryFleet):
    serving_options = ServingOptions(should_deploy=True)

    def __init__(self, settings, *, served_models=None, **options):
        """`served_models` maps each device name to its served model from an earlier run.

        The served model is the version that the coordinator deploys to the devices for inference.
        """
        self.served_models = served_models or {}
        self.prepared_datasets = {}
        self.allowed_disclosures = {}
        self.evaluation_duration_s = {}
        settings = {"method": {"name": "fedbuff", "buffer_size": 1}, "training": {"steps": 2}} | settings
        super().__init__(settings, spec=CLASSIFIER_SPEC, **options)

    def add_device(
        self, name, samples, job_duration_s=1.0, allowed_disclosures=DISCLOSURE_NAMES, evaluation_duration_s=0.1
    ):
        session_id = generate_id()
        served_model = self.served_models.get(name)
        downloader = SnapshotDownloader(served_snapshot=served_model.snapshot if served_model else None)
        core = AgentCore(session_id, len(samples), snapshot_downloader=downloader)
        self.agents[name] = (core, session_id, samples, job_duration_s)
        self.allowed_disclosures[name] = allowed_disclosures
        self.evaluation_duration_s[name] = evaluation_duration_s
        self.deliver_to_agent(name, Connected())
        return self

    def _perform_action(self, name, action):
        core, _, samples, _ = self.agents[name]
        match action:
            case LoadDataset(data_config):
                self.prepared_datasets[name] = prepare_dataset(
                    samples,
                    DataConfig.from_bytes(data_config.data),
                    data_config.ref.short_digest,
                    self.allowed_disclosures[name],
                    min_samples=1,
                )
                result = self.prepared_datasets[name].status
                delay_s = 0.1
            case EvaluateModel(snapshot):
                if action.should_save:
                    self.served_models[name] = action
                score = self._compute_score(name, action) if action.should_score else None
                result = EvaluationResult(
                    weights_digest=snapshot.weights.digest, is_served=snapshot.is_served, score=score
                )
                delay_s = self.evaluation_duration_s[name]
            case _:
                return super()._perform_action(name, action)
        return self._schedule_after(
            delay_s, lambda: self.agents[name][0] is core and self.deliver_to_agent(name, result)
        )

    def _compute_score(self, name, request):
        held_out = self.prepared_datasets[name].split.held_out
        loss = float(tensors.view_weights(request.weights.data)[0] - np.mean(held_out.y[:])) ** 2
        return HeldOutScore(
            version=request.snapshot.version, samples=len(held_out), loss=loss, accuracy=math.exp(-loss)
        )

    def deliver_to_coordinator(self, event):
        self.core.state.bytes_up += 100
        super().deliver_to_coordinator(event)
