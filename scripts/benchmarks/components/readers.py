"""Times each data reader on generated files, in a fresh process for each repeat."""

import importlib.util
import io
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from model_runtime.layout import Layout
from model_runtime.readers import DataSource, survey
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.results import Measurement
from scripts.benchmarks.timing import measure_cpu_s, read_peak_rss_mib

_COLUMNS = tuple("abcdef")
_CLASSES = ("run", "sit", "walk")
_TABLE_LAYOUT = Layout(columns=_COLUMNS, label="activity", classes=_CLASSES)
_REPEAT_COUNT = 3
_BATCH_COUNT = 30
_READER_SOURCE = """import numpy as np

def read(path):
    rows = np.fromfile(path, np.float32).reshape(-1, 7)
    return rows[:, :6], rows[:, 6]
"""


def _write_table(
    directory: Path, row_count: int, *, decimal_commas: bool = False, empty_cells: bool = False, iso_times: bool = False
) -> None:
    values = np.random.default_rng(0).normal(size=(row_count, len(_COLUMNS)))
    timestamps = np.datetime64("2024-01-31") + np.arange(row_count) * np.timedelta64(20, "ms")
    times = timestamps.astype(str).tolist() if iso_times else [f"{row / 50:.2f}" for row in range(row_count)]

    def format_line(cells: list[str]) -> str:
        return ";".join(cells).replace(".", ",") if decimal_commas else ",".join(cells)

    with (directory / "log.csv").open("w") as file:
        print(format_line(["time", *_COLUMNS, "activity"]), file=file)
        for row in range(row_count):
            cells = [times[row], *(f"{value:.4f}" for value in values[row].tolist()), _CLASSES[row // 1000 % 3]]
            if empty_cells and row % 100 == 0:
                cells[1 + row // 100 % len(_COLUMNS)] = ""
            print(format_line(cells), file=file)


def _write_arrays(directory: Path, sample_count: int, *, as_npy: bool) -> None:
    x = np.random.default_rng(0).random((sample_count, 784), np.float32)
    y = np.arange(sample_count) % 3
    if as_npy:
        np.save(directory / "x.npy", x)
        np.save(directory / "y.npy", y)
    else:
        np.savez(directory / "data.npz", x=x, y=y)


def _write_images(directory: Path, file_count: int) -> None:
    from PIL import Image  # Imported here, so that the measured first read includes the import time.

    noise = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
    jpeg = io.BytesIO()
    Image.fromarray(noise).resize((640, 480)).save(jpeg, "JPEG")
    for index in range(file_count):
        class_directory = directory / _CLASSES[index % 3]
        class_directory.mkdir(exist_ok=True)
        (class_directory / f"{index}.jpg").write_bytes(jpeg.getvalue())


def _write_custom_format(directory: Path, file_count: int) -> None:
    (directory / "reader.py").write_text(_READER_SOURCE)
    for index in range(file_count):
        np.random.default_rng(index).random((1000, 7), np.float32).tofile(directory / f"{index}.bin")


@dataclass(frozen=True)
class _ReaderCase:
    write_files: Callable[[Path, int], None]
    size: int = 100_000
    unit: str = "rows"
    layout: Layout = _TABLE_LAYOUT


_CASES = {
    "CSV, clean": _ReaderCase(_write_table),
    "CSV, semicolons and decimal commas": _ReaderCase(partial(_write_table, decimal_commas=True)),
    "CSV, 1 % of rows with an empty cell": _ReaderCase(partial(_write_table, empty_cells=True)),
    "Windows of 128, ISO times": _ReaderCase(
        partial(_write_table, iso_times=True), layout=_TABLE_LAYOUT.copy_with(window=128, time="time")
    ),
    ".npz, 784 floats": _ReaderCase(partial(_write_arrays, as_npy=False), 10_000, "samples", Layout()),
    ".npy, 784 floats": _ReaderCase(partial(_write_arrays, as_npy=True), 10_000, "samples", Layout()),
    "JPEG, 640x480 to 64x64": _ReaderCase(_write_images, 1000, "files", Layout(image_size=(64, 64), classes=_CLASSES)),
    "Custom reader, 1,000 rows a file": _ReaderCase(_write_custom_format, 100, "files", Layout(reader="reader.py")),
}


def measure_readers(context: SuiteContext) -> Iterator[Measurement]:
    for name in context.select_cases(_CASES):
        case = _CASES[name]
        for size in (case.size, 10 * case.size):
            with context.create_directory("data") as directory:
                case.write_files(directory, size)
                repeats = []
                for _ in range(_REPEAT_COUNT):
                    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
                        repeats.append(executor.submit(_time_reader, directory, case.layout).result())
                values = {column: min(repeat[column] for repeat in repeats) for column in repeats[0]}
                yield Measurement(f"{name}: {size:,} {case.unit}", values, "Reader")
                if case.write_files is _write_table:
                    yield Measurement(f"{size:,} rows", _time_other_parsers(directory / "log.csv"), "Clean CSV, s")


def _time_reader(directory: Path, layout: Layout) -> dict[str, float]:
    initial_peak_mib = read_peak_rss_mib(os.getpid())
    source = DataSource(directory, layout, directory)
    values = {"First read, s": measure_cpu_s(source.read)}
    x = source.read().x
    batches = np.random.default_rng(0).integers(len(x), size=(_BATCH_COUNT, 32))
    values["Batch of 32, ms"] = 1000 * measure_cpu_s(lambda: [len(x[rows]) for rows in batches]) / _BATCH_COUNT
    values["Added peak RSS, MiB"] = read_peak_rss_mib(os.getpid()) - initial_peak_mib
    values["No change, ms"] = 1000 * measure_cpu_s(source.read)
    if layout.data_format == "table":
        table_file = directory / "log.csv"
        last_line = table_file.read_bytes()[-200:].splitlines(keepends=True)[-1]
        with table_file.open("ab") as file:
            file.write(last_line)
        values["One new row, ms"] = 1000 * measure_cpu_s(source.read)
    return values


def _time_other_parsers(table_file: Path) -> dict[str, float]:
    column_types = [*((name, "f4") for name in ("time", *_COLUMNS)), ("activity", "O")]
    parsers: dict[str, Callable[[], object]] = {
        "The coordinator's survey": partial(survey, [table_file], Layout(label="activity")),
        "`numpy.loadtxt`": partial(np.loadtxt, table_file, column_types, delimiter=",", skiprows=1),
    }
    if importlib.util.find_spec("pandas"):
        parsers["`pandas.read_csv`"] = partial(importlib.import_module("pandas").read_csv, table_file)
    return {name: min(measure_cpu_s(parse) for _ in range(_REPEAT_COUNT)) for name, parse in parsers.items()}
