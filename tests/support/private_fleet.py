"""An in-memory fleet with privacy enforcers, a key holder and a privacy ledger.

The key holder is the party that unmasks a sum of masked updates. Its frames are subject to the same network faults as
those of the devices.
"""

from coordinator.core.events import DeviceFrameReceived
from coordinator.storage.privacy_ledger import FleetPrivacyLedger
from covey.keyholder.core import KeyholderCore
from covey.simulation.privacy import SimulatedPrivacy
from fleet_protocol.events import LogMessage
from fleet_protocol.topics import KEYHOLDER_NAME
from tests.support.memory_fleet import MemoryFleet
from tests.support.quadratic_model import make_samples_with_optimum

DEVICE_NAMES = "abcdefghij"
PRIVACY_BUDGET = {"epsilon": 8, "delta": 1e-5, "releases": 4}


class PrivateFleet(MemoryFleet):
    def __init__(self, privacy_settings, devices, *, settings_overrides=None, project_directory=None, **options):
        """`devices` has an `(optimum, job_duration_s)` for each device.

        With `project_directory`, the run and the privacy ledger are stored on disk.
        """
        self.simulated_privacy = SimulatedPrivacy(DEVICE_NAMES)
        self.is_keyholder_offline = False
        self.restart_keyholder()
        settings = {
            "method": {"name": "private"},
            "privacy": privacy_settings,
            "training": {"steps": 1, "learning_rate": 0.5},
            "fleet": {"wait_for": len(devices) or None},
        }
        for name, section in (settings_overrides or {}).items():
            settings[name] = settings.get(name, {}) | section
        if project_directory:
            run_number = len(list(project_directory.glob("runs/*"))) + 1
            options["run_directory"] = project_directory / "runs" / f"{run_number}-fleet"
            options["run_directory"].mkdir(parents=True)
        super().__init__(settings, **options)
        for name, (optimum, job_duration_s) in zip(DEVICE_NAMES, devices, strict=False):
            self.add_device(name, make_samples_with_optimum(optimum), job_duration_s)

    @property
    def privacy_state(self):
        return self.core.state.privacy

    def restart_keyholder(self):
        self.keyholder = KeyholderCore(self.simulated_privacy.keyholder_store)

    def _start_coordinator(self, checkpoint):
        if self.store and self.settings.privacy.epsilon:
            ledger = FleetPrivacyLedger.from_store(self.store, checkpoint.state)
            save = self.store.save_checkpoint
            self.store.save_checkpoint = lambda checkpoint: (save(checkpoint), ledger.save_if_changed())
        super()._start_coordinator(checkpoint)

    def get_privacy_enforcer(self, name):
        return self.simulated_privacy.enforcers[name]

    def _transmit_frame(self, name, frame, deliver):
        if name != KEYHOLDER_NAME:
            super()._transmit_frame(name, frame, deliver)
        else:
            self._transmit_keyholder_frame(frame, self._deliver_to_keyholder)

    def _transmit_keyholder_frame(self, frame, deliver):
        drop_probability, duplicate_probability, max_delay_s = self.network_faults
        if self.is_keyholder_offline or self.rng.random() < drop_probability:
            return
        copy_count = 2 if self.rng.random() < duplicate_probability else 1
        for _ in range(copy_count):
            self._schedule_after(self.rng.uniform(0, max_delay_s), lambda: deliver(frame))

    def _deliver_to_keyholder(self, frame):
        for action in self.keyholder.handle_frame(frame, self.now):
            if isinstance(action, LogMessage):
                self.log_messages.append(action.text)
            else:
                self._transmit_keyholder_frame(
                    action, lambda reply: self.deliver_to_coordinator(DeviceFrameReceived(KEYHOLDER_NAME, reply))
                )
