import asyncio
import io
import json

import pytest
from msgspec.structs import replace

from onceward import handler
from onceward.core import indexes
from onceward.core.history import WITHHELD, history_of
from onceward.core.identity import external_key
from onceward.core.narration import narrate
from onceward.core.record import Record
from onceward.core.rules.operator import Decision
from onceward.core.rules.sends import Callback
from onceward.runtime.admit import Conflict
from onceward.runtime.keyrules import ActionType
from onceward.transport.files import read_events
from onceward.transport.message import DeadLetter, Mark
from tests.audit import bank

PRIVATE = (b"dora", b"priv-")


async def erase(office, *more):
    arguments = "--scope", "dora", "--why", "T-7", "--by", "ana", "--yes", "--json", *more
    done = await asyncio.to_thread(office.command, "erase", "--receipt-key", office.key, *arguments)
    return done.exit_code, json.loads(done.stdout)


def files_with(office, *words):
    return [it.name for it in office.data.iterdir() if any(map(it.read_bytes().count, words))]


async def published_receipts(office):
    async with asyncio.timeout(60):
        while (await office.sidecar.engine.store.depth([])).outbox:
            await asyncio.sleep(0.01)
    return office.events("receipt")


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

        receipts = await published_receipts(office)
        status, told = await erase(office)
        assert (status, told["erased"], told["waiting"], len(told["repairs"])) == (0, 5, {}, 1)
        assert files_with(office, *PRIVATE) == []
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
    assert office.verify(office.outbox, lines) == office.verify(receipts, lines) == []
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


async def test_the_timeline_of_an_erased_action_shows_no_digest(office):
    async with office.open():
        record = await office.run("post", "priv-a", "failed", customer="dora", fate="declined")
        await erase(office)
        history = history_of(await office.sidecar.engine.record(record.id))
    digests = [it.detail[WITHHELD] for it in history if WITHHELD in it.detail]
    timeline = " ".join(map(narrate, history))
    assert digests
    assert [it for it in digests if it in timeline] == []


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

        assert {it["subject"] for it in office.events()} == {unknown.id}

        erasing = asyncio.create_task(erase(office))
        operations = office.sidecar.node.operations
        await operations.resolve(unknown.id, Decision("ana", "saw priv-a"), "applied", result={})
        assert (await erasing)[0] == 0
        await assert_nothing_private(office, [unknown.id, idle.id])
    assert files_with(office, *PRIVATE) == []


async def test_with_no_sidecar_running_an_unpublished_receipt_is_cleared_too(office):
    async with office.open():
        await office.run("gated", "priv-a", "awaiting_approval", customer="dora", fate="large")
        await office.run("pay", "kept")
    kept = [it for it in office.events() if it["data"]["action"]["scope"] == "carol"]
    assert (await erase(office, "--cancel"))[0] == 0
    assert files_with(office, *PRIVATE) == []
    async with office.open():
        new = await office.run("pay", "new")
    assert [it for it in office.events() if it["subject"] != new.id] == kept
    assert len(office.events("receipt")) == 2
    assert office.outbox.stat().st_mode & 0o777 == 0o600


async def test_an_export_leaves_out_the_receipt_of_an_erased_tombstone(office):
    async with office.open():
        gone, kept = await office.run("pay", "a", customer="dora"), await office.run("pay", "b")
        await published_receipts(office)
    copy = office.outbox.read_bytes()
    await erase(office)
    async with office.open(retention=1), asyncio.timeout(60):
        while not all(
            it.tombstone for it in await office.sidecar.engine.records([gone.id, kept.id])
        ):
            await asyncio.sleep(0.05)
    office.outbox.write_bytes(copy)  # As on Kafka, where an erasure does not reach.
    lines = await asyncio.to_thread(office.export)
    assert [it["subject"] for it in lines if "specversion" in it] == [kept.id]


async def test_receipts_are_cleared_that_conceal_their_scope_or_outlived_their_action(office):
    async with office.open(retention=1):
        old = await office.run("pay", "priv-old", customer="dora")
        async with asyncio.timeout(60):
            while not (await office.sidecar.engine.record(old.id)).tombstone:
                await asyncio.sleep(0.05)
    async with office.open():
        hidden = await office.run("secret", "priv-hidden", "awaiting_approval", customer="dora")
        other = await office.run("secret", "other", "awaiting_approval")
    assert {it["subject"] for it in office.events()} == {old.id, hidden.id, other.id}
    await erase(office, "--cancel")
    assert {it["subject"] for it in office.events()} == {other.id}


@pytest.mark.parametrize(
    ("scope", "theirs", "others"),
    [
        (
            "d\xf6ra",
            [
                '{"type": "bank.pay", "data": {"customer": "d\xf6ra"}}',
                '{"type": "bank.typo", "data": {"client": "d\\u00f6ra"}}',
                '{"type": "onceward.cancel", "data": {"scope": "d\xf6ra"}}',
                '{"type": "bank.pay", "data": {"customer": "d\xf6ra", ',
            ],
            [
                '{"type": "bank.pay", "data": {"customer": "carol", "note": "d\xf6ra"}}',
                '{"type": "bank.typo", "data": {"customer": "isad\xf6ra"}}',
            ],
        ),
        (
            "7",
            ['{"type": "bank.typo", "data": {"customer": 7}}', '{"actionscope": "7", oops}'],
            ['{"type": "bank.typo", "data": {"customer": 77, "cents": 7, "ref": "7"}}'],
        ),
    ],
)
async def test_only_the_scopes_own_dead_letters_are_removed(office, scope, theirs, others):
    async with office.open():
        dead = office.sidecar.backend.dead
        entries = read_events(io.BytesIO("\n".join(theirs + others).encode()))
        messages = [getattr(it, "message", it) for it in entries]
        await dead.put([DeadLetter(it, "refused", "", 1) for it in messages])
        await dead.mark(
            [(await dead.page(limit=1))[0].id], Mark("dismissed", "ana", "priv-reason", 2)
        )
        arguments = "erase", "--scope", scope, "--why", "T-7"
        assert "pass --yes" in (await asyncio.to_thread(office.command, *arguments)).stderr
        done = await asyncio.to_thread(office.command, *arguments, "--yes")
        assert f"dead.jsonl: {len(theirs)}." in done.stdout
        left = await dead.page(limit=9, marked=True)
    assert [it.message.value for it in left] == [it.value for it in messages[len(theirs) :]]
    assert files_with(office, b"priv-reason") == []


@pytest.mark.parametrize(
    ("scope", "was", "today", "field"),
    [
        ((), {"scope": []}, "customer", "customer"),
        ("account", {"scope": "account"}, "customer", "customer"),
        ("account", {"scope": "account"}, "customer", "account"),
        ("client", {"renamed": {"client": "customer"}}, "customer", "client"),
        ("customer", {"scope": "customer"}, (), "customer"),
    ],
)
async def test_dead_letters_are_removed_under_every_rule_of_a_renamed_type(
    office, scope, was, today, field
):
    async def run(ctx, payload: dict): ...

    async with office.open():
        key_rules, dead = office.sidecar.engine.key_rules, office.sidecar.backend.dead
        await key_rules.pin(ActionType(handler("old", key="ref", scope=scope)(run)._rule))
        new = handler("new", key="ref", scope=today, formerly={"type": "old"} | was)(run)
        await key_rules.pin(ActionType(new._rule))
        others = {"account": 9, "customer": 9} if scope == "account" else {}
        lines = [
            json.dumps({"type": type, "data": others | {field: it, "cents": 7}})
            for it in (7, 8)
            for type in ("old", "new")
        ]
        messages = [*read_events(io.BytesIO("\n".join(lines).encode()))]
        await dead.put([DeadLetter(it, "refused", "", 1) for it in messages])
        await asyncio.to_thread(office.command, "erase", "--scope", "7", "--why", "T-7", "--yes")
        left = await dead.page(limit=9, marked=True)
    assert [it.message.value for it in left] == [it.value for it in messages[2:]]


def test_erasing_asks_first(archive):
    done = archive.command("erase", "--scope", "007", "--why", "T-7")
    assert (done.exit_code, "pass --yes" in done.stderr) == (2, True)


def test_every_field_of_a_record_was_considered_for_erasure():
    """A new field must be blanked in `erasure.blank`, or be free of customers' content."""
    blanked = """key scope lane reason field_marks traceparent correlation steps result stop
        approvals last_release belief history"""
    dropped_at_the_ending = "payload remembered quarantine release wait"
    kept = """id stamp kind type state created_ms since_ms due_ms version fingerprint proposer
        high_consequence ordered conceal not_before_ms expires_ms target links attempts failures
        diverged brake braked releases verifications alarms signatures tombstone erased entries
        imported told
        dated_ms had_effects parts origin alias_of crashes unfinished_reads"""
    in_no_action = "balance"  # `rules.budgets.erase` blanks it.
    considered = f"{blanked} {dropped_at_the_ending} {kept} {in_no_action}".split()
    assert sorted(Record.__struct_fields__) == sorted(considered)
