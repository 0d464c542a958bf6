"""A Flower client that runs one epoch of SGD a round or, without `--model`, adds a random delta."""

import argparse
import itertools
import runpy

import numpy as np
from flwr.client import NumPyClient, start_client
from random_deltas import RandomDeltas

MAX_MESSAGE_BYTES = 2**31 - 1
_BATCH_SIZE = 32
_LEARNING_RATE = 0.05

type FitResult = tuple[list[np.ndarray], int, dict]


class TrainingClient(NumPyClient):
    def __init__(self, model_file: str, data_file: str, seed: int, max_step_count: int | None) -> None:
        import torch  # Imported here, so that a `RandomClient` does not load torch.

        torch.set_num_threads(1)
        torch.manual_seed(seed)
        self._torch = torch
        self._max_step_count = max_step_count
        self._model = runpy.run_path(model_file)["build"]()
        self._optimiser = torch.optim.SGD(self._model.parameters(), lr=_LEARNING_RATE)
        self._weights = [tensor.numpy() for tensor in self._model.state_dict().values()]
        with np.load(data_file) as arrays:
            self._x = torch.from_numpy(arrays["x"])
            self._y = torch.from_numpy(arrays["y"])

    def fit(self, parameters: list[np.ndarray], config: dict) -> FitResult:
        print("job started", flush=True)
        for local_array, global_array in zip(self._weights, parameters, strict=True):
            local_array[...] = global_array
        batches = self._torch.randperm(len(self._y)).split(_BATCH_SIZE)
        for rows in itertools.islice(batches, self._max_step_count):
            self._optimiser.zero_grad()
            output = self._model(self._x.index_select(0, rows).float())
            self._torch.nn.functional.cross_entropy(output, self._y[rows]).backward()
            self._optimiser.step()
        return self._weights, len(self._y), {}


class RandomClient(NumPyClient):
    def __init__(self) -> None:
        self._deltas: RandomDeltas | None = None

    def fit(self, parameters: list[np.ndarray], config: dict) -> FitResult:
        self._deltas = self._deltas or RandomDeltas(sum(array.size for array in parameters))
        delta = self._deltas.draw()
        offset = 0
        for array in parameters:
            array += delta[offset : offset + array.size].reshape(array.shape)
            offset += array.size
        return parameters, 1, {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("--model")
    parser.add_argument("--data")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--max-steps", type=int)
    options = parser.parse_args()
    if options.model:
        client = TrainingClient(options.model, options.data, options.seed, options.max_steps)
    else:
        client = RandomClient()
    start_client(
        server_address=options.address,
        client=client.to_client(),
        grpc_max_message_length=MAX_MESSAGE_BYTES,
        insecure=True,
    )


if __name__ == "__main__":
    main()
