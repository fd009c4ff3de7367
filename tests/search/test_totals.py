"""Marks, periods, totals and near misses, and what a page says of an action that is not usual."""

import asyncio
from collections import Counter
from itertools import product

import httpx2
import pytest
from msgspec.structs import replace

from onceward.console.app import build_console
from onceward.core import indexes
from onceward.core.control import IncidentData
from onceward.core.identity import compensation_id, external_key
from onceward.core.indexes import MARKS
from onceward.core.ledger import Brief, lines_of
from onceward.core.reach import Reach
from onceward.core.record import Wait
from onceward.core.rules import endings, erasure
from onceward.core.rules.operator import Decision
from onceward.core.states import State
from onceward.core.view import explain
from onceward.runtime import retention, search
from onceward.runtime.counts import endings as ended
from onceward.runtime.nearsearch import near
from onceward.runtime.search import Query
from onceward.runtime.tenantsearch import TenantSearch
from tests.search.test_search import STEP, TOKEN, shelf  # noqa: F401

# ruff: noqa: F811
sqlite_only = pytest.mark.parametrize("shelf", ["sqlite"], indirect=True)
ONCE, TWICE = ((replace(STEP, matches=it),) for it in (1, 2))
SORTS = [
    ({"action"}, State.SUCCEEDED, {"steps": ONCE}),
    ({"action"}, State.FAILED, {}),
    ({"action"}, State.STALLED, {"steps": ONCE}),
    ({"action", "partial"}, State.CANCELED, {"steps": ONCE}),
    ({"action", "duplicate"}, State.SUCCEEDED, {"steps": TWICE}),
    ({"action", "partial", "duplicate"}, State.FAILED, {"steps": TWICE}),
    ({"undo"}, State.SUCCEEDED, {"kind": "compensation", "steps": ONCE}),
    ({"repair"}, State.FAILED, {"kind": "repair"}),
    ({"unproposed"}, State.SUCCEEDED, {"imported": True, "fingerprint": b""}),
]


async def stock(shelf):
    """Each sort at three times, with its marks."""
    cases = list(product(SORTS, (1000, 2000, 3000)))
    puts = [
        shelf.put(f"k{n}", state, scope="ann", at=1, since_ms=at, **{"fingerprint": b"f"} | more)
        for n, ((_, state, more), at) in enumerate(cases)
    ]
    return [(it, case[0][0]) for it, case in zip(await asyncio.gather(*puts), cases, strict=True)]


async def page_of(shelf, path):
    async with httpx2.AsyncClient(
        transport=httpx2.ASGITransport(build_console(shelf.backend)),
        base_url="http://localhost",
        headers={"authorization": f"Bearer {TOKEN}"},
    ) as http:
        return (await http.get(path)).raise_for_status().text


async def test_lists_and_counts_agree_for_every_mark_and_period(shelf):
    stored = await stock(shelf)
    for only, period, scope in product((None, *MARKS), (None, (2000, 3000)), ("", "ann")):
        terms = {"only": only, "period_ms": period, "scope": scope}
        wanted = [
            (it, marks)
            for it, marks in stored
            if only in (None, *marks) and (not period or it.since_ms == 2000)
        ]
        for oldest_first in (False, True):
            keys = await shelf.keys(**terms, oldest_first=oldest_first)
            assert sorted(keys) == sorted(it.key for it, _ in wanted), terms
        cells = (await shelf.search.counts(Query(**terms))).cells
        expected = Counter((mark, "pay", it.state) for it, marks in wanted for mark in marks)
        for cell in cells | expected:
            assert only not in (None, cell[0]) or cells[cell] == expected[cell], (terms, cell)
    for query in (Query(), Query(scope="ann")):
        plot = await ended(shelf.engine.store, await shelf.search.counts(query), [0, 2000, 4000])
        assert plot[State.SUCCEEDED] == plot[State.FAILED] == [2, 4]


@sqlite_only
async def test_the_usual_action_is_in_no_index_of_a_mark(shelf):
    for state in (State.RUNNING, State.SUCCEEDED):
        record = await shelf.put(state.value, state, fingerprint=b"f", steps=ONCE)
        assert list(indexes.indexes_of(record)) == [indexes.by_state(state, "pay")]


async def test_what_was_stored_without_marks_gets_them_once(shelf, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(indexes, "unusual_marks", lambda _: [])
        await stock(shelf)
    assert await retention.index_marks(shelf.engine)
    assert await shelf.keys(only="duplicate") == []
    await shelf.engine.update_fact(retention.UNMARKED, lambda _: b"1")
    assert await retention.index_marks(shelf.engine)
    assert (await shelf.search.counts()).cells == (
        await shelf.search.counts(Query(scope="ann"))
    ).cells
    assert (await shelf.engine.store.facts(0, [retention.UNMARKED]))[0].value == b""


@sqlite_only
async def test_a_total_says_what_it_leaves_out(shelf, monkeypatch):
    old = await shelf.put("old", State.SUCCEEDED, scope="bob", fingerprint=b"f" * 16)
    await shelf.engine.submit(old.id, endings.retire)
    assert "past their retention" in await page_of(shelf, "/actions?scope=bob")
    await stock(shelf)
    assert "Undos: 3 succeeded" in await page_of(shelf, "/actions?scope=ann&limit=1")
    monkeypatch.setattr(search, "MAX_PAGE", 5)
    monkeypatch.setattr(search, "MAX_EXAMINED", 10)
    assert "Only the newest 10 of 27 are" in await page_of(shelf, "/actions?scope=ann&limit=1")


@sqlite_only
@pytest.mark.parametrize(
    ("steps", "undo", "words"),
    [
        (ONCE, State.STALLED, "not known to be undone: its undo is stalled"),
        (ONCE, State.UNVERIFIABLE, "not known to be undone"),
        (ONCE, State.CANCELED, "not undone: its undo ended as canceled"),
        (ONCE, None, "applied at bank, not undone"),
        (TWICE, State.SUCCEEDED, "applied 2 times at bank, undone only once"),
        ((STEP,), None, "may have been applied"),
    ],
)
async def test_a_row_claims_an_undo_only_where_it_is_known(shelf, steps, undo, words):
    record = await shelf.put("k", State.FAILED, steps=steps)
    id = compensation_id(record.id, "charge")
    record = replace(record, links=(("compensation", id),) if undo else ())
    (line,) = lines_of(record, {id: Brief(undo, "")})
    assert words in line.text


@sqlite_only
async def test_a_name_as_people_paste_it_is_offered(shelf, monkeypatch):
    record = await shelf.put("ord-7", scope="Acme GmbH", correlation="Cart-Ab", steps=(STEP,))
    hidden = await shelf.put("Mc\u200bCoy", at=2000)
    key = external_key(record.id, "charge")
    dashed = f"{key[:8]}-{key[8:12]}-{key[12:16]}-{key[16:20]}-{key[20:]}"

    async def offered(**terms):
        assert await shelf.keys(**terms) == []
        return [it.id for it in (await near(shelf.search, Query(**terms))).records]

    for text in ("acme\xa0gmbh", "cart-aB", record.id[:6], f"{key[:12].upper()}…"):
        assert await offered(text=text) == [record.id], text
    assert await offered(key="ORD-7", scope="ACME GmbH") == [record.id]
    assert await offered(text="mccoy") == [hidden.id]
    assert await offered(text=record.id[:3]) == await offered(text='"."') == []
    assert (await near(shelf.search, Query(key="ord-7", state=State.FAILED))).filtered

    monkeypatch.setattr(search, "MAX_EXAMINED", 0)  # These are found however old the action is.
    spellings = ["ORD-7", '"ord-7"', "`ord-7`.", "\ufefford\u200b-7", "ord\u20117", "(ord-7),"]
    spellings += [record.id.upper(), dashed, f"http://host/console/actions/{record.id}?seen=1"]
    for text in (*spellings, f"{record.id}-receipt"):
        assert await offered(text=text) == [record.id], text


@sqlite_only
@pytest.mark.parametrize("scopes", [("ann",), ("ann", "al"), ("an*",)])
async def test_other_scopes_change_no_total_and_no_offer_of_a_tenant(shelf, scopes):
    own = TenantSearch(shelf.engine, Reach(scopes=scopes), b"secret")
    await stock(shelf)
    await shelf.put("theirs", scope="bob")
    theirs = (await shelf.search.find(Query(scope="bob"))).records[0]
    await shelf.engine.submit(theirs.id, lambda change: change.move(State.CANCELED))
    queries = [Query(text=it) for it in ("SECRET", "BOB", "K1.", theirs.id[:8], theirs.id.upper())]
    queries += [Query(scope="bob"), Query(only="duplicate"), Query(period_ms=(0, 2000)), Query()]

    async def answers():
        return [(await own.counts(it), await near(own, it)) for it in queries]

    before = await answers()
    assert [[r.key for r in it.records] for _, it in before[:6]] == [[], [], ["k1"], [], [], []]
    for key in ("secret", "k1"):
        await shelf.put(key, State.FAILED, scope="bob", steps=TWICE)
    assert await answers() == before


@sqlite_only
async def test_the_command_totals_on_standard_error_however_much_it_lists(shelf):
    await stock(shelf)
    for limit in (0, 2):
        listed = shelf.run("--scope", "ann", "--limit", str(limit))
        assert len(listed.stdout.splitlines()) == 1 + (limit or 27)
        assert "with 21 effects applied.\nUndos: 3 succeeded.\nRepairs: 3 failed." in listed.stderr


@sqlite_only
async def test_a_repair_names_the_action_that_asked_for_it_to_those_who_may_see_it(shelf):
    held = await shelf.put("order-1", scope="bob")
    repair = await shelf.put("r", scope="ann", kind="repair", target="crm")
    await shelf.engine.submit(repair.id, lambda it: it.note("admitted", via="gate", event=held.id))
    assert "Repair of crm for order-1" in await page_of(shelf, "/actions?only=repair")
    own = TenantSearch(shelf.engine, Reach(scopes=("ann",)), b"secret")
    page = await own.to_show(await own.find(Query()))
    assert (len(page.records), page.linked) == (1, {})


@sqlite_only
async def test_a_paused_action_waits_for_the_pause_and_not_for_its_expiry(shelf):
    more = {"reason": "ann paused all: a bad deploy", "due_ms": 5000, "expires_ms": 5000}
    record = await shelf.put("k", wait=Wait("pause", "all"), **more)
    summary = explain(record, shelf.engine.policy).summary
    assert summary == "It waits for a pause to be lifted: ann paused all: a bad deploy."
    assert "an operator must resume all" in await page_of(shelf, f"/actions/{record.id}")


@sqlite_only
@pytest.mark.parametrize("belief", ["", "it was paid"])
async def test_an_erased_belief_is_told_from_none(shelf, belief):
    record = await shelf.put("k", State.SUCCEEDED, scope="ann", belief=belief, fingerprint=b"f")

    def erase(change):
        if belief:
            change.note("belief", "agent", claim=belief)
        erasure.erase(change, "ann", Decision("dpo", "asked"), b"", cancel=False)

    await shelf.engine.submit(record.id, erase)
    page = await page_of(shelf, f"/actions/{record.id}")
    assert "Its content was erased" in page
    assert ("Its belief was erased" in page, "stated no belief" in page) == (
        bool(belief),
        not belief,
    )


@sqlite_only
async def test_a_closed_incident_keeps_why_it_was_opened_and_how_long_it_lasted(shelf):
    async def report(status, minute, by, reason):
        data = IncidentData(
            dependency="crm", incident="i", status=status, reason=reason, force=True
        )
        await shelf.backend.operations.report_incident(data, by, at_ms=minute * 60_000)
        return await page_of(shelf, "/incidents")

    await report("open", 1, "monitor", "the sync lags")
    await report("open", 5, "monitor", "it still lags")
    page = await report("closed", 43, "ann", "caught up")
    assert all(it in page for it in ("the sync lags", "42 min", "Closed by ann", "caught up"))
    await report("reopened", 50, "bob", "again")
    await report("closed", 57, "ann", "")
    page = await report("closed", 57, "ann", "")
    assert ("Opened by bob" in page, "7 min" in page, "lags" in page) == (True, True, False)
