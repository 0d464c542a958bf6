"""Sends each device its `DataConfig`, which specifies how to read, hold out and scale its data.

With `[data] standardise`, a device first reports its feature moments, from which the feature scaling is estimated.
"""

from collections.abc import Callable

from coordinator.core.context import CoreContext
from coordinator.core.quorum import QuorumTracker
from coordinator.core.scaling_estimator import ScalingEstimator
from coordinator.state.fleet import Device
from fleet_protocol.messages import ChunkRequest, DataConfigNotice, FeatureMoments
from fleet_protocol.reasons import Reason, decode_reason
from fleet_protocol.transfer import Blob
from model_runtime.data_config import DataConfig


class DataConfigSync:
    def __init__(
        self, context: CoreContext, data_config: DataConfig, estimator: ScalingEstimator, quorum: QuorumTracker
    ) -> None:
        self._state = context.state
        self._fleet = context.fleet
        self._sessions = context.sessions
        self.estimator = estimator
        self._quorum = quorum
        self._data_config = data_config.model_copy(update={"data_spec": context.aggregator.run.spec.data})
        self._unscaled_blob = None if data_config == DataConfig() else Blob.from_bytes(self._data_config.to_bytes())
        self._blob = self._encode_data_config()

    @property
    def data_config_tag(self) -> str | None:
        """The digest of the data config under which devices train and evaluate."""
        return self._blob.ref.short_digest if self._blob else None

    @property
    def is_awaiting_scaling(self) -> bool:
        return self._data_config.standardise and self._state.scaling is None

    @property
    def is_any_device_loading(self) -> bool:
        return any(
            decode_reason(device.unavailable_reason) is Reason.LOADING_DATA
            for device in self._fleet.unavailable.values()
        )

    def needs_feature_moments(self, device: Device) -> bool:
        return self._data_config.standardise and self.estimator.needs_moments(device)

    def get_data_config_tag(self, device: Device) -> str | None:
        blob = self._get_blob(device)
        return blob.ref.short_digest if blob else None

    def send_data_config(self, device: Device, session_id: str) -> None:
        blob = self._get_blob(device)
        self._sessions.queue_session_message(
            device.name, session_id, DataConfigNotice(data_config_ref=blob.ref if blob else None)
        )

    def try_serve_chunk_request(self, device: Device, request: ChunkRequest) -> bool:
        if (blob := self._get_blob(device)) is None or blob.ref.digest != request.digest:
            return False
        self._sessions.queue_chunks(device, blob.get_chunks(request.byte_ranges))
        return True

    def handle_feature_moments(self, device: Device, moments: FeatureMoments, now: float) -> None:
        if (
            self._data_config.standardise
            and decode_reason(device.unavailable_reason) is not Reason.LOADING_DATA
            and self.estimator.record_moments(device, moments, now)
        ):
            self._quorum.reset_timeout()

    def record_fit(self, device: Device, fits_scaling: bool | None) -> None:
        if not self.needs_feature_moments(device):
            self.estimator.record_fit(device, fits_scaling)

    def reopen_scaling(self) -> list[Device]:
        """Make the scaling provisional, and return the devices whose data config changed."""
        return self._apply_change(self.estimator.reopen_scaling)

    def update_scaling(self, now: float, *, is_stopping: bool) -> list[Device] | None:
        """Update the scaling if due, and return the devices whose data config changed, or `None` if not due."""
        state = self._state
        estimator = self.estimator
        has_expired = state.quorum.has_timed_out and not (estimator.has_new_moments or estimator.is_awaiting_majority)
        if state.is_scaling_provisional and (is_stopping or has_expired) and not state.scaling_mismatch:
            return self._apply_change(estimator.finalize_scaling)
        if estimator.has_new_moments and estimator.is_aggregation_due(
            now, is_any_device_loading=self.is_any_device_loading
        ):
            return self._apply_change(estimator.aggregate_moments)
        return None

    def _apply_change(self, change: Callable[[], None]) -> list[Device]:
        previous_tags = [(device, self.get_data_config_tag(device)) for device in self._fleet.list_connected_devices()]
        change()
        self._blob = self._encode_data_config()
        return [device for device, tag in previous_tags if tag != self.get_data_config_tag(device)]

    def _get_blob(self, device: Device) -> Blob | None:
        return self._unscaled_blob if self.needs_feature_moments(device) else self._blob

    def _encode_data_config(self) -> Blob | None:
        if self._state.scaling is None:
            return self._unscaled_blob
        return Blob.from_bytes(self._data_config.model_copy(update={"scaling": self._state.scaling}).to_bytes())
