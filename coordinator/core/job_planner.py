"""Builds, from the recipe, the plan of a device's next job and the specification of its personal model."""

import random
import weakref
from dataclasses import dataclass, field

from coordinator.config.settings import Settings
from coordinator.core.aggregation.aggregator import Aggregator
from coordinator.core.static_payloads import StaticPayloads
from coordinator.core.topology import ModelTopology
from coordinator.methods.recipe import Recipe
from coordinator.state.fleet import Device
from fleet_protocol import tensors
from fleet_protocol.plans import PersonalModelSpec, TrainingPlan
from fleet_protocol.transfer import Blob
from model_runtime.spec import Vector


@dataclass(frozen=True)
class JobPlanner:
    settings: Settings
    recipe: Recipe
    aggregator: Aggregator
    payloads: StaticPayloads
    topology: ModelTopology
    _blobs_by_vector_id: dict[int, Blob] = field(default_factory=dict, init=False)

    def plan_job(self, device: Device) -> TrainingPlan:
        run = self.aggregator.run
        recipe = self.recipe
        rate_factor = recipe.schedule(run)
        plan = recipe.local(self._create_base_plan(device, recipe.steps(device, run), rate_factor), device, run)
        attached = self.aggregator.attachments.set_vectors(device.name, recipe.attach(device, run))
        return plan.model_copy(update={"attached": attached}) if attached else plan

    def plan_personalization(self, device: Device) -> tuple[PersonalModelSpec | None, list[Blob]]:
        """Return how `device` derives its personal model from a snapshot, and the payloads that it needs."""
        if graphs := self.topology.get_local_model_graphs(device):
            return PersonalModelSpec(local_model_graphs=tuple(graph.ref for graph in graphs)), graphs
        if self.recipe.personalise is None:
            return None, []
        base_plan = self._create_base_plan(device, 1, 1.0).model_copy(update={"upload": None, "deadline_s": None})
        if (tailoring := self.recipe.personalise(base_plan, device, self.aggregator.run)) is None:
            return None, []
        start = None if tailoring.start is None else self._encode_cached(tailoring.start)
        graph = self.payloads.get_training_graph(tailoring.plan) if tailoring.plan else None
        attached = {name: self._encode_cached(vector) for name, vector in tailoring.attached.items()}
        refs = {name: blob.ref for name, blob in attached.items()} or None
        spec = PersonalModelSpec(
            start_weights=start.ref if start else None,
            plan=tailoring.plan.model_copy(update={"attached": refs}) if tailoring.plan else None,
            training_graph=graph.ref if graph else None,
        )
        return spec, [*filter(None, (start, graph)), *attached.values()]

    def _encode_cached(self, vector: Vector) -> Blob:
        """Encode `vector` once for all the devices that share it. This is safe: no recipe part mutates an array."""
        if id(vector) not in self._blobs_by_vector_id:
            self._blobs_by_vector_id[id(vector)] = tensors.encode_weights(vector)
            weakref.finalize(vector, self._blobs_by_vector_id.pop, id(vector))
        return self._blobs_by_vector_id[id(vector)]

    def _create_base_plan(self, device: Device, step_count: int, rate_factor: float) -> TrainingPlan:
        seed = random.Random(f"{self.settings.seed}/{device.name}/{device.job_count}").getrandbits(32)
        return self.topology.assign_model(self.settings.training.create_plan(step_count, seed, rate_factor), device)
