"""Discounts a device whose updates are anomalous among the other devices' updates, regardless of what it reports.

An honest update is an outlier only until the model has learnt what is new in it. Each outlier is therefore charged to
a per-device budget, which is refilled in every round. Gradient ascent is never honest, and is ignored immediately.
"""

import statistics
from dataclasses import dataclass

from coordinator.methods.recipe import ClientUpdate, RunContext, WeightFunction
from coordinator.methods.reported_values import MIN_DEVICES_TO_COMPARE
from coordinator.methods.update_statistics import UpdateStatistics
from coordinator.state.builtin_keys import ANOMALY_REASON_KEY, DEVICE_NOTE_KEYS, RUN_NOTE_KEYS
from coordinator.state.fleet import Device

_MAX_PEER_COUNT = 31
_CALIBRATION_PEER_COUNT = 9
_MIN_PEER_COUNT = 3
_MAX_FREE_NORM_RATIO = 2.5
"""An update whose norm is more than this multiple of the median costs that multiple less 1."""
_MAX_CHARGED_NORM_RATIO = 6.0
_MIN_FRACTION_OF_PEAK_NORM = 0.25
"""The floor of the reference norm. When most devices have converged, the median norm approaches 0, and the norm ratio
of any other device would be unbounded."""
_OUTLIER_COSINE_OFFSET = 0.04
"""An update whose weight cosine is this far from the median is charged as if its norm were doubled."""
_INFLATION_NORM_RATIO = 1.5
_INFLATION_COSINE_OFFSET = 0.12
"""A classifier's weights grow only on samples that it classifies correctly, and those give small updates."""
_INITIAL_BUDGET = 25.0
_MAX_BUDGET = 100.0
_MIN_BUDGET = -20.0
_WARMUP_ROUNDS = 10
_MAX_WARMUP_NORM_RATIO = 3.0
"""During warm-up a larger update is ignored regardless of the budget, since a few can remove a class permanently."""
_SIGNIFICANT_CURVATURE = 0.03
_UNRESPONSIVE_CURVATURE_FRACTION = 1 / 3
"""A device does not respond to the model if its curvature cosine is weaker than this fraction of the median."""

_PEERS_KEY = RUN_NOTE_KEYS.reserve("peers")
_CALIBRATION_COUNT_KEY = RUN_NOTE_KEYS.reserve("unjudged")
_PEAK_NORM_KEY = RUN_NOTE_KEYS.reserve("peak_size")
_BUDGET_KEY = DEVICE_NOTE_KEYS.reserve("credit")


@dataclass(frozen=True)
class AnomalyWeight:
    """Returns `nominal_weight_function` for a normal update, and a factor of at most 1 for an anomalous one."""

    nominal_weight_function: WeightFunction

    def __call__(self, update: ClientUpdate, run: RunContext) -> float:
        device = run.fleet.devices[update.device]
        device.builtin_notes.pop(ANOMALY_REASON_KEY, None)
        if len(run.fleet.member_sample_counts) < MIN_DEVICES_TO_COMPARE:
            return self.nominal_weight_function(update, run)
        current = UpdateStatistics.from_update(update, run)
        peers = _record_peer(current, run)
        if _use_for_calibration(peers, run):
            return 0.0
        if (anomaly := _detect_anomaly(current, peers, device, run)) is None:
            return self.nominal_weight_function(update, run)
        factor, device.builtin_notes[ANOMALY_REASON_KEY] = anomaly
        return factor


def _detect_anomaly(
    current: UpdateStatistics, peers: list[UpdateStatistics], device: Device, run: RunContext
) -> tuple[float, str] | None:
    """Charge the update to the device's budget. If it is anomalous, return its weight factor and the reason."""
    norm_ratio = _compute_norm_ratio(current, peers, run)
    cosine_offset = current.weight_cosine - statistics.median(peer.weight_cosine for peer in peers)
    charged_ratio = 2 * norm_ratio if abs(cosine_offset) > _OUTLIER_COSINE_OFFSET else norm_ratio
    is_budget_exhausted = _charge_budget(charged_ratio, device, run) < 0
    # Where the loss is concave, as it may be in the first steps, the curvature cosine carries no information.
    median_curvature = statistics.median(peer.curvature_cosine for peer in peers)
    is_loss_convex = median_curvature < -_SIGNIFICANT_CURVATURE
    is_ascending = is_loss_convex and current.curvature_cosine > _SIGNIFICANT_CURVATURE
    # Compared with the short profiling jobs of version 0, any full job appears to inflate the weights.
    can_detect_inflation = run.spec.data.class_count and run.version > 1
    is_inflating = norm_ratio > _INFLATION_NORM_RATIO and cosine_offset > _INFLATION_COSINE_OFFSET
    if is_ascending or (can_detect_inflation and is_inflating):
        return 0.0, "ignored: its updates work against training"
    if run.rounds < _WARMUP_ROUNDS and norm_ratio > _MAX_WARMUP_NORM_RATIO:
        return 0.0, "ignored: its updates are much larger than the others' while the model forms"
    if not is_budget_exhausted:
        return None
    is_unresponsive = is_loss_convex and current.curvature_cosine > _UNRESPONSIVE_CURVATURE_FRACTION * median_curvature
    # An honest device whose classes were forgotten is also unresponsive, but its weight cosine is low.
    if is_unresponsive and cosine_offset > -_OUTLIER_COSINE_OFFSET:
        return 0.0, "ignored: its updates are large and do not respond to the model"
    return 1 / max(1.0, norm_ratio), "scaled down: its updates stay much larger than the others'"


def _record_peer(current: UpdateStatistics, run: RunContext) -> list[UpdateStatistics]:
    """Store `current`, and return each member's latest statistics, so that frequent reports cannot move a median."""
    other_peers = [
        peer
        for peer in map(UpdateStatistics._make, run.builtin_notes.get(_PEERS_KEY, ()))
        if peer.device_name != current.device_name and peer.device_name in run.fleet.member_sample_counts
    ]
    peers = [*other_peers, current][-_MAX_PEER_COUNT:]
    run.builtin_notes[_PEERS_KEY] = list(map(list, peers))
    return peers


def _use_for_calibration(peers: list[UpdateStatistics], run: RunContext) -> bool:
    """Return whether the update only calibrates the peer statistics, and is not aggregated.

    This applies to the first updates, for at most one round, because an outlier cannot be detected without peers.
    """
    online_count = len(run.fleet.online)
    calibration_count = run.builtin_notes.get(_CALIBRATION_COUNT_KEY, 0)
    if len(peers) >= min(_CALIBRATION_PEER_COUNT, online_count / 2) or calibration_count >= online_count:
        return False
    run.builtin_notes[_CALIBRATION_COUNT_KEY] = calibration_count + 1
    return True


def _compute_norm_ratio(current: UpdateStatistics, peers: list[UpdateStatistics], run: RunContext) -> float:
    """Return the update's norm relative to the median, excluding peers that train less of the model."""
    norms = [peer.normalized_norm for peer in peers if peer.offset <= current.offset]
    median_norm = statistics.median_low(norms)
    if not median_norm or len(norms) < _MIN_PEER_COUNT:
        return 1.0
    peak_norm = max(median_norm, run.builtin_notes.get(_PEAK_NORM_KEY, 0.0))
    run.builtin_notes[_PEAK_NORM_KEY] = peak_norm
    return current.normalized_norm / max(median_norm, _MIN_FRACTION_OF_PEAK_NORM * peak_norm)


def _charge_budget(norm_ratio: float, device: Device, run: RunContext) -> float:
    """Return the device's budget after the charge for `norm_ratio`.

    Every round adds 1 to the budget, whether or not the device is online. A device that joins late therefore
    starts with a large budget, and going offline earns no more than staying online.
    """
    budget, last_charge_round = device.builtin_notes.get(_BUDGET_KEY, (_INITIAL_BUDGET, 0.0))
    cost = min(norm_ratio, _MAX_CHARGED_NORM_RATIO) - 1 if norm_ratio > _MAX_FREE_NORM_RATIO else 0
    budget = max(_MIN_BUDGET, min(_MAX_BUDGET, budget + run.rounds - last_charge_round) - cost)
    device.builtin_notes[_BUDGET_KEY] = [budget, run.rounds]
    return float(budget)
