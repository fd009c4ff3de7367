"""Ed25519 signatures on control events, so that the actor cannot pose as the authority (R14)."""

import base64
import os
import time
from collections.abc import Collection
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

from msgspec.structs import replace

from onceward.core import jsonvalue
from onceward.core.text import iso
from onceward.errors import BadInput, SetupError
from onceward.settings.yamlfile import parse_yaml, read_limited, read_yaml
from onceward.transport.cloudevents import parse_time
from onceward.transport.message import Event

Role = Literal["operator", "approver", "provider", "monitor", "receipts"]
ROLES: tuple[Role, ...] = get_args(Role)

MAX_AHEAD_MS = 60_000
"""How far a signer's clock may run ahead of ours."""

_SCHEME = "onceward-signature-1"
_KEY_BYTES = 32
_FIELD_PRIME = 2**255 - 19


class Signer(NamedTuple):
    name: str
    nonce: str
    """A digest of what was signed: the same for every copy of one signed event."""


class SigningKey:
    """A private key, and the name under which keyrings list it."""

    def __init__(self, name: str, seed: bytes) -> None:
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        self.name = _name(name, "the key")
        self._key = Ed25519PrivateKey.from_private_bytes(seed)

    @classmethod
    def generate(cls, name: str) -> Self:
        return cls(name, os.urandom(_KEY_BYTES))

    @classmethod
    def load(cls, path: Path) -> Self:
        fields = read_yaml(path)
        if fields.keys() != {"name", "private_key"}:
            raise SetupError(f"{path} is not a signing key, which has a name and a private_key")
        seed = _unpack(fields["private_key"], _KEY_BYTES)
        if seed is None:
            raise SetupError(f"{path}: private_key must be {_KEY_BYTES} bytes in base64")
        return cls(_name(fields["name"], str(path)), seed)

    def save(self, path: Path) -> None:
        """Write a new file that only its owner can read. An existing file is never replaced."""
        import yaml

        fields = {"name": self.name, "private_key": _pack(self._key.private_bytes_raw())}
        try:
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(yaml.safe_dump(fields, default_style='"').encode())
                file.flush()
                os.fsync(file.fileno())
        except FileExistsError:
            raise SetupError(f"{path} exists already; choose another file for the key") from None
        except OSError as error:
            raise SetupError(f"cannot write {path}: {error.strerror}") from None

    def keyring_entry(self, roles: Collection[Role]) -> dict[str, Any]:
        """The public half, as an item for the `keys` list of a keyring."""
        public_key = _pack(self._key.public_key().public_bytes_raw())
        return {"name": self.name, "roles": sorted(roles), "public_key": public_key}

    def signature(self, message: bytes) -> str:
        return _pack(self._key.sign(message))


def sign(event: Event, key: SigningKey, namespace: str) -> Event:
    """Add the attributes `signer` and `signature`. An event without a time gets the present."""
    if event.time_ms is None:
        event = replace(event, time_ms=time.time_ns() // 1_000_000)
    assert event.time_ms is not None
    added = {
        "time": iso(event.time_ms),
        "signer": key.name,
        "signature": key.signature(_message(event, namespace, key.name)),
    }
    return replace(event, attributes=event.attributes | added)


class _Entry(NamedTuple):
    name: str
    roles: frozenset[str]
    public_key: bytes
    not_after_ms: int | None


class Keyring:
    """The public keys that may sign control events, and the roles of each."""

    def __init__(self, path: Path | None) -> None:
        """Read the file, or raise `SetupError`. Later changes to it apply by themselves.

        Nobody is trusted without a file, nor while it cannot be used.
        """
        self._path = path
        self._data: bytes | None = None
        self._entries: list[_Entry] = []
        self._read()

    def verify(
        self, event: Event, *, namespace: str, roles: Collection[Role], now_ms: int, max_age_ms: int
    ) -> Signer:
        """Who signed this event in one of these roles, or `BadInput` with the reason first."""
        name, signature = event.attributes.get("signer"), event.attributes.get("signature")
        wanted = " or ".join(sorted(roles))
        if not name or not signature:
            raise _refused(f"unsigned: sign this event with a key that has the role {wanted}")
        try:
            self._read()
        except SetupError as error:
            # Whoever spoiled the file may have meant to revoke a key, so no older copy counts.
            raise _refused(f"bad keyring: {error}; correct it, and redrive this event") from None
        if not self._lists(name):
            raise _refused(f"unknown key: the keyring has no key named {name[:128]!r}")
        if event.time_ms is None:
            raise _refused("bad signature: the event has no readable time, which is signed too")
        message = _message(event, namespace, name)
        if not (entry := self._key_that_signed(name, signature, message)):
            raise _refused(
                f"bad signature: no key of {name!r} signed this event for namespace {namespace!r}"
            )
        # By our clock, not the event's: whoever holds a retired key can write any time.
        if entry.not_after_ms is not None and now_ms > entry.not_after_ms:
            ended = iso(entry.not_after_ms)
            raise _refused(f"key retired: this key of {name!r} ended at {ended}; use a newer one")
        if entry.roles.isdisjoint(roles):
            raise _refused(f"wrong role: this event needs {wanted}, which {name!r} does not have")
        signed_at = iso(event.time_ms)
        if now_ms - event.time_ms > max_age_ms:
            raise _refused(
                f"too old: signed at {signed_at}, over {max_age_ms / 1000:g} s ago; sign it again"
            )
        if event.time_ms - now_ms > MAX_AHEAD_MS:
            raise _refused(f"from the future: signed at {signed_at}; check the signer's clock")
        return Signer(name, sha256(message).hexdigest()[:32])

    def fault_in(self, name: str, signature: str, message: bytes, role: Role, at_ms: int) -> str:
        """Why this is not what a key in this role signed at that time. Empty if it is."""
        if not self._lists(name):
            return f"the keyring has no key named {name[:128]!r}"
        if not (entry := self._key_that_signed(name, signature, message)):
            return f"it was altered, or no key of {name!r} signed it"
        if role not in entry.roles:
            return f"the key of {name!r} lacks the role {role}"
        if entry.not_after_ms is not None and at_ms > entry.not_after_ms:
            return f"the key of {name!r} ended at {iso(entry.not_after_ms)}, before it"
        return ""

    def _lists(self, name: str) -> bool:
        return any(entry.name == name for entry in self._entries)

    def _key_that_signed(self, name: str, signature: str, message: bytes) -> _Entry | None:
        from cryptography.exceptions import InvalidSignature
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

        for entry in self._entries:
            if entry.name == name:
                with suppress(InvalidSignature):
                    key = Ed25519PublicKey.from_public_bytes(entry.public_key)
                    key.verify(_unpack(signature, 64) or b"", message)
                    return entry
        return None

    def _read(self) -> None:
        """Compare contents, not times: a revocation must not be missed, and the file is small."""
        if self._path and (data := read_limited(self._path)) != self._data:
            self._entries, self._data = _entries(data, str(self._path)), data


def _message(event: Event, namespace: str, signer: str) -> bytes:
    return jsonvalue.canonical(
        [_SCHEME, namespace, signer, event.id, event.source, event.type, event.time_ms, event.data]
    )


def _entries(data: bytes, file: str) -> list[_Entry]:
    fields = parse_yaml(data, file)
    if fields == {"keys": None}:  # The last key's lines were deleted.
        return []
    if fields.keys() != {"keys"} or not isinstance(fields["keys"], list):
        raise SetupError(f"{file} is not a keyring, which holds one list named `keys`")
    entries: dict[bytes, _Entry] = {}
    for number, item in enumerate(fields["keys"], 1):
        entry = _entry(item, f"{file}, key {number}")
        if entries.setdefault(entry.public_key, entry) is not entry:
            raise SetupError(f"{file}, key {number}: this public_key is listed twice; keep one")
    return list(entries.values())


def _entry(item: Any, where: str) -> _Entry:
    if not isinstance(item, dict) or item.keys() - {"not_after"} != {"name", "roles", "public_key"}:
        raise SetupError(f"{where}: give name, roles, public_key and at most not_after")
    roles = item["roles"]
    if not isinstance(roles, list) or not roles or not all(role in ROLES for role in roles):
        raise SetupError(f"{where}: roles must be a list of some of {', '.join(ROLES)}")
    public_key = _unpack(item["public_key"], _KEY_BYTES)
    if public_key is None or _is_weak(public_key):
        raise SetupError(f"{where}: public_key must be an Ed25519 key of 32 bytes, in base64")
    not_after = item.get("not_after")
    try:
        not_after_ms = None if not_after is None else parse_time(str(not_after))
    except BadInput as error:
        raise SetupError(f"{where}: not_after: {error}") from None
    return _Entry(_name(item["name"], where), frozenset(roles), public_key, not_after_ms)


def _is_weak(public_key: bytes) -> bool:
    """Anyone can sign for a placeholder such as all zeros, which is a point of small order."""
    y = int.from_bytes(public_key, "little") % 2**255 % _FIELD_PRIME
    return y in (0, 1, _FIELD_PRIME - 1)


def _name(name: Any, where: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= 128 and name.strip() == name):
        raise SetupError(f"{where}: the name must be text of 1 to 128 characters")
    if not name.isprintable():
        raise SetupError(f"{where}: the name must not hold control characters")
    return name


def _pack(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _unpack(text: Any, size: int) -> bytes | None:
    try:
        data = base64.b64decode(text, validate=True)
    except (ValueError, TypeError):
        return None
    return data if len(data) == size else None


def _refused(reason: str) -> BadInput:
    return BadInput("unauthorized", reason)
