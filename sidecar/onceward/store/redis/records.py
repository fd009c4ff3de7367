"""The record layout of lua/records.lua."""

from struct import Struct
from typing import Any

from msgspec.structs import replace

from onceward.core.stamp import Stamp
from onceward.store.protocol import Stored, Write
from onceward.store.shared import BURIED

ID_BYTES = 12
_HEADER = Struct(">BQIIQQI")  # flags, epoch, version, fence, lease_until_ms, turn, release
_PARTS = 8
_RECEIPT = 16
_WAITING = 32
_QUEUED = 64
_TOMBSTONE = 128


def join_ids(ids: list[str]) -> bytes:
    joined = bytes.fromhex("".join(ids))
    if len(joined) != ID_BYTES * len(ids):
        raise ValueError(f"an action id is {2 * ID_BYTES} hex digits")
    return joined


def split_ids(joined: bytes) -> list[str]:
    return joined.hex(" ", ID_BYTES).split()


def pack_restored(stamp: Stamp, write: Write) -> bytes:
    if write.retire:
        return bytes([_TOMBSTONE]) + write.body
    flags = write.terminal | (_RECEIPT if write.terminal else 0) | (_PARTS if write.parts else 0)
    flags |= (_WAITING if stamp.waiting else 0) | (_QUEUED if write.queue else 0)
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
        return Stored(action_id, BURIED, value[1:], tombstone=True)
    flags, epoch, version, fence, lease_until_ms, turn, _ = _HEADER.unpack_from(value)
    stamp = Stamp(epoch, version, fence, lease_until_ms, turn, flags & _WAITING != 0)
    return Stored(action_id, stamp, value[_HEADER.size :])
