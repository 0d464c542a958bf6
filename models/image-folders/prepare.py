"""Writes the task's images and downloads its weights. `covey init` runs this script and does not copy it."""

import hashlib
import runpy
import tempfile
import urllib.request
from http.client import HTTPException
from pathlib import Path

import numpy as np
from PIL import Image

from fleet_protocol.errors import CoveyError

_WEIGHTS_URL = "https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors"
_SHA256 = "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"
_MAX_FILE_BYTES = 50_000_000
_CLASS_NAMES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle-boot")
_IMAGES_PER_CLASS = {"train": 80, "test": 30}


def prepare(project_directory: Path, download: bool) -> None:
    if not download:
        raise CoveyError(
            "This task starts from a pretrained ResNet-18.",
            hint="Add --download to fetch it (47 MB) from huggingface.co, and Fashion-MNIST (30 MB) from its "
            "authors' site unless Debian's dataset-fashion-mnist is installed.",
        )
    (project_directory / "resnet18.safetensors").write_bytes(_download_weights())
    with tempfile.TemporaryDirectory(prefix="covey-") as temporary_directory:
        prepare_fashion_mnist = runpy.run_path(str(Path(__file__).parents[1] / "fashion-mnist/prepare.py"))["prepare"]
        prepare_fashion_mnist(Path(temporary_directory), download)
        for split_name, images_per_class in _IMAGES_PER_CLASS.items():
            with np.load(Path(temporary_directory, f"{split_name}.npz")) as data:
                _write_images(project_directory / split_name, data["x"], data["y"], images_per_class)


def _write_images(output_directory: Path, images: np.ndarray, labels: np.ndarray, images_per_class: int) -> None:
    for label, name in enumerate(_CLASS_NAMES):
        (output_directory / name).mkdir(parents=True)
        for row in np.flatnonzero(labels == label)[:images_per_class]:
            Image.fromarray(images[row, 0]).save(output_directory / name / f"{row:05d}.png")


def _download_weights() -> bytes:
    try:
        with urllib.request.urlopen(_WEIGHTS_URL, timeout=30) as response:
            content = response.read(_MAX_FILE_BYTES)
    except (OSError, HTTPException) as error:
        raise CoveyError(
            f"Cannot fetch {_WEIGHTS_URL}: {error}.", hint="Check the connection, and try again."
        ) from None
    if hashlib.sha256(content).hexdigest() != _SHA256:
        raise CoveyError(f"{_WEIGHTS_URL} does not have the expected SHA-256 digest.", hint="Try again later.")
    return content
