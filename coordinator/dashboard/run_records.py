"""A run's records from one read transaction, from which the page, the metrics and the CSV tables are built."""

from dataclasses import dataclass
from typing import Any

from coordinator.state.checkpoint import EvaluationRecord, RunState
from coordinator.state.fleet import Device
from coordinator.state.summary import (
    RunSummary,
    describe_device_error,
    get_anomaly_reason,
    get_group_index,
    summarise_run,
)
from coordinator.storage.event_tables import EventHistory
from coordinator.storage.run_store import RunStore


@dataclass(frozen=True)
class RunRecords:
    project_name: str
    summary: RunSummary
    """The summary, with an empty device list."""
    state: RunState
    devices: list[Device]
    contribution_fractions: dict[str, float]
    evaluation_records: list[EvaluationRecord]
    history: EventHistory
    has_test_set: bool
    """Whether the project has a test set and the run is evaluated on it."""
    target_accuracy: float | None

    @classmethod
    def from_store(
        cls, store: RunStore, *, is_running: bool, elapsed_s: float = 0.0, include_history: bool = True
    ) -> RunRecords:
        """Read `store` in one transaction.

        A live run passes its clock as `elapsed_s`, because the stored clock advances only when a checkpoint is saved.
        """
        with store.begin_read_transaction():
            state = store.read_state()
            devices = store.read_devices()
            shares = store.read_contribution_shares()
            evaluations = store.read_evaluations() if include_history else []
            history = store.read_history() if include_history else EventHistory([], [], [], [], [])
        state.elapsed_s = max(state.elapsed_s or 0.0, elapsed_s)
        settings = store.info.settings
        return cls(
            project_name=store.run_directory.parent.parent.parent.name,
            summary=summarise_run(store.label, state, (), is_running=is_running, failure=store.read_failure()),
            state=state,
            devices=sorted(devices, key=lambda device: device.name),
            contribution_fractions=shares,
            evaluation_records=evaluations,
            history=history,
            has_test_set=bool(settings.get("data", {}).get("test")) and not state.uses_local_models,
            target_accuracy=settings.get("stop", {}).get("accuracy"),
        )

    @property
    def recalls(self) -> tuple[float | None, ...]:
        """The served model's per-class recalls on the test set, or else those reported by devices."""
        served_evaluation = self.state.served_evaluation
        held_out = None if self.state.uses_local_models else self.state.held_out_metrics
        return (served_evaluation.recalls if served_evaluation else ()) or (held_out.recalls if held_out else ())

    def get_class_name(self, class_index: int) -> str:
        names = self.summary.classes
        return names[class_index] if class_index < len(names) else str(class_index)

    def get_device_state(self, device: Device) -> str:
        """Return the device's state. After the run it is "stopped", unless the device was offline at the end."""
        was_offline = device.offline_interval is not None and device.offline_interval[0] < self.summary.seconds - 0.001
        return device.state if self.summary.running or was_offline else "stopped"

    def build_device_row(self, device: Device) -> dict[str, Any]:
        """Return the device's row of the device table, keyed by column name."""
        hardware = device.hardware
        score = device.held_out_score
        dataset_stats = device.dataset_stats
        global_score = None if self.state.uses_local_models else score
        personal_score = score.personal if score else None
        return {
            "name": device.name,
            "state": self.get_device_state(device),
            "samples": device.sample_count,
            "updates": device.update_count,
            "refused": device.rejected_update_count,
            "share": self.contribution_fractions.get(device.name, 0.0),
            "discounted": get_anomaly_reason(device) is not None,
            "mean_staleness": device.staleness_sum / device.update_count if device.update_count else None,
            "training_loss": device.loss,
            "step_seconds": device.step_s,
            "held_out_samples": dataset_stats.held_out if dataset_stats else None,
            "held_out_accuracy": global_score.accuracy if global_score else None,
            "held_out_loss": global_score.loss if global_score else None,
            "held_out_version": score.version if score else None,
            "personal_accuracy": personal_score.accuracy if personal_score else None,
            "personal_loss": personal_score.loss if personal_score else None,
            "serves_personal": personal_score.is_served if personal_score else None,
            "group": get_group_index(device),
            "skipped": {kind: count for kind, count in dataset_stats.skipped.items() if count} if dataset_stats else {},
            "unavailable": device.unavailable_reason,
            "problem": describe_device_error(device),
            "cut_short": device.early_stop_reason,
            "board": hardware.model if hardware else None,
            "agent": hardware.version if hardware else None,
            "backend": hardware.backend if hardware else None,
            "temperature_c": hardware.temperature_c if hardware else None,
            "throttled": hardware.throttled if hardware else None,
            "undervoltage": hardware.undervoltage if hardware else None,
        }
