"""Runs `CoordinatorCore` and `AgentCore` in virtual time. Subclasses supply the network, training and evaluation."""

from abc import ABC, abstractmethod

from coordinator.core.events import CoordinatorAction, CoordinatorEvent, EvaluateVersion, SendToDevice
from coordinator.core.state_machine import CoordinatorCore
from covey.simulation.event_queue import EventQueue
from edge_agent.core.events import AgentAction, AgentEvent, WorkerResult
from edge_agent.core.state_machine import AgentCore
from fleet_protocol.events import LogMessage
from fleet_protocol.frames import Frame


class CoordinatorDriver(ABC):
    """Delivers events to the coordinator's `core`, and dispatches the actions that it returns."""

    core: CoordinatorCore
    event_queue: EventQueue

    @property
    def now(self) -> float:
        return self.event_queue.now

    def deliver_to_coordinator(self, event: CoordinatorEvent) -> None:
        self._dispatch_coordinator_actions(self.core.handle_event(event, self.now))

    def _dispatch_coordinator_actions(self, actions: list[CoordinatorAction]) -> None:
        for action in actions:
            match action:
                case SendToDevice(device_name, frame):
                    self._send_to_device(device_name, frame)
                case EvaluateVersion():
                    self._evaluate_version(action)
                case LogMessage():
                    self._log_message(action)

    @abstractmethod
    def _send_to_device(self, device_name: str | None, frame: Frame) -> None:
        """Send `frame` to `device_name`, or to every device if that is None."""

    @abstractmethod
    def _evaluate_version(self, request: EvaluateVersion) -> None: ...

    @abstractmethod
    def _log_message(self, message: LogMessage) -> None: ...


class AgentDriver(ABC):
    """Delivers events to each device's `AgentCore`, and performs the actions that it returns."""

    event_queue: EventQueue

    def deliver_to_agent(self, name: str, event: AgentEvent) -> None:
        if core := self._get_agent_core(name):
            for action in core.handle_event(event, self.event_queue.now):
                self._perform_action(name, action)

    def _schedule_worker_result(self, name: str, result: WorkerResult, delay_s: float = 0.0) -> None:
        """Deliver `result` after `delay_s`, unless the agent has stopped or restarted by then."""
        core = self._get_agent_core(name)

        def deliver_result() -> None:
            if self._get_agent_core(name) is core:
                self.deliver_to_agent(name, result)

        self.event_queue.schedule_after(delay_s, deliver_result)

    @abstractmethod
    def _get_agent_core(self, name: str) -> AgentCore | None:
        """Return None while the device is powered off."""

    @abstractmethod
    def _perform_action(self, name: str, action: AgentAction) -> None: ...
