"""Favor (Wang et al. 2020): a trained network selects the devices of each round."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from coordinator.methods.pacing import UniformRoundSelection, sample_devices
from coordinator.methods.preset import PositiveFraction, Preset
from coordinator.methods.recipe import Recipe, RunContext
from coordinator.methods.selection.features import DeviceFeatureExtractor
from coordinator.methods.selection.job_sketches import SketchRecordingMean, has_trained
from coordinator.methods.selection.network import SelectorNetwork
from coordinator.methods.synchronous import FedAvg
from coordinator.state.fleet import Device
from model_runtime.data import Array

SELECTOR_FILE = "selector.safetensors"
MAX_CANDIDATE_COUNT = 32
"""Each selection scores at most this many devices, so that its cost does not grow with the fleet."""

SelectionPolicy = Callable[[Array, RunContext], int]
"""Takes one row of features for each candidate, and returns the index of the next device of the round."""


@dataclass(frozen=True)
class GreedyPolicy:
    network: SelectorNetwork

    def __call__(self, features: Array, run: RunContext) -> int:
        return self.network.select_best_index(features)


@dataclass(frozen=True)
class PolicyRoundSelection(UniformRoundSelection):
    """Selects devices one at a time by `policy`, or at random without one, plus every device that never trained."""

    policy: SelectionPolicy | None = None

    def _sample_round(self, run: RunContext, device_count: int) -> list[Device]:
        known_devices = [device for name, device in run.fleet.idle.items() if has_trained(name, run)]
        new_devices = [device for name, device in run.fleet.idle.items() if not has_trained(name, run)]
        if self.policy is None or device_count >= len(known_devices):
            return new_devices + sample_devices(known_devices, device_count, run)
        extractor = DeviceFeatureExtractor(known_devices, run)
        remaining_indices = list(range(len(known_devices)))
        selected_indices: list[int] = []
        while len(selected_indices) < device_count:
            candidate_indices = run.rng.sample(remaining_indices, min(len(remaining_indices), MAX_CANDIDATE_COUNT))
            features = extractor.compute_features(candidate_indices, selected_indices, device_count)
            selected_indices.append(candidate_indices[self.policy(features, run)])
            remaining_indices.remove(selected_indices[-1])
        return new_devices + [known_devices[index] for index in selected_indices]

    def conflict(self, recipe: Recipe) -> str | None:
        if not isinstance(recipe.combine, SketchRecordingMean):
            return "favor's select needs the sketches that its combine records; keep its combine, or replace select too"
        return super().conflict(recipe)


class Favor(Preset):
    """Runs rounds whose devices are selected by a network that `covey train-selector` trains (Wang et al. 2020)."""

    fraction: PositiveFraction = 0.1

    def list_input_files(self) -> tuple[str, ...]:
        return (SELECTOR_FILE,)

    def recipe(self) -> Recipe:
        if (content := self.get_file_content(SELECTOR_FILE)) is None:
            policy = None
            notice = f"there is no {SELECTOR_FILE}, so favor picks devices at random; `covey train-selector` makes one"
        else:
            policy = GreedyPolicy(SelectorNetwork.from_bytes(content, SELECTOR_FILE))
            notice = f"devices are picked by the network in {SELECTOR_FILE}"
        selection = PolicyRoundSelection(self.fraction, policy)
        return replace(FedAvg().recipe(), select=selection, combine=SketchRecordingMean("weight"), notices=(notice,))
