"""A small vision transformer with a learned prompt before each layer's tokens, and its central pre-training."""

import shutil
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

_WIDTH = 32
_LAYER_COUNT = 2
_PROMPT_TOKEN_COUNT = 8
_MODEL_SETTINGS = """\
[model]
weights = "backbone.safetensors"
fresh = ["prompts", "head"]
freeze = ["*", "!prompts", "!head"]
"""


class PromptedTransformer(nn.Module):
    """Classifies square images of `image_size` pixels a side, which it divides into 16 patches."""

    def __init__(self, image_size: int, max_pixel_value: int) -> None:
        super().__init__()
        self.max_pixel_value = max_pixel_value
        self.patches = nn.Conv2d(1, _WIDTH, image_size // 4, image_size // 4)
        self.positions = nn.Parameter(0.5 * torch.randn(16, _WIDTH))
        self.prompts = nn.Parameter(0.5 * torch.randn(_LAYER_COUNT, _PROMPT_TOKEN_COUNT, _WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, 2, 2 * _WIDTH, 0.0, batch_first=True) for _ in range(_LAYER_COUNT)
        )
        self.head = nn.Linear(_WIDTH, 10)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        tokens = self.patches(2 * pixels / self.max_pixel_value - 1).flatten(2).transpose(1, 2) + self.positions
        for index, layer in enumerate(self.layers):
            prompt = self.prompts[index].expand(tokens.shape[0], -1, -1)
            tokens = layer(torch.cat([prompt, tokens], 1))[:, _PROMPT_TOKEN_COUNT:]
        return self.head(tokens.mean(1))


def use_prompted_model(project: Path, step_count: int) -> None:
    """Give an image project this model, pre-trained on a third of `train.npz`, and remove that third from the file."""
    arrays = dict(np.load(project / "train.npz"))
    sample_count = len(arrays["y"]) // 3
    arguments = (arrays["x"].shape[-1], int(arrays["x"].max()))
    x = torch.from_numpy(arrays["x"][:sample_count]).float()
    y = torch.from_numpy(arrays["y"][:sample_count]).long()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = PromptedTransformer(*arguments)
        optimiser = torch.optim.Adam(model.parameters(), 0.005)
        for rows in torch.randint(sample_count, (step_count, 32)):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimiser.step()
    safetensors.torch.save_file(model.state_dict(), project / "backbone.safetensors")
    np.savez(project / "train.npz", x=arrays["x"][sample_count:], y=arrays["y"][sample_count:])
    shutil.copy(__file__, project / "transformer.py")
    model_source = f"import transformer\n\n\ndef build():\n    return transformer.PromptedTransformer{arguments}\n"
    (project / "model.py").write_text(model_source)
    settings_file = project / "covey.toml"
    settings_file.write_text(settings_file.read_text().replace("[model]\n", _MODEL_SETTINGS))
