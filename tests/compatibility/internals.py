"""The only module of these tests that imports Covey's internals. Update it when they are moved or renamed.

Each `rewrite_*` function loads stored data with the current code and serializes it again, by the product's own write
path where there is one. String literals here are stored names, and must not change.
"""

import hashlib
import json
import logging
from dataclasses import replace

import numpy as np

from coordinator import broker as coordinator_broker
from coordinator.config.settings import Settings
from coordinator.export import ExportedModel
from coordinator.export.exported_model import ExportManifest
from coordinator.export.metadata import ExportMetadata
from coordinator.methods.update_statistics import UpdateStatistics
from coordinator.project import Project
from coordinator.provisioning.identity import ProjectIdentity
from coordinator.provisioning.release_key import ReleaseKey
from coordinator.provisioning.rollout_store import RolloutStore
from coordinator.server.control_commands import ControlCommand
from coordinator.server.launcher import read_test_set
from coordinator.state.event_log import JobOutcome
from coordinator.storage.recovery import open_for_writing, recover_checkpoint
from coordinator.storage.run_store import RunStore
from coordinator.subprocesses import ProcessGroup
from covey.fleet.cast import build_fleet
from covey.keyholder import core as keyholder_core
from covey.keyholder.store import KeyholderStore
from covey.simulation.simulator import Simulator
from edge_agent.provisioning import upgrade_manager
from edge_agent.provisioning.credentials import CredentialStore, load_or_create_device_key
from edge_agent.storage import job_checkpoint
from edge_agent.storage.served_model_store import ServedModelStore
from edge_agent.storage.state_store import AgentStateStore, read_saved_data_config
from edge_agent.training.client_state import LOCAL_MODEL_KEY, ClientState
from edge_agent.training.privacy_enforcer import PrivacyEnforcer
from edge_agent.training.procedures import load_procedure
from fleet_protocol import codecs, frames, keys, masking, tensors
from fleet_protocol.bundle import read_bundle
from fleet_protocol.disclosures import DISCLOSURE_NAMES
from fleet_protocol.errors import ProtocolError
from fleet_protocol.messages import Job
from fleet_protocol.plans import TrainingPlan, UploadCodec
from fleet_protocol.provisioning_messages import AgentRelease
from fleet_protocol.reasons import Reason, decode_reason
from fleet_protocol.topics import KEYHOLDER_NAME, TOKEN_PREFIX, TopicScheme
from model_runtime.auxiliary_graphs import AuxiliaryGraphHeader
from model_runtime.data import Samples
from model_runtime.data_config import DataConfig
from model_runtime.graph_interface import FrozenLayerMetadata, GraphHeader

__all__ = ["DISCLOSURE_NAMES", "LOCAL_MODEL_KEY", "ProtocolError", "decode_reason"]

JOB_OUTCOMES = [JobOutcome.ACCEPTED, JobOutcome.PARTIAL, JobOutcome.REFUSED, JobOutcome.DROPPED]
REASONS = {
    "loading-data": Reason.LOADING_DATA,
    "awaiting-scaling": Reason.AWAITING_SCALING,
    "unapproved": Reason.UNAPPROVED,
    "budget-exhausted": Reason.BUDGET_EXHAUSTED,
    "upgrade-timeout": Reason.UPGRADE_TIMEOUT,
}
DOCUMENT_TYPES = {
    "export-manifest": ExportManifest,
    "export-scaling": ExportMetadata,
    "graph-header": GraphHeader,
    "frozen-layers": FrozenLayerMetadata,
    "extra-graph-header": AuxiliaryGraphHeader,
    "control-command": ControlCommand,
    "unmask-policy": masking.UnmaskPolicy,
}
MAX_SIMULATED_EVENTS = 5000
# This maps each key prefix that `migrate_method_state` produces to the stored prefix that it replaces.
MIGRATED_KEY_PREFIXES = {
    "arrival_groups": "groups",
    "memory/staleness_sum/": "memory/group/",
    "memory/student/": "memory/",
}


def create_process_group():
    return ProcessGroup()


def find_free_port():
    return coordinator_broker.find_free_port()


# Runs


def rewrite_run_in_place(run_directory):
    with open_for_writing(run_directory) as store:
        store.save_checkpoint(recover_checkpoint(store))


def rewrite_run(run_directory, output_directory):
    output_directory.mkdir()
    with open_for_writing(run_directory) as store:
        history = store.read_history()
        entries = [*history.jobs, *history.absences, *history.refusals, *history.temperatures, *history.traffic]
        RunStore.create_run(
            output_directory,
            store.info,
            replace(recover_checkpoint(store), evaluations=store.read_evaluations(), log_entries=entries),
        )


def read_contribution_shares(run_directory):
    with open_for_writing(run_directory) as store:
        return store.read_contribution_shares()


def rewrite_settings(settings):
    privacy = dict(settings["privacy"])
    if "epsilon" not in privacy:
        # Their defaults are stored, though the validator rejects them without epsilon.
        del privacy["delta"]
        del privacy["releases"]
    return Settings.model_validate(settings | {"privacy": privacy}).model_dump(mode="json", exclude_none=True)


def parse_update_statistics(row):
    """Return the device, offset, normalized norm, weight cosine and curvature cosine of a row of `notes["peers"]`."""
    statistics = UpdateStatistics(*row)
    return [
        statistics.device_name,
        statistics.offset,
        statistics.normalized_norm,
        statistics.weight_cosine,
        statistics.curvature_cosine,
    ]


def restore_stored_key(key):
    for migrated_prefix, stored_prefix in MIGRATED_KEY_PREFIXES.items():
        if key.startswith(migrated_prefix):
            return stored_prefix + key.removeprefix(migrated_prefix)
    return key


def serialize_checkpoint(checkpoint):
    """Return the checkpoint as JSON values, with each migrated key under its stored name."""
    arrays = checkpoint.arrays | {name: vector.load_vector() for name, vector in checkpoint.per_device_vectors.items()}
    state = json.loads(checkpoint.state.model_dump_json())
    state["notes"] = {restore_stored_key(key): note for key, note in state["notes"].items()}
    arrays = {restore_stored_key(name): array for name, array in arrays.items()}
    return {
        "state": state,
        "devices": {device.name: json.loads(device.model_dump_json()) for device in checkpoint.devices},
        "arrays": {name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in arrays.items()},
    }


class StoredRunSimulator:
    """A simulator that resumes stored runs in virtual time, which is deterministic."""

    def __init__(self, project_directory, data_directory, overrides):
        project = Project.load(project_directory, overrides)
        self._fleet = build_fleet(project, data_directory)
        self._test_set = read_test_set(project)

    def resume_run(self, run_directory, update_count):
        """Return the loaded checkpoint, and one after each of `update_count` further updates, without saving any."""
        with open_for_writing(run_directory) as store:
            model = ExportedModel(store.model_directory)
            simulator = Simulator(self._fleet, model, self._test_set, recover_checkpoint(store), logging.ERROR)
        checkpoints = [serialize_checkpoint(simulator.core.create_checkpoint())]
        initial_count = simulator.core.state.update_count
        for _ in range(MAX_SIMULATED_EVENTS):
            simulator.run_next_event()
            if simulator.core.state.update_count >= initial_count + len(checkpoints):
                checkpoints.append(serialize_checkpoint(simulator.core.create_checkpoint()))
            if len(checkpoints) > update_count:
                break
        return checkpoints


# Provisioning


def rewrite_identity(workspace_directory):
    """Return the content of `identity.json`, as it is restored from its copy."""
    (workspace_directory / "identity.json").unlink()
    ProjectIdentity(workspace_directory)
    return (workspace_directory / "identity.json").read_bytes()


def is_enrolled(workspace_directory, device, private_key):
    return ProjectIdentity(workspace_directory).registry.has_public_key(device, keys.derive_public_key(private_key))


def read_revoked_serial_numbers(workspace_directory):
    revocations = ProjectIdentity(workspace_directory).registry.list_revocations()
    return {revocation.name: revocation.read_serial_numbers() for revocation in revocations}


def read_certificate_serial_number(workspace_directory, device):
    return ProjectIdentity(workspace_directory).registry.get_latest_certificate(device).serial_number


def rewrite_token(workspace_directory, token_id):
    tokens = ProjectIdentity(workspace_directory).token_store
    token = tokens.find_token(token_id)
    (workspace_directory / f"tokens/{token_id}.json").unlink()
    tokens.save_token(token)


def rewrite_bundle(path, output_path):
    is_keyholder = path.name == "keyholder.bundle"
    bundle = masking.KeyholderBundle.model_validate_json(path.read_bytes()) if is_keyholder else read_bundle(path)
    bundle.write(output_path)


def rewrite_release_key(path):
    return ReleaseKey.read(path).model_dump_json()


def rewrite_rollout(workspace_directory, output_directory):
    source = RolloutStore(workspace_directory)
    target = RolloutStore(output_directory)
    target.start_rollout(source.read_plan(), source.read_wheel(source.read_plan()))
    target.save_progress(source.read_rollout())


def is_release_signed(release, public_key):
    return AgentRelease.model_validate(release).is_signed_by(public_key)


# Agent state


def rewrite_job_checkpoint(state_directory):
    return job_checkpoint.encode_job_checkpoint(AgentStateStore(state_directory).load_job_checkpoint())


def read_cached_payloads(state_directory):
    """Return the digests of the training graph, the scoring graph and the data config."""
    state = AgentStateStore(state_directory)
    return [
        state.compute_graph_digest(),
        state.compute_snapshot_graph_digests()[0],
        hashlib.sha256(read_saved_data_config(state_directory)).hexdigest(),
    ]


def rewrite_client_state(state_directory, job):
    job = Job.model_validate(job)
    contents = []
    vectors = AgentStateStore(state_directory).load_client_state().get_job_vectors(job)
    ClientState(write_state=lambda _size, pack, _is_required: contents.append(pack())).save_vectors(job, vectors)
    return contents[0]


def detect_era(state_directory, features, layout):
    """Return the era of `features` by the stored fingerprints, and the `eras.v1` that is then stored."""
    detector = AgentStateStore(state_directory).load_change_detector()
    era = detector.update_era(Samples(features, np.zeros_like(features)), layout)
    return era, (state_directory / "eras.v1").read_bytes()


def rewrite_credentials(bundle_path, state_directory):
    CredentialStore(read_bundle(bundle_path), state_directory).update_overrides()


def rewrite_release_ledger(state_directory, release_key):
    manager = upgrade_manager.UpgradeManager(state_directory, release_key)
    ledger = manager.ledger
    (state_directory / "releases.v1/ledger.json").unlink()
    manager._update_ledger(newest_release_number=ledger.newest_release_number + 1)
    manager._update_ledger(newest_release_number=ledger.newest_release_number)


def rewrite_served_model(served_directory, output_directory):
    store = ServedModelStore(served_directory)
    ServedModelStore(output_directory).save_model(store.load_model(), store.load_graphs(store.load_snapshot()))


def get_rejection_reason(state_directory, job):
    return PrivacyEnforcer(
        "alpha", load_or_create_device_key(state_directory), None, state_directory
    ).get_rejection_reason(Job.model_validate(job))


def compute_mask_sum(store_path, request):
    with KeyholderStore(store_path) as store:
        return keyholder_core.compute_mask_sum(masking.UnmaskRequest.model_validate(request), store).tolist()


# Wire


def rewrite_document(name, text):
    if name.startswith("data-config"):
        return DataConfig.from_bytes(text.encode()).to_bytes()
    return DOCUMENT_TYPES[name].model_validate_json(text).model_dump_json()


def rewrite_frame(frame, topic, private_key):
    parsed_frame = frames.decode_frame(frame, topic, keys.load_verification_key(keys.derive_public_key(private_key)))
    return frames.encode_frame(parsed_frame, topic, keys.load_signing_key(private_key))


def parse_chunk(frame, public_key):
    chunk = frames.decode_frame(frame, "", keys.load_verification_key(public_key))
    return chunk.digest, chunk.offset, bytes(chunk.data)


def build_topics(project, device, token):
    topics = TopicScheme(project)
    return {
        "up": topics.get_uplink_topic(device),
        "down": topics.get_downlink_topic(device),
        "broadcast": topics.broadcast_topic,
        "keyholder": topics.get_uplink_topic(KEYHOLDER_NAME),
        "token": topics.get_uplink_topic(TOKEN_PREFIX + token),
    }


def find_procedure(plan_text):
    return load_procedure(TrainingPlan.model_validate_json(plan_text))


def decode_update(payload, sizes, statistic_count, codec):
    delta, statistics = codecs.decode_update(payload, sizes, statistic_count, codec and UploadCodec(**codec))
    return delta.tolist(), statistics.tolist()


def encode_weights(weights):
    return bytes(tensors.encode_weights(np.array(weights, np.float32)).data)


def apply_patch(base, payload, weight_count):
    return bytes(codecs.apply_patch(base and np.array(base, np.float32), payload, weight_count).data)


def mask_update(values, value_range, seed):
    return bytes(masking.encode_masked_update(np.array(values, np.float32), value_range, seed).data)
