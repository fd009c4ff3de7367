"""The layouts that Python and Lua share: of records, of facts, and of a commit's writes."""

from collections.abc import Sequence
from itertools import chain, starmap
from operator import attrgetter
from struct import Struct
from typing import Any

import msgspec
from msgspec import msgpack
from msgspec.structs import replace

from onceward.core.record import Stamp
from onceward.store.protocol import Fact, LeaseOp, OutboxEvent, Retire, Stored, Write
from onceward.store.shared import TOMBSTONE_STAMP, check_retirement

ID_BYTES = 12
_HEADER = Struct(">BQIIQQI")  # flags, epoch, version, fence, lease_until_ms, turn, release
_PARTS = 8
_RECEIPT = 16
_WAITING = 32
_QUEUED = 64
_TOMBSTONE = 128

_ARRAY_32 = b"\xdd"

_encode = msgpack.Encoder().encode
_decode_events = msgpack.Decoder(list[list[OutboxEvent]]).decode


def join_ids(ids: list[str]) -> bytes:
    joined = bytes.fromhex("".join(ids))
    if len(joined) != ID_BYTES * len(ids):
        raise ValueError(f"an action id is {2 * ID_BYTES} hex digits")
    return joined


def split_ids(joined: bytes) -> list[str]:
    return joined.hex(" ", ID_BYTES).split()


def pack_restored(stamp: Stamp, write: Write) -> bytes:
    if write.retire:
        return bytes([_TOMBSTONE]) + write.body if write.retire is Retire.TOMBSTONE else b""
    flags = write.terminal | (_RECEIPT if write.terminal else 0) | (_PARTS if write.parts else 0)
    flags |= _WAITING | _QUEUED if write.queue else 0
    return (
        _HEADER.pack(flags, stamp.epoch, stamp.version, stamp.fence, 0, stamp.turn, 0) + write.body
    )


def read_stamps(headers: bytes) -> list[Stamp]:
    return [
        Stamp(epoch, version, fence, lease_until_ms, turn, flags & _WAITING != 0)
        for flags, epoch, version, fence, lease_until_ms, turn, _ in _HEADER.iter_unpack(headers)
    ]


def read_record(action_id: str, value: bytes | list[Any]) -> Stored:
    if isinstance(value, list):
        value, names, parts = value
        named = {name.decode(): part for name, part in zip(names, parts, strict=True)}
        return replace(read_record(action_id, value), parts=named)
    if value[0] == _TOMBSTONE:
        return Stored(action_id, TOMBSTONE_STAMP, value[1:], tombstone=True)
    flags, epoch, version, fence, lease_until_ms, turn, _ = _HEADER.unpack_from(value)
    stamp = Stamp(epoch, version, fence, lease_until_ms, turn, flags & _WAITING != 0)
    return Stored(action_id, stamp, value[_HEADER.size :])


def read_fact(stored: bytes | None) -> Fact:
    return Fact(int.from_bytes(stored[:8]), stored[8:]) if stored else Fact()


def read_events(commits: int, pieces: list[bytes]) -> list[OutboxEvent]:
    return list(chain(*_decode_events(b"".join([_ARRAY_32, commits.to_bytes(4), *pieces]))))


class _Terms(msgspec.Struct, omit_defaults=True, gc=False):
    """The fields of a `Write` that a batch's writes mostly share. In Lua, a default is nil."""

    lane: str
    terminal: int
    lease_ms: int
    due_ms: int | None = None
    lease: LeaseOp = LeaseOp.KEEP
    needs_lease: bool = False
    not_after_ms: int = 0
    facts: tuple[tuple[str, int], ...] = ()
    release: int = 0
    closes_release: int = 0
    index_add: tuple[tuple[str, int], ...] = ()
    index_remove: tuple[str, ...] = ()
    queue: str = ""
    retire: Retire = Retire.NO
    intake: bool = False


_terms_of = attrgetter(*_Terms.__struct_fields__)


def commit_arguments(shard: int, top: Sequence[Write]) -> tuple[dict[str, Any], list[bytes]]:
    """The `args` and the binary arguments of commit.lua.

    Each table and string costs Lua time, so terms are sent once, and what is rare by position.
    """
    writes = _with_descendants(top)
    args: dict[str, Any] = {"shard": shard, "told": {}, "descendants": {}, "parts": {}}
    numbers: dict[tuple[Any, ...], int] = {}
    rows: list[int | str] = []
    events: list[bytes] = []
    parts: list[bytes] = []
    for i, write in enumerate(writes, 1):
        expect, number = write.expect, numbers.setdefault(_terms_of(write), len(numbers) + 1)
        rows += (expect.epoch, expect.version, expect.fence, number, write.scope)
        if write.events:
            events.append(packed := _encode(write.events))
            receipts, changed = 0, None
            for event in write.events:
                receipts += event.kind == "receipt"
                changed = changed if event.kind == "history" else event.action_id
            args["told"][i] = len(packed), len(write.events), receipts, changed
        if write.children:
            args["descendants"][i] = len(_with_descendants(write.children))
        if write.parts or write.stored_parts:
            args["parts"][i] = _part_changes(write, parts)
        if write.retire:
            check_retirement(write)
    args |= {"rows": rows, "terms": list(starmap(_Terms, numbers))}
    ids = join_ids([write.id for write in writes])
    return args, [ids, b"".join(events), *[write.body for write in writes], *parts]


def _with_descendants(writes: Sequence[Write]) -> list[Write]:
    found = []
    for write in writes:
        found.append(write)
        if write.children:
            found += _with_descendants(write.children)
    return found


def _part_changes(write: Write, parts: list[bytes]) -> dict[str, Any]:
    first, new = len(parts), write.new_parts
    parts += [write.parts[name] for name in new]
    return {"any": bool(write.parts), "new": new, "first": first, "dropped": write.dropped_parts}
