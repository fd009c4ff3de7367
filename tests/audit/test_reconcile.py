"""Each export is made from the provider's ledger, and then changed as the test says."""

import asyncio
import json
import time
import tracemalloc
from types import SimpleNamespace

import pytest

from onceward import effect, handler
from onceward.core.history import history_of
from onceward.core.identity import external_key
from onceward.core.narration import narrate
from onceward.core.text import iso
from onceward.embedded import Embedded
from tests.audit import bank
from tests.audit.conftest import Office
from tests.support.provider import Act
from tests.support.sidecars_topics import order

HEADER = "id,reference,order,customer,amount"
BY_NAME = ("--business-key-column", "order", "--scope-column", "customer")


def row(id, key="", ref="", customer="carol", amount="12.00"):
    return f"{id},{key},{ref},{customer},{amount}"


def reconcile(office, lines, *flags, provider="bank", header=HEADER):
    path = office.folder / "export.csv"
    path.write_text("\n".join([header, *lines, ""]))
    asked = ("--provider", provider, "--key-column", "reference", "--json", *flags)
    done = office.command("reconcile", path, *asked)
    objects = [json.loads(line) for line in done.stdout.splitlines()]
    found = sorted((it["finding"], it["key"] or it["external_key"]) for it in objects)
    assert (done.exit_code == 1) == bool(found), done.stderr
    return SimpleNamespace(found=found, objects=objects, status=done.exit_code, said=done.stderr)


def key_of(record, step=0):
    return external_key(record.id, record.steps[step].name)


def retire_now(change):
    change.retire = "tombstone" if change.record.high_consequence else "delete"


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    """A stopped namespace that tests only read. `clean` is the bank's true export."""

    async def fill():
        async with office.open():
            for ref in ("A-1", "A-2", "007", "old"):
                records[ref] = await office.run("pay", ref)
            records["gone"] = await office.run("pay", "gone", customer="erin")
            for ref in ("no", "old-no"):
                records[ref] = await office.run("pay", ref, "failed", fate="declined")
            records["open"] = await office.run("post", "open", "unknown", fate="reply_lost")
            for ref in ("old", "old-no"):
                await office.sidecar.engine.submit(records[ref].id, retire_now)

    bank.reset()
    office, records = Office(tmp_path_factory.mktemp("books")), {}
    asyncio.run(fill())
    erase = ("--scope", "erin", "--why", "T-1", "--yes", "--receipt-key", office.key)
    assert office.command("erase", *erase).exit_code == 0
    office.keys = {ref: key_of(it) for ref, it in records.items()}
    refs = {key: ref for ref, key in office.keys.items()}
    held = [key for key, _ in bank.ledger if refs[key] != "open"]
    office.clean = [
        row(f"ch_{n}", key, refs[key], records[refs[key]].scope) for n, key in enumerate(held)
    ]
    return office


def test_a_true_export_has_no_finding_however_its_keys_are_spelled(books):
    assert reconcile(books, books.clean).status == 0
    for spell in (str.upper, "Order 5 ({}).".format, lambda it: it[:18], "<{}@shop>".format):
        keys = {it: spell(it) for ref, it in books.keys.items() if ref != "old"}
        lines = [it.replace(k := it.split(",")[1], keys.get(k, k)) for it in books.clean]
        assert reconcile(books, [*lines, "Total,,,,60.00", ",,,EUR,60.00"]).status == 0


def test_each_kind_of_finding_is_made_also_for_tombstones_and_erased_actions(books):
    keys = books.keys
    lines = [it for it in books.clean if keys["A-2"] not in it and keys["gone"] not in it]
    lines += [row(f"x{ref}", keys[ref]) for ref in ("A-1", "old", "no", "old-no")]
    lines += [row("x1"), row("x2", "f" * 32), row("x3", "0" * 8 + keys["A-1"][8:])]
    assert reconcile(books, lines).found == sorted(
        [
            *[("duplicate", "A-1"), ("duplicate", keys["old"])],
            *[("contradicted", "no"), ("contradicted", keys["old-no"])],
            *[("missing", "A-2"), ("missing", keys["gone"])],
            *[("foreign", ""), ("foreign", "f" * 32), ("foreign", "0" * 8 + keys["A-1"][8:])],
        ]
    )


def test_any_key_of_an_action_that_ended_with_no_effect_is_contradicted(books):
    never_sent = row("x", "0" * 8 + books.keys["no"][8:])
    assert reconcile(books, [*books.clean, never_sent]).found == [("contradicted", "no")]


def test_rows_without_an_external_key_match_by_business_key(books):
    lines = [it.replace(it.split(",")[1], "") for it in books.clean]
    assert reconcile(books, lines, *BY_NAME).status == 0
    changed = [it.replace(",007,", ",7,").replace("A-2", "a-2") for it in lines]
    changed += [row("x1", books.keys["A-1"]), row("x2", ref="A-2", customer="dave")]
    assert reconcile(books, changed, *BY_NAME).found == [("duplicate", "A-1"), ("foreign", "A-2")]
    # Without its scope, nothing can name a tombstone or an erased action.
    unscoped = reconcile(books, lines, *BY_NAME[:2])
    assert "needs --scope-column: line 5, line 6" in unscoped.said
    assert unscoped.found == []


def test_an_object_that_is_listed_twice_is_no_duplicate(books):
    again, later = books.clean[0], books.clean[0].replace("12.00", "11.00")
    assert reconcile(books, [*books.clean, again]).status == 0
    assert reconcile(books, [*books.clean, later], "--id-column", "ID").status == 0
    for line, header in ((later, HEADER), (again, HEADER.replace("id", "label"))):
        unsure = reconcile(books, [*books.clean, line], header=header)
        assert unsure.status == 3
        assert "pass --id-column: line 7" in unsure.said


@pytest.mark.parametrize("kind", ["Refund,12", "Payment,-12", "Payment,(12.00)", "Failed,12"])
def test_refunds_and_failed_payments_under_a_charges_key_are_no_duplicates(books, kind):
    lines = [it.replace(",12.00", ",Payment,12") for it in books.clean]
    lines += [row(id, books.keys["A-1"], amount=kind) for id in ("re_1", "re_2")]
    header = HEADER.replace("amount", "type,amount")
    unsure = reconcile(books, lines, header=header)
    assert unsure.status == 3
    assert "choose rows with --where: line 7, line 8" in unsure.said
    chosen = ("--where", "Type=payment", "--where", "amount=12")
    assert reconcile(books, lines, *chosen, header=header).status == 0


def test_a_declined_row_agrees_with_a_failed_action(books):
    assert (
        reconcile(books, [*books.clean, row("x", books.keys["no"], amount="declined")]).status == 0
    )


def test_nothing_is_claimed_beyond_the_period_or_at_its_edges(books):
    now_ms, header = round(time.time() * 1000), f"{HEADER},created"
    shown = books.command("show", books.keys["A-2"], "--json").stdout
    sent = next(it["at_ms"] for it in json.loads(shown)["history"] if it["what"] == "intent")
    lines = [f"{it},{iso(sent)}" for it in books.clean if "A-2" not in it]
    before, after = (f"{row(at)},{iso(at)}" for at in (sent - 3_600_001, now_ms + 3_600_001))

    def found(more, *flags):
        done = reconcile(books, lines + more, "--time-column", "created", *flags, header=header)
        return [it[0] for it in done.found]

    assert found([before, after]) == ["foreign", "foreign", "missing"]
    assert found([before]) == found([after]) == ["foreign"]
    assert found([before], "--until", iso(now_ms + 60_000)) == ["foreign", "missing"]
    assert found([before, after], "--since", iso(sent - 100)) == ["foreign"]
    assert found([before, after], "--until", iso(sent + 100)) == ["foreign"]


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (row("x", "1.23457E+31"), (), "line 7: a spreadsheet"),
        (row("x", ref="12345678901234500"), BY_NAME, "line 7: a spreadsheet"),
        (row("x"), ("--time-column", "amount"), "line 2: '12.00' is not a date"),
        (row("x"), ("--key-column", "id"), "check --key-column"),
        (row("x"), ("--provider", "bnak"), "there are: bank, post"),
        (row("x"), ("--where", "customer=nobody"), "none of its 6 rows"),
    ],
)
def test_an_export_that_cannot_be_judged_gives_its_cause_and_no_finding(
    books, change, flags, cause
):
    done = reconcile(books, [*books.clean, change], *flags)
    assert (done.status, done.found) == (2, [])
    assert cause in done.said


def test_an_open_effect_is_no_finding_whether_listed_or_not(books):
    assert reconcile(books, [], provider="post").status == 0
    listed = reconcile(books, [row("p1", books.keys["open"])], provider="post")
    assert listed.status == 0
    assert "--record adds it: line 2" in listed.said


def test_memory_does_not_grow_with_the_rows(books):
    def peak(count):
        rows = (row(n, f"{n:f>32x}", amount="declined") for n in range(count))
        (path := books.folder / "long.csv").write_text("\n".join([HEADER, *books.clean, *rows]))
        tracemalloc.start()
        try:
            done = books.command(
                "reconcile", path, "--provider", "bank", "--key-column", "reference"
            )
            assert f"and {count - 3:,} more" in done.stderr
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)
    # Python may double one of its own tables during one run, whereas rows cost the same in each.
    assert any(peak(9000) - peak(1500) < 7500 * 20 for _ in range(2))


async def test_an_export_of_one_effect_says_nothing_of_undos_or_other_effects(office):
    async with office.open():
        paid = await office.run("pay", "paid")
        undone = await office.run("both", "undone", "failed", fate="declined")
        undo = await office.reach(undone.links[0][1], "succeeded")
        checked = await office.run("gated", "checked")
    charges = [row(n, key_of(it)) for n, it in enumerate([paid, undone, checked])]

    def run(lines, *flags):
        return asyncio.to_thread(reconcile, office, lines, *flags)

    assert (await run(charges)).status == 0
    assert (await run([*charges, row("re_1", key_of(undo), amount="-12")])).status == 0
    assert (await run([charges[0], charges[2]], "--effect", "pay")).status == 0
    assert (await run([*charges, row("re_1", amount="-12")])).status == 3
    assert (await run(charges[:2])).status == 3
    both = ("--effect", "pay", "--effect", "pay_checked")
    assert (await run(charges[:2], *both)).found == [("missing", "checked")]
    twice = [row(id, key_of(undo), amount="-12") for id in ("re_1", "re_2")]
    assert [it["type"] for it in (await run(charges + twice)).objects] == ["bank.both.undo"]


async def test_keys_that_a_spreadsheet_makes_alike_are_not_told_apart(office):
    async with office.open():
        for ref in ("7", "007", "Müller"):
            await office.run("pay", ref)
    lines = [row(1, ref="7"), row(2, ref="7"), row(3, ref="MU\u0308LLER")]
    done = await asyncio.to_thread(reconcile, office, lines, *BY_NAME)
    assert done.status == 3
    assert "--scope-column: line 2, line 3." in done.said


async def test_a_row_that_retention_may_have_forgotten_is_no_finding(office):
    async with office.open():
        old, again = [await office.run("tip", ref) for ref in ("old", "again")]
        await office.sidecar.engine.submit(old.id, retire_now)
    lines = [row(n, key_of(it)) for n, it in enumerate([old, again, again])]
    done = await asyncio.to_thread(reconcile, office, lines, provider="tips")
    assert done.status == 3
    assert (
        "retention has deleted; pass --time-column or a later --since: line 3, line 2" in done.said
    )
    done = await asyncio.to_thread(
        reconcile, office, lines, "--since", iso(old.created_ms), provider="tips"
    )
    assert [it[0] for it in done.found] == ["duplicate", "foreign"]


async def test_recording_settles_what_is_listed_once_and_never_what_is_absent(office):
    async with office.open():
        listed = await office.run("post", "listed", "unknown", fate="reply_lost")
        named = await office.run("post", "named", "unknown", fate="reply_lost")
        absent = await office.run("post", "absent", "unknown", fate="request_lost")
        doubled = await office.run("post", "doubled")
        denied = await office.run("post", "denied", "failed", fate="declined")
        lines = [row(n, key_of(it)) for n, it in enumerate([listed, doubled, doubled, denied])]
        lines.append(row(4, ref="named"))
        flags = (*BY_NAME, "--record", "--by", "fay", "--why", "May", "--receipt-key", office.key)
        ids, engine = (
            [it.id for it in (listed, named, absent, doubled, denied)],
            office.sidecar.engine,
        )

        def run(*more):
            return asyncio.to_thread(reconcile, office, lines, *flags, *more, provider="post")

        unfit = await run("--handlers", "tests.audit.bank")
        assert "pass --result: line" in unfit.said
        assert (await engine.record(listed.id)).state == "unknown"

        first = await run("--result", '{"slip": "${ID}"}')
        assert json.loads((await office.reach(listed.id, "succeeded")).result) == {"slip": "0"}
        await office.reach(named.id, "succeeded")
        records = await engine.records(ids)
        assert [it.state for it in records[2:]] == ["unknown", "succeeded", "failed"]
        assert [it.alarms for it in records] == [(), (), (), ("duplicate",), ("contradiction",)]
        told = "fay found 1 of post in the provider's export: May (export.csv, line 2)."
        assert told in map(narrate, history_of(records[0]))

        second = await run("--result", '{"slip": "${ID}"}')
        assert second.found == first.found == [("contradicted", "denied"), ("duplicate", "doubled")]
        assert "Effects recorded: 0" in second.said
        assert await engine.records(ids) == records
    assert set(bank.sends.values()) == {1}


def test_on_redis_both_reports_agree_with_the_providers_ledger(fleet, provider, tmp_path):
    provider.script = lambda it: Act(lose=True) if it.order in ("o0", "o1") else None
    fleet.start()
    fleet.topics.send([order("writeonly", f"o{n % 10}") for n in range(12)])
    fleet.receipts(8)

    def card():
        return json.loads(fleet.command("scorecard", "--json").stdout)["actions"]

    fleet.until(lambda: card()["unknowns"] == 2)
    lines = [f"{it.effect_id};{it.key}" for it in provider.effects]
    doubled = next(it for it in provider.effects if it.order == "o5")
    (path := tmp_path / "export.csv").write_text("\n".join(["id;ref", *lines, f"99;{doubled.key}"]))
    flags = ("--provider", "writeonly", "--key-column", "ref", "--record", "--why", "month's end")
    done = fleet.command("reconcile", path, *flags, "--result", '{"id": "${id}"}', "--json")
    (finding,) = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, finding["finding"], finding["key"]) == (1, "duplicate", "o5")

    fleet.receipts(10)
    score = card()
    assert len(provider.effects) == score["intended"] == score["states"]["succeeded"] == 10
    assert (score["effects"], score["one_effect"], score["several_effects"]) == (11, 9, 1)
    assert (score["duplicates_per_million"], score["settled_by"]) == (100_000, {"export": 2})
    assert score["prevented"] == {"duplicate_delivery": 2, "unknown": 2}


def labelled(lines, label="Zahlung"):
    return [f"{it},{label}" for it in lines]


@pytest.mark.parametrize("label", ["Rückerstattung", "返金", "authorized"])
def test_rows_of_another_kind_in_any_language_are_doubts_and_not_findings(books, label):
    clean, header = labelled(books.clean), f"{HEADER},Art"
    again, denied = row("x1", books.keys["A-1"]), row("x2", books.keys["no"])
    for more in ([again], [again, again.replace("x1", "x3")], [denied]):
        done = reconcile(books, labelled(more, label) + clean, header=header)
        assert done.status == 3
        assert f"art={label.casefold()}" in done.said
    found = [("contradicted", "no"), ("duplicate", "A-1")]
    assert reconcile(books, clean + labelled([again, denied]), header=header).found == found
    both = ("--where", "art=zahlung", "--where", f"art={label}")
    lines = clean + labelled([again, denied], label)
    assert reconcile(books, lines, *both, header=header).found == found


def test_an_id_that_only_repeats_our_key_hides_no_duplicate(books):
    lines = [it.partition(",")[2] for it in [*books.clean, books.clean[0]]]
    header = "reference,Payment ID,customer,amount"
    assert reconcile(books, lines, header=header).status == 3
    assert reconcile(books, lines, "--id-column", "reference", header=header).status == 3


def test_our_key_is_found_behind_another_in_its_cell(books):
    other = "550e8400-e29b-41d4-a716-446655440000"
    lines = [it.replace(",", f",cart {other} ref ", 1) for it in books.clean]
    assert reconcile(books, lines).status == 0


async def test_a_row_that_may_have_failed_or_is_anothers_settles_nothing(office):
    async with office.open():
        paid = [await office.run("post", f"p{n}") for n in range(2)]
        lost = [await office.run("post", it, "unknown", fate="request_lost") for it in "ab"]
        lines = labelled([row(it.key, key_of(it)) for it in paid], "Erfolgreich")
        lines += labelled([row("x1", key_of(lost[0]))], "Fehlgeschlagen")
        lines += labelled([row("x2", "f" * 32, "b")], "Erfolgreich")
        flags = (*BY_NAME, "--record", "--why", "May", "--receipt-key", office.key)
        done = await asyncio.to_thread(
            reconcile, office, lines, *flags, provider="post", header=f"{HEADER},Status"
        )
        assert "Effects recorded: 0" in done.said
        assert done.status == 3
        assert await office.sidecar.engine.records([it.id for it in lost]) == lost


async def test_a_row_with_the_key_of_an_unsent_action_settles_no_other_that_looks_alike(office):
    async with office.open():
        await office.admit("post", "7", {"notbefore": "2099-01-01T00:00:00Z"})
        lost = await office.run("post", "007", "unknown", fate="request_lost")
        flags = (*BY_NAME, "--record", "--why", "May", "--receipt-key", office.key)
        by_hand = [row("x1", ref="7")]
        done = await asyncio.to_thread(reconcile, office, by_hand, *flags, provider="post")
        assert not bank.ledger
        assert await office.sidecar.engine.record(lost.id) == lost
        assert "its key is not exact" in done.said


def test_a_failed_card_check_does_not_hide_a_charge_that_the_receipt_denies(books):
    lines = [f"{it},Paid,pass" for it in books.clean] + [f"{row('x', books.keys['no'])},Paid,fail"]
    done = reconcile(books, lines, header=f"{HEADER},Status,Card AVS Zip Status")
    assert done.found == [("contradicted", "no")]


def test_a_type_covers_the_actions_under_its_former_name(tmp_path):
    ledger, office = {}, Office(tmp_path)

    @effect(timeout=5, settle=0, provider="bank")
    async def send(key: str, order: str) -> None:
        ledger[order] = key

    async def pay(ctx, given: dict):
        await ctx.perform(send, given["order"])

    for order_, type, formerly in (("old", "t.pay", []), ("new", "t.bill", ["t.pay"])):
        deployed = handler(type, key="order", formerly=formerly)(pay)
        with Embedded(deployed, data_dir=office.data) as onceward:
            assert onceward.submit(type, {"order": order_}, wait=30).state == "succeeded"
    rows = [row(f"ch_{it}", key) for it, key in ledger.items()]
    listed = ("--type", "t.bill", "--effect", "send")
    assert reconcile(office, rows, *listed).status == 0
    assert reconcile(office, rows[1:], *listed).found == [("missing", "old")]
