import asyncio
import json
import shutil
import sqlite3

import pytest
from msgspec.structs import replace

from onceward.app.folder import STORE_FILE
from onceward.core.history import history_of, pack_entry
from onceward.core.record import Stamp
from onceward.store.protocol import Stored
from onceward.store.records import pack, unpack
from onceward.transport.signing import SigningKey


@pytest.fixture
def receipt(archive):
    """Its entries: admitted, running, intent, reply, succeeded."""
    return next(it for it in archive.events("receipt") if it["data"]["action"]["key"] == "plain")


def test_what_was_published_and_exported_verifies(archive):
    assert archive.verify(archive.outbox, archive.export()) == []
    done = archive.cli("verify", archive.outbox, "--keyring", archive.keyring)
    assert done.stdout.startswith("OK. Problems: 0, receipts: 5, history events: 6,")


def test_signed_input_does_not_pass_while_its_signatures_are_unchecked(archive, receipt):
    receipt["data"]["result"] = "forged"  # No chain covers the result.
    export = archive.command("export", "--no-receipts", "--receipt-key", archive.key).stdout
    for text in (json.dumps(receipt), export):
        done = archive.cli("verify", "-", input=text)
        assert done.exit_code == 1 and "not checked; give --keyring" in done.stdout
        assert archive.cli("verify", "-", "--skip-signatures", input=text).exit_code == 0
    unsigned = {name: it for name, it in receipt.items() if not name.startswith("seal")}
    done = archive.cli("verify", "-", input=json.dumps(unsigned))
    assert done.exit_code == 0 and "No signature was checked" in done.stdout


def swap(entries):
    entries[2], entries[3] = entries[3], entries[2]


@pytest.mark.parametrize(
    ("tamper", "named"),
    [
        (lambda it: it[3]["detail"].update(outcome="refused"), ["entry 4 (reply) was altered"]),
        (lambda it: it[1].update(hash="0" * 32), ["entry 2 (running) was altered"]),
        (lambda it: it.pop(0), ["entry 1 is missing"]),
        (lambda it: it.pop(2), ["entry 3 is missing"]),
        (lambda it: it.pop(), ["entry 5 is missing"]),
        (lambda it: it.append(it[-1]), ["entry 5 is there twice, or out of range"]),
        (swap, ["entry 4 (reply) is out of order", "entry 3 (intent) is out of order"]),
    ],
)
def test_a_tampered_entry_is_named(archive, receipt, tamper, named):
    tamper(receipt["data"]["history"])
    assert archive.verify([receipt], signed=False) == named


@pytest.mark.parametrize(
    ("tamper", "named"),
    [
        (lambda it: it.insert(2, replace(it.pop(2), who="eve")), "entry 3 (intent) was altered"),
        (lambda it: it.pop(3), "entry 4 (reply) is missing"),
        (lambda it: it.pop(), "entry 5 (succeeded) is missing"),
        (lambda it: it.insert(1, replace(it[1], what="approved")), "an entry (approved) was ins"),
        (swap, "is out of order"),
    ],
)
def test_a_history_rewritten_in_the_store_is_named_by_its_receipt(
    archive, office, receipt, tamper, named
):
    shutil.copytree(archive.data, office.data)
    db = sqlite3.connect(office.data / STORE_FILE)
    where = "WHERE id IN (?, ?)", (receipt["subject"], bytes.fromhex(receipt["subject"]))
    (body,) = db.execute(f"SELECT body FROM actions {where[0]}", where[1]).fetchone()
    record = unpack(Stored(receipt["subject"], Stamp(), body))
    tamper(entries := history_of(record))
    record.history, record.entries = b"".join(map(pack_entry, entries)), len(entries)
    db.execute(f"UPDATE actions SET body = ? {where[0]}", (pack(record)[0], *where[1]))
    db.commit()
    db.close()
    (problem,) = office.verify(office.export(), signed=False)
    assert named in problem


@pytest.mark.parametrize("order", [1, -1])
def test_a_true_copy_of_a_history_event_hides_no_altered_one(archive, receipt, order):
    whole = next(it for it in archive.events("history") if it["subject"] == receipt["subject"])
    first, later, altered = (json.loads(json.dumps(whole)) for _ in range(3))
    del first["data"]["history"][3:], later["data"]["history"][:3], altered["data"]["history"][:3]
    altered["data"]["history"][0]["who"] = "eve"
    assert archive.verify([receipt, first, later, first, later], signed=False) == []
    problems = archive.verify([receipt, first, *[altered, later][::order]], signed=False)
    assert problems[0].startswith("its entries from 4 on differ from those in ")
    problems = archive.verify([receipt, *[first, whole][::order]], signed=False)
    assert problems[0].startswith("its entries from 1 on differ from those in ")


def test_only_the_signature_shows_an_altered_result(archive, receipt):
    receipt["data"]["result"] = {"slip": "another"}
    assert archive.verify([receipt], signed=False) == []
    (problem,) = archive.verify([receipt])
    assert "it was altered" in problem


def test_a_second_receipt_is_a_problem_and_a_repeat_is_not(archive, receipt):
    assert archive.verify([receipt, receipt]) == []
    other = receipt | {"data": receipt["data"] | {"attempts": 2}}
    (problem,) = archive.verify([receipt, other], signed=False)
    assert "another receipt" in problem


def test_a_key_that_is_used_again_after_retention_has_a_receipt_of_its_own(office):
    async def use(*, forget):
        async with office.open(**{"retention": 1} if forget else {}), asyncio.timeout(60):
            id = (await office.run("note", "again")).id
            while forget and (await office.sidecar.engine.records([id]))[0]:
                await asyncio.sleep(0.05)

    asyncio.run(use(forget=True))
    asyncio.run(use(forget=False))
    first, second = office.events("receipt")
    assert first["subject"] == second["subject"]
    export = office.command("export").stdout
    done = office.cli("verify", "--json", "--skip-signatures", office.outbox, "-", input=export)
    assert (done.exit_code, json.loads(done.stdout)["checked"]["without_receipt"]) == (0, 0)

    twins = map(json.dumps, [first, second | {"id": first["id"]}])
    done = office.cli("verify", "-", input="\n".join(twins))
    assert f"action {first['subject']}: it has another receipt" in done.stdout


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"name": "other"}, "no key named"),
        ({"roles": ["approver"]}, "lacks the role receipts"),
        ({"not_after": "2020-01-01T00:00:00Z"}, "ended at 2020"),
        (SigningKey.generate("sidecar").keyring_entry(["receipts"]), "no key of 'sidecar' signed"),
    ],
    ids=["name", "role", "retired", "another key"],
)
def test_only_a_current_key_for_receipts_counts(archive, office, receipt, change, said):
    (entry,) = json.loads(archive.keyring.read_text())["keys"]
    office.keyring.write_text(json.dumps({"keys": [entry | change]}))
    (problem,) = office.verify([receipt])
    assert said in problem


def test_an_export_that_lost_a_line_or_its_end_fails(archive):
    lines = archive.export()
    assert archive.verify(lines[:-1]) == ["the export is cut short: it has no last line"]
    at = next(at for at, it in enumerate(lines) if it.get("kind") == "action")
    fewer = lines[:at] + lines[at + 1 :]
    assert archive.verify(fewer) == ["lines of this export were altered or removed"]
    assert "outside its start and end" in archive.verify([lines[at]])[0]


def test_altered_text_in_an_export_is_named(archive):
    lines = archive.export()
    entries = (entry for line in lines for entry in line.get("history", ()))
    approved = next(it for it in entries if it["what"] == "approved")
    approved["text"]["why"] = "because"
    assert f"the text of entry {approved['n']} (approved) was altered" in archive.verify(lines)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_respelled_and_reencoded_file_still_verifies(archive, office, encoding):
    path = office.folder / "copy.jsonl"
    path.write_text("".join(json.dumps(it) + "\r\n" for it in archive.events()), encoding)
    assert archive.verify(path) == []


@pytest.mark.parametrize(
    "text", ["{", "[1]", '{"type":"other"}', '{"type":"onceward.receipt"}', "[" * 20]
)
def test_a_foreign_line_is_a_problem_with_its_number(archive, text):
    done = archive.cli("verify", "-", input=f"\n{text}\n")
    assert done.exit_code == 1
    assert "line 2: it is no event of Onceward" in done.stdout


def test_an_empty_file_is_no_success(archive):
    done = archive.cli("verify", "-", input="")
    assert (done.exit_code, "no receipt" in done.stderr) == (1, True)
