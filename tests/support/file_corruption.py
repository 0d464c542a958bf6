"""Functions that corrupt or delete a file, for parametrising storage tests."""

import os
import random


def zero_file(path):
    path.write_bytes(bytes(path.stat().st_size))


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def delete_file(path):
    path.unlink()


def randomise_file(path):
    path.write_bytes(random.Random(0).randbytes(path.stat().st_size))


def clear_file(path):
    path.write_bytes(b"")


BASIC_CORRUPTIONS = [zero_file, truncate_file, delete_file]
ALL_CORRUPTIONS = [*BASIC_CORRUPTIONS, randomise_file, clear_file]
