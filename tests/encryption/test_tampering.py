"""What is changed behind a sidecar's back, in a store that the test made, is refused."""

import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from onceward.core.record import Stamp
from onceward.errors import SetupError, StoreLost, Unavailable
from onceward.store.journal.frames import Frame, encode, record_entry
from onceward.store.journal.protocols import Part
from onceward.store.protocol import Stored
from onceward.store.records import Unreadable, pack, pack_tombstone
from onceward.store.sealed.vault import Forged, Vault, read_keys
from onceward.transport.kafka.journal import KafkaLog
from tests.encryption.conftest import MARK, NEW, OLD, admit, done
from tests.frozen.stored import _retire_now
from tests.store.helpers import eventually


def sql(site, statement, *values):
    with closing(sqlite3.connect(site.data / "store.sqlite", isolation_level=None)) as db:
        return db.execute(statement, values).fetchall()


def alarmed(site, text):
    return any(code == "tampered" and text in detail for code, detail in site.alarms.seen)


async def test_a_changed_record_is_neither_believed_nor_taken_for_absent(make_site):
    site = make_site("embedded")
    async with site.running() as sidecar:
        other, retired = await done(sidecar, "other"), await done(sidecar, "retired")
        await sidecar.engine.submit(retired.id, _retire_now)
        record = await done(sidecar, "paid")
    # A worker that still holds the action would write its own true copy over the changed one.
    async with site.running(roles=("consumer",)) as sidecar:
        bodies = dict(sql(site, "SELECT id, body FROM actions"))
        own = bodies[record.id]
        for body, tombstone in [
            (own[:-1] + bytes([own[-1] ^ 1]), 0),
            (own[:20], 0),
            (own[:1] + b"1234" + own[5:], 0),
            (b"", 0),
            (bodies[other.id], 0),
            (pack(record)[0], 0),
            (pack_tombstone(record), 1),
            (bodies[retired.id], 1),
            (own, 1),
        ]:
            change = "UPDATE actions SET body = ?, tombstone = ? WHERE id = ?"
            sql(site, change, body, tombstone, record.id)
            site.alarms.seen.clear()
            with pytest.raises(Unreadable):
                await admit(sidecar, "paid")
            assert alarmed(site, record.id)
    assert len(site.ledger) == 3


async def test_parts_facts_events_and_lanes_are_bound_to_their_place(make_site):
    site = make_site("embedded")
    async with site.running(roles=("worker",)) as sidecar:
        store = sidecar.engine.store
        one, two = [
            await done(sidecar, f"ask{n}", "awaiting_approval", note_bytes=9000) for n in "12"
        ]
        moved = "UPDATE parts SET value = (SELECT value FROM parts WHERE id = ?) WHERE id = ?"
        sql(site, moved, one.id, two.id)
        with pytest.raises(Unreadable):
            await sidecar.engine.record(two.id)
        assert alarmed(site, two.id)

        await store.set_fact("note", 0, b"first")
        name = sidecar.backend.vault.names.of_fact("note")
        sql(site, "UPDATE facts SET version = 2 WHERE name = ?", name)
        with pytest.raises(Unavailable, match="forged"):
            await store.facts(0, ["note"])

        ((events,),) = sql(site, "SELECT events FROM outbox ORDER BY seq LIMIT 1")
        events = events.replace(one.id.encode(), two.id.encode())
        sql(site, "UPDATE outbox SET events = ? WHERE seq = (SELECT min(seq) FROM outbox)", events)
        assert [it.action_id for it in (await store.read_outbox(0, 1)).events] == [two.id]
        assert alarmed(site, "in the outbox")

        sidecar.node.stop_claiming()
        due = (await admit(sidecar, "due")).record
        lane = sidecar.backend.vault.names.hide("pay/elsewhere")
        sql(site, "UPDATE actions SET lane = ?, line = '' WHERE id = ?", lane, due.id)

    async def is_refused():
        return alarmed(site, due.id)

    async with site.running(lanes=("elsewhere",)):
        await eventually(is_refused)
    assert site.ledger == []


@pytest.mark.servers
async def test_a_forged_approval_in_the_journal_is_left_out(make_site):
    site = make_site("journal")
    async with site.running() as sidecar:
        asking = await done(sidecar, "ask", "awaiting_approval")
        await done(sidecar, "paid")
    granted = tuple(replace(it, by="nobody") for it in asking.approvals)
    body, _ = pack(replace(asking, state=type(asking.state).PENDING, approvals=granted, due_ms=1))
    entry = record_entry(Stored(asking.id, Stamp(1, 99), body), asking.created_ms)
    frame = encode(Frame(1, [entry]))
    elsewhere = Vault(site.key_file, "another").seal_frame(frame)
    log = KafkaLog(site.plain)
    await log.append(Part.FRAMES, [frame, elsewhere])
    await log.close()
    site.redis.call("FLUSHALL")
    async with site.running() as sidecar:
        assert (await sidecar.engine.record(asking.id)).approvals == asking.approvals
        assert (await admit(sidecar, "paid")).answer == "duplicate"
    assert [code for code, it in site.alarms.seen if "of the journal" in it] == ["tampered"] * 2
    assert site.ledger == [f"paid-{MARK}"]


@pytest.mark.servers
async def test_a_redis_that_is_stripped_of_its_encryption_is_not_encrypted_anew(make_site):
    site = make_site("fsync")
    async with site.running() as sidecar:
        await done(sidecar, "paid")
    site.redis.call("HDEL", f"ow:{site.plain.namespace}:{{u0}}:facts", "encryption")
    with pytest.raises(StoreLost, match="without the encryption"):
        async with site.running():
            pass


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_may_be_saved_in_any_usual_way(tmp_path, encoding):
    path = tmp_path / "data.key"
    path.write_text(f"# ours\r\n {NEW.upper()} \r\n\r\n{OLD}  # until May", encoding, newline="")
    assert [it.hex() for it in read_keys(path).values()] == [NEW, OLD]


@pytest.mark.parametrize("text", ["", OLD[:-1], OLD + "0", f"{NEW}\nzz{OLD[2:]}", OLD * 2000])
def test_a_bad_key_file_is_refused_and_not_quoted(tmp_path, text):
    (path := tmp_path / "data.key").write_text(text)
    with pytest.raises(SetupError, match="64 hex digits") as raised:
        read_keys(path)
    assert "abab" not in str(raised.value)


def test_each_use_has_its_own_keys_and_none_seals_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr("onceward.store.sealed.vault._SEALS_PER_SALT", 2)
    (path := tmp_path / "data.key").write_text(OLD)
    vault = Vault(path, "ns")
    sealed = [vault.records.seal(b"value", "place") for _ in range(6)]
    assert (len(set(sealed)), len({it[:12] for it in sealed})) == (6, 3)
    assert {Vault(path, "ns").records.open(it, "place") for it in sealed} == {b"value"}
    with pytest.raises(Forged):
        vault.events.open(sealed[0], "place")
