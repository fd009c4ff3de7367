import asyncio
import csv
import io
import json

import pytest

from onceward.audit import table
from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka.reader import read_partition
from tests.audit import bank
from tests.support.sidecars_topics import order


def keys(lines):
    actions = {it["action"]["key"] for it in lines if it.get("kind") == "action"}
    return actions, {it["data"]["action"]["key"] for it in lines if "specversion" in it}


def test_an_export_has_actions_references_evidence_policies_and_receipts(archive):
    lines = archive.export()
    actions = {it["action"]["key"]: it for it in lines if it.get("kind") == "action"}
    assert len(actions) == 6  # With the repair, and the one that has not ended.
    assert actions["open"]["action"]["effects"][0]["state"] == "open"
    reply = next(it for it in actions["lost"]["history"] if it["what"] == "reply")
    assert reply["text"] == {"reason": "ConnectionError: no reply about lost"}
    policies = {it["name"]: it["detail"] for it in lines if it.get("kind") == "policy"}
    assert policies["bank.pay"]["rule"]["key"] == ["ref"]
    assert [it for it in lines if "specversion" in it] == archive.events("receipt")


def test_an_export_can_be_narrowed(archive):
    assert keys(archive.export("--scope", "007")) == ({"=1+1"}, {"=1+1"})
    assert keys(archive.export("--type", "bank.gated")) == ({"held"}, {"held"})
    assert keys(archive.export("--since", "2100-01-01T00:00:00Z")) == ({"open"}, set())
    assert keys(archive.export("--no-receipts"))[1] == set()
    assert "there is no type 'bank.x'" in archive.command("export", "--type", "bank.x").stderr
    assert archive.command("export", "--since", "yesterday").exit_code == 2


def test_csv_has_a_row_for_each_thing_and_no_formula(archive):
    text = archive.command("export", "--format", "csv").stdout_bytes.decode("utf-8-sig")
    rows = list(csv.DictReader(io.StringIO(text)))
    its = [row for row in rows if row["key"] == "'=1+1"]
    assert {row["kind"] for row in its} == {"action", "effect", "entry", "receipt"}
    assert {row["scope"] for row in its} == {"'007"}
    effect = next(row for row in its if row["kind"] == "effect")
    assert (effect["provider"], effect["external_key"][-24:]) == ("bank", effect["action"][-24:])
    assert "policy" in {row["kind"] for row in rows}


@pytest.mark.parametrize(
    "text", ["=A1", "+1", "-1", "@x", " =A1", "\t=A1", "\rx", "'x", "007", "1e10", "1/2", "＝A1"]
)
def test_what_a_spreadsheet_would_interpret_is_marked_as_text(text):
    line = json.dumps({"kind": "policy", "name": text, "detail": 'a,"b"\nc'}).encode()
    (row,) = csv.DictReader(io.StringIO(table.rows([line]).decode(), newline=""), table.COLUMNS)
    assert (row["what"], row["detail"]) == ("'" + text, 'a,"b"\nc')


def test_out_is_private_and_replaces_nothing(archive, tmp_path):
    out = tmp_path / "export.jsonl"
    assert archive.command("export", "--out", out).exit_code == 0
    assert out.stat().st_mode & 0o777 == 0o600
    written = out.read_bytes()
    assert archive.command("export", "--out", out).exit_code == 2
    assert out.read_bytes() == written


async def test_an_export_of_several_pages_has_each_action_once(office):
    async with office.open(concurrency=1000):
        admitted = await asyncio.gather(*[office.admit("pay", f"p{n}") for n in range(600)])
        for it in admitted:
            await office.reach(it.record.id, "succeeded")
    lines = await asyncio.to_thread(office.export)
    found = [it["action"]["key"] for it in lines if it.get("kind") == "action"]
    assert len(found) == len(set(found)) == len(bank.ledger) == 600


def test_on_kafka_and_redis_receipts_history_export_and_erasure_agree(fleet, provider, office):
    async def read_history():
        settings = KafkaSettings(kafka=fleet.settings["kafka"], namespace=namespace)
        return [
            json.loads(message.value)
            for partition in range(2)
            async for batch in read_partition(settings, f"{namespace}.history", partition)
            for message in batch
        ]

    namespace = fleet.settings["namespace"]
    fleet.settings |= {"receipt_key": office.key, "relay_history": True}
    provider.lose = 0.5
    fleet.start()
    fleet.topics.send([order("lookup", f"o{n}", customer=f"c{n % 2}") for n in range(20)])
    fleet.receipts(20)
    erased = fleet.command("erase", "--scope", "c0", "--why", "T-1", "--yes", "--json")
    assert json.loads(erased.stdout)["erased"] == 10, erased.stderr
    assert f"{namespace}.outbox in Kafka" in erased.stdout

    lines = [json.loads(it) for it in fleet.command("export").stdout.splitlines()]
    assert keys(lines) == ({"", *(kept := {f"o{n}" for n in range(1, 20, 2)})}, kept)
    history = asyncio.run(read_history())
    assert len({it["subject"] for it in history}) == 20
    assert office.verify(lines, history, fleet.topics.events[:]) == []
