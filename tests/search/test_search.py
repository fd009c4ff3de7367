"""Search over both stores, checked against a plain filter of the records that were written."""

import asyncio
import json
import subprocess
import sys
from itertools import product

import httpx2
import pytest
from msgspec.structs import replace

from onceward.app.backend import Backend
from onceward.console.app import build_console
from onceward.core.identity import KeyRule, action_id, external_key
from onceward.core.reach import Reach
from onceward.core.record import Hold, Quarantine, Record, Send, Standing, Step, Terms
from onceward.core.rules import endings
from onceward.core.states import State
from onceward.errors import BadInput
from onceward.runtime import paging, tenantsearch
from onceward.runtime import search as searching
from onceward.runtime.counts import endings as ended
from onceward.runtime.keyrules import ActionType
from onceward.runtime.search import Query, Search
from onceward.settings.model import Settings
from onceward.store.protocol import Write, shard_of
from tests.support.sidecars import environment

TOKEN = "t" * 16
STEP = Step("charge", "charge", "bank", Terms(1, 1), b"{}", (Send(1, (0, 1), 1, 2),))


class Shelf:
    """Writes records as they are given, through the commit path that keeps the indexes."""

    def __init__(self, backend, settings):
        self.backend, self.engine, self.settings = backend, backend.engine, settings
        self.search = Search(self.engine)

    async def put(self, key, state=State.PENDING, *, type="pay", scope="", at=1000, **fields):
        id = action_id(self.engine.policy.namespace, type, scope, key)
        times = {"created_ms": at, "since_ms": fields.pop("since_ms", at)}
        record = Record(id=id, type=type, key=key, scope=scope, lane=type, state=state, **times)

        def create(change):
            change.after = change.record = replace(record, **fields)

        return (await self.engine.submit(id, create))[1]

    async def keys(self, **terms):
        return [it.key for it in await walk(lambda **at: self.search.find(Query(**terms), **at))]

    def run(self, *arguments):
        command = [sys.executable, "-m", "onceward", "list", *arguments]
        env = environment(self.settings)
        return subprocess.run(command, env=env, capture_output=True, encoding="utf-8", timeout=90)


async def walk(page_of, limit=4):
    found, cursor = [], ""
    for _ in range(100):
        page = await page_of(cursor=cursor, limit=limit)
        assert len(page.records) <= limit
        found += page.records
        if not (cursor := page.cursor):
            return found
    pytest.fail("The pages never end")


def held(since_ms, owner):
    hold = Hold("crm", "gap", 1, "", since_ms, owner=owner)
    return Quarantine("s", "e", b"", Standing("", {}), (hold,), since_ms)


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=pytest.mark.servers)])
async def shelf(request, namespace, tmp_path):
    if request.param == "redis":
        settings = {"redis": request.getfixturevalue("redis_url"), "namespace": namespace}
    else:
        settings = {"embedded": True, "data_dir": tmp_path}
    credentials = {"on-call": {"role": "operator", "token": TOKEN}}
    backend = Backend(Settings(**settings, credentials=credentials))
    await backend.engine.store.open()
    for type in ("pay", "mail"):
        await backend.engine.key_rules.pin(ActionType(KeyRule(type=type)))
    yield Shelf(backend, settings)
    await backend.close()


async def test_every_mix_of_terms_finds_each_match_once_and_in_order(shelf):
    types, scopes, keys = ("pay", "mail"), ("", "ann", "bö"), [f"k{n}" for n in range(6)]
    states = (State.PENDING, State.UNKNOWN, State.SUCCEEDED, State.SUCCEEDED, State.FAILED)
    records = await asyncio.gather(
        *[
            shelf.put(key, states[n % 5], type=type, scope=scope, at=1000 + n % 7)
            for n, (type, scope, key) in enumerate(product(types, scopes, keys))
        ]
    )
    records.sort(key=lambda it: (it.created_ms, it.id))
    mixes = product(("", "pay"), ("", "bö"), ("", "k2"), (None, State.SUCCEEDED), (False, True))
    for type, scope, key, state, oldest_first in mixes:
        terms = {"type": type, "scope": scope, "key": key, "state": state}
        query = Query(**terms, oldest_first=oldest_first)
        expected = [
            it.id for it in records if all(not v or getattr(it, n) == v for n, v in terms.items())
        ]
        found = await walk(lambda query=query, **at: shelf.search.find(query, **at))
        assert [it.id for it in found] == expected[:: 1 if oldest_first else -1], query


async def test_free_text_is_an_id_an_external_key_a_key_a_scope_or_a_correlation(shelf):
    record = await shelf.put("k", State.UNKNOWN, scope="ann", correlation="cart", steps=(STEP,))
    await shelf.put("ann", at=2000)
    key = external_key(record.id, "charge")
    for text in (record.id, key, "k", "cart"):
        assert await shelf.keys(text=text) == ["k"]
    assert await shelf.keys(text="ann") == ["ann", "k"]
    assert await shelf.keys(external_key=key) == ["k"]
    assert await shelf.keys(external_key=external_key(record.id, "other")) == []
    assert await shelf.keys(text="an") == []


async def test_an_action_past_its_retention_is_found_by_what_names_it(shelf):
    record = await shelf.put("k", State.SUCCEEDED, scope="ann", fingerprint=b"f" * 16)
    await shelf.engine.submit(record.id, endings.retire)
    for terms in ({"key": "k", "scope": "ann", "type": "pay"}, {"text": "k", "scope": "ann"}):
        (found,) = (await shelf.search.find(Query(**terms))).records
        assert (found.id, found.tombstone, found.state) == (record.id, True, State.SUCCEEDED)
    assert len(await shelf.keys(external_key=external_key(record.id, "charge"))) == 1
    assert await shelf.keys(scope="ann") == []


async def test_a_page_reads_a_bounded_number_of_records_and_the_next_goes_on(shelf, monkeypatch):
    monkeypatch.setattr(paging, "MAX_EXAMINED", 5)
    for n in range(12):
        await shelf.put(f"a{n}", scope="ann", at=2000 + n)
        await shelf.put(f"b{n}", State.UNKNOWN, scope="bob", at=2000 + n)
    await shelf.put("wanted", State.UNKNOWN, scope="ann")
    first = await shelf.search.find(Query(scope="ann", state=State.UNKNOWN), limit=2)
    assert (first.records, bool(first.cursor)) == ([], True)
    assert await shelf.keys(scope="ann", state=State.UNKNOWN) == ["wanted"]
    # The smaller index is walked, so a rare match is on the first page.
    await shelf.put("rare", State.FAILED, scope="ann")
    page = await shelf.search.find(Query(scope="ann", state=State.FAILED))
    assert [it.key for it in page.records] == ["rare"]


async def test_what_needs_a_person_comes_oldest_first_and_once(shelf):
    await shelf.put("unknown", State.UNKNOWN, at=30)
    await shelf.put("approval", State.AWAITING_APPROVAL, type="mail", at=20)
    await shelf.put("duplicate", State.SUCCEEDED, at=40, alarms=("duplicate",))
    both = {"since_ms": 50, "quarantine": held(10, "team"), "alarms": ("contradiction",)}
    await shelf.put("owned", State.QUARANTINED, **both)
    await shelf.put("the gate's", State.QUARANTINED, quarantine=held(5, ""))
    await shelf.put("done", State.SUCCEEDED, at=1)

    found = await walk(shelf.search.needing_a_person, limit=1)
    assert [it.key for it in found] == ["owned", "approval", "unknown", "duplicate"]
    alarms = await shelf.search.needing_a_person("alarm")
    assert [it.key for it in alarms.records] == ["duplicate", "owned"]
    counts = await shelf.search.counts()
    assert counts.needs == {"unknown": 1, "stalled": 0, "approval": 1, "alarm": 2, "hold": 1}
    assert (await ended(shelf.engine.store, counts, [0, 40, 80]))[State.SUCCEEDED] == [1, 1]
    assert await shelf.keys(held_on="crm") == ["owned", "the gate's"]

    only_mail = Search(shelf.engine, Reach(types=("mail",)))
    assert [it.key for it in (await only_mail.needing_a_person()).records] == ["approval"]
    assert (await only_mail.counts()).needs == {
        "unknown": 0,
        "stalled": 0,
        "approval": 1,
        "alarm": 0,
        "hold": 0,
    }


async def test_related_actions_are_linked_either_way_or_share_a_correlation(shelf):
    old = await shelf.put("old")
    middle = await shelf.put("middle", links=(("supersedes", old.id),), correlation="cart")
    await shelf.put("new", links=(("supersedes", middle.id),), correlation="cart")
    await shelf.put("mail", type="mail", correlation="cart")
    await shelf.put("other", correlation="other cart")
    related = await shelf.search.related(middle)
    assert [(it.record.key, it.relation, it.inbound) for it in related] == [
        ("old", "supersedes", False),
        ("new", "supersedes", True),
        ("mail", "correlation", False),
    ]


@pytest.mark.slow
async def test_a_damaged_record_is_named_and_hides_no_other(shelf):
    await shelf.put("good")
    bad, store = await shelf.put("bad"), shelf.engine.store
    write = Write(id=bad.id, expect=bad.stamp, body=b"\xff", lane="pay", due_ms=None)
    await store.commit(shard_of(bad.id, store.shards), [write])
    page = await shelf.search.find(Query())
    assert ([it.key for it in page.records], page.unreadable) == (["good"], [bad.id])
    listed = shelf.run()
    assert (listed.returncode, "good" in listed.stdout, bad.id in listed.stderr) == (3, True, True)


async def test_a_search_that_cannot_be_meant_is_refused(shelf):
    for terms, options, words in [
        ({"type": "pya"}, {}, "known: mail, pay"),
        ({"external_key": "123"}, {}, "32 lower-case"),
        ({"key": "\udcff"}, {}, "Unicode"),
        ({}, {"limit": 0}, "from 1 to 500"),
        ({}, {"cursor": "scope-1-" + "0" * 24}, "not from this search"),
    ]:
        with pytest.raises(BadInput, match=words):
            await shelf.search.find(Query(**terms), **options)


@pytest.mark.parametrize("shelf", ["sqlite"], indirect=True)
async def test_the_console_has_a_page_for_whatever_a_search_finds(shelf):
    records = [await shelf.put(state.value, state, steps=(STEP,)) for state in State]
    deep = b"[" * 500 + b"1," * 50_000 + b"1" + b"]" * 500
    records.append(await shelf.put("deep", payload=deep))
    records.append(await shelf.put("undo", kind="compensation", target="charge"))
    buried = await shelf.put("old", State.FAILED, fingerprint=b"f" * 16)
    await shelf.engine.submit(buried.id, endings.retire)
    async with httpx2.AsyncClient(
        transport=httpx2.ASGITransport(build_console(shelf.backend)),
        base_url="http://localhost",
        headers={"authorization": f"Bearer {TOKEN}"},
    ) as http:
        for record in [*records, buried]:
            page = (await http.get(f"/actions?q={record.id}", follow_redirects=True)).text
            assert f"· {record.state.replace('_', ' ')} ·" in page
            assert len(page) < 200_000
        assert "retention has passed" in page
        assert "retention has passed" in (await http.get("/actions?key=old")).text


@pytest.mark.parametrize("shelf", ["sqlite"], indirect=True)
async def test_the_list_command_prints_tables_and_json_in_pages(shelf):
    await shelf.put("first\x1b[2J", State.UNKNOWN, at=1, steps=(STEP,))
    await shelf.put("second", at=2)
    await shelf.put("third", at=3)
    start = shelf.run("--json", "--limit", "2")
    assert [json.loads(it)["key"] for it in start.stdout.splitlines()] == ["third", "second"]
    rest = shelf.run("--cursor", start.stderr.split()[-1])
    assert (len(rest.stdout.splitlines()), rest.stderr) == (2, "")
    assert "first\\x1b[2J" in rest.stdout
    assert shelf.run("--needs-person").stdout == rest.stdout
    assert json.loads(shelf.run("--counts", "--json").stdout)["by_type"]["pay"]["pending"] == 2


@pytest.mark.parametrize("scopes", [("ann",), ("an*",)])
async def test_a_tenant_pages_through_a_large_store_at_a_bounded_cost(shelf, monkeypatch, scopes):
    for module in (paging, searching, tenantsearch):
        monkeypatch.setattr(module, "MAX_EXAMINED", 20)
    monkeypatch.setattr(searching, "MAX_PAGE", 10)
    theirs = [shelf.put(f"k{n}", State.UNKNOWN, scope="bob", at=1000 + n) for n in range(100)]
    theirs = await asyncio.gather(*theirs)
    own = [await shelf.put(f"k{n}", State.UNKNOWN, scope="ann", at=1000 + n) for n in (0, 50, 99)]
    search = tenantsearch.TenantSearch(shelf.engine, Reach(scopes=scopes), b"secret")
    store, loaded = shelf.engine.store, []
    load = store.load
    monkeypatch.setattr(store, "load", lambda ids, *how: loaded.extend(ids) or load(ids, *how))

    async def page_of(**at):
        loaded.clear()
        page = await search.needing_a_person(**at)
        assert len(loaded) <= (3 if scopes == ("ann",) else 20)
        assert not any(it.id in page.cursor for it in theirs)
        return page

    assert [it.id for it in await walk(page_of, limit=2)] == [it.id for it in own]
    counts = await search.counts()
    assert (counts.needs["unknown"], counts.partial) == (
        (3, False) if "ann" in scopes else (2, True)
    )
    with pytest.raises(BadInput, match="not from this search"):
        await search.find(Query(), cursor=f"state-1-{theirs[0].id}")
