"""Tests reading images from class directories."""

import sys

import numpy as np
import pytest
from PIL import Image

from model_runtime.data import DataError
from model_runtime.layout import Layout
from model_runtime.readers import DataSource, convert_to_input_batch, images, read_inputs, read_samples
from model_runtime.spec import DataSpec
from tests.support.data_files import backdate_file, write_backdated_file

IMAGE_LAYOUT = Layout(image_size=(4, 6), classes=("cat", "dog", "guinea pig"))
DATA_SPEC = DataSpec(input_shape=(3, 4, 6), input_type="float32", target_shape=(), target_type="int64", class_count=3)


def save_image(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", (9, 9))).save(path, **options)
    return backdate_file(path)


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("a.JPG", Image.new("RGB", (300, 200), (200, 100, 50)), (200, 100, 50)),
        ("a.jpg", Image.new("CMYK", (8, 8), (255, 0, 255, 0)), (0, 255, 0)),
        ("a.png", Image.new("L", (1, 50), 77), (77, 77, 77)),
        ("a.png", Image.new("1", (8, 8), 1), (255, 255, 255)),
        ("a.png", Image.new("RGBA", (8, 8), (0, 0, 255, 128)), (127, 127, 255)),
        ("a.png", Image.new("LA", (8, 8), (0, 0)), (255, 255, 255)),
        ("a.png", Image.fromarray(np.full((8, 8), 0x4000, np.uint16)), (64, 64, 64)),
        ("a.tif", Image.fromarray(np.full((8, 8), 0x4000, np.uint16)), (64, 64, 64)),
        ("a.gif", Image.new("RGB", (8, 8), (255, 0, 0)).quantize(), (255, 0, 0)),
        ("a.bmp", Image.new("RGB", (8, 8), (1, 2, 3)), (1, 2, 3)),
    ],
)
def test_every_size_and_mode_is_converted_to_layout(tmp_path, name, image, colour):
    path = save_image(tmp_path / "Guinea_Pig" / "monday" / name, image)
    samples = read_samples(tmp_path, IMAGE_LAYOUT)
    assert (samples.x.shape, samples.x.dtype, samples.y.tolist()) == ((1, 3, 4, 6), np.uint8, [2])
    with Image.open(path) as opened:
        for x in (samples.x, read_inputs(path, IMAGE_LAYOUT).x, convert_to_input_batch(opened, IMAGE_LAYOUT)):
            assert np.abs(x[0].T - np.array(colour)).max() <= 2
    assert read_samples(tmp_path, IMAGE_LAYOUT.copy_with(image_mode="grey")).x.shape == (1, 1, 4, 6)


def test_exif_orientation_is_applied(tmp_path):
    upright = np.arange(72, dtype=np.uint8).reshape(4, 6, 3)
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save_image(tmp_path / "cat" / "a.png", Image.fromarray(np.rot90(upright).copy()), exif=exif)
    assert np.array_equal(read_samples(tmp_path, IMAGE_LAYOUT).x[0], upright.transpose(2, 0, 1))
    with Image.open(path) as opened:
        assert np.array_equal(convert_to_input_batch([opened], IMAGE_LAYOUT)[0], upright.transpose(2, 0, 1))


def test_unusable_images_are_counted_by_reason(tmp_path):
    save_image(tmp_path / "dog" / "good.png")
    save_image(tmp_path / "fox" / "a.png")
    save_image(tmp_path / "unlabelled.png")
    content = save_image(tmp_path / "cat" / "truncated.jpg", Image.effect_noise((99, 99), 50)).read_bytes()
    write_backdated_file(tmp_path / "cat" / "truncated.jpg", content[: len(content) // 2])
    write_backdated_file(tmp_path / "cat" / "bomb.pgm", b"P5 8000 8000 255\n")
    (tmp_path / "cat" / "incomplete.jpg").write_bytes(content[:100])
    samples = DataSource(tmp_path, IMAGE_LAYOUT).read()
    assert samples.y.tolist() == [1]
    assert samples.skipped == {
        "unknown labels": 1,
        "unlabelled images": 1,
        "unreadable images": 2,
        "half-written files": 1,
    }


def test_image_over_pixel_limit_is_rejected(tmp_path):
    path = write_backdated_file(tmp_path / "bomb.pgm", b"P5 8000 8000 255\n")
    with pytest.raises(DataError, match="over 50,000,000 pixels"):
        read_inputs(path, IMAGE_LAYOUT)


def test_deleted_uncached_image_is_replaced_in_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGE_CACHE_BYTES", 1)
    names = ["cat/0.png", "cat/1.png", "dog/2.png", "dog/3.png"]
    paths = [save_image(tmp_path / name, Image.new("L", (9, 9), grey_level)) for grey_level, name in enumerate(names)]
    samples = read_samples(tmp_path, IMAGE_LAYOUT)
    assert samples.x[[3, 0, 1], 0, 0, 0].tolist() == [3, 0, 1]
    paths[1].unlink()
    for rows, grey_levels, labels in (([1, 3], [3, 3], [1, 1]), ([1], [2], [1])):
        x, y = samples.get_batch(np.array(rows), DATA_SPEC)
        assert (x[:, 0, 0, 0].tolist(), y.tolist()) == (grey_levels, labels)


def test_flat_directory_is_readable_only_without_labels(tmp_path):
    save_image(tmp_path / "a.png")
    save_image(tmp_path / "b.png")
    samples = read_samples(tmp_path, Layout(image_size=(4, 6)))
    assert samples.y is samples.x
    assert list(read_inputs(tmp_path, IMAGE_LAYOUT).source_locations) == ["a.png", "b.png"]
    with pytest.raises(DataError, match="not in a directory named after a class"):
        read_samples(tmp_path, IMAGE_LAYOUT)


def test_missing_pillow_error_names_the_extra(tmp_path, monkeypatch):
    save_image(tmp_path / "cat" / "a.png")
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(DataError, match="pip install pillow") as error_info:
        DataSource(tmp_path, IMAGE_LAYOUT).read()
    assert "images" in error_info.value.summary
