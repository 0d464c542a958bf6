"""Applies `[model] freeze`."""

from collections.abc import Sequence

from torch import nn

from coordinator.export.pretrained.name_patterns import NamePatterns
from model_runtime.torch_backend.model_loader import UserModel


def freeze_layers(user_model: UserModel, freeze_patterns: Sequence[str]) -> tuple[str, ...]:
    """Freeze the parameters that match `freeze_patterns`, and return the names of the layers pinned to eval mode."""
    module = user_model.module
    names_by_id: dict[int, list[str]] = {}  # A shared layer or tensor has several names.
    for list_members in (module.named_modules, module.named_parameters, module.named_buffers):
        for name, member in list_members(remove_duplicate=False):
            names_by_id.setdefault(id(member), []).extend(filter(None, [name]))
    patterns = NamePatterns("freeze", freeze_patterns, [name for aliases in names_by_id.values() for name in aliases])
    is_selected_by_id = {member_id: patterns.match_names(*aliases) for member_id, aliases in names_by_id.items()}
    for parameter in module.parameters():
        if is_selected_by_id[id(parameter)]:
            parameter.requires_grad = False

    def is_frozen(layer: nn.Module) -> bool:
        parameters = list(layer.parameters())
        is_selected = any(is_selected_by_id[id(member)] for member in (layer, *parameters, *layer.buffers()))
        return is_selected and not any(parameter.requires_grad for parameter in parameters)

    # Dropout has no parameters, so it stays in eval mode if a layer that contains it is frozen.
    eval_mode_layers = {sublayer for layer in module.modules() if is_frozen(layer) for sublayer in layer.modules()}
    frozen_layers = tuple(
        name
        for name, layer in module.named_modules()
        if layer in eval_mode_layers
        and all(is_selected_by_id[id(member)] is not False for member in (layer, *layer.buffers(recurse=False)))
    )
    user_model.pin_eval_mode(frozen_layers)
    return frozen_layers
