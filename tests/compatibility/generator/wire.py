"""One signed frame of each message kind, with no field at its default, and one payload of each codec."""

import base64
import pkgutil
import typing

import numpy as np
from pydantic import BaseModel

from edge_agent import procedures
from fleet_protocol import codecs, disclosures, frames, keys, letters, masking, messages, plans, tensors
from fleet_protocol.records import BlobRef
from fleet_protocol.topics import KEYHOLDER, TOKEN_PREFIX, Topics
from fleet_protocol.transfer import Blob, Chunk

PRIVATE_KEY = base64.b64encode(bytes(range(32))).decode()
PUBLIC_KEY = keys.public_half(PRIVATE_KEY)
PROJECT = "0123456789ab"
RUN_ID = "aaaaaaaaaaaa"
SESSION = "bbbbbbbbbbbb"
BRIEF_TAG = "cccccccccccc"


def check_no_defaults(value):
    """Raise `ValueError` if a field of `value`, or of a model nested in it, equals its default. Return `value`."""
    if isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            is_default = not field.is_required() and getattr(value, name) == field.get_default(
                call_default_factory=True
            )
            if is_default and name not in ("kind", "format"):
                raise ValueError(f"{type(value).__name__}.{name} has its default value")
            check_no_defaults(getattr(value, name))
    elif isinstance(value, dict | list | tuple):
        for element in value.values() if isinstance(value, dict) else value:
            check_no_defaults(element)
    return value


def make_reference(number):
    return BlobRef(digest=f"{number:02x}" * 32, size=1000 + number)


JOB_ID = messages.JobId(run=RUN_ID, number=12)
PLAN = plans.TrainingPlan(
    procedure="anchored",
    steps=21,
    batch_size=16,
    learning_rate=0.125,
    optimiser="adam",
    momentum=0.5,
    weight_decay=0.001,
    proximal=0.01,
    seed=99,
    deadline_s=7.5,
    first_tensor=2,
    upload=plans.UploadCodec(coarseness=1.5, keep=0.25),
    attached={plans.CORRECTION: make_reference(1), plans.START: make_reference(2)},
    options={"anchor": 0.75},
    returns={disclosures.CLASS_COUNTS: 3},
    architecture=1,
    protection=plans.Protection(clip=0.45, statistics_clip=2.0, noise=1.25, keyholder=PUBLIC_KEY, epoch=4),
)
JOB = messages.Job(
    id=JOB_ID,
    version=31,
    graph=make_reference(3),
    weights=make_reference(4),
    patch=messages.Patch(base=make_reference(5).digest, payload=make_reference(6)),
    weights_follow=True,
    lineage=2,
    plan=PLAN,
)
SEAL = masking.new_seal("alpha", PRIVATE_KEY, JOB, 67)[0]
BOARD = messages.Board(
    model="Raspberry Pi 5", version="0.1.0", backend="torch-cuda", temperature_c=61, throttled=True, undervoltage=True
)
STOCK = messages.Stock(held_out=12, skipped={"rows with no label": 5}, era=3)
SCORE = messages.HeldOutScore(
    version=30,
    samples=12,
    loss=0.5,
    accuracy=0.75,
    classes=((4, 5), (5, 7)),
    personal=messages.PersonalScore(loss=0.25, accuracy=0.875, is_served=True),
)
RECEIPT = messages.Receipt(job=JOB_ID, refusal="its payload is too large")
WANT = messages.Want(digest=make_reference(7).digest, spans=((0, 1024), (2048, 4096)))
EDITION = messages.Edition(
    run=RUN_ID,
    version=30,
    brief=BRIEF_TAG,
    graph=make_reference(8),
    backbone=make_reference(9),
    weights=make_reference(10),
    served=True,
    final=True,
    merit=0.75,
    personal=plans.Personal(own=(make_reference(11),), start=make_reference(12), plan=PLAN, graph=make_reference(13)),
)
WHEEL = Blob.of(b"the content of a wheel")
RELEASE = letters.Release(project=PROJECT, number=41, version="0.2.0", wheel=WHEEL.ref).signed(PRIVATE_KEY)
WELCOME = letters.Welcome(device="till-3fa9c1", certificate="a certificate")
DEVICE_FIELDS = {"brief": BRIEF_TAG, "stock": STOCK, "max_weights": 5000, "board": BOARD, "unavailable": "too hot"}
MESSAGES = [
    messages.Status(samples=36, phase=messages.Phase.TRAINING, job=JOB_ID, **DEVICE_FIELDS),
    messages.Update(
        job=JOB_ID,
        base_version=31,
        base_digest=make_reference(4).digest,
        base_dropped=True,
        steps=19,
        seconds=6.5,
        cut_short="its deadline passed",
        samples=36,
        era=3,
        loss=0.625,
        loss_rms=0.75,
        payload=make_reference(14),
        seal=SEAL,
        payload_follows=True,
        **DEVICE_FIELDS,
    ),
    messages.Decline(job=JOB_ID, reason="it is out of memory"),
    messages.FeatureSums(count=36, values=bytes(range(240, 256))),
    messages.Examined(weights=make_reference(10).digest, served=True, score=SCORE),
    messages.Goodbye(),
    WANT,
    JOB,
    messages.Briefing(brief=make_reference(15)),
    EDITION,
    RECEIPT,
    messages.Standby(closed=JOB_ID),
    messages.Finished(run=RUN_ID),
    messages.RollCall(),
    messages.Call(request=make_reference(16)),
    messages.Reply(
        terms=make_reference(17), request=make_reference(16).digest, masks=make_reference(18), refusal="it is malformed"
    ),
]
LETTERS = [
    letters.Hello(
        certificate=make_reference(19).digest,
        addresses=make_reference(20).digest,
        upgrades=letters.Upgrades(oldest=1, running=2, fetching=3, trying=4, failed=5, failure="it exited"),
    ),
    letters.Enrol(public_key=PUBLIC_KEY, tls_key="a public key"),
    WANT,
    letters.Survey(),
    letters.Noted(certificate="a certificate", addresses=("mqtts://broker.example:8883",), release=RELEASE),
    WELCOME,
    letters.TurnedAway(reason="the token has expired"),
]


def encode_base64(content):
    return base64.b64encode(content).decode()


def build_frames():
    assert set(map(type, MESSAGES)) == set(typing.get_args(messages.Message))
    assert set(map(type, LETTERS)) == set(typing.get_args(letters.LetterMessage))
    unsigned = {f"message/{item.kind}": messages.Envelope(session=SESSION, messages=(item,)) for item in MESSAGES}
    unsigned |= {f"letter/{item.kind}": letters.Letter(session=SESSION, message=item) for item in LETTERS}
    topic = Topics(PROJECT).up("alpha")
    signer = keys.signer(PRIVATE_KEY)
    return {
        name: encode_base64(frames.pack(check_no_defaults(frame), topic, signer)) for name, frame in unsigned.items()
    }


def build_payloads():
    sizes = [8, 4]
    steps = [2**-10, 2**-4]
    base = np.linspace(-1, 1, 14, dtype=np.float32)
    updates = {}
    upload_codecs = {
        "exact": None,
        "quantised": plans.UploadCodec(coarseness=1.5),
        "top-k": plans.UploadCodec(coarseness=1.5, keep=0.5),
    }
    for name, codec in upload_codecs.items():
        payload, _ = codecs.encode_update(base[:12].copy(), base[12:], sizes, codec)
        delta, statistics = codecs.decode_update(payload.data, sizes, 2, codec)
        updates[name] = {
            "codec": codec and codec.model_dump(),
            "payload": encode_base64(payload.data),
            "delta": delta.tolist(),
            "statistics": statistics.tolist(),
        }
    model = codecs.snap(base**3, sizes, steps)
    weights = tensors.weights_of(model.data)
    seed = bytes(range(32))
    return {
        "sizes": sizes,
        "base": base.tolist(),
        "updates": updates,
        "model": {"payload": encode_base64(model.data), "weights": weights.tolist()},
        "patches": {
            "with-base": encode_base64(codecs.make_patch(base, weights, sizes, steps).data),
            "without-base": encode_base64(codecs.make_patch(None, weights, sizes, steps).data),
        },
        "masked": {
            "seed": seed.hex(),
            "range": 2.0,
            "payload": encode_base64(masking.pack_masked(base, 2.0, seed).data),
        },
    }


def build_procedures():
    names = ["supervised", *(module.name.replace("_", "-") for module in pkgutil.iter_modules(procedures.__path__))]
    fixture = {}
    for name in names:
        try:
            procedure = procedures.procedure_of(
                plans.TrainingPlan(procedure=name, steps=1, batch_size=1, learning_rate=1)
            )
        except AttributeError:  # The module holds shared code and no PROCEDURE.
            continue
        plan = plans.TrainingPlan(
            procedure=name,
            steps=1,
            batch_size=1,
            learning_rate=1,
            attached=dict.fromkeys([plans.START, *procedure.vectors], make_reference(1)),
            options=dict.fromkeys(procedure.options, 1.0),
        )
        fixture[name] = plan.model_dump_json(exclude_defaults=True)
    return fixture


def build_wire_fixture():
    topics = Topics(PROJECT)
    chunk = Chunk(make_reference(7).digest, 2048, b"the bytes of a chunk")
    return {
        "private_key": PRIVATE_KEY,
        "public_key": PUBLIC_KEY,
        "project": PROJECT,
        "topics": {
            "up": topics.up("alpha"),
            "down": topics.down("alpha"),
            "broadcast": topics.everyone,
            "keyholder": topics.up(KEYHOLDER),
            "token": topics.up(TOKEN_PREFIX + RUN_ID),
        },
        "frames": build_frames(),
        "chunk": {
            "frame": encode_base64(frames.pack(chunk, "", keys.signer(PRIVATE_KEY))),
            "digest": chunk.digest,
            "offset": chunk.offset,
            "data": encode_base64(chunk.data),
        },
        "payloads": build_payloads(),
        "plans": build_procedures(),
        "shares": list(disclosures.SHARES),
    }
