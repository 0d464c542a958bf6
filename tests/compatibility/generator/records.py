"""Stored records with no field at its default, which a short real run cannot produce."""

import json

import numpy as np
import wire
from fleet_runs import record_outputs
from wire import check_no_defaults

from coordinator import journal
from coordinator.briefing import READING
from coordinator.care.rollout import DeviceUpgrade, Rollout
from coordinator.care.tokens import FleetToken
from coordinator.care.upgrade_folder import UpgradeFolder
from coordinator.checkpoint import Checkpoint, PooledPersonal, PooledScore, RunState, ScorePoint
from coordinator.export.exported import Manifest
from coordinator.export.raw_features import Fold, Stored
from coordinator.fleet import Device
from coordinator.forgetting import Retention
from coordinator.methods.recipe import Buffered
from coordinator.orders import Order
from coordinator.privacy.budget import PrivacyState
from coordinator.privacy.warden import EXHAUSTED, UNAPPROVED
from coordinator.store import RunInfo, RunStore
from edge_agent import releases, work
from edge_agent.credentials import Additions
from edge_agent.eras import Eras
from edge_agent.kept import OWN_MODEL, Kept
from edge_agent.provisions import AWAITING_SCALING
from edge_agent.shelf import Shelf, Shelved
from edge_agent.training import Progress, Train, Trained
from fleet_protocol import keys
from fleet_protocol.bundle import BrokerAccess, Bundle, Certificates, FleetBundle, Trust
from fleet_protocol.masking import Terms
from fleet_protocol.messages import Phase
from fleet_protocol.transfer import Blob
from model_runtime.brief import Brief
from model_runtime.data import Samples
from model_runtime.extra_graphs import ExtraHeader, LayerUse, Window
from model_runtime.graph import Frozen, GraphHeader, Noise
from model_runtime.layout import Layout
from model_runtime.scaling import Scaling
from model_runtime.spec import DataSpec, ModelSpec, TensorSpec
from model_runtime.steering import Layer

VECTOR = np.arange(4, dtype=np.float32)
SCALING = Scaling(mean=(1.0, 2.0), deviation=(3.0, 4.0))
TERMS = Terms(key=wire.PUBLIC_KEY, epoch=4, minimum=5, approved={"alpha": keys.fingerprint(wire.PUBLIC_KEY)})


def make_score(version):
    return ScorePoint(
        version=version,
        seconds=version + 0.5,
        updates=101,
        steps=2020,
        bytes_up=3000,
        bytes_down=4000,
        accuracy=0.81,
        loss=0.42,
        recalls=(0.9, None, 0.7),
        worst_tenth=0.61,
        samples=48,
        held_out_accuracy=0.79,
        held_out_loss=0.44,
        personal_accuracy=0.85,
        personal_loss=0.33,
        personal_worst_tenth=0.66,
        forgetting=0.07,
    )


def write_run(run_directory):
    state = RunState(
        token=wire.RUN_ID,
        version=31,
        lineage=2,
        grid=[0.25, 0.5],
        buffer=[Buffered("alpha", staleness=1, weight=0.5, offset=2, samples=36)],
        notes={"streak": 3},
        stepped_at=40.5,
        rounds=25.5,
        restarted_at=10.5,
        updates=102,
        steps=2040,
        refused=6,
        seconds=41.5,
        bytes_up=3100,
        bytes_down=4100,
        scored=make_score(30),
        served=make_score(29),
        best=make_score(28),
        first_loss=1.1,
        held_out=PooledScore(
            version=29,
            devices=4,
            samples=48,
            accuracy=0.79,
            loss=0.44,
            worst_tenth=0.61,
            worst_tenth_loss=0.91,
            recalls=(0.9, None, 0.7),
            personal=PooledPersonal(accuracy=0.85, loss=0.33, worst_tenth=0.66, serving=3, worst_tenth_loss=0.77),
        ),
        own_models=True,
        retention=Retention(recent=((0.9, None, 0.7),), peaks={0: 0.95}),
        eras=5,
        settles_at=120,
        scaling=SCALING,
        privacy=PrivacyState(
            masked=True,
            local=True,
            budget=8.0,
            delta=1e-5,
            spent={"alpha": 0.5},
            terms=TERMS,
            waiting="too few devices",
        ),
        paused=True,
        missing=7,
        stopped_by="budget",
    )
    device = Device(
        name="alpha",
        samples=36,
        session=wire.SESSION,
        present=True,
        absent_since=(20.5, 12.5),
        spell=(21.5, "too hot"),
        departed=True,
        excluded=True,
        updates_since_boost=8,
        max_weights=5000,
        resting=True,
        phase=Phase.UPLOADING,
        job=wire.JOB,
        jobs=12,
        leased_at=39.5,
        step_s=0.02,
        link_s=0.3,
        job_s=0.7,
        last_jobs=((20, 0.8), (21, 0.9)),
        notes={"beat": 31},
        last_receipt=wire.RECEIPT,
        updates=9,
        refused=2,
        failures_in_a_row=1,
        problem="it is out of memory",
        loss=0.625,
        staleness=4,
        staleness_sum=13,
        cut_short="its deadline passed",
        board=wire.BOARD,
        unavailable="too hot",
        stock=wire.STOCK,
        era=3,
        score=wire.SCORE,
    )
    entries = [
        *(journal.ClosedJob("alpha", 1.5 + outcome, 2.0 + outcome, outcome, 4) for outcome in range(4)),
        journal.Absence("alpha", 6.5, 7.5, "too hot"),
        journal.Refusal("alpha", 8.5, "update", "its payload is too large"),
        journal.Temperature("alpha", 9.5, 61),
        journal.Traffic(10.5, 1100, 1200),
        journal.Credit("alpha", 2.5),
    ]
    first = Checkpoint.first(wire.RUN_ID, VECTOR)
    checkpoint = Checkpoint(
        check_no_defaults(state),
        {31: first.versions[0]},
        first.arrays,
        [check_no_defaults(device)],
        [make_score(29), make_score(30)],
        entries,
    )
    info = RunInfo(
        kind="emulated",
        method="private",
        model_digest="00" * 32,
        export_digests={"train.onnx": "11" * 32},
        settings={"data": {"classes": ["idle", "running", "faulty"]}},
    )
    run_directory.mkdir(parents=True)
    RunStore.create(run_directory, info, checkpoint)


def write_agent_files(state_directory):
    state_directory.mkdir()
    payload = Blob.of(b"the payload of an update")
    result = Trained(wire.JOB_ID, 19, 6.5, 0.625, payload, "its deadline passed", None, 0.75, 3, wire.SEAL)
    (state_directory / "work.v1").write_bytes(work.pack(work.Outbox(wire.JOB, result)))
    attached = {name: name[0].encode() * reference.size for name, reference in wire.PLAN.attached.items()}
    progress = Progress(steps=11, seconds=3.5, total_loss=7.25, weights=VECTOR, loss_norm=2.25)
    checkpoint = Train(wire.JOB, b"w" * wire.JOB.weights.size, progress=progress, attached=attached)
    (state_directory / "earlier.v1").write_bytes(work.pack(checkpoint))
    client_state = Kept(write=lambda _size, pack, _is_required: (state_directory / "kept.v1").write_bytes(pack()))
    client_state.put(wire.JOB, {OWN_MODEL: VECTOR, "second": VECTOR[:2] + 10})
    detector = Eras(save=(state_directory / "eras.v1").write_bytes)
    for offset in (0, 100, 200):
        detector.observe(Samples(np.arange(20, dtype=np.float32) + offset, np.zeros(20, np.float32)), "a layout")
    graphs = [b"a scorer graph", b"a backbone graph"]
    edition = wire.EDITION.model_copy(update={"graph": Blob.of(graphs[0]).ref, "backbone": Blob.of(graphs[1]).ref})
    Shelf(state_directory / "served").put(Shelved(edition, b"a data config", b"the weights"), graphs)
    credentials = Additions(
        bundle=wire.PUBLIC_KEY,
        private_key=keys.new_private_key(),
        tls_key="a TLS key",
        device="till-3fa9c1",
        certificate="a renewed certificate",
        addresses=("mqtts://new.example:8883",),
    )
    (state_directory / "credentials.v1").write_text(check_no_defaults(credentials).model_dump_json())
    ledger = releases.Ledger(
        release_key=wire.PUBLIC_KEY,
        installation="22" * 32,
        command=("python", "covey-agent", "run"),
        newest=42,
        current=wire.RELEASE,
        trial=wire.RELEASE.model_copy(update={"number": 42}).signed(wire.PRIVATE_KEY),
        trials=2,
        short_lives=3,
        failed=40,
        failure=releases._TOO_SLOW,
    )
    (state_directory / "releases.v1").mkdir()
    (state_directory / "releases.v1/ledger.json").write_text(check_no_defaults(ledger).model_dump_json())


def write_provisioning_files(directory):
    broker = BrokerAccess(
        url="mqtts://broker.example:8883",
        fallbacks=("wss://broker.example/mqtt",),
        certificates=Certificates(authority="an authority", certificate="a certificate", key="a key"),
        trust=Trust(authorities="other authorities", system=False),
        username="devices",
        password="a password",
        known_time=1_700_000_000,
    )
    fields = {
        "project": wire.PROJECT,
        "private_key": wire.PRIVATE_KEY,
        "coordinator_key": keys.public_half(keys.new_private_key()),
        "release_key": wire.PUBLIC_KEY,
        "broker": broker,
    }
    check_no_defaults(Bundle(device="alpha", **fields)).write(directory / "device.bundle")
    check_no_defaults(FleetBundle(token=wire.RUN_ID, **fields)).write(directory / "fleet.bundle")
    token = FleetToken(
        id=wire.RUN_ID,
        prefix="till",
        public_key=wire.PUBLIC_KEY,
        certificate="a certificate",
        uses=20,
        expires=1_700_000_000.5,
        revoked=True,
        enrolled={"33" * 32: wire.WELCOME},
    )
    workspace_directory = directory / "project/.covey"
    (workspace_directory / "tokens").mkdir()
    (workspace_directory / f"tokens/{token.id}.json").write_text(check_no_defaults(token).model_dump_json())
    standings = ["waiting", "offered", "fetching", "trying", "upgraded", "failed", "newer", "not allowed"]
    devices = {f"d{index}": DeviceUpgrade(standing=name, reason="a reason") for index, name in enumerate(standings)}
    upgrades = UpgradeFolder(workspace_directory)
    upgrades.begin(Rollout(release=wire.RELEASE, first=3), wire.WHEEL)
    upgrades.save_progress(check_no_defaults(Rollout(release=wire.RELEASE, first=3, devices=devices, is_halted=True)))


def build_documents():
    """Return JSON documents that are embedded in graphs, exports and payloads, by name."""
    data = DataSpec(
        input_shape=(2,), input_type="int64", target_shape=(1,), target_type="float32", classes=3, vocabulary=50
    )
    spec = ModelSpec(
        data=data,
        trainable=(TensorSpec(name="0.weight", shape=(3, 2)),),
        statistics=(TensorSpec(name="1.running_mean", shape=(3,)),),
    )
    noise = (Noise(name="noise/0", distribution="normal", length=(0, 8)),)
    folds = (Fold(weight="0.weight", bias="0.bias", groups=1, features=(0, 1)),)
    window = Window(kernel=(3,), stride=(2,), padding=((1, 1),), dilation=(4,))
    documents = {
        "export-manifest": Manifest(spec=spec, owners={"a": "b"}, operations_per_sample=12, threshold=0.5, folds=folds),
        "export-scaling": Stored(scaling=SCALING, folds=folds),
        "graph-header": GraphHeader(spec=spec, noise=noise),
        "frozen-layers": Frozen(layers=("0",), tensors={"0.bias": ("constant", "float32")}),
        "extra-graph-header": ExtraHeader(noise=noise, uses=(LayerUse(layer=Layer("w", "b", 6), window=window),)),
        "control-command": Order(kind="rollback", version=29),
        "unmask-policy": TERMS,
    }
    texts = {name: check_no_defaults(document).model_dump_json() for name, document in documents.items()}
    # A layout is of one kind, so it takes three to set every field.
    layouts = {
        "table": Layout(
            columns=("a", "b"),
            label="state",
            classes=("idle", "running"),
            decimal=",",
            window=8,
            stride=2,
            window_label="last",
            time="time",
            time_format="%H:%M",
            time_unit="ms",
            gap_seconds=1.5,
        ),
        "images": Layout(image_size=(28, 32), image_mode="grey", own_target=True),
        "reader": Layout(reader="reader.py"),
    }
    for name, layout in layouts.items():
        brief = Brief(
            data=data, layout=layout, held_out=0.25, standardise=True, scaling=SCALING, disclosures=("class-counts",)
        )
        texts[f"data-config-{name}"] = brief.pack().decode()
    return texts


def write_records(directory):
    write_run(directory / "project/.covey/runs/0001-emulated")
    write_agent_files(directory / "agent.state")
    write_provisioning_files(directory)
    (directory / "documents.json").write_text(json.dumps(build_documents()))
    reasons = {
        "loading-data": READING,
        "awaiting-scaling": AWAITING_SCALING,
        "unapproved": UNAPPROVED,
        "budget-exhausted": EXHAUSTED,
        "upgrade-timeout": releases._TOO_SLOW,
    }
    (directory / "reasons.json").write_text(json.dumps(reasons))
    record_outputs(directory)
