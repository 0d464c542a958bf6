"""The registry of presets by method name."""

from coordinator.methods.asynchronous import DelayAdaptive, Fadas, FedAsync, FedBuff
from coordinator.methods.ca2fl import Ca2fl
from coordinator.methods.default import DefaultPreset
from coordinator.methods.drift.feddc import FedDc
from coordinator.methods.drift.fedftg import FedFtg
from coordinator.methods.fedcompass import FedCompass
from coordinator.methods.fedfix import FedFix
from coordinator.methods.forgetting.dual_distill import DualDistill
from coordinator.methods.forgetting.fedpr import FedPr
from coordinator.methods.forgetting.null_space import NullSpacePreset
from coordinator.methods.local_only import LocalOnlyPreset
from coordinator.methods.mixed.presets import Fccl, MutualKl
from coordinator.methods.personal.fedmeta import FedMetaMaml, FedMetaSgd
from coordinator.methods.personal.finetune import FineTunePreset, PerFedAvg
from coordinator.methods.personal.meta_backward import MetaBackward
from coordinator.methods.pisces import Pisces
from coordinator.methods.preset import Preset
from coordinator.methods.private import PrivatePreset
from coordinator.methods.robust import MedianPreset, TrimmedMeanPreset
from coordinator.methods.sageflow import Sageflow
from coordinator.methods.scaffold import Scaffold, ScaffoldAsync
from coordinator.methods.selection.favor import Favor
from coordinator.methods.specialists.preset import SpecialistsPreset
from coordinator.methods.synchronous import FedAdam, FedAvg, FedAvgM, FedNova, FedProx, FedYogi, FlexiblePreset

GLOBAL_MODEL_PRESETS: dict[str, type[Preset]] = {
    "default": DefaultPreset,
    "fedavg": FedAvg,
    "fedavgm": FedAvgM,
    "fedprox": FedProx,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "fednova": FedNova,
    "scaffold": Scaffold,
    "flexible": FlexiblePreset,
    "fedasync": FedAsync,
    "fedbuff": FedBuff,
    "delay-adaptive": DelayAdaptive,
    "ca2fl": Ca2fl,
    "fadas": Fadas,
    "fedfix": FedFix,
    "fedcompass": FedCompass,
    "pisces": Pisces,
    "sageflow": Sageflow,
    "scaffold-async": ScaffoldAsync,
    "median": MedianPreset,
    "trimmed-mean": TrimmedMeanPreset,
    "favor": Favor,
}
"""The presets that train one global model, and need only the gradient of its loss."""

PRESETS: dict[str, type[Preset]] = {
    **GLOBAL_MODEL_PRESETS,
    "private": PrivatePreset,
    "alone": LocalOnlyPreset,
    "finetune": FineTunePreset,
    "per-fedavg": PerFedAvg,
    "fedmeta-maml": FedMetaMaml,
    "fedmeta-sgd": FedMetaSgd,
    "meta-backward": MetaBackward,
    "feddc": FedDc,
    "fedftg": FedFtg,
    "fccl": Fccl,
    "mutual-kl": MutualKl,
    "dual-distill": DualDistill,
    "null-space": NullSpacePreset,
    "fedpr": FedPr,
    "specialists": SpecialistsPreset,
}


def is_builtin_preset(name: str) -> bool:
    return PRESETS[name].__module__.startswith(f"{__package__}.")


def register_method(name: str, preset: type[Preset]) -> None:
    """Register `preset` in this process, so that `[method] name` can select it by `name`."""
    PRESETS[name] = preset
