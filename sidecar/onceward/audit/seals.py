"""Signing a batch of events once, so that each of them can still be checked alone.

The events are the leaves of a hash tree. Each carries the signature of the root, and the hashes
that lead from it to the root.
"""

import re
from base64 import b64decode, b64encode
from collections.abc import Sequence
from hashlib import sha256

import msgspec

from onceward.transport.signing import SigningKey

_SCHEME = b"onceward-seal-1"
_LEAF, _NODE = b"\x00", b"\x01"
_SEAL = re.compile(rb',"sealedby":"(?:[^"\\]|\\.)*","sealpath":"[^"]*","seal":"[^"]*"\}\Z')


def seal(events: Sequence[bytes], key: SigningKey) -> list[bytes]:
    """Each event is a JSON object, and gets three attributes at its end."""
    levels = [[sha256(_LEAF + event).digest() for event in events]]
    while len(level := levels[-1]) > 1:
        parents = [_parent(*pair) for pair in zip(level[::2], level[1::2], strict=False)]
        levels.append(parents + level[2 * len(parents) :])
    signature = key.signature(_message(levels.pop()[0], key.name))

    paths = [b""]
    for level in reversed(levels):  # From the root down, so that neighbours share the work.
        paths = [
            (b64encode(level[at ^ 1]) if at ^ 1 < len(level) else b"") + paths[at // 2]
            for at in range(len(level))
        ]
    head = b',"sealedby":%b,"sealpath":"' % msgspec.json.encode(key.name)
    tail = b'","seal":"%b"}' % signature.encode()
    return [b"".join((it[:-1], head, path, tail)) for it, path in zip(events, paths, strict=True)]


def signed_message(sealed: bytes, signer: str, path: str) -> bytes | None:
    """What an event's `seal` must be the signature of. None if the seal is out of shape."""
    found = _SEAL.search(sealed, max(0, sealed.rfind(b',"sealedby":"')))
    if found is None:
        return None
    node = sha256(_LEAF + sealed[: found.start()] + b"}").digest()
    try:
        for at in range(0, len(path), 44):
            node = _parent(node, b64decode(path[at : at + 44], validate=True))
    except ValueError:
        return None
    return _message(node, signer)


def _parent(one: bytes, other: bytes) -> bytes:
    """In sorted order, so that a path need not say on which side each hash stands."""
    return sha256(_NODE + (one + other if one < other else other + one)).digest()


def _message(root: bytes, signer: str) -> bytes:
    return _SCHEME + root + signer.encode()
