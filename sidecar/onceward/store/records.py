"""Records as the bytes that a store keeps, and changes as the writes that carry them.

One write has a change's record, history, indexes and events (R11).

A small record is one body, which each commit writes again. A large one is a small body and many
parts. A part is named by its digest and is written once, so an action of many steps sends each
request and result to the store once. Every large value is a part. So is each full block of the
steps, of the remembered values and of the history, which all grow at their end.

A finished record stays for days and is seldom read again, so a small one is compressed. The
dictionary is from scripts/train_dictionary.py, and no byte of it may change.

A newer release may add fields, whose defaults must be empty. A record that has a value in such a
field is unreadable here, and so is left to the release that wrote it.
"""

import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from hashlib import sha256
from importlib.resources import files
from threading import get_ident
from typing import Any, TypeVar

import msgspec
import zstandard
from msgspec import Struct, inspect
from msgspec.structs import replace

from onceward.core import outbox
from onceward.core.change import Change, due_at
from onceward.core.indexes import indexes_of, line_of, queue_of
from onceward.core.record import NOTICE, Record, Stamp, Step
from onceward.core.rules import erasure
from onceward.core.states import TERMINAL
from onceward.errors import OncewardError
from onceward.store.protocol import NO_PARTS, LeaseOp, OutboxEvent, Place, Retire, Stored, Write

T = TypeVar("T")

_PLAIN, _DEFLATED, _SPLIT, _COMPRESSED = b"\x01", b"\x02", b"\x03", b"\x04"
_DEFLATE_WINDOW = -11
_DEFLATE_DICTIONARY = (
    b"\xa6lookup\xa7matches\xabreconciling\xa7pending\xa6reason\xa9ambiguous"
    b"\xa9delivered\xa6answer\xa9duplicate\xa6action\xa9succeeded\x96\x00\x00\x00\x00\x00\xc2"
    b"\xc3\xc2\x90\x00\x00\xa0\xa0\xa0\x90\x01\x00\x91\xc0\xc2\x00\x00\xa0\x00\xc2\x80"
    b"\xc0\xc2\xa0\x00\x90\xc0\xc0\x00\x00\xa0\xa0\x90\x90\xc2\xc2\x05"
    b"\xa8admitted\x82\xa3via.actions/\xa5event\xa7running\xa0\x81\xa7attempt\x01\x95\xcf"
    b"\xa6intent\xa0\x82\xa4step\xa4send\x01\x95\xcf\xa5reply\xa0\xa4send\x01\xa7outcome\xa7applied"
)
"""Format 1 deflated its finished records with this."""

_LARGEST_WHOLE_BYTES = 4096
_BLOCK_BYTES = 1024
"""The size of a block, and the largest value that stays inside one."""
_REFERENCE = b"\x00"
"""Stands before a part's name, in place of a value. No JSON starts so."""

_TOMBSTONE = struct.Struct(">BIH")  # The ending and flags, the version, and the day of the ending.
_NO_EFFECT, _EFFECTS, _ERASED = 16, 32, 64  # A tombstone of format 1 has none of these.
_IMPORTED = 128
_DAY_MS = 86_400_000
_FINGERPRINT_KEPT = 10
_ENDINGS = {code: state for state, code in TERMINAL.items()}
_NO_STAMP = Stamp()
_DAMAGE = ValueError, KeyError, struct.error, zlib.error, zstandard.ZstdError, msgspec.DecodeError


class _Blocks(Struct, array_like=True, forbid_unknown_fields=True):
    """Bytes that grow at their end: the names of the full blocks, and what follows them."""

    names: list[str]
    rest: bytes


class _Split(Struct, array_like=True, forbid_unknown_fields=True):
    head: Record
    step_count: int
    steps: _Blocks
    value_count: int
    remembered: _Blocks
    history: _Blocks


_encode = msgspec.msgpack.Encoder().encode
_type_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)


class Unreadable(OncewardError):
    """A stored record is damaged, or was written by a newer Onceward."""


def pack(record: Record) -> tuple[bytes, Mapping[str, bytes]]:
    """The body and its parts. The id and the stamp are the store's, so they are left out."""
    bare = replace(record, id="", stamp=_NO_STAMP, parts={})
    body = _encode(bare)
    if len(body) > _LARGEST_WHOLE_BYTES:
        return _split(bare, record.parts)
    if record.state in TERMINAL:
        return _COMPRESSED + _codec(get_ident())[0].compress(body), NO_PARTS
    return _PLAIN + body, NO_PARTS


@lru_cache(maxsize=16)
def _codec(thread: int) -> tuple[zstandard.ZstdCompressor, zstandard.ZstdDecompressor]:
    """Two threads must not share one."""
    dictionary = zstandard.ZstdCompressionDict((files(__package__) / "finished.zdict").read_bytes())
    bare = zstandard.FORMAT_ZSTD1_MAGICLESS
    parameters = zstandard.ZstdCompressionParameters.from_level(
        1, source_size=4096, min_match=4, format=bare, write_content_size=0, write_dict_id=0
    )
    dictionary.precompute_compress(compression_params=parameters)
    return (
        zstandard.ZstdCompressor(dict_data=dictionary, compression_params=parameters),
        zstandard.ZstdDecompressor(dictionary, format=bare),
    )


def _split(record: Record, stored: Mapping[str, bytes]) -> tuple[bytes, Mapping[str, bytes]]:
    names = {value: name for name, value in stored.items()}  # So that none is hashed twice.
    parts: dict[str, bytes] = {}

    def part(value: bytes) -> str:
        name = names.get(value) or sha256(value).hexdigest()[:32]
        parts[name] = value
        return name

    def blocks(data: bytes) -> _Blocks:
        full = len(data) - len(data) % _BLOCK_BYTES
        starts = range(0, full, _BLOCK_BYTES)
        return _Blocks([part(data[at : at + _BLOCK_BYTES]) for at in starts], data[full:])

    _map_values(record, lambda it: _REFERENCE + part(it).encode() if len(it) > _BLOCK_BYTES else it)
    split = _Split(
        replace(record, steps=(), remembered={}, history=b""),
        len(record.steps),
        blocks(b"".join(map(_encode, record.steps))),
        len(record.remembered),
        blocks(b"".join(map(_encode, record.remembered.items()))),
        blocks(record.history),
    )
    return _SPLIT + _encode(split), parts


def _decode(data: bytes | memoryview, type: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=type)
    except msgspec.ValidationError:
        known = _without_empty_extras(msgspec.msgpack.decode(data), _type_info(type))
        return msgspec.convert(known, type)


def _without_empty_extras(value: Any, info: inspect.Type) -> Any:
    if not isinstance(value, list):
        return value
    if isinstance(info, inspect.UnionType):  # It is a struct or None.
        return _without_empty_extras(value, info.types[0])
    if isinstance(info, inspect.VarTupleType):
        return [_without_empty_extras(item, info.item_type) for item in value]
    if isinstance(info, inspect.StructType) and not any(value[len(info.fields) :]):
        return [
            _without_empty_extras(it, field.type)
            for it, field in zip(value, info.fields, strict=False)
        ]
    return value


def _join(body: memoryview, parts: Mapping[str, bytes]) -> Record:
    def whole(blocks: _Blocks) -> bytes:
        return b"".join([*[parts[name] for name in blocks.names], blocks.rest])

    def array(count: int, blocks: _Blocks) -> bytes:
        return b"\xdd" + count.to_bytes(4) + whole(blocks)

    split = _decode(body, _Split)
    record = split.head
    record.steps = _decode(array(split.step_count, split.steps), tuple[Step, ...])
    pairs = _decode(array(split.value_count, split.remembered), list[tuple[str, bytes]])
    record.remembered, record.history, record.parts = dict(pairs), whole(split.history), dict(parts)
    _map_values(record, lambda it: parts[it[1:].decode()] if it[:1] == _REFERENCE else it)
    return record


def _map_values(record: Record, convert: Callable[[bytes], bytes]) -> None:
    """Replace each value that came from an agent or a handler."""
    record.payload, record.result = convert(record.payload), convert(record.result)
    record.remembered = {name: convert(value) for name, value in record.remembered.items()}
    record.steps = tuple(
        [replace(it, request=convert(it.request), result=convert(it.result)) for it in record.steps]
    )
    if held := record.quarantine:
        record.quarantine = replace(held, request=convert(held.request))


def pack_tombstone(record: Record) -> bytes:
    """Enough to tell a duplicate from a conflict, and to say how and when it ended."""
    flags = _EFFECTS if record.applied else 0 if record.open_step else _NO_EFFECT
    flags = _IMPORTED | _EFFECTS if record.imported else flags
    code = TERMINAL[record.state] | flags | (_ERASED if record.erased else 0)
    head = _TOMBSTONE.pack(code, record.version, record.since_ms // _DAY_MS)
    return head + record.fingerprint[:_FINGERPRINT_KEPT]


def unpack(stored: Stored) -> Record:
    try:
        record = _from_tombstone(stored.body) if stored.tombstone else _from_body(stored)
    except _DAMAGE as error:
        raise Unreadable(
            f"the record of action {stored.id} is damaged or from a newer Onceward: {error}"
        ) from None
    record.id, record.stamp = stored.id, stored.stamp
    return record


def _from_body(stored: Stored) -> Record:
    encoding, rest = stored.body[:1], memoryview(stored.body)[1:]
    if encoding == _PLAIN:
        return _decode(rest, Record)
    if encoding == _COMPRESSED:
        return _decode(_codec(get_ident())[1].decompressobj().decompress(rest), Record)
    if encoding == _DEFLATED:
        inflater = zlib.decompressobj(_DEFLATE_WINDOW, _DEFLATE_DICTIONARY)
        return _decode(inflater.decompress(rest), Record)
    if encoding == _SPLIT:
        return _join(rest, stored.parts)
    raise ValueError("its encoding is not known")


def _from_tombstone(body: bytes) -> Record:
    code, version, day = _TOMBSTONE.unpack_from(body)
    return Record(
        id="",
        type="",
        key="",
        lane="",
        state=_ENDINGS[code % _NO_EFFECT],
        created_ms=0,
        since_ms=day * _DAY_MS,
        version=version,
        fingerprint=body[_TOMBSTONE.size :],
        tombstone=True,
        had_effects=bool(code & _EFFECTS) if code & (_EFFECTS | _NO_EFFECT) else None,
        erased=bool(code & _ERASED),
        imported=bool(code & _IMPORTED),
    )


_LEASES = {"keep": LeaseOp.KEEP, "take": LeaseOp.TAKE, "drop": LeaseOp.DROP}
_json = msgspec.json.Encoder().encode


class Encoder:
    """Turns the changes of one commit into writes. A process's notary also signs their events."""

    def writes_of(self, changes: Sequence[Change]) -> list[Write]:
        return writes_of(changes)


def writes_of(changes: Sequence[Change], secret: bytes = b"", history: bool = False) -> list[Write]:
    """`secret` is the namespace's key for digests. With `history`, that is published too."""
    # Two passes are faster than one, since the code of each stays in the processor's cache.
    writes = [write_of(change, secret) for change in changes]
    for change, write in zip(changes, writes, strict=True):
        if change.record.type == NOTICE:  # It publishes nothing.
            continue
        if change.announced:
            write.events = _events_of(change, secret)
        if history and change.entries and write.terminal:
            write.events += _history_of(change, secret)
        if change.children:
            write.children = tuple(writes_of(change.children, secret, history))
    return writes


def write_of(change: Change, secret: bytes = b"") -> Write:
    """Without its events and children."""
    before, record = change.before, change.record
    if record.erased:  # A late delivery or callback brings content again.
        erasure.blank(record, secret)
    retires = change.retire != "no"
    body, parts = (pack_tombstone(record), NO_PARTS) if retires else pack(record)
    write = Write(  # Past 15 keywords, a call takes twice as long.
        id=change.id,
        expect=record.stamp,
        body=body,
        lane=(before or record).lane,  # Erasure blanks it, and must leave the old one's due list.
        due_ms=due_at(record),
        parts=parts,
        stored_parts=record.parts,
        lease=_LEASES[change.lease],
        lease_ms=change.policy.lease_ms,
        needs_lease=change.needs_lease,
        not_after_ms=change.not_after_ms,
        facts=change.facts,
        terminal=TERMINAL.get(record.state, 0),
        intake=change.intake,
        created_ms=record.created_ms,
    )
    if record.scope:
        write.scope, write.queue = line_of(record), queue_of(record)
    if record.links:
        write.related = related_to(record)
    if retires:
        write.retire = Retire.TOMBSTONE if change.retire == "tombstone" else Retire.DELETE
    now = {} if retires else indexes_of(record)
    if before is None:
        write.index_add = tuple(now.items())
    elif (was := indexes_of(before)) != now:
        write.index_add = tuple([item for item in now.items() if was.get(item[0]) != item[1]])
        write.index_remove = tuple([index for index in was if index not in now])
    if record.release:
        write.release = record.release.number
    if before and before.release and _closed(change, before.release.number):
        write.closes_release = before.release.number
    return write


def place_of(stored: Stored) -> Place:
    record = unpack(stored)
    return Place(record.lane, line_of(record), queue_of(record), list(indexes_of(record)))


def related_to(record: Record) -> list[str]:
    """An ending and its compensations are written in one commit."""
    return [id for relation, id in record.links if relation in ("compensation", "compensates")]


def _closed(change: Change, release: int) -> bool:
    """Read from the history, so that the store catches a release that was merely overwritten."""
    return any(
        entry.what in ("release_consumed", "release_voided") and entry.detail["release"] == release
        for entry in change.entries
    )


def _events_of(change: Change, secret: bytes) -> tuple[OutboxEvent, ...]:
    events = []
    for record, alarm in change.announced:
        if record.terminal and not alarm:
            receipt = outbox.receipt_of(record, change.policy, secret)
            events.append(OutboxEvent(change.id, "receipt", _json(receipt)))
        else:
            notice = outbox.state_event_of(record, change.policy, change.now_ms, alarm, secret)
            events.append(OutboxEvent(change.id, "state", _json(notice)))
    return tuple(events)


def _history_of(change: Change, secret: bytes) -> tuple[OutboxEvent, ...]:
    """All of it at the ending, since only an ended action expires, and later what is added."""
    before = change.before
    skip = before.entries if before and before.terminal else 0
    parts = outbox.history_events(change.record, change.policy, change.now_ms, skip, secret)
    return tuple([OutboxEvent(change.id, "history", _json(part)) for part in parts])
