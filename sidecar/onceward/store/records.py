"""Records as the bytes that a store keeps."""

import struct

import msgspec
from msgspec.structs import replace

from onceward.core.record import Record
from onceward.core.stamp import Stamp
from onceward.core.states import TERMINAL
from onceward.errors import OncewardError
from onceward.store.protocol import Stored

_PLAIN = b"\x01"
_TOMBSTONE = struct.Struct(">BI")
_FINGERPRINT_KEPT = 10
_ENDINGS = {code: state for state, code in TERMINAL.items()}
_NO_STAMP = Stamp()

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Record).decode


class Unreadable(OncewardError):
    """A stored record is damaged, or was written by a newer Onceward."""


def pack(record: Record) -> bytes:
    """The id and the stamp are the store's, so they are left out."""
    return _PLAIN + _encode(replace(record, id="", stamp=_NO_STAMP))


def pack_tombstone(record: Record) -> bytes:
    """Enough to tell a duplicate from a conflict, and to say how it ended."""
    head = _TOMBSTONE.pack(TERMINAL[record.state], record.version)
    return head + record.fingerprint[:_FINGERPRINT_KEPT]


def unpack(stored: Stored) -> Record:
    try:
        record = _from_tombstone(stored.body) if stored.tombstone else _from_body(stored.body)
    except (ValueError, KeyError, struct.error, msgspec.DecodeError) as error:
        raise Unreadable(
            f"the record of action {stored.id} is damaged or from a newer Onceward: {error}"
        ) from None
    record.id, record.stamp = stored.id, stored.stamp
    return record


def _from_body(body: bytes) -> Record:
    if body[:1] != _PLAIN:
        raise ValueError("its encoding is not known")
    return _decode(memoryview(body)[1:])


def _from_tombstone(body: bytes) -> Record:
    code, version = _TOMBSTONE.unpack_from(body)
    return Record(
        id="",
        type="",
        key="",
        lane="",
        state=_ENDINGS[code],
        created_ms=0,
        since_ms=0,
        version=version,
        fingerprint=body[_TOMBSTONE.size :],
        tombstone=True,
    )
