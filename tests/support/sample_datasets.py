"""Synthetic datasets in each format that `covey init --from-data` accepts.

Each is easy to learn, and its features are not standardised.
"""

import csv
import runpy

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

ROW_COUNT = 600


def write_table(path, header, rows, **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return path


def generate_sensor_readings(seed=0):
    """Return standard normal values, and the same values as pressure (Pa), current (A) and temperature."""
    normal = np.random.default_rng(seed).standard_normal((ROW_COUNT, 3))
    return normal, normal * [300, 1e-5, 2] + [101_325, 1e-4, 20]


def write_labelled_table(
    directory, class_names=("ok", "fault"), header=("pressure", "current", "heat", "state"), seed=0
):
    normal, values = generate_sensor_readings(seed)
    labels = [class_names[int(total > 0)] for total in normal[:, 0] + normal[:, 1]]
    return write_table(
        directory / "pump.csv", header, [[*row, y] for row, y in zip(values.tolist(), labels, strict=True)]
    )


def write_integer_label_table(directory):
    return write_labelled_table(directory, class_names=(1, 2))


def write_regression_table(directory):
    normal, values = generate_sensor_readings()
    rows = np.column_stack([values, 5e6 + 1e5 * (normal[:, 0] - normal[:, 1])]).tolist()
    return write_table(directory / "power.tsv", ["pressure", "current", "heat", "target"], rows, delimiter="\t")


def write_integer_regression_table(directory):
    """Write a regression table whose targets are all integers."""
    normal, values = generate_sensor_readings()
    rows = [
        [*row, round(500 + 100 * normal_value)] for row, normal_value in zip(values.tolist(), normal[:, 0], strict=True)
    ]
    return write_table(directory / "visitors.csv", ["pressure", "current", "heat", "target"], rows)


def write_unlabelled_table(directory):
    normal, _ = generate_sensor_readings()
    rows = np.outer(normal[:, 0], [300, 1e-5, -2, 40]) + np.array([101_325, 1e-4, 20, 0])
    return write_table(directory / "healthy.csv", ["pressure", "current", "heat", "flow"], rows.tolist())


def write_wide_table(directory):
    rows = [[*row, row[0] > 0] for row in np.random.default_rng(0).standard_normal((10, 1000)).tolist()]
    return write_table(directory / "wide.csv", [*(f"{'band ' * 15}{index}" for index in range(1000)), "label"], rows)


def write_sensor_logs(directory):
    for index in range(3):
        rng = np.random.default_rng(index)
        rows = []
        for row_index in range(4 * ROW_COUNT):
            is_fast = row_index // 200 % 2
            vibration = 9000 + 50 * np.sin(row_index * (1.5 if is_fast else 0.3)) + rng.normal()
            rows.append([row_index / 50, vibration, rng.normal(0, 1e-3), "fast" if is_fast else "slow"])
        write_table(directory / f"logs/motor-{index}.csv", ["time", "shake", "drift", "label"], rows)
    return directory / "logs"


def write_image_dataset(directory):
    digits = load_digits(n_class=3)
    for index, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = directory / f"frames/{('zero', 'one', 'two')[digit]}/{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((15 * pixels).astype(np.uint8)).resize((24, 16)).convert("RGB").save(path)
    return directory / "frames"


def _write_arrays(directory, x, y):
    np.savez(directory / "arrays.npz", x=x, y=y)
    return directory / "arrays.npz"


def write_greyscale_arrays(directory):
    digits = load_digits(n_class=3)
    return _write_arrays(directory, 1000 * digits.images, digits.target)


def write_channels_last_images(directory):
    digits = load_digits(n_class=3)
    return _write_arrays(directory, np.repeat(digits.images[..., None], 3, 3).astype(np.uint8), digits.target)


def write_channels_last_signals(directory):
    x = np.random.default_rng(0).standard_normal((ROW_COUNT, 20, 2))
    y = np.arange(ROW_COUNT) % 2
    return _write_arrays(directory, (x + y[:, None, None]) * [1e4, 1e-4], y)


def write_multi_target_arrays(directory):
    normal, values = generate_sensor_readings()
    return _write_arrays(directory, values, normal[:, :2] * [1e4, 1e-3] + [5e4, 0])


def load_model_globals(project_directory):
    """Run the project's model.py and return its globals."""
    return runpy.run_path(str(project_directory / "model.py"))
