import base64
import json

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from msgspec.structs import replace

from onceward.core.text import iso
from onceward.errors import BadInput, SetupError
from onceward.transport.cloudevents import decode, decode_http, encode
from onceward.transport.message import Event, Message
from onceward.transport.signing import Keyring, SigningKey, sign

NOW = 1_767_355_200_000
EVENT = Event("1", "/desk", "onceward.approve", {"key": "é", "cents": 100}, NOW)
KEY = SigningKey.generate("desk")
ENTRY = KEY.keyring_entry(["approver"])
SIGNED = sign(EVENT, KEY, "shop")


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "keyring.yaml", ENTRY)


def write(path, *entries):
    path.write_text(json.dumps({"keys": entries}))
    return path


def verify(keyring, event, **changes):
    usual = {"namespace": "shop", "roles": ["approver"], "now_ms": NOW, "max_age_ms": 1000}
    return keyring.verify(event, **usual | changes)


def with_attributes(**attributes):
    return replace(SIGNED, attributes=SIGNED.attributes | attributes)


def test_a_signature_survives_every_mode_with_one_nonce(path):
    fields = json.loads(encode(SIGNED))
    del fields["data"]
    body = '{ "cents": 1e2, "key": "é" }'.encode()
    copies = [
        SIGNED,
        decode(Message("t", 0, 0, encode(SIGNED))),
        decode(Message("t", 0, 0, body, [(f"ce_{n}", v.encode()) for n, v in fields.items()])),
        decode_http([(f"ce-{name}", value) for name, value in fields.items()], body),
    ]
    (signer,) = {verify(Keyring(path), copy) for copy in copies}
    assert signer.name == "desk"
    assert signer != verify(Keyring(path), sign(replace(EVENT, id="2"), KEY, "shop"))


def test_the_signed_bytes_are_as_documented():
    Ed25519PublicKey.from_public_bytes(base64.b64decode(ENTRY["public_key"])).verify(
        base64.b64decode(SIGNED.attributes["signature"]),
        '["onceward-signature-1","shop","desk","1","/desk","onceward.approve",1767355200000,'
        '{"cents":100,"key":"é"}]'.encode(),
    )


@pytest.mark.parametrize(
    ("event", "changes", "reason"),
    [
        (EVENT, {}, "unsigned"),
        (with_attributes(signer="agent"), {}, "unknown key"),
        (SIGNED, {"roles": ["operator", "provider"]}, "wrong role"),
        (SIGNED, {"namespace": "test"}, "bad signature"),
        (replace(SIGNED, id="2"), {}, "bad signature"),
        (replace(SIGNED, source="/agent"), {}, "bad signature"),
        (replace(SIGNED, type="onceward.callback"), {}, "bad signature"),
        (replace(SIGNED, time_ms=NOW + 1), {}, "bad signature"),
        (replace(SIGNED, time_ms=None), {}, "bad signature"),
        (replace(SIGNED, data={"key": "é", "cents": 101}), {}, "bad signature"),
        (with_attributes(signature="é"), {}, "bad signature"),
        (sign(EVENT, SigningKey.generate("desk"), "shop"), {}, "bad signature"),
        (SIGNED, {"now_ms": NOW + 1001}, "too old"),
        (SIGNED, {"now_ms": NOW - 60_001}, "from the future"),
    ],
)
def test_a_refusal_gives_the_exact_reason(path, event, changes, reason):
    with pytest.raises(BadInput, match=f"^{reason}:") as caught:
        verify(Keyring(path), event, **changes)
    assert caught.value.code == "unauthorized"


def test_an_empty_keyring_trusts_nobody():
    with pytest.raises(BadInput, match="unknown key"):
        verify(Keyring(None), SIGNED)


def test_keys_rotate_without_a_restart(path):
    keyring, new = Keyring(path), SigningKey.generate("desk")
    write(path, ENTRY | {"not_after": iso(NOW)}, new.keyring_entry(["approver"]))
    assert verify(keyring, SIGNED) == verify(keyring, sign(EVENT, new, "shop"), now_ms=NOW + 1)
    with pytest.raises(BadInput, match="key retired"):
        verify(keyring, SIGNED, now_ms=NOW + 1)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("keys:\n", "unknown key"),
        ("keys: []", "unknown key"),
        ("", "bad keyring: .*keyring.yaml is not a keyring"),
        ("keys: [", "bad keyring: .*keyring.yaml, line 1"),
        (json.dumps({"keys": [ENTRY, {"name": "half"}]}), "bad keyring: .*key 2"),
        (None, "bad keyring: cannot read"),
    ],
)
def test_an_emptied_or_broken_keyring_trusts_nobody_until_it_is_mended(path, text, reason):
    keyring = Keyring(path)
    assert verify(keyring, SIGNED).name == "desk"
    path.unlink() if text is None else path.write_text(text)
    for _ in range(2):
        with pytest.raises(BadInput, match=f"^{reason}"):
            verify(keyring, SIGNED)
    write(path, ENTRY)
    assert verify(keyring, SIGNED).name == "desk"


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([ENTRY | {"roles": ["agent"]}], "roles"),
        ([ENTRY | {"public_key": "AAAA"}], "32 bytes"),
        ([ENTRY | {"public_key": "A" * 43 + "="}], "Ed25519"),
        ([ENTRY | {"notafter": "2026-01-01T00:00:00Z"}], "at most not_after"),
        ([ENTRY | {"not_after": "2026-01-01"}], "offset"),
        ([ENTRY | {"name": ""}], "name"),
        ([ENTRY, ENTRY | {"name": "other"}], "twice"),
    ],
)
def test_a_faulty_keyring_stops_start_up(path, entries, cause):
    with pytest.raises(SetupError, match=rf"keyring\.yaml, key \d: .*{cause}"):
        Keyring(write(path, *entries))


def test_a_saved_key_is_private_and_never_replaced(tmp_path, path):
    saved = tmp_path / "desk.key"
    KEY.save(saved)
    assert saved.stat().st_mode & 0o777 == 0o600
    with pytest.raises(SetupError, match="exists"):
        SigningKey.generate("desk").save(saved)
    assert sign(EVENT, SigningKey.load(saved), "shop") == SIGNED
    with pytest.raises(SetupError, match="not a signing key"):
        SigningKey.load(path)
