"""Reads a weights file as a `state_dict`, without executing any code from the file."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from coordinator.export.feature_scaling import DEVIATION_KEY, MEAN_KEY, remove_scaling
from coordinator.export.metadata import ExportMetadata
from model_runtime.errors import ModelError
from model_runtime.scaling import FeatureScaling

_PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar")
_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights")
_SAVE_HINT = "Save the weights with torch.save(model.state_dict(), file), or as .safetensors."


def read_weights(file: Path, *, standardise: bool) -> tuple[dict[str, Tensor], ExportMetadata | None]:
    """Return the tensors, for standardised features if `standardise`, and the metadata if the file has any."""
    if not file.is_file():
        raise ModelError(f"The weights {file} do not exist.", hint="Check [model] weights.")
    if file.suffix.lower() in _PICKLE_SUFFIXES:
        return _unwrap_state_dict(_load_pickle(file), file), None
    if file.suffix.lower() != ".safetensors":
        raise ModelError(f"[model] weights is {file.name}; expected a .safetensors, .pt or .pth file.", hint=_SAVE_HINT)
    try:
        with safetensors.safe_open(file, "pt") as content:
            state_dict = {key: content.get_tensor(key) for key in content.keys()}  # noqa: SIM118
            metadata = ExportMetadata.from_properties(content.metadata() or {})
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise ModelError(
            f"{file} cannot be read as a .safetensors file ({error}).", hint="Copy or save it again."
        ) from None
    if metadata and metadata.scaling and standardise:
        arrays = {key: tensor.numpy() for key, tensor in state_dict.items()}
        remove_scaling(arrays, metadata.scaling, metadata.folds)
        return {key: torch.from_numpy(array) for key, array in arrays.items()}, metadata
    if {MEAN_KEY, DEVIATION_KEY} <= state_dict.keys():
        if not standardise:
            raise ModelError(
                f"The weights in {file} are for standardised features.", hint="Set [data] standardise = true."
            )
        mean, std = (state_dict.pop(key).flatten().tolist() for key in (MEAN_KEY, DEVIATION_KEY))
        metadata = ExportMetadata(scaling=FeatureScaling(mean=mean, std=std))
    return state_dict, metadata


def _load_pickle(file: Path) -> Any:
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ModelError(
            f"{file} is corrupt, or holds Python objects as a whole saved module does. Covey does not load those, "
            "because unpickling them can run arbitrary code.",
            hint=_SAVE_HINT,
        ) from None
    except Exception as error:  # A corrupt pickle can raise any exception.
        raise ModelError(f"{file} cannot be read as a state dict ({str(error)[:200]}).", hint=_SAVE_HINT) from None


def _unwrap_state_dict(content: Any, file: Path) -> dict[str, Tensor]:
    if isinstance(content, Mapping):
        if content and all(isinstance(key, str) and isinstance(value, Tensor) for key, value in content.items()):
            return dict(content)
        for key in _WRAPPER_KEYS:
            if isinstance(content.get(key), Mapping):
                return _unwrap_state_dict(content[key], file)
    description = f"the keys {list(content)[:8]}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
    raise ModelError(f"{file} holds {description}; expected a state dict of tensors.", hint=_SAVE_HINT)
