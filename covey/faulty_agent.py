"""Runs an agent with injected faults: `python -m covey.faulty_agent FAULT_SPEC run BUNDLE ...`.

The arguments after `FAULT_SPEC` are those of `covey-agent`. This module runs in an install without the `coordinator`
extra, such as the agent image. The wheel that `covey flash` installs on boards does not contain it.
"""

import sys
from functools import partial
from typing import TYPE_CHECKING, Any

from edge_agent import cli

if TYPE_CHECKING:
    from edge_agent.service import Agent


def create_faulty_agent(fault_spec: str, *agent_arguments: Any) -> "Agent":
    # These modules load NumPy, which `covey-agent run` must probe first.
    from covey.fault_injection import FaultInjector
    from edge_agent.service import Agent

    injector = FaultInjector(fault_spec)
    return Agent(*agent_arguments, training_function=injector.run_training_job, message_filter=injector.filter_envelope)


if __name__ == "__main__":
    cli.main(sys.argv[2:], prog_name="covey-agent", obj=partial(create_faulty_agent, sys.argv[1]))
