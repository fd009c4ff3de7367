"""Records as the bytes that a store keeps."""

import struct
import zlib

import msgspec
from msgspec.structs import replace

from onceward.core.record import Record
from onceward.core.stamp import Stamp
from onceward.core.states import TERMINAL
from onceward.errors import OncewardError
from onceward.store.protocol import Stored

_PLAIN, _DEFLATED = b"\x01", b"\x02"
_WINDOW = -11  # Raw deflate over 2 KiB. Setting up a larger one costs more than a record takes.
_USUAL = (
    b"\xa6lookup\xa7matches\xabreconciling\xa7pending\xa6reason\xa9ambiguous"
    b"\xa9delivered\xa6answer\xa9duplicate\xa6action\xa9succeeded\x96\x00\x00\x00\x00\x00\xc2"
    b"\xc3\xc2\x90\x00\x00\xa0\xa0\xa0\x90\x01\x00\x91\xc0\xc2\x00\x00\xa0\x00\xc2\x80"
    b"\xc0\xc2\xa0\x00\x90\xc0\xc0\x00\x00\xa0\xa0\x90\x90\xc2\xc2\x05"
    b"\xa8admitted\x82\xa3via.actions/\xa5event\xa7running\xa0\x81\xa7attempt\x01\x95\xcf"
    b"\xa6intent\xa0\x82\xa4step\xa4send\x01\x95\xcf\xa5reply\xa0\xa4send\x01\xa7outcome\xa7applied"
)
"""What most finished records hold. Stored ones cannot be read without exactly these bytes."""
_TOMBSTONE = struct.Struct(">BIH")  # The ending, the version, and the day of the ending.
_DAY_MS = 86_400_000
_FINGERPRINT_KEPT = 10
_ENDINGS = {code: state for state, code in TERMINAL.items()}
_NO_STAMP = Stamp()

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Record).decode


class Unreadable(OncewardError):
    """A stored record is damaged, or was written by a newer Onceward."""


def pack(record: Record) -> bytes:
    """The id and the stamp are the store's, so they are left out."""
    body = _encode(replace(record, id="", stamp=_NO_STAMP))
    if record.state not in TERMINAL:
        return _PLAIN + body
    # A finished record stays for days, and is seldom read again.
    deflater = zlib.compressobj(1, zlib.DEFLATED, _WINDOW, memLevel=4, zdict=_USUAL)
    return _DEFLATED + deflater.compress(body) + deflater.flush()


def pack_tombstone(record: Record) -> bytes:
    """Enough to tell a duplicate from a conflict, and to say how and when it ended."""
    head = _TOMBSTONE.pack(TERMINAL[record.state], record.version, record.since_ms // _DAY_MS)
    return head + record.fingerprint[:_FINGERPRINT_KEPT]


def unpack(stored: Stored) -> Record:
    try:
        record = _from_tombstone(stored.body) if stored.tombstone else _from_body(stored.body)
    except (ValueError, KeyError, struct.error, zlib.error, msgspec.DecodeError) as error:
        raise Unreadable(
            f"the record of action {stored.id} is damaged or from a newer Onceward: {error}"
        ) from None
    record.id, record.stamp = stored.id, stored.stamp
    return record


def _from_body(body: bytes) -> Record:
    if body[:1] == _DEFLATED:
        return _decode(zlib.decompressobj(_WINDOW, _USUAL).decompress(memoryview(body)[1:]))
    if body[:1] != _PLAIN:
        raise ValueError("its encoding is not known")
    return _decode(memoryview(body)[1:])


def _from_tombstone(body: bytes) -> Record:
    code, version, day = _TOMBSTONE.unpack_from(body)
    return Record(
        id="",
        type="",
        key="",
        lane="",
        state=_ENDINGS[code],
        created_ms=0,
        since_ms=day * _DAY_MS,
        version=version,
        fingerprint=body[_TOMBSTONE.size :],
        tombstone=True,
    )
