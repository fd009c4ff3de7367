import asyncio
import json

import pytest
from msgspec.structs import replace

from onceward.core import indexes
from onceward.core.identity import external_key
from onceward.core.record import Record
from onceward.core.rules.evidence import Callback
from onceward.core.rules.operator import Decision
from onceward.runtime.admit import Conflict
from tests.audit import bank

PRIVATE = (b"dora", b"priv-")


async def erase(office, *more):
    arguments = "--scope", "dora", "--why", "T-7", "--by", "ana", "--yes", "--json", *more
    done = await asyncio.to_thread(office.command, "erase", "--receipt-key", office.key, *arguments)
    return done.exit_code, json.loads(done.stdout)


async def assert_nothing_private(office, ids):
    for stored in await office.sidecar.engine.store.load(ids):
        assert not any(word in stored.body for word in PRIVATE), stored.body


async def test_erasing_leaves_no_content_and_the_chain_verifies(office):
    bank.stale.add("priv-held")
    attributes = {"actionbelief": "priv-belief", "correlationid": "priv-run"}
    async with office.open():
        mine = [
            await office.run("pay", "priv-a", customer="dora", attributes=attributes),
            await office.run("pay", "priv-b", customer="dora", fate="reply_lost"),
            await office.run("both", "priv-c", "failed", customer="dora", fate="declined"),
            await office.run(
                "gated", "priv-held", "awaiting_approval", customer="dora", fate="large"
            ),
        ]
        await office.approve(mine[-1])
        await office.reach(mine[-1].id, "succeeded")
        other = await office.run("pay", "kept")
        ids = [it.id for it in mine] + [dict(mine[2].links)["compensation"]]

        status, told = await erase(office)
        assert (status, told["erased"], told["waiting"], len(told["repairs"])) == (0, 5, {}, 1)
        assert "outbox.jsonl" in told["remains"][0]
        await assert_nothing_private(office, ids)
        names = [indexes.by_scope("dora"), indexes.by_key("priv-a")]
        names += [indexes.by_correlation("priv-run")]
        assert await office.sidecar.engine.store.count(names) == [0, 0, 0]
        assert (await office.sidecar.engine.record(other.id)).result == other.result
        assert (await erase(office))[1]["erased"] == 0
        await office.run("pay", "flush")

    lines = await asyncio.to_thread(office.export)
    assert not any(word.decode() in json.dumps(lines) for word in PRIVATE)
    last = next(it for it in lines if it.get("erased"))["history"][-1]
    assert (last["what"], last["who"], last["detail"]) == ("erased", "ana", {"grounds": "T-7"})
    assert office.verify(office.outbox, lines) == []
    for id in ids:
        shown = await asyncio.to_thread(office.command, "show", id)
        assert (shown.exit_code, "erased" in shown.stdout.lower()) == (0, True), shown.output


async def test_an_erased_action_still_deduplicates_and_takes_no_new_content(office):
    async with office.open():
        record = await office.run("post", "priv-a", "failed", customer="dora", fate="declined")
        await erase(office)
        belief = {"actionbelief": "priv-belief"}
        again = await office.admit("post", "priv-a", belief, customer="dora", fate="declined")
        assert again.answer == "duplicate"
        with pytest.raises(Conflict):
            await office.admit("post", "priv-a", customer="dora")
        late = Callback(external_key(record.id, "post"), "applied", result=b'"priv-slip"')
        after = await office.sidecar.node.operations.report(late, "post")
        assert after.alarms == ("contradiction",)
        await assert_nothing_private(office, [record.id])
    assert sum(bank.sends.values()) == 1
    assert office.verify(office.outbox, await asyncio.to_thread(office.export)) == []


async def test_content_that_leaves_no_entry_is_dropped_too(office):
    """As a late callback's result does, once the history has no room for repeats."""

    def bring_content(change):
        change.put(replace(change.record.steps[0], result=b'"priv-slip"'))

    async with office.open():
        record = await office.run("post", "priv-a", "failed", customer="dora", fate="declined")
        await erase(office)
        _, after = await office.sidecar.engine.submit(record.id, bring_content)
        assert after.steps[0].result == b"null"
        assert (await office.sidecar.engine.record(record.id)).steps == after.steps


async def test_erasing_waits_for_an_open_effect_even_when_it_cancels(office):
    async with office.open():
        unknown = await office.run("post", "priv-a", "unknown", customer="dora", fate="reply_lost")
        idle = await office.run(
            "gated", "priv-b", "awaiting_approval", customer="dora", fate="large"
        )
        status, told = await erase(office, "--wait", "0")
        assert (status, told["erased"], len(told["waiting"])) == (3, 0, 2)

        status, told = await erase(office, "--wait", "0", "--cancel")
        assert (status, told["waiting"]) == (3, {unknown.id: "its effect 'post' is open"})
        assert (await office.reach(idle.id, "canceled")).erased
        assert b"priv-a" in (await office.sidecar.engine.record(unknown.id)).open_step.request

        erasing = asyncio.create_task(erase(office))
        operations = office.sidecar.node.operations
        await operations.resolve(unknown.id, Decision("ana", "saw priv-a"), "applied", result={})
        assert (await erasing)[0] == 0
        await assert_nothing_private(office, [unknown.id, idle.id])
    assert {it["data"]["action"]["key"] for it in office.events("receipt")} == {"priv-a", "priv-b"}


def test_erasing_asks_first(archive):
    done = archive.command("erase", "--scope", "007", "--why", "T-7")
    assert (done.exit_code, "pass --yes" in done.stderr) == (2, True)


def test_every_field_of_a_record_was_considered_for_erasure():
    """A new field must be blanked in `erasure.blank`, or be free of customers' content."""
    blanked = """key scope lane reason field_marks traceparent correlation steps result stop
        approvals last_release belief history"""
    dropped_at_the_ending = "payload remembered quarantine release"
    kept = """id stamp kind type state created_ms since_ms due_ms version fingerprint proposer
        high_consequence ordered conceal not_before_ms expires_ms target links attempts failures
        diverged brake braked releases verifications alarms signatures tombstone erased entries"""
    considered = f"{blanked} {dropped_at_the_ending} {kept}".split()
    assert sorted(Record.__struct_fields__) == sorted(considered)
