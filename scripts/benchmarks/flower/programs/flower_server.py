"""Runs Flower's FedAvg over every connected client until it is killed, and prints a JSON line for each version."""

import argparse
import json
import runpy
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from flower_client import MAX_MESSAGE_BYTES
from flwr.common import Parameters, ndarrays_to_parameters
from flwr.server import ClientManager, ServerConfig, start_server
from flwr.server.strategy import FedAvg

_EVALUATION_BATCH_SIZE = 500


class ReportingFedAvg(FedAvg):
    def __init__(self, initial_client_count: int, **options: Any) -> None:
        # Only the first round waits for the whole fleet, so a disconnected client blocks no later round.
        super().__init__(fraction_evaluate=0, min_fit_clients=1, min_evaluate_clients=1, **options)
        self._initial_client_count = initial_client_count
        self._first_job_at: float | None = None
        self._update_count = 0

    def configure_fit(self, server_round: int, parameters: Parameters, client_manager: ClientManager) -> list:
        if self._first_job_at is None:
            client_manager.wait_for(self._initial_client_count)
            self._first_job_at = time.monotonic()
        return super().configure_fit(server_round, parameters, client_manager)

    def aggregate_fit(self, server_round: int, results: list, failures: list) -> tuple:
        self._update_count += len(results)
        return super().aggregate_fit(server_round, results, failures)

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, dict] | None:
        # As in Covey's history, a version is timestamped when it is created, before its evaluation.
        record = {
            "version": server_round,
            "update_count": self._update_count,
            "elapsed_s": 0.0 if self._first_job_at is None else time.monotonic() - self._first_job_at,
            "first_job_at": self._first_job_at,
        }
        evaluation = super().evaluate(server_round, parameters)
        metrics = evaluation[1] if evaluation else {}
        print(json.dumps(record | metrics), flush=True)
        return evaluation


def create_evaluator(model_file: str, test_file: str) -> Callable:
    """Return an `evaluate_fn`. It may use every core, because the clients are idle while it runs."""
    import torch

    model = runpy.run_path(model_file)["build"]().eval()
    with np.load(test_file) as arrays:
        x = torch.from_numpy(arrays["x"]).float()
        y = torch.from_numpy(arrays["y"])

    @torch.inference_mode()
    def evaluate(_round: int, weights: list[np.ndarray], _config: dict) -> tuple[float, dict]:
        model.load_state_dict(dict(zip(model.state_dict(), map(torch.from_numpy, weights), strict=True)))
        output = torch.cat([model(batch) for batch in x.split(_EVALUATION_BATCH_SIZE)])
        accuracy = (output.argmax(1) == y).sum().item() / len(y)
        return torch.nn.functional.cross_entropy(output, y).item(), {"accuracy": accuracy}

    return evaluate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("weights")
    parser.add_argument("--wait-for", type=int, required=True)
    parser.add_argument("--model")
    parser.add_argument("--test")
    options = parser.parse_args()
    with np.load(options.weights) as weights:
        strategy = ReportingFedAvg(
            options.wait_for,
            min_available_clients=1,
            initial_parameters=ndarrays_to_parameters(list(weights.values())),
            evaluate_fn=create_evaluator(options.model, options.test) if options.model else None,
        )
    start_server(
        server_address=options.address,
        config=ServerConfig(num_rounds=10**9),
        strategy=strategy,
        grpc_max_message_length=MAX_MESSAGE_BYTES,
    )


if __name__ == "__main__":
    main()
