"""A store is encrypted, recovered and given a new key, and each effect happens once."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest

from onceward import action
from onceward.app.backend import connect
from onceward.app.check import Checker
from onceward.audit.erasing import erase_scope
from onceward.cli.commands.reopen import _reopen, _reopen_folder
from onceward.core import indexes
from onceward.core.control import IncidentData
from onceward.core.rules import approvals
from onceward.core.rules.operator import Answer, Decision
from onceward.embedded import Embedded
from onceward.errors import SetupError, Unavailable
from onceward.runtime.admit import Conflict
from onceward.runtime.telemetry import Observer
from onceward.store.journal import fold
from onceward.store.journal.protocols import Part
from onceward.store.protocol import Fact, shard_of
from onceward.store.sealed import rewriting
from onceward.store.sealed.store import SealedStore
from onceward.transport.kafka import ensure_topics
from tests.encryption.conftest import (
    CUSTOMER,
    MARK,
    NEW,
    OLD,
    REGION,
    admit,
    done,
    reaches,
    result_of,
)
from tests.frozen.stored import _retire_now
from tests.store.helpers import eventually
from tests.support.sidecars import ROOT, environment

DECISION = Decision("operator", f"because of {MARK}")
INCIDENT = IncidentData(dependency=f"crm-{MARK}", incident=MARK, status="open", reason=MARK)
shipped = []


@action("ship", key="order", timeout=5, settle=0)
def ship(order: str) -> str:
    shipped.append(order)
    return "shipped"


async def fill(site, settings):
    """Something of every kind, and events that are not published."""
    async with site.running(settings, roles=("worker",)) as sidecar:
        await sidecar.node.operations.report_incident(INCIDENT, "monitor")
        await done(sidecar, "paid")
        await sidecar.engine.submit((await done(sidecar, "retired")).id, _retire_now)
        await done(sidecar, "ask", "awaiting_approval", type="turn", note_bytes=9000)
        await admit(sidecar, "behind", "turn")
        sidecar.node.stop_claiming()
        await admit(sidecar, "due")


async def finish(site, sidecar):
    store, operations = sidecar.engine.store, sidecar.node.operations
    asking = await done(sidecar, "ask", "awaiting_approval", type="turn", note_bytes=9000)
    assert f"behind-{MARK}" not in site.ledger
    await operations.decide(asking.id, DECISION, Answer(True, approvals.awaited(asking).digest))
    await done(sidecar, "behind", type="turn")
    await done(sidecar, "due")
    paid = await done(sidecar, "paid")
    assert result_of(paid) == {"paid": f"paid-{MARK}"}
    samples = await store.scan(indexes.samples_of(paid, paid.steps[0]), limit=100)
    assert paid.id in [it.id for it in samples]
    (budget,) = await sidecar.engine.budgets.usage()
    assert (budget.name, int(budget.spent) + int(budget.reserved)) == (
        f"cap:{CUSTOMER}",
        len(site.ledger),
    )
    assert (await admit(sidecar, "retired")).answer == "duplicate"
    with pytest.raises(Conflict):
        await admit(sidecar, "retired", note_bytes=99)
    names = ("ask", "behind", "due", "paid", "retired")
    assert sorted(it for it in site.ledger if it[0] != "n") == [f"{it}-{MARK}" for it in names]
    assert await store.count([indexes.by_scope(CUSTOMER)]) == [len(site.ledger) - 1]
    assert list(await store.list_facts("dependency/")) == [f"dependency/crm-{MARK}"]

    async def is_published():
        return not (await store.depth([])).outbox

    await eventually(is_published)
    assert site.alarms.seen == []


async def assert_hidden(site):
    at_rest = await site.at_rest()
    assert MARK.encode() not in at_rest
    assert indexes.by_scope(CUSTOMER).partition(":")[2].encode() not in at_rest


async def refusal(site, settings=None):
    with pytest.raises(SetupError) as raised:
        async with site.running(settings):
            pass
    return str(raised.value)


async def test_nothing_rests_in_the_clear(site):
    await fill(site, site.settings)
    async with site.running() as sidecar:
        await finish(site, sidecar)
        await assert_hidden(site)
        secret = sidecar.backend.notary.secret
        erased = await erase_scope(sidecar.engine, secret, CUSTOMER, DECISION)
        assert erased.erased == 4


async def test_a_store_that_holds_plaintext_is_encrypted_by_the_first_sidecar_with_a_key(site):
    await fill(site, site.plain)
    assert MARK.encode() in await site.at_rest()
    with pytest.raises((SetupError, Unavailable), match="not encrypted"):
        async with connect(site.settings):
            pass
    shut_out = site.running(site.plain, Observer(), roles=())  # It rightly raises alarms.
    async with shut_out as keyless, site.running() as sidecar:
        await assert_hidden(site)
        with pytest.raises(Unavailable):
            await admit(keyless, "new")
        await finish(site, sidecar)
    assert "--data-key-file" in await refusal(site, site.plain)


@pytest.mark.servers
async def test_two_sidecars_encrypt_a_cluster_together(make_site):
    site = make_site("fsync", cluster=True)
    await fill(site, site.plain)

    async def start():
        async with site.running(roles=()):
            pass

    await asyncio.gather(start(), start())
    await assert_hidden(site)
    async with site.running() as sidecar:
        await finish(site, sidecar)


REDIS = "onceward.store.redis.restorable.RestorableRedis"


@pytest.mark.parametrize(
    ("kind", "step"),
    [
        ("embedded", "onceward.store.sqlite.SqliteStore.rewrite_facts"),
        ("embedded", "onceward.store.sqlite.SqliteStore.compact"),
        *[
            pytest.param(kind, step, marks=pytest.mark.servers)
            for kind, step in [
                ("fsync", f"{REDIS}.rewrite_facts"),
                ("fsync", f"{REDIS}.compact"),
                ("journal", f"{REDIS}.restore"),
                ("journal", "onceward.transport.kafka.journal.KafkaLog.drop_frames_before"),
            ]
        ],
    ],
)
async def test_the_next_sidecar_goes_on_after_one_died_while_encrypting(
    make_site, kind, step, monkeypatch
):
    monkeypatch.setattr("onceward.store.journal.keeper._LEASE_MS", 1000)
    monkeypatch.setattr("onceward.store.journal.keeper._CHECKPOINT_LEASE_MS", 1000)
    site = make_site(kind)
    await fill(site, site.plain)
    with monkeypatch.context() as patch:
        patch.setattr(step, lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            async with site.running():
                pass
    assert "--data-key-file" in await refusal(site, site.plain)
    async with site.running() as sidecar:
        await assert_hidden(site)
        await finish(site, sidecar)


async def test_the_key_changes_under_a_running_sidecar(site, monkeypatch):
    await fill(site, site.settings)
    async with site.running() as sidecar:
        site.keys(NEW, OLD)
        with monkeypatch.context() as patch:
            patch.setattr(SealedStore, "seal_record", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                await site.rekey()
        await done(sidecar, "new-0")
        site.keys(NEW)
        assert "until `onceward rekey` has finished" in await refusal(site)

        site.keys(NEW, OLD)
        rekey = asyncio.create_task(site.rekey())
        for n in range(1, 50):
            await done(sidecar, f"new-{n}")
            if (await asyncio.wait([rekey], timeout=0.2))[0]:
                break
        await rekey
    site.keys(NEW)
    told = [it.detail for it in await Checker(site.settings).run() if it.what == "encryption"]
    assert "needs no other" in told[0]
    if site.kind == "journal":
        site.redis.call("FLUSHALL")
    async with site.running() as sidecar:
        await finish(site, sidecar)
    assert len(site.ledger) == len(set(site.ledger))


async def test_a_wrong_or_missing_key_changes_nothing(site):
    await fill(site, site.settings)
    if site.kind == "journal":  # Its files are compared, and Redis writes each expiry to them.
        with site.redis.client() as client:
            for key in client.scan_iter():
                client.persist(key)
    for _ in range(2 if site.kind == "journal" else 1):
        before = await content(site)
        site.keys(NEW)
        assert "Give it the right key" in await refusal(site)
        assert "--data-key-file" in await refusal(site, site.plain)
        for settings in (site.settings, site.plain):
            with pytest.raises((SetupError, Unavailable)):
                async with connect(settings):
                    pass
            found = await Checker(settings.model_copy(update={"roles": ()})).run()
            assert any("key" in it.detail for it in found if not it.ok)
        assert await content(site) == before
        if site.kind == "journal":
            site.redis.call("FLUSHALL")


async def content(site):
    if site.kind != "fsync":
        return await site.at_rest()
    with site.redis.client() as client:
        keys = [it for it in client.scan_iter() if client.ttl(it) < 0 and b":meta" not in it]
        return {key: client.dump(key) for key in keys}


@pytest.mark.servers
@pytest.mark.parametrize("loss", ["emptied", "restarted"])
async def test_a_recovery_keeps_its_temporary_file_encrypted(make_site, loss, monkeypatch):
    site, files = make_site("journal"), []
    size = fold.Fold.size
    monkeypatch.setattr(fold.Fold, "size", lambda it: files.append(it._db.serialize()) or size(it))
    async with site.running(roles=()):
        go_back = site.redis.copy()
    await fill(site, site.settings)
    async with site.running(roles=()) as sidecar:
        site.redis.call("FLUSHALL") if loss == "emptied" else go_back()

        async def is_recovered():
            with suppress(Unavailable):
                return await sidecar.engine.store.ping() is None

        await eventually(is_recovered)
    site.alarms.seen = [it for it in site.alarms.seen if it[0] != "store_lost"]
    async with site.running() as sidecar:
        await finish(site, sidecar)
        await reaches(sidecar, (await admit(sidecar, "new")).record.id, "succeeded")
    assert len(files[-1]) > len(files[0])
    assert MARK.encode() not in files[-1]


@pytest.mark.servers
async def test_a_lost_journal_is_refilled_encrypted(make_site):
    site = make_site("journal")
    await fill(site, site.settings)
    for name in ("plain", "settings"):
        new = {"topic_journal": f"{site.settings.topic_journal}.new"}
        setattr(site, name, getattr(site, name).model_copy(update=new))
    await ensure_topics(site.settings, [site.settings.topics.journal])
    with pytest.raises(SetupError, match="--data-key-file"):
        await _reopen(site.plain, "test")
    assert "journal" in await _reopen(site.settings, "test")
    async with site.running() as sidecar:
        await assert_hidden(site)
        await finish(site, sidecar)


@pytest.mark.servers
async def test_a_loss_of_both_redis_and_the_journal_can_be_accepted_with_the_key(make_site):
    site = make_site("journal")
    async with site.running() as sidecar:
        await done(sidecar, "paid")
        log = sidecar.engine.store.inner.log
        await log.drop_frames_before(await log.end(Part.FRAMES) - 1)
    site.redis.call("FLUSHALL")
    site.keys(NEW)
    with pytest.raises(SetupError, match="the right key"):
        await _reopen(site.settings, "test")
    site.keys(OLD)
    assert "discarded" in await _reopen(site.settings, "test")
    async with site.running() as sidecar:
        await done(sidecar, "new")


async def test_a_folders_loss_is_accepted_only_with_the_right_key(make_site):
    site = make_site("embedded")
    await fill(site, site.settings)
    (named := site.data / "store.id").write_text(
        lost := '{"identity": "another", "at_ms": 1, "by": "", "why": ""}\n'
    )
    site.keys(NEW)
    for settings in (site.settings, site.plain):
        with pytest.raises(SetupError, match="key"):
            await _reopen_folder(settings, "test")
    assert named.read_text() == lost
    site.keys(OLD)
    assert "another store" in await _reopen_folder(site.settings, "test")


@asynccontextmanager
async def one_lacks_the_new_key(site, monkeypatch):
    """Yields one that has just looked for a rotation, and one that works under the new key."""
    (own := site.key_file.with_name("behind.key")).write_text(OLD)
    site.keys(NEW, OLD)
    async with (
        site.running(roles=(), data_key_file=own) as behind,
        site.running(roles=("worker",)) as ahead,
    ):
        store = behind.engine.store
        (store.inner if site.kind == "journal" else store)._followed_at = float("inf")
        with monkeypatch.context() as patch:
            patch.setattr(rewriting, "_reseal", lambda *_, **__: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                await site.rekey()
        yield behind, ahead


async def test_a_sidecar_without_the_new_key_takes_nothing_for_forged(make_site, monkeypatch):
    site = make_site("embedded")
    async with one_lacks_the_new_key(site, monkeypatch) as (behind, ahead):
        paid, store = await done(ahead, "paid"), behind.engine.store
        await ahead.engine.store.set_fact("note", 0, b"")
        for read in (store.read_outbox(0, 9), store.load([paid.id]), store.facts(0, ["note"])):
            with pytest.raises(Unavailable, match="the right key"):
                await read
        assert (await store.depth([])).outbox
    assert site.alarms.seen == []


@pytest.mark.servers
async def test_a_sidecar_without_the_new_key_leaves_nothing_out_of_the_journal(
    make_site, monkeypatch
):
    site = make_site("journal")
    async with one_lacks_the_new_key(site, monkeypatch) as (behind, ahead):
        await done(ahead, "paid")
        with pytest.raises(SetupError, match="the right key"):
            await behind.engine.store.checkpoint()
    site.redis.call("FLUSHALL")
    async with site.running() as sidecar:
        assert (await admit(sidecar, "paid")).answer == "duplicate"


@pytest.mark.parametrize("kind", ["embedded", pytest.param("fsync", marks=pytest.mark.servers)])
async def test_a_fact_that_is_set_late_in_plaintext_does_not_replace_the_encrypted_one(
    make_site, kind
):
    site = make_site(kind)
    async with site.running(roles=()) as sidecar:
        store = sidecar.engine.store
        await store.set_fact("note", 0, b"paused")
        await store.inner.set_fact("note", 0, b"late")
        await store.inner.rewrite_facts(partial(rewriting._resealed_fact, store, True))
        assert await store.facts(0, ["note"]) == [Fact(1, b"paused")]
        assert await store.inner.facts(0, ["note"]) == [Fact()]


@pytest.mark.parametrize("leased", [False, True])
@pytest.mark.parametrize("kind", ["embedded", pytest.param("fsync", marks=pytest.mark.servers)])
async def test_an_erased_action_leaves_the_lane_in_which_a_lookup_was_due(make_site, kind, leased):
    site, lane = make_site(kind), f"pay/{REGION}"

    def await_lookup(change):
        change.record.due_ms = change.now_ms + 60_000
        change.lease = "take" if leased else "drop"
        change.note("belief")

    async with site.running(site.plain) as sidecar:
        paid = await done(sidecar, "paid")
    async with site.running(site.plain, roles=()) as sidecar:
        engine = sidecar.engine
        shard = shard_of(paid.id, engine.store.shards)
        await engine.submit(paid.id, await_lookup)
        assert (await engine.store.claim(shard, {lane: 0}, 1)).due_ms
        await erase_scope(engine, sidecar.backend.notary.secret, CUSTOMER, DECISION)
        assert (await engine.store.claim(shard, {lane: 0, "pay": 0}, 1)).due_ms == {}
        if kind == "embedded":
            query = "SELECT lane FROM actions WHERE id = ?"
            assert REGION not in engine.store._db.execute(query, [paid.id]).fetchone()[0]


def test_embedded_and_import_work_with_a_key(make_site, tmp_path):
    site = make_site("embedded")
    (keys := tmp_path / "keys.txt").write_text(f"order,result\nold-{MARK},{MARK}\n")
    command = [sys.executable, "-m", "onceward", "import", keys, "--type", "ship", "--why", MARK]
    env = environment({"embedded": True, "data_dir": site.data, "data_key_file": site.key_file})
    subprocess.run([*command, "--handlers", __name__], env=env, cwd=ROOT, check=True, timeout=90)
    for _ in range(2):
        with Embedded(ship, data_dir=site.data, data_key_file=site.key_file):
            assert [ship(order=f"{it}-{MARK}") for it in ("old", "new")] == [MARK, "shipped"]
    assert shipped == [f"new-{MARK}"]
    assert MARK.encode() not in asyncio.run(site.at_rest())
