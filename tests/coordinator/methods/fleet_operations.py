"""Operations that the tests of several methods apply to a `MemoryFleet`."""

from coordinator.core.events import RollBackModel
from coordinator.state.checkpoint import EvaluationRecord
from edge_agent.core.state_machine import AgentCore
from fleet_protocol.events import Connected


def add_limited_device(fleet, name, samples, max_weights, job_duration_s=1):
    """Add a device that can train at most `max_weights` weights, and therefore trains only the last layers."""
    session_id = "c" * 12
    core = AgentCore(session_id, len(samples), max_weights=max_weights)
    fleet.agents[name] = (core, session_id, samples, job_duration_s)
    fleet.deliver_to_agent(name, Connected())


def run_until_update_count(fleet, update_count):
    while fleet.core.state.update_count < update_count:
        assert fleet.process_next_event(deadline=1000), fleet.log_messages


def roll_back_to_initial_weights(fleet):
    evaluation = EvaluationRecord(version=0, seconds=0, updates=0, steps=0, bytes_up=0, bytes_down=0)
    fleet.deliver_to_coordinator(RollBackModel(fleet.model.initial_weights, evaluation))


def stop_saving_checkpoints(fleet):
    """Close the run's store, so that the rest of a test runs faster."""
    fleet.store.__exit__()
    fleet.store = None
