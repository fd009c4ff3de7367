"""A typed wrapper for each script. Each file in lua/ describes its arguments and result."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import msgpack

from onceward.core.stamp import Stamp
from onceward.store.protocol import (
    Claimed,
    Depth,
    Fact,
    Limit,
    OutboxEvent,
    Outcome,
    Position,
    Stored,
    Verdict,
    Write,
)
from onceward.store.redis.records import join_ids, read_record, read_stamps, split_ids
from onceward.store.redis.shard import Script, Shard
from onceward.store.shared import FREE, PERMIT_HINT_MS, check_retirement

_OPEN = Script("permissions", "open", durable=True)
_PING = Script("ping")
_COMMIT = Script("records", "due", "queues", "commit", durable=True, token=True)
_INTAKE = Script("records", "due", "queues", "commit", durable=True, token=True, when_full=_COMMIT)
_CLAIM = Script("records", "due", "claim", durable=True, token=True)
_RENEW = Script("records", "renew")  # A forgotten renewal only ends a lease early.
_LOAD = Script("records", "load", durable=True)
_SCAN = Script("scan")
_COUNT = Script("count")
_HISTOGRAM = Script("histogram")
_DEPTH = Script("depth")
_READ_FACTS = Script("read_facts", durable=True)
_SET_FACT = Script("set_fact", durable=True, token=True)
_LEAD = Script("lead")
_READ_OUTBOX = Script("read_outbox", durable=True)
_ADVANCE_OUTBOX = Script("advance_outbox", durable=True)  # Or a running relay could repeat it.
_TAKE_PERMIT = Script("take_permit", token=True)
_RETURN_PERMIT = Script("return_permit")

_encode = msgpack.Encoder().encode
_decode_events = msgpack.Decoder(list[list[OutboxEvent]]).decode
_ARRAY_32 = b"\xdd"


class Meta(NamedTuple):
    identity: str
    epoch: int
    shards: int
    creating: bool


async def open_shard(shard: Shard, *, identity: str, create: bool, finish: bool = False) -> Meta:
    first = shard.number == 0
    denied, found, epoch, shards, creating = await shard.run(
        _OPEN, {"identity": identity, "first": first, "create": create, "finish": finish}
    )
    if denied:
        raise shard.denied(b", ".join(denied).decode())
    return Meta(found.decode(), epoch, shards, bool(creating))


async def ping(shard: Shard) -> None:
    await shard.run(_PING, {})


async def commit(shard: Shard, *, writes: Sequence[Write]) -> list[Outcome]:
    ids: list[str] = []
    rows: list[tuple[Any, ...]] = []
    blobs: list[bytes] = []
    parts: list[bytes] = []
    _flatten(writes, ids, rows, blobs, parts)
    args = {"shard": shard.number, "writes": rows}
    script = _INTAKE if any(write.intake for write in writes) else _COMMIT
    headers, refused = await shard.run(script, args, join_ids(ids), *blobs, *parts)
    ok = Verdict.OK
    outcomes = [Outcome(ok, stamp) for stamp in read_stamps(headers)]
    for position, verdict, value in refused:
        current = read_record(writes[position].id, value) if value else None
        stamp = current.stamp if current else FREE
        outcomes[position] = Outcome(Verdict(verdict.decode()), stamp, current)
    return outcomes


def _flatten(
    writes: Sequence[Write],
    ids: list[str],
    rows: list[tuple[Any, ...]],
    blobs: list[bytes],
    parts: list[bytes],
) -> None:
    """List each write and then its descendants, with fields in the order that commit.lua names.

    What is empty is sent as nil, which costs Lua no table.
    """
    for write in writes:
        if write.retire:
            check_retirement(write)
        expect, events = write.expect, write.events
        receipts, changed = 0, None
        if events:
            changed = []
            for event in events:
                if event.kind != "history":
                    changed.append(event.action_id)
                    receipts += event.kind == "receipt"
        ids.append(write.id)
        blobs += (write.body, _encode(events) if events else b"")
        rows.append(
            (
                expect.epoch,
                expect.version,
                expect.fence,
                write.lane,
                write.due_ms,
                write.lease,
                write.lease_ms,
                write.needs_lease,
                write.not_after_ms,
                write.facts or None,
                write.terminal,
                write.release,
                write.closes_release,
                write.index_add or None,
                write.index_remove or None,
                write.queue or None,
                write.retire,
                write.intake,
                len(events),
                receipts,
                changed,
                _descendants(write) if write.children else 0,
                write.scope or None,
                _part_changes(write, parts) if write.parts or write.stored_parts else None,
            )
        )
        if write.children:
            _flatten(write.children, ids, rows, blobs, parts)


def _part_changes(write: Write, parts: list[bytes]) -> dict[str, Any]:
    first, new = len(parts), write.new_parts
    parts += [write.parts[name] for name in new]
    return {"any": bool(write.parts), "new": new, "first": first, "dropped": write.dropped_parts}


def _descendants(write: Write) -> int:
    return sum(1 + _descendants(child) for child in write.children)


async def claim(shard: Shard, *, lanes: Mapping[str, int], lease_ms: int, claimer: str) -> Claimed:
    wanted = [(lane, max(count, 0)) for lane, count in lanes.items()]
    args = {"shard": shard.number, "lanes": wanted, "lease_ms": lease_ms, "claimer": claimer}
    ids, values, times = await shard.run(_CLAIM, args)
    due_ms = {lane: at_ms for lane, at_ms in zip(lanes, times, strict=True) if at_ms is not None}
    return Claimed(list(map(read_record, split_ids(ids), values)), due_ms)


async def renew(
    shard: Shard, *, leases: Sequence[tuple[str, str, Stamp]], lease_ms: int
) -> list[bool]:
    held = [(lane, stamp.epoch, stamp.fence) for _, lane, stamp in leases]
    ids = join_ids([lease[0] for lease in leases])
    return list(map(bool, await shard.run(_RENEW, {"leases": held, "lease_ms": lease_ms}, ids)))


async def load(shard: Shard, *, ids: list[str]) -> list[Stored]:
    """The records that exist."""
    values = await shard.run(_LOAD, {}, join_ids(ids))
    return [read_record(id_, value) for id_, value in zip(ids, values, strict=True) if value]


async def scan(
    shard: Shard, *, index: str, after: Position | None, limit: int, reverse: bool
) -> list[Position]:
    start = {"score": after.score, "id": after.id} if after else {}
    flat = await shard.run(_SCAN, {"index": index, "limit": limit, "reverse": reverse, **start})
    return [Position(int(float(s)), i.hex()) for i, s in zip(flat[::2], flat[1::2], strict=True)]


async def count(shard: Shard, *, indexes: Sequence[str]) -> list[int]:
    return list(await shard.run(_COUNT, {"indexes": list(indexes)}))


async def histogram(shard: Shard, *, indexes: Sequence[str], edges: Sequence[int]) -> list[int]:
    return list(await shard.run(_HISTOGRAM, {"indexes": list(indexes), "edges": list(edges)}))


async def depth(shard: Shard, *, lanes: Sequence[str]) -> Depth:
    due, outbox, outbox_age_ms = await shard.run(_DEPTH, {"lanes": list(lanes)})
    return Depth(dict(zip(lanes, due, strict=True)), outbox, outbox_age_ms)


async def read_facts(shard: Shard, *, names: Sequence[str]) -> list[Fact]:
    _, facts = await shard.run(_READ_FACTS, {"names": list(names)})
    return list(map(_read_fact, facts))


async def list_facts(shard: Shard, *, prefix: str) -> dict[str, Fact]:
    names, facts = await shard.run(_READ_FACTS, {"start": prefix})
    return {
        name.decode(): _read_fact(fact) for name, fact in sorted(zip(names, facts, strict=True))
    }


async def set_fact(shard: Shard, *, name: str, fact: Fact, copy: bool) -> tuple[bool, Fact]:
    args = {"name": name, "version": fact.version, "copy": copy}
    was_set, stored = await shard.run(_SET_FACT, args, fact.value)
    return bool(was_set), _read_fact(stored)


def _read_fact(stored: bytes | None) -> Fact:
    return Fact(int.from_bytes(stored[:8]), stored[8:]) if stored else Fact()


async def lead(shard: Shard, *, duty: str, holder: str, lease_ms: int) -> bool:
    return bool(await shard.run(_LEAD, {"duty": duty, "holder": holder, "lease_ms": lease_ms}))


async def read_outbox(shard: Shard, *, limit: int) -> tuple[list[OutboxEvent], str]:
    """The events, and the stream id of their last commit."""
    last, parts, pieces = await shard.run(_READ_OUTBOX, {"limit": limit})
    lists = _decode_events(b"".join([_ARRAY_32, parts.to_bytes(4), *pieces]))
    return [event for events in lists for event in events], last.decode()


async def advance_outbox(shard: Shard, *, last: str) -> None:
    written_ms, _, sequence = last.partition("-")
    await shard.run(_ADVANCE_OUTBOX, {"keep_from": f"{written_ms}-{int(sequence) + 1}"})


async def take_permit(shard: Shard, *, holder: str, limits: Sequence[Limit], hold_ms: int) -> int:
    rows = [(limit.name, limit.interval_us, limit.burst, limit.concurrency) for limit in limits]
    args = {"holder": holder, "limits": rows, "hold_ms": hold_ms, "hint_ms": PERMIT_HINT_MS}
    return int(await shard.run(_TAKE_PERMIT, args))


async def return_permit(shard: Shard, *, holder: str, names: list[str]) -> None:
    await shard.run(_RETURN_PERMIT, {"holder": holder, "names": names})
