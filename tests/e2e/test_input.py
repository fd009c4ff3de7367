"""What producers put on the actions topic, good and bad, and the commands around it."""

import asyncio
import json
from datetime import UTC, datetime
from decimal import Decimal

from onceward.settings.kafka import KafkaSettings
from tests.e2e.judge import judge
from tests.support.kafka_clients import write_raw_header_names
from tests.support.provider import Act
from tests.support.sidecars_topics import Event, event, order

TEXT = "Ünï 漢字 العربية हिन्दी 🧾 e\u0301 \u0000"
ONCALL = ("--by", "oncall", "--why", "the provider's dashboard says so")


def test_payloads_reach_the_handler_exactly_in_both_modes(fleet):
    long = "0.10000000000000000000000000000000000001"
    anything = f"[[], {{}}, {-(10**40)}, {long}, 0.1, null, {json.dumps(TEXT, ensure_ascii=False)}]"
    fields = f'"count": {2**64 + 1}, "amount": 10.50, "anything": {anything}'
    fleet.topics.send(
        event("exact.report", f'{{"name": "{name}", {fields}}}'.encode(), binary=binary)
        for name, binary in (("структура", False), ("二进制", True))
    )
    fleet.start(handlers=["tests.e2e.exact"], plugins=None)

    values = 2**64 + 1, Decimal("10.50"), [[], {}, -(10**40), Decimal(long), 0.1, None, TEXT]
    results = {key: it["result"] for key, it in fleet.receipts(2).items()}
    assert results == {"структура": repr(values), "二进制": repr(values)}


def bad_inputs():
    nested = b'{"order": "deep", "customer": "c", "note": ' + b"[" * 500 + b"]" * 500 + b"}"
    without_id = json.loads(order("lookup", "anonymous").value)
    del without_id["id"]
    return [
        ("not_cloudevent", Event(b"\xff\x00 not JSON", key=b"\x80")),
        ("not_cloudevent", Event(None, key=b"a tombstone")),
        ("not_cloudevent", Event(b"")),
        ("not_cloudevent", Event(b'{"order": "bare"}')),
        ("not_cloudevent", Event(json.dumps(without_id).encode())),
        ("not_cloudevent", event("shop.lookup", {"order": "o", "customer": "c"}, notbefore="soon")),
        ("invalid_payload", order("lookup", "words", cents="many")),
        ("invalid_payload", event("shop.lookup", b'{"order": ', binary=True)),
        ("invalid_payload", event("shop.lookup", b'{"order": "a", "order": "b"}', binary=True)),
        ("unknown_type", event("shop.refund", {"order": "first"})),
        ("missing_key", order("lookup", "")),
        ("missing_key", event("shop.lookup", {"order": "unscoped"})),
        ("conflict", order("lookup", "first", cents=999)),
        ("too_large", order("lookup", "large", note="x" * 300_000)),
        ("too_large", order("lookup", "as large as Kafka allows", note="x" * 1_040_000)),
        ("too_deep", event("shop.lookup", nested, binary=True)),
        ("unauthorized", event("onceward.approve", {"type": "shop.lookup", "key": "first"})),
    ]


def test_bad_input_is_kept_as_it_came_and_blocks_nothing(fleet, provider):
    bad = bad_inputs()
    good = ["first", *(f"after-{number}" for number in range(len(bad)))]
    records = [order("lookup", "first")]
    for (_, record), name in zip(bad, good[1:], strict=True):
        records += [record, order("lookup", name)]
    fleet.topics.send(records, partition=0)
    fleet.start()

    fleet.receipts(len(good))
    judge(fleet, provider, good)
    assert provider.applied() == dict.fromkeys(good, 1)
    assert {it.body["cents"] for it in provider.effects} == {100}

    listed = fleet.command("dead", "list", "--json")
    letters = [json.loads(line) for line in listed.stdout.splitlines()]
    assert [it["code"] for it in letters] == [code for code, _ in bad], listed.stderr
    on_topic = {str(it.offset): it for it in fleet.topics.dead}
    for number, (letter, (_, sent)) in enumerate(zip(letters, bad, strict=True)):
        assert letter["from"] == f"{fleet.topics.names.actions}/0/{2 * number + 1}"
        assert letter["reason"]
        if len(sent.value or b"") > 1_000_000:  # With its reason, it may need several records.
            assert letter["value"].encode() == sent.value
        else:
            kept = on_topic[letter["id"]]
            assert (kept.key, kept.value) == (sent.key, sent.value)
            assert list(kept.headers[: len(sent.headers)]) == sent.headers
    assert "cents" in next(it["reason"] for it in letters if it["code"] == "conflict")


def test_a_header_name_that_is_not_utf8_decides_nothing(fleet, provider):
    values = order("lookup", "taken").value, b"no event", order("lookup", "behind").value
    records = zip((b"caf\xe9", b"caf\xe9", b"plain"), values, strict=True)
    settings = KafkaSettings(kafka=fleet.settings["kafka"])
    asyncio.run(write_raw_header_names(settings, fleet.topics.names.actions, records))
    fleet.start()

    assert set(fleet.receipts(2)) == {"taken", "behind"}
    judge(fleet, provider, ["taken", "behind"])
    [letter] = fleet.until(lambda: fleet.topics.dead)
    assert (letter.value, letter.headers[0]) == (b"no event", ("caf\\xe9", b"v"))


def succeeds(fleet, *arguments, **options):
    done = fleet.command(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_an_event_that_came_before_its_handler_is_redriven_once(fleet, provider):
    fleet.topics.send([order("lookup", "early", binary=True)])
    fleet.start(handlers=["tests.e2e.exact"], plugins=None, roles=["consumer"])
    fleet.until(lambda: fleet.topics.dead)
    fleet.start(roles=["worker", "relay"])

    assert "Redrove 1 of 1" in succeeds(fleet, "dead", "redrive", "--code", "unknown_type", *ONCALL)

    assert fleet.receipts(1)["early"]["state"] == "succeeded"
    assert "no dead letter" in succeeds(fleet, "dead", "list")
    judge(fleet, provider, ["early"])


def test_an_operator_sends_a_file_and_settles_what_is_unknown(fleet, provider, tmp_path):
    fleet.env |= {"SHOP_TIMEOUT": 3, "SHOP_SETTLE": 0}
    acts = {"applied": Act(lose=True), "absent": Act(status=500), "lost": Act(lose=True)}
    provider.script = lambda request: acts[request.order] if request.number == 1 else None
    lines = [{"type": "shop.writeonly", "data": {"order": it, "customer": "c"}} for it in acts]
    file = tmp_path / "orders.jsonl"
    file.write_text("\r\n".join([*map(json.dumps, lines), "{broken"]), encoding="utf-16")
    topics = fleet.topics
    fleet.spawn()

    sent = fleet.command("send", file)
    assert (sent.returncode, sent.stdout) == (1, "Sent 3 events. Refused 1.\n")
    assert sent.stderr.startswith("line 4: ")

    fleet.until(lambda: len(topics.in_state("unknown")) == 3)
    keys = {it.order: it.key for it in provider.sends}
    shown = succeeds(fleet, "show", "--type", "shop.writeonly", "--key", "applied", "--scope", "c")
    assert f"whether writeonly has the external key {keys['applied']}" in shown

    result = next(it["result"] for it in provider.ledger() if it["key"] == keys["applied"])
    succeeds(
        fleet, "resolve", keys["applied"], "--applied", "--result", json.dumps(result), *ONCALL
    )
    succeeds(fleet, "resolve", keys["lost"], "--unverifiable", *ONCALL)
    quiet_at = topics.states["absent"]["explanation"]["look_up"]["quiet_at"]
    fleet.until(lambda: datetime.now(UTC) > datetime.fromisoformat(quiet_at))
    succeeds(fleet, "resolve", keys["absent"], "--not-applied", "--send", 1, *ONCALL)

    receipts = fleet.receipts(3)
    histories = judge(fleet, provider, acts)
    assert provider.applied() == dict.fromkeys(acts, 1)
    assert [receipts[it]["state"] for it in acts] == ["succeeded", "succeeded", "unverifiable"]
    assert receipts["applied"]["result"] == result
    assert all(any(entry["who"] == "oncall" for entry in it) for it in histories.values())
