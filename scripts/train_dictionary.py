"""Train a Zstandard dictionary for finished records: python scripts/train_dictionary.py FILE

Stored records need the very bytes that they were compressed with. So a new dictionary goes beside
the old ones in `store/`, with a first byte of its own in `store/records.py`.
"""

import random
import string
import sys
import uuid
from pathlib import Path

import msgspec
import zstandard

from onceward.core.history import Entry, pack_entry
from onceward.core.record import Record, Send, SendStatus, Step, Terms
from onceward.core.states import State

WORDS = (
    "account agent agents app billing book charge checkout create crm customer email id invoice "
    "item message number ok order orders payment prod reference refund reserve send service ship "
    "shop status support tenant ticket update user worker"
)
chance = random.Random(1)


def word() -> str:
    return chance.choice(WORDS.split())


def name() -> str:
    return chance.choice(
        [
            str(uuid.UUID(bytes=chance.randbytes(16))),
            chance.randbytes(12).hex(),
            f"{word()}-{chance.randrange(10 ** chance.randrange(3, 9))}",
            str(chance.randrange(10**8)),
            "".join(chance.choices(string.ascii_letters + string.digits, k=14)),
        ]
    )


def finished() -> bytes:
    """An action of one step that went well."""
    type, source, step = (
        f"{word()}.{word()}",
        f"/{word()}/{word()}",
        chance.choice(["call", word()]),
    )
    where = f"{word()}-{chance.randbytes(5).hex()}-{chance.randbytes(3).hex()}"
    via = f"{word()}.actions/{chance.randrange(12)}/{chance.randrange(10**7)}"
    event = uuid.UUID(bytes=chance.randbytes(16))
    began = chance.randrange(1_790_000_000_000, 2_100_000_000_000)
    sent = began + chance.randrange(40)
    ended = sent + chance.randrange(900)
    terms = Terms(chance.choice([10_000, 30_000]), 30_000, lookup=chance.random() < 0.7)
    send = Send(1, (0, 1), sent, sent + terms.timeout_ms, SendStatus.APPLIED)
    result = msgspec.json.encode({word(): name()})
    delivery = {"via": via, "event": chance.choice([str(event), event.hex])}
    history = [
        Entry(began, "admitted", source, where, delivery),
        Entry(began, "running", "", where, {"attempt": 1}),
        Entry(sent, "intent", "", where, {"step": step, "send": 1}),
        Entry(ended, "reply", "", where, {"step": step, "send": 1, "outcome": "applied"}),
        Entry(ended, "succeeded", "", where, {}),
    ]
    record = Record(
        id="",
        type=type,
        key=name(),
        scope=chance.choice(["", name()]),
        lane=type,
        state=State.SUCCEEDED,
        created_ms=began,
        since_ms=ended,
        fingerprint=chance.randbytes(16),
        field_marks=chance.randbytes(2 * chance.randrange(1, 8)),
        proposer=source,
        attempts=1,
        steps=(Step(step, step, step, terms, b"", (send,), 1, result),),
        result=result,
        entries=len(history),
        history=b"".join(map(pack_entry, history)),
    )
    return msgspec.msgpack.encode(record)


LESS_USUAL = (
    b"\xbarelease 1: nothing held it\xa8released\xa0\x88\xa7release\x01\xa7version\x00\xa4step"
    b"\xa6policy\xa0\xabgenerations\x81\xa9authority\xa4gate\xaaexpires_ms\xcf\xa9approvals\x90"
    b"\xb0release_consumed\xa0\x82\xa7release\x01\xa8evidence\xa6lookup\xa7matches\xaaconclusive"
    b"\xabreconciling\xa7pending\xa6failed\xa6reason\xa9ambiguous\xa9delivered\x83\xa6answer"
    b"\xa9duplicate\xaaremembered\xa5names"
)
"""From gated, reconciled and repeated actions."""

trained = zstandard.train_dictionary(4096, [finished() for _ in range(4000)], k=350, d=6, level=1)
Path(sys.argv[1]).write_bytes(trained.as_bytes() + LESS_USUAL)
