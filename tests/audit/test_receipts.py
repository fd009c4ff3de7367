import asyncio
import base64
import hmac
import json
from hashlib import sha256

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from onceward.audit import seals
from onceward.core.change import MAX_TEXT_CHARS
from onceward.transport.signing import SigningKey
from tests.audit import bank


def receipt(office, key):
    return next(it for it in office.events("receipt") if it["data"]["action"]["key"] == key)


def canonical(value):
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()


def test_a_receipt_tells_of_intent_approval_repair_verification_and_outcome(archive):
    data = receipt(archive, "held")["data"]
    by_what = {it["what"]: it for it in data["history"]}
    story = ["admitted", "approved", "held", "repair", "verification", "released", "intent"]
    assert [what for what in by_what if what in story] == story
    assert (data["intent"]["by"], by_what["approved"]["who"]) == ("/agent", "ana")
    assert by_what["repair"]["detail"]["state"] == "succeeded"
    assert by_what["verification"]["detail"]["passed"] is True
    assert by_what["reply"]["detail"]["outcome"] == "applied"
    assert all(it["at"] and it["where"] for it in data["history"])
    assert b"carol" not in canonical(data["history"])


def test_a_receipt_shows_the_lookup_that_settled_a_lost_reply(archive):
    history = receipt(archive, "lost")["data"]["history"]
    assert [it["detail"]["matches"] for it in history if it["what"] == "lookup"] == [1]


def test_the_documented_recipes_give_the_chain_the_digest_and_the_signature(archive):
    event = receipt(archive, "held")
    data, previous = event["data"], event["subject"]
    for entry in data["history"]:
        bare = {name: it for name, it in entry.items() if name != "hash"}
        previous = sha256(previous.encode() + canonical(bare)).hexdigest()[:32]
        assert entry["hash"] == previous
    assert data["head"] == previous

    exported = next(
        it for it in archive.export() if it.get("action", {}).get("id") == event["subject"]
    )
    fingerprint = sha256(canonical({"ref": "held", "customer": "carol", "fate": "large"})).digest()[
        :16
    ]
    digest = hmac.digest(bytes.fromhex(exported["digest_key"]), fingerprint, "sha256")
    assert data["intent"]["payload_digest"] == digest[:16].hex()

    line = next(it for it in archive.outbox.read_bytes().splitlines() if event["id"].encode() in it)
    node = sha256(b"\0" + line.rpartition(b',"sealedby":')[0] + b"}").digest()
    for at in range(0, len(event["sealpath"]), 44):
        pair = sorted([node, base64.b64decode(event["sealpath"][at : at + 44])])
        node = sha256(b"\1" + b"".join(pair)).digest()
    public = base64.b64decode(json.loads(archive.keyring.read_text())["keys"][0]["public_key"])
    Ed25519PublicKey.from_public_bytes(public).verify(
        base64.b64decode(event["seal"]), b"onceward-seal-1" + node + b"sidecar"
    )


@pytest.mark.parametrize("count", [1, 2, 3, 5, 8, 13, 256])
def test_each_event_of_a_batch_leads_to_the_one_signed_root(count):
    key = SigningKey.generate('a "quoted" name')
    for line in seals.seal([b'{"n":%d}' % n for n in range(count)], key):
        event = json.loads(line)
        message = seals.signed_message(line, key.name, event["sealpath"])
        assert key.signature(message) == event["seal"]
        altered = line.replace(b'"n"', b'"m"', 1)
        assert seals.signed_message(altered, key.name, event["sealpath"]) != message


async def test_a_group_commit_is_signed_once(office):
    async with office.open():
        await asyncio.gather(*[office.run("pay", f"p{n}") for n in range(50)])
    assert len({it["seal"] for it in office.events("receipt")}) < 25
    assert office.verify(office.outbox) == []


async def test_no_event_shows_what_a_handler_conceals(office):
    bank.stale.add("hush-1")
    async with office.open():
        for ref, fate, end in (("hush-1", "", "succeeded"), ("hush-2", "declined", "failed")):
            waiting = await office.run("secret", ref, "awaiting_approval", fate=fate)
            await office.approve(waiting)
            await office.reach(waiting.id, end)
        waiting = await office.run("secret", "hush-3", "awaiting_approval", fate="reply_lost")
        await office.approve(waiting)
        await office.reach(waiting.id, "unknown")
    events = [it for it in office.events() if it["data"]["action"]["type"] == "bank.secret"]
    states = {it["data"].get("state") for it in events}
    assert states >= {"awaiting_approval", "quarantined", "unknown", "failed", "succeeded", None}
    assert "hush" not in json.dumps(events)
    assert "carol" not in json.dumps(events)
    assert not any(it["data"].get("digest_key") for it in events)
    assert office.verify(office.outbox) == []


def test_an_ending_by_a_command_is_signed_and_relayed_like_any_other(office):
    async def start(then):
        async with office.open():
            return await then()

    record = asyncio.run(start(lambda: office.run("post", "open", "unknown", fate="reply_lost")))
    waiting = asyncio.run(
        start(lambda: office.run("gated", "g", "awaiting_approval", fate="large"))
    )
    done = office.command("cancel", waiting.id, "--why", "not needed")
    assert (done.exit_code, "no --receipt-key" in done.stderr) == (2, True)
    done = office.command(
        "resolve", record.id, "--unverifiable", "--why", "gone", "--receipt-key", office.key
    )
    assert done.exit_code == 0, done.output
    asyncio.run(start(lambda: office.run("pay", "next")))

    its = [it for it in office.events() if it["subject"] == record.id]
    assert [it["type"] for it in its[-2:]] == ["onceward.receipt", "onceward.history"]
    assert office.verify(its) == []
    assert office.verify(office.outbox) == []


async def test_a_very_long_history_still_fits_in_records_and_verifies(office):
    async with office.open():
        record = await office.run("gated", "long", "awaiting_approval", fate="large")

        def lengthen(change):
            for n in range(1500):
                change.note("belief", "agent", claim=f"{n}".ljust(MAX_TEXT_CHARS, "x"))

        await office.sidecar.engine.submit(record.id, lengthen)
        await office.approve(record)
        await office.reach(record.id, "succeeded")
    assert max(map(len, office.outbox.read_bytes().splitlines())) < 300_000
    (long,), parts = office.events("receipt"), office.events("history")
    assert long["data"]["history"] == []
    assert long["data"]["entries"] == sum(len(it["data"]["history"]) for it in parts) > 1500
    assert office.verify([long, *reversed(parts)]) == []
    (problem,) = office.verify([long, parts[0], *parts[2:]])
    assert problem.endswith("are missing")
    (problem,) = office.verify([long, *parts[:-1]])
    assert "entries are not as they were" in problem
