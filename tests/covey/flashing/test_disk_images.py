"""Tests flashing a copy of a disk image."""

import lzma
from pathlib import Path

import pytest

from coordinator.provisioning.identity import ProjectIdentity
from covey.flashing import disk_image, flash
from fleet_protocol.bundle import DeviceBundle, FleetBundle, read_bundle
from fleet_protocol.errors import CoveyError
from tests.covey.flashing.boot_partitions import (
    ROOT_PARTITION_CONTENT,
    extract_boot_partition,
    make_boot_partition,
    make_disk_image,
    needs_mtools,
    read_directory_files,
)

pytestmark = needs_mtools


@pytest.fixture
def source_image(tmp_path, monkeypatch):
    """Return an image of `tmp_path / "card"`, and change to an empty working directory."""
    (tmp_path / "output").mkdir()
    monkeypatch.chdir(tmp_path / "output")
    return make_disk_image(tmp_path / "os.img", make_boot_partition(tmp_path / "card", "bookworm"))


def compress_image(path):
    compressed_path = path.with_name("my os@@1.img.xz")
    compressed_path.write_bytes(lzma.compress(path.read_bytes(), preset=0))
    return compressed_path


def list_tokens(project):
    tokens = ProjectIdentity(project / ".covey").token_store.list_tokens()
    return [(token.name_prefix, token.max_use_count, token.is_revoked) for token in tokens]


def test_only_boot_partition_of_private_copy_changes(project, source_image):
    before = source_image.read_bytes()
    (result,) = flash(project, source_image)
    assert list(Path().iterdir()) == [result.image] == [Path("os-pi.img")]
    assert result.image.stat().st_mode & 0o777 == 0o600
    assert source_image.read_bytes() == before
    after = result.image.read_bytes()
    assert len(after) == len(before)
    assert after[:512] == before[:512]
    assert after.endswith(ROOT_PARTITION_CONTENT)


def test_unnamed_image_differs_from_card_only_by_fleet_bundle(project, source_image, tmp_path):
    (result,) = flash(project, source_image, uses=7)
    boot_directory = extract_boot_partition(result.image, tmp_path / "boot")
    assert isinstance(read_bundle(boot_directory / "covey/secrets/device.bundle"), FleetBundle)
    assert list_tokens(project) == [("pi", 7, False)]

    flash(project, tmp_path / "card")
    card_files = read_directory_files(tmp_path / "card")
    image_files = read_directory_files(boot_directory)
    assert card_files.keys() == image_files.keys()
    assert [name for name in card_files if card_files[name] != image_files[name]] == ["covey/secrets/device.bundle"]


def test_named_image_supports_compressed_input_and_output(project, source_image, tmp_path):
    flash(project, compress_image(source_image), name="hall", output="hall.img.xz")
    assert Path("hall.img.xz").stat().st_mode & 0o777 == 0o600
    Path("hall.img").write_bytes(lzma.decompress(Path("hall.img.xz").read_bytes()))
    boot_directory = extract_boot_partition("hall.img", tmp_path / "hall")
    assert DeviceBundle.read(boot_directory / "covey/secrets/device.bundle").device == "hall"


def test_image_with_hostname_belongs_to_one_device(project, source_image):
    (result,) = flash(project, source_image, hostname="attic", dry_run=True)
    assert (result.device, result.is_fleet) == ("attic", False)


def test_flashed_image_is_rejected_as_source(project, source_image):
    (result,) = flash(project, source_image, python="3.11")
    with pytest.raises(CoveyError, match="already flashed"):
        flash(project, result.image, hostname="attic")


def test_dry_run_writes_no_image(project, source_image):
    (result,) = flash(project, source_image, dry_run=True)
    assert any("os-pi.img" in change for change in result.changes)
    assert not list(Path().iterdir())
    assert not (project / ".covey").exists()


@pytest.mark.parametrize(
    ("corrupt", "error_pattern"),
    [
        (lambda content: content[:-1000], "truncated within its last partition"),
        (lambda content: content[: 2 << 20], "truncated within its boot partition"),
        (lambda content: content[:450] + b"\xee" + content[451:], "unknown image.*Jetson"),
        (lambda content: content[:512] + bytes(len(content)), "mtools failed"),
        (lambda content: b"", "unknown image"),
    ],
)
def test_corrupt_or_unknown_image_is_rejected_without_output(corrupt, error_pattern, project, source_image):
    source_image.write_bytes(corrupt(source_image.read_bytes()))
    with pytest.raises(CoveyError, match=error_pattern):
        flash(project, source_image)
    assert not list(Path().iterdir())
    assert not list_tokens(project)


def test_truncated_xz_file_is_rejected(project, source_image):
    compressed_path = compress_image(source_image)
    compressed_path.write_bytes(compressed_path.read_bytes()[:-100])
    with pytest.raises(CoveyError, match=r"truncated or corrupt \.xz"):
        flash(project, compressed_path)


def test_existing_output_is_not_overwritten(project, source_image):
    with pytest.raises(CoveyError, match="already exists"):
        flash(project, source_image, output=source_image)


def test_oversized_payload_error_states_free_and_required_size(project, source_image, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(50_000_000)
    with pytest.raises(CoveyError, match=r"41 MB free.* needs 54 MB"):
        flash(project, source_image, copy=[tmp_path / "large"])
    assert not list_tokens(project)


def test_failed_commit_revokes_only_its_own_token(project, source_image, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    flash(project, source_image, uses=1)
    monkeypatch.setattr(disk_image, "_commit_image", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        flash(project, source_image, uses=2, output="second.img")
    assert sorted(list_tokens(project)) == [("pi", 1, False), ("pi", 2, True)]
    assert list(Path().iterdir()) == [Path("os-pi.img")]
