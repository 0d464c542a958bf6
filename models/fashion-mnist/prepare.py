"""Writes the task's data. `covey init` runs this script and does not copy it."""

import gzip
import hashlib
import urllib.request
import zlib
from http.client import HTTPException
from pathlib import Path

import numpy as np

from fleet_protocol.errors import CoveyError

INSTALLED_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
DOWNLOAD_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"

# Digests of the decompressed files, because Debian recompresses them. They also make a plain HTTP download safe.
_SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
_MAX_FILE_BYTES = 50_000_000


def prepare(project_directory: Path, download: bool) -> None:
    if not INSTALLED_DIRECTORY.is_dir() and not download:
        raise CoveyError(
            "Fashion-MNIST is not on this machine.",
            hint="Add --download to fetch it (30 MB) from its authors' site, or install the Debian package "
            "dataset-fashion-mnist.",
        )
    base_url = INSTALLED_DIRECTORY.as_uri() if INSTALLED_DIRECTORY.is_dir() else DOWNLOAD_URL
    for name, prefix in (("train", "train"), ("test", "t10k")):
        images = np.frombuffer(_fetch_file(base_url, f"{prefix}-images-idx3-ubyte"), np.uint8, offset=16)
        labels = np.frombuffer(_fetch_file(base_url, f"{prefix}-labels-idx1-ubyte"), np.uint8, offset=8)
        np.savez(project_directory / f"{name}.npz", x=images.reshape(-1, 1, 28, 28), y=labels.astype(np.int64))


def _fetch_file(base_url: str, name: str) -> bytes:
    url = f"{base_url}/{name}.gz"
    try:
        with urllib.request.urlopen(url, timeout=30) as response, gzip.open(response) as decompressed:
            content = decompressed.read(_MAX_FILE_BYTES)
    except (OSError, EOFError, HTTPException, zlib.error) as error:
        raise CoveyError(f"Cannot fetch {url}: {error}.", hint="Check the connection, and try again.") from None
    if hashlib.sha256(content).hexdigest() != _SHA256[name]:
        raise CoveyError(f"{url} does not have the expected SHA-256 digest.", hint="Try again later.")
    return content
