"""Estimates the fleet's feature scaling from the feature moments that devices report.

The scaling is the mean and standard deviation of each feature. A device's moments are its sample count and its
per-feature sums; a device that does not share the sums reports moments without them.

Training starts on the first estimate, which is provisional until the quorum timeout expires. Until then each new
device reports its sums before it trains. A new estimate replaces the scaling if it is the first to cover a quorum,
or if it differs materially.

Each device reports whether the scaling suits its data. While a majority share no sums and report that it does not,
the scaling is provisional and the run cannot end.
"""

import logging
import math

import numpy as np

from coordinator.core.context import CoreContext
from coordinator.methods.reported_values import find_implausible_feature_statistics
from coordinator.state.checkpoint import ScalingMismatch
from coordinator.state.fleet import Device
from fleet_protocol.log_deduplicator import LogDeduplicator
from fleet_protocol.messages import FeatureMoments
from model_runtime.data_config import decode_feature_moments
from model_runtime.scaling import FeatureScaling, FeatureStatistics

_DEBOUNCE_S = 2.0
_LOADING_TIMEOUT_S = 60.0
_MAX_MEAN_SHIFT = 1.0
"""The largest change of a feature's mean that keeps the current scaling, in that scaling's standard deviations."""
_MAX_DEVIATION_RATIO = 2.0


class ScalingEstimator:
    def __init__(self, context: CoreContext, test_feature_statistics: FeatureStatistics | None, now: float) -> None:
        self._settings = context.settings.fleet
        self._data_spec = context.aggregator.run.spec.data
        self._test_feature_statistics = test_feature_statistics
        self._state = context.state
        self._fleet = context.fleet
        self._sessions = context.sessions
        self._moments = {
            name: device.feature_moments for name, device in self._fleet.devices.items() if device.feature_moments
        }
        self._changed_at = now if self._moments else math.inf
        """The time at which `_moments` first differed from those that were last aggregated."""
        self._logged_warnings = LogDeduplicator(capacity=4096)
        self.has_new_fit_reports = False

    def needs_moments(self, device: Device) -> bool:
        state = self._state
        return state.scaling is None or (state.is_scaling_provisional and not device.has_aggregated_moments)

    def record_moments(self, device: Device, moments: FeatureMoments, now: float) -> bool:
        """Store `moments`. Return whether they are the device's first, or its first since it had too few samples."""
        if not decode_feature_moments(moments, self._data_spec):
            moments = FeatureMoments(required_sample_count=moments.required_sample_count)
        previous = device.feature_moments
        is_repeated = moments == previous and (self.has_new_moments or self._state.scaling is None)
        if is_repeated or not self.needs_moments(device):
            return False
        is_first = previous is None or bool(previous.required_sample_count and moments.sample_count)
        device.feature_moments = self._moments[device.name] = moments
        self._fleet.file(device)
        self._changed_at = min(self._changed_at, now)
        return is_first

    def record_sample_count(self, device: Device, sample_count: int) -> None:
        """Request the moments of `device` again once `sample_count` is large enough for it to share its sums."""
        required_count = device.feature_moments.required_sample_count if device.feature_moments else None
        if device.has_aggregated_moments and required_count and sample_count >= required_count:
            device.has_aggregated_moments = False
            self._fleet.file(device)

    def record_restart(self, device: Device) -> None:
        """During a scaling mismatch, request a restarted agent's moments again: it may now share its feature sums."""
        if self._state.scaling_mismatch:
            self._request_missing_moments(device)

    def record_fit(self, device: Device, fits_scaling: bool | None) -> None:
        if fits_scaling != device.fits_scaling:
            device.fits_scaling = fits_scaling
            self._fleet.file(device)
            self.has_new_fit_reports = True
        if fits_scaling is None and self._state.is_scaling_from_devices and not device.has_shared_sums:
            cause = "its agent needs an upgrade, or has --require"
            self._warn_once(f"{device.name} does not report whether the scaling suits its data: {cause}")

    def find_mismatch(self) -> ScalingMismatch | None:
        """Return the device counts if most devices share no sums and report that the scaling does not suit them.

        A device that has neither shared sums nor reported, such as a 0.1.0 agent, is not counted.
        """
        self.has_new_fit_reports = False
        if not self._state.is_scaling_from_devices:
            return None
        devices = [
            device
            for device in self._fleet.devices.values()
            if (device.has_shared_sums or device.fits_scaling is not None) and not device.is_excluded
        ]
        mismatch_count = sum(not (device.has_shared_sums or device.fits_scaling) for device in devices)
        if 2 * mismatch_count <= len(devices):
            return None
        mismatch = ScalingMismatch(mismatch_count=mismatch_count, device_count=len(devices))
        self._warn_once(mismatch.describe_wait())
        return mismatch

    def reopen_scaling(self) -> None:
        """Make the scaling provisional, even if it was final, and request the sums that are not stored."""
        self._state.is_scaling_provisional = True
        for device in self._fleet.devices.values():
            self._request_missing_moments(device)

    def _request_missing_moments(self, device: Device) -> None:
        if device.has_aggregated_moments and not (device.feature_moments and device.feature_moments.sample_count):
            device.has_aggregated_moments = False
            self._fleet.file(device)

    @property
    def is_awaiting_majority(self) -> bool:
        """Whether at least half of the devices that answered still have too few samples to share their sums."""
        waiting_count = sum(bool(moments.required_sample_count) for moments in self._moments.values())
        return waiting_count > 0 and 2 * waiting_count >= len(self._moments)

    def discard_moments(self, device: Device, now: float) -> None:
        if self._moments.pop(device.name, None):
            device.feature_moments = None
            device.has_aggregated_moments = False
            self._changed_at = min(self._changed_at, now)

    @property
    def has_new_moments(self) -> bool:
        return self._changed_at < math.inf

    def is_aggregation_due(self, now: float, *, is_any_device_loading: bool) -> bool:
        if self._state.scaling is None and self._settings.wait_for:
            return len(self._moments) >= self._settings.wait_for
        return now - self._changed_at >= (_LOADING_TIMEOUT_S if is_any_device_loading else _DEBOUNCE_S)

    def aggregate_moments(self) -> None:
        state = self._state
        self._changed_at = math.inf
        if (estimate := self._estimate_statistics()) is None:
            if state.scaling is None:
                remedy = "start an agent that has enough data with --share feature-sums, or set standardise = false"
                self._warn_once(f"no device shares its feature sums, so training waits; {remedy}")
                return
        else:
            self._apply_estimate(*estimate)
        for name, moments in self._moments.items():
            device = self._fleet.devices[name]
            if not device.has_aggregated_moments:
                device.has_aggregated_moments = True
                device.has_shared_sums = moments.sample_count > 0
                self._fleet.file(device)
        state.is_scaling_provisional = True
        if not (self._settings.has_quorum or state.scaling_mismatch):
            self.finalize_scaling()

    def finalize_scaling(self) -> None:
        """Keep the scaling for the rest of the run, and delete the stored sums."""
        self._state.is_scaling_provisional = False
        self._changed_at = math.inf
        for name in self._moments:
            device = self._fleet.devices[name]
            device.feature_moments = None
            self._fleet.file(device)
        self._moments = {}

    def _apply_estimate(self, statistics: FeatureStatistics, source: str) -> None:
        state = self._state
        scaling = statistics.to_scaling()
        state.is_scaling_from_devices = statistics is not self._test_feature_statistics
        is_first_quorum = state.scaling_device_count < state.quorum.required_count <= len(self._moments)
        if state.scaling is None or is_first_quorum or has_significant_difference(state.scaling, scaling):
            if scaling != state.scaling:
                self._sessions.log_message(
                    f"features are standardised by {statistics.sample_count} samples of {source}"
                )
            state.scaling = scaling
            state.scaling_device_count = len(self._moments)

    def _estimate_statistics(self) -> tuple[FeatureStatistics, str] | None:
        """Return the statistics and a description of their source, or `None` if there is no source."""
        statistics_by_device = {
            name: statistics
            for name, moments in self._moments.items()
            if (statistics := decode_feature_moments(moments, self._data_spec))
        }
        is_minority = 2 * len(statistics_by_device) < len(self._moments)
        if is_minority and self._test_feature_statistics:
            return self._test_feature_statistics, "the test set, as most devices share no sums"
        if not statistics_by_device:
            return None
        plausible = self._select_plausible(statistics_by_device)
        return FeatureStatistics.from_parts(plausible), f"{len(plausible)} of {len(self._moments)} devices"

    def _select_plausible(self, statistics_by_device: dict[str, FeatureStatistics]) -> list[FeatureStatistics]:
        flags = find_implausible_feature_statistics(list(statistics_by_device.values()))
        excluded_names = {
            name for name, is_implausible in zip(statistics_by_device, flags, strict=True) if is_implausible
        }
        if len(excluded_names) == len(statistics_by_device):
            return list(statistics_by_device.values())
        for name in sorted(excluded_names):
            cause = "a feature is over a million times as spread out as on the other devices; check its data"
            self._warn_once(f"the feature sums of {name} are excluded from the scaling: {cause}")
        return [statistics for name, statistics in statistics_by_device.items() if name not in excluded_names]

    def _warn_once(self, message: str) -> None:
        if self._logged_warnings.try_add(message):
            self._sessions.log_message(message, logging.WARNING)


def has_significant_difference(current: FeatureScaling, estimate: FeatureScaling) -> bool:
    """Return whether any feature's mean or deviation in `estimate` is too far from that in `current` to keep it."""
    mean_shifts = np.abs(np.subtract(estimate.mean, current.mean)) / current.std
    ratios = np.divide(estimate.std, current.std)
    return bool(mean_shifts.max() > _MAX_MEAN_SHIFT or np.maximum(ratios, 1 / ratios).max() > _MAX_DEVIATION_RATIO)
