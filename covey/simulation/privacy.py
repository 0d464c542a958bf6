"""Simulates the parties of a private run: each device's privacy enforcer, and a key holder with no latency."""

from collections import deque
from collections.abc import Callable, Iterable

from covey.keyholder.core import KeyholderCore
from covey.keyholder.store import KeyholderStore
from edge_agent.training.privacy_enforcer import PrivacyEnforcer
from fleet_protocol import keys
from fleet_protocol.events import LogMessage
from fleet_protocol.frames import Frame


class SimulatedPrivacy:
    def __init__(self, device_names: Iterable[str]) -> None:
        private_keys = {name: keys.generate_private_key() for name in device_names}
        self.enforcers = {name: PrivacyEnforcer(name, key) for name, key in private_keys.items()}
        self.keyholder_store = KeyholderStore()
        self.keyholder_store.approve_devices(
            {name: keys.compute_fingerprint(keys.derive_public_key(key)) for name, key in private_keys.items()}
        )
        self._keyholder_core = KeyholderCore(self.keyholder_store)
        self._pending_replies = deque[Frame]()

    def send_to_keyholder(self, frame: Frame, now: float) -> None:
        self._pending_replies.extend(
            action for action in self._keyholder_core.handle_frame(frame, now) if not isinstance(action, LogMessage)
        )

    def deliver_keyholder_replies(self, send_to_coordinator: Callable[[Frame], None]) -> None:
        """Deliver the replies immediately, so that a masked run has the same event order as an unmasked one."""
        while self._pending_replies:
            send_to_coordinator(self._pending_replies.popleft())
