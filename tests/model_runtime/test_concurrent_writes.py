"""Tests reading a data file that is truncated or rewritten while it is in use."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from model_runtime.data import DataError
from model_runtime.layout import Layout
from model_runtime.readers import DataSource, images, read_samples, table
from model_runtime.readers.files import DataChangedError
from tests.support.data_files import (
    TABLE_LAYOUT,
    append_to_file,
    backdate_file,
    make_csv_log,
    make_csv_rows,
    write_backdated_file,
)

READ_DURING_WRITES = """
import pathlib, subprocess, sys, time
from model_runtime.data import DataError
from model_runtime.layout import Layout
from model_runtime.readers import DataSource

directory, save = sys.argv[1:]
writer_program = f'''
import time, numpy as np
for version in range(200):
    x = np.full((1000, 600), version, np.float32)
    {save}
    time.sleep(0.1)
'''
writer = subprocess.Popen([sys.executable, "-c", writer_program], cwd=directory)
versions = set()
try:
    while len(versions) < 8 and writer.poll() is None:
        try:
            x = DataSource(pathlib.Path(directory), Layout(own_target=True)).read().x
            version = x[0].min()
            while writer.poll() is None:
                assert (x[::-1] == version).all()
                versions.add(version)
        except DataError:
            time.sleep(0.005)
finally:
    writer.kill()
print(len(versions))
"""


@pytest.mark.parametrize("save", ["np.save('x.npy', x)", "np.savez('a.npz', x=x)"])
def test_reader_survives_concurrent_saves_and_never_mixes_versions(tmp_path, save):
    result = subprocess.run([sys.executable, "-c", READ_DURING_WRITES, tmp_path, save], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "8\n"), result.stderr


def test_image_truncated_during_decoding_is_read_intact(tmp_path, monkeypatch):
    path = tmp_path / "frame.pgm"
    Image.new("L", (200, 200), 7).save(path)
    convert_image = images.convert_image_to_array

    def truncate_then_convert(image, layout):
        image.load()
        path.write_bytes(b"")
        return convert_image(image, layout)

    monkeypatch.setattr(images, "convert_image_to_array", truncate_then_convert)
    assert read_samples(tmp_path, Layout(image_size=(1, 1), image_mode="grey")).x.tolist() == [[[[7]]]]


@pytest.fixture
def npy_source(tmp_path):
    """Return a source that has read four samples whose input and target are both 0."""
    for name in ("x.npy", "y.npy"):
        np.save(tmp_path / name, np.zeros(4))
        backdate_file(tmp_path / name)
    source = DataSource(tmp_path, Layout())
    source.read()
    return source


@pytest.mark.parametrize(("first", "second"), [("x.npy", "y.npy"), ("y.npy", "x.npy")])
def test_npy_pair_is_not_read_between_its_two_saves(tmp_path, npy_source, first, second):
    (tmp_path / first).write_bytes(b"")
    with pytest.raises(DataError):
        npy_source.read()
    np.save(tmp_path / first, np.ones(4))
    with pytest.raises(DataChangedError):
        npy_source.read()
    np.save(tmp_path / second, np.ones(4))
    samples = npy_source.read()
    assert samples.x[:].tolist() == samples.y.tolist() == [1] * 4


def test_rewritten_targets_file_is_read_once_stable(tmp_path, npy_source):
    np.save(tmp_path / "y.npy", np.ones(4))
    backdate_file(tmp_path / "y.npy")
    assert npy_source.read().y.tolist() == [1] * 4


def test_large_fortran_order_array_is_read_in_bounded_memory(tmp_path, monkeypatch):
    for constant in ("readers.arrays.CHUNK_BYTES", "readers.column_major.CHUNK_BYTES", "lazy_array._MAX_COPY_BYTES"):
        monkeypatch.setattr(f"model_runtime.{constant}", 50_000)
    x = np.arange(1_200_000, dtype=np.float32).reshape(-1, 3, 4)
    np.save(tmp_path / "x.npy", np.asfortranarray(x))
    tracemalloc.start()
    samples = read_samples(tmp_path, Layout(own_target=True))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < x.nbytes / 4
    assert np.array_equal(samples.x[:], x)


def write_after_first_block(monkeypatch, write):
    """Call `write` once, when the first 1,000 bytes of a table have been read."""
    read_block = table.read_block
    pending = [write]

    def read_block_then_write(*arguments):
        result = read_block(*arguments)
        while pending:
            pending.pop()()
        return result

    monkeypatch.setattr("model_runtime.readers.lines.BLOCK_BYTES", 1000)
    monkeypatch.setattr(table, "read_block", read_block_then_write)


def test_table_rewritten_during_read_raises_data_changed_error(tmp_path, monkeypatch):
    path = write_backdated_file(tmp_path / "log.csv", make_csv_log(0, 20_000))
    write_after_first_block(monkeypatch, lambda: path.write_text(make_csv_log(50_000, 70_000)))
    with pytest.raises(DataChangedError):
        read_samples(path, TABLE_LAYOUT)


def test_table_appended_to_during_a_read_is_accepted(tmp_path, monkeypatch):
    path = write_backdated_file(tmp_path / "log.csv", make_csv_log(0, 500))
    write_after_first_block(monkeypatch, lambda: append_to_file(path, make_csv_rows(500, 600)))
    assert read_samples(path, TABLE_LAYOUT).x[:, 0].tolist() == list(range(500))
