"""Runs `covey-agent` with a random delta in place of the training procedure, and no other change."""

import os
from collections.abc import Iterator
from functools import cache
from typing import Any

# `covey-agent` sets this too, but only after this program has imported NumPy.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from random_deltas import RandomDeltas

from edge_agent.cli import main
from edge_agent.training.procedures import LOADED_PROCEDURES, TrainingProcedure

get_random_deltas = cache(RandomDeltas)


def add_random_delta(trainer: Any, *_: object) -> Iterator[float]:
    size = trainer.spec.trainable_size
    trainer.weights[:size] += get_random_deltas(size).draw()
    yield 1.0


if __name__ == "__main__":
    LOADED_PROCEDURES["supervised"] = TrainingProcedure(add_random_delta)
    main()
