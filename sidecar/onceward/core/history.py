"""An action's history: entries that are appended and never rewritten, and their hash chain.

Published receipts depend on every byte of the chain.

The store keeps no hashes: the chain is worked out from the entries whenever it is published.
Each entry enters it with its free text replaced by a keyed digest, so the text can be kept out of
an event, or erased, and the chain stays the same.
"""

import hmac
from functools import lru_cache
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from onceward.core.record import Record
from onceward.core.text import iso

pack_entry = msgspec.msgpack.Encoder().encode
WITHHELD = "withheld"
"""The detail that stands for all of an entry's text."""
canonical = msgspec.json.Encoder(order="sorted").encode
"""`jsonvalue.canonical` for what an entry can hold, at a fraction of its cost."""


class Entry(Struct, frozen=True, array_like=True, gc=False):
    at_ms: int
    what: str
    """A state's name for a move into it, else a word such as `intent` or `lookup`."""
    who: str
    """A person, signer or event source. Empty for the sidecar itself."""
    where: str
    """The sidecar or tool that wrote it."""
    detail: dict[str, Any]


_decode_entries = msgspec.msgpack.Decoder(list[Entry]).decode
_decode_entry = msgspec.msgpack.Decoder(Entry).decode
_cut_entries = msgspec.msgpack.Decoder(list[Raw]).decode


def history_of(record: Record) -> list[Entry]:
    return _decode_entries(_as_array(record))


def _as_array(record: Record) -> bytes:
    """Entries lie end to end, so that a change encodes only its own."""
    return b"\xdd" + record.entries.to_bytes(4) + record.history


# Names, numbers and fixed words. Any other detail may hold a customer's content. Changing the set
# for a detail that was ever stored changes its entries' hashes.
_PUBLIC = frozenset(
    {
        *("via", "answer", "version", "early", "compensates", "attempt", "silent_ms"),
        *("step", "send", "outcome", "late", "matches", "conclusive", "counts", "finding"),
        *("dependency", "incident", "generation", "generations", "observer", "repair", "state"),
        *("verification", "verifications", "passed", "verifier", "observed_ms"),
        *("mapping", "mappings", "release", "policy", "authority", "waives", "evidence"),
        *("approvals", "digest", "expires_ms", "asked", "cause", "provider", "code", "alarms"),
        *("epoch", "lease_voided", "receipt_rewritten", "grounds", "declared_ms", WITHHELD),
    }
)


class Chained(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """One history entry as it is published."""

    n: int
    """Its place, from 1."""
    at: str
    what: str
    who: str
    where: str
    detail: dict[str, Any]
    hash: str = ""
    """Of the hash before it and the fields above."""
    text: dict[str, Any] | None = None
    """What `detail.withheld` is the digest of. Never in a receipt."""


def action_secret(secret: bytes, action_id: str) -> bytes:
    """The key of one action's digests. Showing it to an auditor opens no other action's."""
    return hmac.digest(secret, action_id.encode(), "sha256")


def keyed(secret: bytes, data: bytes) -> str:
    return hmac.digest(secret, data, "sha256")[:16].hex()


def next_hash(previous: str, bare: bytes) -> str:
    """`bare` is a canonical entry without hash and text. The first follows the action's id."""
    return sha256(previous.encode() + bare).hexdigest()[:32]


def split(whole: dict[str, Any], secret: bytes) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """An entry's public detail, and the text that was taken out of it."""
    if _PUBLIC.issuperset(whole):
        return whole, None
    detail: dict[str, Any] = {}
    text: dict[str, Any] = {}
    for name, value in whole.items():
        (detail if name in _PUBLIC else text)[name] = value
    detail[WITHHELD] = keyed(secret, canonical(text))
    return detail, text


def chain_of(record: Record, secret: bytes, *, with_text: bool = False) -> list[Chained]:
    """`secret` is the action's own."""
    chain, previous = [], record.id
    for n, packed in enumerate(_cut_entries(_as_array(record)), 1):
        link, bare = _link(n, bytes(packed))
        if not bare:
            detail, text = split(link.detail, secret)
            bare = canonical(link := replace(link, detail=detail))
            link.text = text if with_text else None
        previous = next_hash(previous, bare)
        chain.append(replace(link, hash=previous))
    return chain


@lru_cache(maxsize=64)  # The actions of a batch have the same entries, but for their deliveries.
def _link(n: int, packed: bytes) -> tuple[Chained, bytes]:
    """An entry with all of its detail, and its canonical form if that has no text to withhold."""
    entry = _decode_entry(packed)
    link = Chained(n, iso(entry.at_ms), entry.what, entry.who, entry.where, entry.detail)
    return link, canonical(link) if _PUBLIC.issuperset(entry.detail) else b""
