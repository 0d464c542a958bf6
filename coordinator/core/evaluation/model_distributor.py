"""Sends model snapshots to devices, either to evaluate on held-out samples or to serve to local programs.

An offer is a snapshot that has been announced to one device. A device has at most one offer, which remains valid until
the device responds, so that a slow download is never abandoned.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from coordinator.core.sessions import SessionTable
from coordinator.state.fleet import Device, Fleet
from coordinator.state.unusable_labels import add_unusable_samples
from fleet_protocol.backoff import compute_backoff_s
from fleet_protocol.messages import ChunkRequest, EvaluationResult, HeldOutScore, ModelSnapshot
from fleet_protocol.plans import PersonalModelSpec
from fleet_protocol.transfer import Blob
from model_runtime.layout import Layout

_INITIAL_RESEND_DELAY_S = 1.0
_MAX_RESEND_DELAY_S = 8.0
_MIN_ROUND_TIMEOUT_S = 10.0
_ROUND_TIMEOUT_FACTOR = 4
"""An evaluation round times out after this multiple of the time that half of its devices took to respond."""
_INACTIVITY_TIMEOUT_S = 20.0
_EVALUATION_TIMEOUT_S = 300.0

PersonalizationProvider = Callable[[Device], tuple[PersonalModelSpec | None, list[Blob]]]


@dataclass(eq=False)
class DistributionRound:
    """The distribution of one snapshot to the fleet."""

    snapshot: ModelSnapshot
    weights: Blob
    started_at: float
    requested_names: frozenset[str]
    pending_names: set[str]
    """The round ends when each of these devices has responded or disconnected."""
    responded_names: set[str] = field(default_factory=set)
    scores: list[HeldOutScore] = field(default_factory=list)
    deadline: float = math.inf
    initial_update_counts: dict[str, int] | None = None
    """Each device's update count when a non-urgent round began. A device gets the snapshot after its next update."""

    def can_defer_for(self, device: Device) -> bool:
        return bool(
            self.initial_update_counts
            and device.job
            and device.update_count == self.initial_update_counts.get(device.name, 0)
        )


@dataclass
class _SnapshotOffer:
    round: DistributionRound
    snapshot: ModelSnapshot
    personal_payloads: list[Blob]
    """The payloads of the device's personal model, which `snapshot` refers to."""
    session_id: str
    last_active_at: float
    """The time of the device's last request for this offer."""
    last_download_at: float
    resend_at: float = -math.inf
    send_count: int = 0

    @property
    def resend_delay_s(self) -> float:
        return compute_backoff_s(self.send_count, _INITIAL_RESEND_DELAY_S, _MAX_RESEND_DELAY_S)


class ModelDistributor:
    def __init__(
        self,
        get_graphs: Callable[[], list[Blob]],
        get_personalization: PersonalizationProvider,
        fleet: Fleet,
        sessions: SessionTable,
        layout: Layout,
    ) -> None:
        self.evaluation_round: DistributionRound | None = None
        self.deployment_round: DistributionRound | None = None
        """The round that distributes the served model. It stays open for devices that join later."""
        self._get_graphs = get_graphs
        self._get_personalization = get_personalization
        self._fleet = fleet
        self._sessions = sessions
        self._layout = layout
        self._offers: dict[str, _SnapshotOffer] = {}

    def offer_snapshot(self, device: Device, now: float) -> None:
        """Send or resend the snapshot that is due. Call this on each frame from a device that has loaded its data."""
        offer = self._offers.get(device.name)
        if offer is None or offer.session_id != device.session_id:
            self._offers.pop(device.name, None)
            if (due_round := self._find_due_round(device)) is None:
                return
            personal_spec, personal_payloads = self._get_personalization(device)
            snapshot = (
                due_round.snapshot.model_copy(update={"personal_model_spec": personal_spec})
                if personal_spec
                else due_round.snapshot
            )
            offer = self._offers[device.name] = _SnapshotOffer(
                due_round, snapshot, personal_payloads, device.session_id, last_active_at=now, last_download_at=now
            )
        if now >= offer.resend_at:
            offer.resend_at = now + offer.resend_delay_s
            offer.send_count += 1
            self._sessions.queue_message(device, offer.snapshot)

    def try_serve_chunk_request(self, device: Device, request: ChunkRequest, now: float) -> bool:
        if (offer := self._offers.get(device.name)) is None:
            return False
        for payload in (offer.round.weights, *self._get_graphs(), *offer.personal_payloads):
            if payload.ref.digest == request.digest:
                offer.last_active_at = now
                offer.resend_at = now + offer.resend_delay_s
                if request.byte_ranges:
                    offer.last_download_at = now
                self._sessions.queue_chunks(device, payload.get_chunks(request.byte_ranges))
                return True
        return False

    def handle_evaluation_result(self, device: Device, result: EvaluationResult, now: float) -> None:
        offer = self._offers.get(device.name)
        if offer is None:
            return
        distribution = offer.round
        if (
            result.weights_digest != distribution.weights.ref.digest
            or result.is_served != distribution.snapshot.is_served
        ):
            return
        del self._offers[device.name]
        distribution.pending_names.discard(device.name)
        distribution.responded_names.add(device.name)
        if result.score:
            score = add_unusable_samples(result.score, device, self._layout)
            device.held_out_score = score.model_copy(update={"version": distribution.snapshot.version})
            self._fleet.file(device)
        if device.held_out_score and device.held_out_score.version == distribution.snapshot.version:
            distribution.scores.append(device.held_out_score)
        has_half_responded = len(distribution.responded_names) >= len(distribution.pending_names)
        if distribution is self.evaluation_round and has_half_responded:
            timeout_s = max(_MIN_ROUND_TIMEOUT_S, _ROUND_TIMEOUT_FACTOR * (now - distribution.started_at))
            distribution.deadline = min(distribution.deadline, distribution.started_at + timeout_s)
        self.offer_snapshot(device, now)

    def check_timeouts(self, now: float, *, is_stopping: bool) -> None:
        """Resend offers. They time out only if `is_stopping`, since until then a device may be in a long job."""
        for name, offer in list(self._offers.items()):
            device = self._fleet.devices[name]
            is_connected = device.is_online or device.unavailable_reason
            if not is_stopping:
                offer.last_download_at = now
                if is_connected:
                    offer.last_active_at = now
            is_inactive = is_stopping and now - offer.last_active_at > _INACTIVITY_TIMEOUT_S
            if is_inactive or now - offer.last_download_at > _EVALUATION_TIMEOUT_S:
                if self.deployment_round and name in self.deployment_round.pending_names:
                    self._sessions.log_message(f"{name} does not answer, and may lack the final model", logging.WARNING)
                self._remove_from_rounds(name)
            elif is_connected:
                self.offer_snapshot(device, now)
        if self.evaluation_round and now >= self.evaluation_round.deadline:
            self.evaluation_round.pending_names.clear()

    def remove_device(self, device_name: str) -> None:
        """Withdraw the offer to a device that has disconnected or is loading its data."""
        self._offers.pop(device_name, None)
        self._remove_from_rounds(device_name)

    def cancel_rounds(self) -> None:
        """Withdraw every offer. An evaluation round in progress ends with no scores."""
        self._offers.clear()
        self.deployment_round = None
        if self.evaluation_round:
            self.evaluation_round.pending_names.clear()
            self.evaluation_round.scores.clear()

    def _remove_from_rounds(self, name: str) -> None:
        for distribution in filter(None, (self.evaluation_round, self.deployment_round)):
            distribution.pending_names.discard(name)

    def _find_due_round(self, device: Device) -> DistributionRound | None:
        deployment = self.deployment_round
        if deployment and device.name not in deployment.responded_names and not deployment.can_defer_for(device):
            return deployment
        evaluation = self.evaluation_round
        return evaluation if evaluation and device.name in evaluation.pending_names else None
