"""Sends a job to its device, and serves the graph, the weights and the attached vectors that the job refers to."""

from coordinator.core.context import CoreContext
from coordinator.state.fleet import Device
from fleet_protocol.messages import ChunkRequest, Job

_RESEND_INTERVAL_S = 4.0


class JobDelivery:
    def __init__(self, context: CoreContext) -> None:
        self._sessions = context.sessions
        self._payloads = context.payloads
        self._topology = context.topology
        self._version_store = context.aggregator.version_store
        self._attachments = context.aggregator.attachments

    def send_job(self, device: Device, job: Job, now: float, *, is_new: bool = False) -> None:
        """Send `job`, or close it if its weights have been pruned. Push the weights unrequested only if `is_new`."""
        session = self._sessions.get_session(device)
        offer = session.job_offer = session.job_offer or self._topology.create_job_offer(job, session.cached_version)
        if offer is None:
            self._sessions.close_job(device)
            return
        session.resend_job_at = now + _RESEND_INTERVAL_S
        message = offer.job
        if is_new and offer.should_push:
            message = message.model_copy(update={"are_weights_pushed": True})
            self._sessions.queue_chunks(device, offer.payload.get_chunks())
        self._sessions.queue_message(device, message)

    def handle_chunk_request(self, device: Device, request: ChunkRequest, now: float) -> None:
        self._sessions.mark_reply_pending(device)
        if (job := device.job) is None:
            return
        offer = self._sessions.get_session(device).job_offer
        for payload in (
            offer.payload if offer else None,
            self._version_store.versions.get(job.version),
            self._payloads.get_training_graph(job.plan),
            self._attachments.find_payload(device.name, request.digest),
        ):
            if payload and payload.ref.digest == request.digest:
                self._sessions.queue_chunks(device, payload.get_chunks(request.byte_ranges))
                return
        if any(request.digest == ref.digest for ref in (job.weights, job.graph, *(job.plan.attached or {}).values())):
            self._sessions.close_job(device)
        else:
            # The request is for a patch that was lost when the coordinator restarted.
            self.send_job(device, job, now)
