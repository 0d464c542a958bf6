"""Gives parts access to the model and to the public set, a data set that is stored on the coordinator."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from coordinator.export import ExportedModel
from model_runtime.data import Samples
from model_runtime.graph_trainer import GraphTrainer
from model_runtime.scaling import FeatureScaling
from model_runtime.spec import Vector


@dataclass(frozen=True)
class PublicSetScore:
    loss: float
    entropy: float
    """The mean entropy of the predictions, from 0 for a one-hot distribution to 1 for a uniform one."""


class ServerModel:
    def __init__(
        self, model: ExportedModel, public_samples: Samples | None, get_scaling: Callable[[], FeatureScaling | None]
    ) -> None:
        self.model = model
        self._raw_public_samples = public_samples
        self._get_scaling = get_scaling

    @cached_property
    def trainer(self) -> GraphTrainer:
        """A trainer with the recipe's `abilities`. Parts share it, so each must load the weights that it needs."""
        return GraphTrainer(self.model.train_graph)

    @property
    def public_samples(self) -> Samples:
        """The scaled public set, which exists only if a part has `needs_public_set`."""
        return self._labelled_public_samples.apply_scaling(self._get_scaling())

    @cached_property
    def _labelled_public_samples(self) -> Samples:
        assert self._raw_public_samples is not None
        return self._raw_public_samples.require_labelled(self.model.spec.data)

    def evaluate_on_public_set(self, weights: Vector) -> PublicSetScore:
        """Score `weights`, which must include the normalization statistics."""
        score = self.model.evaluate(weights, self.public_samples, with_entropy=True)
        return PublicSetScore(score.loss, score.entropy)
