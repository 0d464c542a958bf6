"""Reads images from directories that are named after their classes."""

import io
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from model_runtime.data import Array, DataError, MissingSampleError
from model_runtime.digests import compute_digests
from model_runtime.file_index import compute_file_id
from model_runtime.layout import Layout
from model_runtime.lazy_array import LazyArray
from model_runtime.readers.class_lookup import ClassLookup
from model_runtime.readers.file_samples import FileSamples, SkipReason
from model_runtime.spec import IGNORE_INDEX

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULT_IMAGE_SIZE = (64, 64)
MAX_PIXEL_COUNT = 50_000_000
_MAX_FILE_BYTES = 8 * MAX_PIXEL_COUNT
"""The size of the largest image, uncompressed, with four channels of 16 bits."""
MAX_IMAGE_CACHE_BYTES = 64 << 20
"""Decoded images are kept in memory up to this total size. The others are decoded for each batch."""
# Pillow detects a format by content, not by extension, and some of its other decoders run external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")


def import_pillow() -> ModuleType:
    try:
        from PIL import Image
    except ImportError:
        raise DataError(
            "Reading images requires Pillow.",
            "it lacks Pillow: install the extra `images`",
            hint="Install the extra `images`, or run: pip install pillow",
        ) from None
    return Image


def open_image(path: Path | BinaryIO) -> "Image":
    """Open the image at `path`, reading only its header. Raise `ValueError` above `MAX_PIXEL_COUNT` pixels."""
    image: Image = import_pillow().open(path, formats=_FORMATS)
    if image.width * image.height > MAX_PIXEL_COUNT:
        image.close()
        raise ValueError(f"it has over {MAX_PIXEL_COUNT:,} pixels")
    return image


def convert_image_to_array(image: "Image", layout: Layout) -> Array:
    """Return `image` as uint8 of shape (channels, height, width): EXIF-rotated, composited on white and resized."""
    from PIL import Image, ImageOps

    height, width = layout.image_size or DEFAULT_IMAGE_SIZE
    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith("I"):
        # Pillow's own conversion would clip all but the darkest values to white.
        image = Image.fromarray((np.asarray(image).clip(0, 65_535) >> 8).astype(np.uint8))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if layout.image_mode == "grey" else "RGB"
    image = (image if image.mode == mode else image.convert(mode)).resize((width, height), Image.Resampling.BILINEAR)
    return np.ascontiguousarray(np.asarray(image).reshape(height, width, -1).transpose(2, 0, 1))


def get_class_directory_name(file: str, root: Path) -> str | None:
    directory_name, is_inside, _ = file.removeprefix(f"{root}/").partition("/")
    return directory_name if is_inside and file.startswith(f"{root}/") else None


class ImageReader:
    def __init__(self, root: Path, layout: Layout, *, with_targets: bool) -> None:
        import_pillow()
        self._root = root
        self._layout = layout
        self._with_targets = with_targets
        self._lookup = ClassLookup(layout)
        self._labels = [np.array([class_index]) for class_index in range(len(layout.classes))]

    def read(self, file: str, *, keep_in_memory: bool) -> FileSamples:
        """Read one image. It is always decoded once, because only decoding detects a truncated file."""
        class_name = get_class_directory_name(file, self._root)
        class_index = self._lookup.find_index(class_name or "")
        label = None if class_index is None or class_index == IGNORE_INDEX else self._labels[class_index]
        if self._with_targets and label is None:
            error = DataError(
                f"{file} is not in a directory named after a class ({', '.join(self._layout.classes[:20])}).",
                "no image is in a directory named after a class",
                hint=f"Move it to one inside {self._root}, or add its directory's name to [data] classes.",
            )
            if class_name and class_index is None:
                return FileSamples(
                    skipped={SkipReason.UNKNOWN_LABELS: 1}, no_samples_error=error, unknown_label_counts={class_name: 1}
                )
            return FileSamples(
                skipped={SkipReason.IGNORED_LABELS if class_name else SkipReason.UNLABELLED_IMAGES: 1},
                no_samples_error=error,
            )
        try:
            x = _decode_image(file, self._layout)
        except MissingSampleError as error:
            return FileSamples(
                skipped={SkipReason.UNREADABLE_IMAGES: 1},
                no_samples_error=DataError(error.message, error.summary, hint=error.hint),
            )
        return FileSamples(
            x if keep_in_memory else _LazyImageArray(file, self._layout, x).as_array(), label, compute_file_id(x)
        )


def _decode_image(file: str, layout: Layout) -> Array:
    try:
        # Given a file, Pillow and libtiff memory-map uncompressed pixels, and truncation would raise SIGBUS.
        with Path(file).open("rb") as stream:
            content = stream.read(min(Path(file).stat().st_size, _MAX_FILE_BYTES))
        with open_image(io.BytesIO(content)) as image:
            # A JPEG decodes far faster at a fraction of its size. EXIF rotation may swap its sides.
            draft_size = 2 * max(layout.image_size or DEFAULT_IMAGE_SIZE)
            image.draft(None, (draft_size, draft_size))
            return convert_image_to_array(image, layout)[None]
    except Exception as error:  # Pillow's decoders raise many exception types.
        raise MissingSampleError(
            f"{file} cannot be read as an image: {error}.",
            "its images cannot be read",
            hint="Save it again as JPEG or PNG, or delete it.",
        ) from None


class _LazyImageArray(LazyArray):
    may_hold_windows = False

    def __init__(self, file: str, layout: Layout, decoded: Array) -> None:
        super().__init__(decoded.shape, decoded.dtype)
        self._file = file
        self._layout = layout
        self.digests = compute_digests(decoded)

    def fetch_rows(self, row_indices: Array) -> Array:
        return np.repeat(_decode_image(self._file, self._layout), len(row_indices), 0)
