"""An action's history: entries that are appended and never rewritten."""

from typing import Any

import msgspec
from msgspec import Struct

from onceward.core.record import Record


class Entry(Struct, frozen=True, array_like=True, gc=False):
    at_ms: int
    what: str
    """A state's name for a move into it, else a word such as `intent` or `lookup`."""
    who: str
    """A person, signer or event source. Empty for the sidecar itself."""
    where: str
    """The sidecar or tool that wrote it."""
    detail: dict[str, Any]


pack_entry = msgspec.msgpack.Encoder().encode
_decoder = msgspec.msgpack.Decoder(list[Entry])


def history_of(record: Record) -> list[Entry]:
    # Entries lie end to end, so that a change encodes only its own. This makes them an array.
    return _decoder.decode(b"\xdd" + record.entries.to_bytes(4) + record.history)
