"""Runs many agents in one process, each with its own connection, keys and state. They share only the trainer.

Usage: covey_agent_pool.py STATE_DIRECTORY STEP_SECONDS BUNDLE DATA [BUNDLE DATA ...]
"""

import itertools
import os
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from edge_agent import worker
from edge_agent.config.options import AgentOptions
from edge_agent.core.events import TrainingCompleted
from edge_agent.core.state_machine import AgentCore
from edge_agent.service import Agent
from edge_agent.training.job_runner import StepCallback, TrainingFunction, run_training_job
from fleet_protocol.bundle import read_bundle
from fleet_protocol.events import Disconnected
from fleet_protocol.messages import Envelope


def share_one_trainer(step_s: float) -> TrainingFunction:
    """Make all agents load the same trainer, and return a training function that serialises their jobs.

    Each job then sleeps until a board would have finished it, so that the host's cores do not limit the rate.
    """
    load_trainer = worker.load_trainer
    trainer_lock = threading.Lock()
    shared_trainer = None

    def load_shared_trainer(*arguments: Any) -> Any:
        nonlocal shared_trainer
        with trainer_lock:
            shared_trainer = shared_trainer or load_trainer(*arguments)
        return shared_trainer

    def run_job(trainer: Any, samples: Any, request: Any, _callback: Any, *arguments: Any, **options: Any) -> Any:
        started_at = time.monotonic()
        with trainer_lock:
            result = run_training_job(trainer, samples, request, StepCallback(step_s), *arguments, **options)
        if isinstance(result, TrainingCompleted):
            time.sleep(max(0.0, started_at + result.duration_s - time.monotonic()))
        return result

    worker.load_trainer = load_shared_trainer
    return run_job


def install_reconnection_logger(agent_count: int) -> None:
    """Print the time whenever every agent has received a message from the coordinator on its current connection."""
    handle_event = AgentCore.handle_event
    connected_cores = set()

    def observe_event(core: AgentCore, event: Any, now: float) -> Any:
        if isinstance(event, Disconnected):
            connected_cores.discard(core)
        elif isinstance(event, Envelope) and event.session_id and core not in connected_cores:
            connected_cores.add(core)
            if len(connected_cores) == agent_count:
                print(f"all connected at {now}", flush=True)
        return handle_event(core, event, now)

    AgentCore.handle_event = observe_event


def exit_on_thread_error(error: threading.ExceptHookArgs) -> None:
    """Exit the process, because an undetected agent failure would understate the coordinator's load."""
    traceback.print_exception(error.exc_value)
    os._exit(1)


def main(state_directory: str, step_s: str, *paths: str) -> None:
    devices = list(itertools.batched(map(Path, paths), 2, strict=True))
    training_function = share_one_trainer(float(step_s))
    install_reconnection_logger(len(devices))
    threading.excepthook = exit_on_thread_error
    for bundle_file, data_file in devices:
        agent = Agent(
            read_bundle(bundle_file),
            data_file,
            Path(state_directory, bundle_file.stem),
            AgentOptions(stay=True),
            training_function=training_function,
        )
        threading.Thread(target=agent.run).start()
    # After the main thread has exited, no agent could start its worker thread.
    threading.Event().wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
