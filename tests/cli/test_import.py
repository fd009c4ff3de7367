import asyncio
import json
import re
import subprocess
import sys
from datetime import UTC, datetime
from uuid import UUID

import pytest
from pydantic import BaseModel, field_validator

from onceward import Context, action, effect, handler
from onceward.app.backend import connect
from onceward.client import ActionError, wording
from onceward.core.change import Change
from onceward.core.rules import endings
from onceward.embedded import Embedded
from onceward.errors import SetupError
from onceward.settings.load import load_settings
from tests.support.sidecars import ROOT, environment

done = []
PAST = datetime(2020, 1, 1, tzinfo=UTC)
ID = "0f8fad5b-d9cb-469f-a165-70867728950e"


@action("t.pay", key="order", timeout=5, settle=0)
def pay(order: str, cents: int = 1) -> dict:
    done.append(order)
    return {"paid": order}


@action("t.line", key=("id", "line"), scope="customer", timeout=5, settle=0)
def line(id: UUID, line: int, customer: str) -> None:
    done.append(line)


@pytest.fixture
def load(shop, tmp_path):
    done.clear()

    def load(text, *more, type="t.pay"):
        file = tmp_path / "keys.txt"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        own = ["--handlers", __name__] * type.startswith("t.")
        return shop("import", str(file), "--type", type, "--why", "cut-over", *own, *more)

    return load


def refusal(call, **arguments):
    with pytest.raises(ActionError) as caught:
        call(**arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "more"),
    [
        ("A-1\nA-2\n", []),
        ("+-----+\n| order |\n+-----+\n| A-1 |\n|A-2|\n+-----+\n2 rows in set (0.00 sec)\n", []),
        ("| order | cents |\n|:--|--:|\n| A-1 | 3 |\n| A-2 | 4 |\n", []),
        ("order\n-----\nA-1\nA-2\n\n(2 rows affected)\n", []),
        ("sep=;\norder\nA-1\nA-2\n", []),
        ('\ufeff"A-1"\r\n\r\n A-2 ;;\r\n'.encode("utf-16-le"), []),
        (" order \n-------\n A-1\n A-2\n(2 rows)\n", []),
        ("Paid orders\nOrder;Cents\nA-1;3\nA-2;\nTotal;3\n", []),
        ('{"order": "A-1"}\n{"order": "A-2", "result": null}\n', []),
        ('1) "paid:A-1"\n2) "paid:A-2"\n', ["--pattern", "paid:{order}"]),
        ("ref,cents\nA-1,3\nA-2,4\n", ["--column", "order=ref"]),
    ],
)
def test_an_imported_key_is_done_whatever_its_payload(load, tmp_path, text, more):
    assert "Imported: 2\n" in load(text, *more, "--dry-run").stdout
    assert not (tmp_path / "data").exists()
    first, second = load(text, *more), load(text, *more)
    assert (first.exit_code, second.exit_code) == (0, 0)
    assert "Imported: 2\n" in first.stdout
    assert "Imported: 0\nImported already: 2\n" in second.stdout
    with Embedded(pay, data_dir=tmp_path / "data"):
        told = refusal(pay, order="A-1", cents=5)
        assert told.startswith("succeeded: It was already done before Onceward")
        assert "done before Onceward" in refusal(pay, order="A-2")
        pay(order="A-3")
    assert done == ["A-3"]


def test_a_result_is_given_back_exactly_and_is_neither_scored_nor_published(load, shop, tmp_path):
    load('order,result\nA-1,"{""paid"": ""ch_1""}"\n')
    load('{"order": "A-2", "result": {"paid": {"at": 7}}}\n')
    with Embedded(pay, data_dir=tmp_path / "data"):
        assert (pay(order="A-1"), pay(order="A-2")) == ({"paid": "ch_1"}, {"paid": {"at": 7}})
    assert done == []
    assert json.loads(shop("scorecard", "--json").stdout)["actions"]["intended"] == 0
    outbox = tmp_path / "data" / "outbox.jsonl"
    assert not (outbox.exists() and outbox.read_text())
    shown = shop("show", "--type", "t.pay", "--key", "A-1").stdout
    assert "as done before Onceward: cut-over" in shown


def test_typed_keys_take_their_normal_spelling_and_bad_rows_are_named(load, tmp_path):
    rows = [f"g:acme:{ID.upper()}:007", "g:acme:nonsense:1", f"g:a:b:{ID}:2", f"x:acme:{ID}:3"]
    told = load("\n".join(rows), "--pattern", "g:{customer}:{id}:{line}", type="t.line")
    assert told.exit_code == 1
    assert [it.split(":")[0] for it in told.stdout.splitlines()[:3]] == [
        f"line {n}" for n in (2, 3, 4)
    ]
    with Embedded(line, data_dir=tmp_path / "data"):
        assert "done before" in refusal(line, id=UUID(ID), line=7, customer="acme")
        line(id=UUID(ID), line=7, customer="other")
    assert done == [7]


def test_the_keys_that_a_folder_lists_can_be_imported_elsewhere(load, shop, tmp_path):
    with Embedded(pay, line, data_dir=tmp_path / "data"):
        pay(order="A-1")
        line(id=UUID(ID), line=7, customer="acme")
    listing = ["list", "--state", "succeeded", "--limit", "0", "--json", "--type"]
    paid, lines = [shop(*listing, type).stdout for type in ("t.pay", "t.line")]
    other = ["--data-dir", str(tmp_path / "other")]
    assert load(paid, *other, "--column", "order=key").exit_code == 0
    row = json.loads(lines)
    row["id"], row["line"] = json.loads(row.pop("key"))
    scope = ["--column", "customer=scope"]
    assert load(json.dumps(row), *other, *scope, type="t.line").exit_code == 0
    with Embedded(pay, line, data_dir=tmp_path / "other"):
        assert pay(order="A-1") == {"paid": "A-1"}
        assert "done before" in refusal(line, id=UUID(ID), line=7, customer="acme")
    assert done == ["A-1", 7]


def test_damaged_rows_do_not_hold_up_the_rest(load):
    told = load("order,cents\n1.23E+17,1\n,2\n#REF!,3\nA,1,2\nA-1,4\n", "--json")
    *rows, counts = map(json.loads, told.stdout.splitlines())
    assert [it["row"] for it in rows] == [f"line {n}" for n in (2, 3, 4, 5)]
    assert (counts["imported"], counts["bad"], told.exit_code) == (1, 4, 1)


@pytest.mark.parametrize("cell", ["1042.0", '"1,042"'])
def test_a_text_key_that_was_formatted_as_a_number_is_not_imported_unnoticed(load, cell):
    told = load(f"order,cents\n{cell},1\n1.05,2\n")
    assert (told.exit_code, "Imported: 1\nBad rows: 1\n" in told.stdout) == (1, True)
    assert told.stdout.startswith("line 2: its order")
    assert "JSON Lines" in told.stdout


def test_a_key_that_is_exact_or_typed_may_look_like_a_formatted_number(load):
    assert load('{"order": "1042.0"}\n').exit_code == 0
    assert load("paid:2.0\n", "--pattern", "paid:{order}").exit_code == 0
    assert load(f"id,line,customer\n{ID},7.0,acme\n", type="t.line").exit_code == 0


@pytest.mark.parametrize("cell", ["-", "N/A", "nan"])
def test_a_placeholder_for_no_value_is_no_key(load, cell):
    told = load(f"order,cents\n{cell},1\nA-1,2\n")
    assert told.stdout.startswith(f"line 2: its order is {cell}, which is no key")


@pytest.mark.parametrize("line", [r'1) "M\xc3\xbc"', r'  "M\u00fc",', r'"a\/b"'])
def test_a_listed_key_with_an_escape_is_not_taken_as_written(load, line):
    told = load(f"{line}\nDOMAIN\\user\n").stdout
    assert told.startswith("line 1: its key is written with an escape")
    assert "Imported: 1\nBad rows: 1\n" in told


def test_json_lines_below_a_comment_are_not_read_as_a_list(load):
    told = load('// exported today\n{"order": "A-1"}\n').stdout
    assert told.startswith("line 1: is not one JSON object")
    assert "is read as: order = A-1\nImported: 1\n" in told


def test_a_table_without_the_column_is_not_read_as_a_list(load):
    told = load("ref,cents\nA-1,3\n")
    assert (told.exit_code, "no header names 'order'" in told.stderr) == (1, True)


def test_a_type_that_nobody_knows_is_refused(load):
    assert "pass the --handlers" in load("A-1\n", type="shop.nothing").stderr


def test_a_waiting_action_is_stopped_and_one_that_has_sent_is_reported(load, shop, tmp_path):
    shop.run({"order": "sent"}, {"order": "waits", "fate": "large"})
    shop.env["ONCEWARD_HANDLERS"] = None
    told = load("sent\nwaits\nold\n", type="shop.charge").stdout.splitlines()
    assert "check the provider for a duplicate" in told[0]
    assert "so it is stopped" in told[1]
    assert (shop.show("waits")["state"], shop.show("waits")["imported"]) == ("superseded", True)
    assert "ended as succeeded" in shop("cancel", "--why", "no", key="old").output
    export = tmp_path / "export.csv"
    export.write_text("order\nsent\nwaits\nold\n")
    found = shop("reconcile", str(export), "--provider", "psp", "--key-column", "order", "--json")
    assert (found.exit_code, found.stdout) == (0, "")


class Mail(BaseModel):
    to: str

    @field_validator("to")
    @classmethod
    def _lower(cls, to):
        return to.lower()


def test_a_key_is_also_imported_as_the_handlers_validators_spell_it(load, tmp_path):
    load("Ana@Example.org\n", type="t.mail")
    with Embedded(mail, data_dir=tmp_path / "data") as onceward:
        for to in ("ana@example.org", "ANA@example.org", "bo@example.org"):
            onceward.submit("t.mail", {"to": to}, wait=30)
    assert done == ["bo@example.org"]


@effect(timeout=5, settle=0)
async def send(key: str, to: str) -> None:
    done.append(to)


@handler("t.mail", key="to")
async def mail(ctx: Context, given: Mail) -> None:
    await ctx.perform(send, given.to)


@handler("t.note", key="order", consequence="low")
async def note(ctx: Context, given: dict) -> None:
    await ctx.perform(send, given["order"])


def test_an_event_of_any_age_or_version_is_a_duplicate_of_a_low_consequence_key(load, tmp_path):
    load("A-1\n", type="t.note")
    event = {"type": "t.note", "data": {"order": "A-1"}, "time": "2001-01-01T00:00:00Z"}
    (tmp_path / "events.jsonl").write_text(json.dumps(event | {"actionversion": 3}))
    ran = subprocess.run(
        [sys.executable, "-m", "onceward", "run", "--input", tmp_path / "events.jsonl"],
        env=environment({"embedded": True, "data_dir": tmp_path / "data", "handlers": __name__}),
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (ran.returncode, ran.stdout) == (0, ""), ran.stderr


@pytest.mark.parametrize("type", ["t.pay", "t.note"])
def test_a_key_whose_action_ended_with_no_effect_is_not_said_to_be_undone(load, tmp_path, type):
    with Embedded(pay, note, data_dir=tmp_path / "data") as onceward:
        onceward.submit(type, {"order": "late"}, expires=PAST, wait=30)
        onceward.cancel_by_key(type, "early")
    assert load("late\nearly\n", type=type).stdout.count("marked as done before Onceward") == 2
    with Embedded(pay, note, data_dir=tmp_path / "data") as onceward:
        for order in ("late", "early"):
            answer = onceward.submit(type, {"order": order, "cents": 9}, wait=30)
            assert answer.ended
            message = wording.of_action(answer).message
            assert message.startswith("It was already done before Onceward, so it was not done")
    assert done == []


def test_a_low_consequence_key_that_exists_as_an_action_is_kept_for_ever(load, tmp_path):
    with Embedded(note, data_dir=tmp_path / "data") as onceward:
        id = onceward.submit("t.note", {"order": "A-1"}, wait=30).id
    assert "check the provider for a duplicate" in load("A-1\n", type="t.note").stdout

    async def retired():
        settings = load_settings({"embedded": True, "data_dir": tmp_path / "data"}, {})
        async with connect(settings) as backend:
            change = Change(id, await backend.engine.record(id), 1 << 50, backend.engine.policy)
        return endings.retire(change) and change.retire

    assert asyncio.run(retired()) == "tombstone"


def test_keys_are_found_under_a_former_name_whenever_they_were_imported(load, shop, tmp_path):
    @handler("t.bill", key="invoice", formerly=[{"type": "t.pay", "key": "order"}])
    async def bill(ctx: Context, given: dict) -> None:
        await ctx.perform(send, given["order"])

    load("before\n")
    with Embedded(bill, data_dir=tmp_path / "data") as onceward:
        assert load("after\n").exit_code == 0
        assert load("invoice\ni-new\n", type="t.bill").exit_code == 0
        for it in ("before", "after", "new", "other"):
            answer = onceward.submit("t.bill", {"order": it, "invoice": f"i-{it}"}, wait=30)
            assert answer.imported == (it != "other")
    assert done == ["other"]


def test_a_key_of_a_former_type_is_also_imported_as_the_validators_spell_it(load, tmp_path):
    with Embedded(letter, data_dir=tmp_path / "data") as onceward:
        assert load("Ana@Example.org\n", type="t.post").exit_code == 0
        for to in ("ana@example.org", "bo@example.org"):
            onceward.submit("t.letter", {"to": to}, wait=30)
    assert done == ["bo@example.org"]


@handler("t.letter", key="to", formerly="t.post")
async def letter(ctx: Context, given: Mail) -> None:
    await ctx.perform(send, given.to)


def billing(type, **options):
    async def bill(ctx: Context, given: dict) -> None:
        await ctx.perform(send, " ".join(given.values()))

    return handler(type, **options)(bill)


@pytest.mark.parametrize("text", ["order,scope\nA,acme\n", "order,customer\nA,acme\n", "A\n"])
def test_a_key_of_a_former_type_without_a_scope_stays_used_under_one(load, tmp_path, text):
    with Embedded(pay, data_dir=tmp_path / "data"):
        pay(order="before")
    bill = billing("t.bill", key="order", scope="customer", formerly={"type": "t.pay", "scope": []})
    with Embedded(bill, data_dir=tmp_path / "data") as onceward:
        assert load(text).exit_code == 0
        for order in "AB":
            onceward.submit("t.bill", {"order": order, "customer": "acme"}, wait=30)
    assert done == ["before", "B acme"]


def test_an_imported_key_does_not_use_up_a_coarser_key_of_the_past(load, tmp_path):
    bill = billing("t.bill", key=("order", "sku"), formerly=[{"key": "order"}, {"key": "ref"}])
    for options in ({"key": "ref"}, {"key": "order", "formerly": {"key": "ref"}}):
        with Embedded(billing("t.bill", **options), data_dir=tmp_path / "data"):
            pass
    with Embedded(bill, data_dir=tmp_path / "data") as onceward:
        assert load("order,sku\nA,x\n", type="t.bill").exit_code == 0
        for sku in "xy":
            onceward.submit("t.bill", {"order": "A", "sku": sku, "ref": sku}, wait=30)
    assert done == ["A y y"]


def test_an_imported_key_does_not_use_up_that_of_another_scope(load, tmp_path):
    with Embedded(pay, data_dir=tmp_path / "data"):
        pay(order="before")
    was = {"type": "t.pay", "key": "order"}
    bill = billing("t.bill", key="invoice", ordered=True, formerly=was)
    with Embedded(bill, data_dir=tmp_path / "data") as onceward:
        assert load("invoice,scope\n1,acme\n", type="t.bill").exit_code == 0
        for scope in ("acme", "other"):
            onceward.submit("t.bill", {"order": scope, "invoice": "1"}, scope=scope, wait=30)
    assert done == ["before", "other 1"]


def test_an_erased_key_loses_its_result_and_stays_used(load, shop, tmp_path):
    load(f"id,line,customer,result\n{ID},1,acme,secret\n", type="t.line")
    assert "erased: 1" in shop("erase", "--scope", "acme", "--why", "asked", "--yes").stdout
    with Embedded(line, data_dir=tmp_path / "data") as onceward:
        answer = onceward.submit("t.line", {"id": ID, "line": 1, "customer": "acme"})
    assert (answer.imported, answer.result, done) == (True, None, [])


BY_LINE = billing("t.bill", key=("order", "sku"))
COARSER = {
    "key": billing("t.bill", key="order", formerly={"key": ["order", "sku"]}),
    "type": billing("t.sum", key="order", formerly={"type": "t.bill", "key": ["order", "sku"]}),
    "field": billing(
        "t.bill", key="no", formerly={"key": ["order", "sku"], "renamed": {"order": "no"}}
    ),
}


def start(tmp_path, *handlers, **settings):
    with Embedded(*handlers, data_dir=tmp_path / "data", **settings):
        pass


def follow(shop, refused):
    """Run the pause that a refusal gives, and return the command that lifts it."""
    pause = re.search(r"`onceward pause (.+?)`", str(refused.value))[1].split()
    assert shop("pause", *pause).exit_code == 0
    return ["resume", *pause]


def test_a_scope_is_not_dropped_from_under_imported_keys(load, shop, tmp_path):
    load("order,scope\nA,acme\nB,acme\n")
    shop("pause", "--type", "t.pay", "--why", "cut-over")  # It says nothing of importing again.
    with pytest.raises(SetupError, match="imported without a result") as refused:
        start(tmp_path, pay, unscoped=["t.pay"])
    shop("resume", "--type", "t.pay", "--why", "cut-over")
    with Embedded(pay, data_dir=tmp_path / "data") as onceward:
        assert onceward.submit("t.pay", {"order": "A"}, scope="acme").imported

    resume = follow(shop, refused)
    with Embedded(pay, data_dir=tmp_path / "data", unscoped=["t.pay"]) as onceward:
        onceward.submit("t.pay", {"order": "A"}, wait=0.2)
    assert "Waiting actions stopped: 1" in load("order\nA\nB\n").stdout
    assert shop(*resume).exit_code == 0
    with Embedded(pay, data_dir=tmp_path / "data", unscoped=["t.pay"]) as onceward:
        for order in "ABC":
            onceward.submit("t.pay", {"order": order}, wait=30)
    assert done == ["C"]


@pytest.mark.parametrize("change", COARSER)
def test_a_key_does_not_get_coarser_over_imported_keys(load, shop, tmp_path, change):
    coarser, field = COARSER[change], "no" if change == "field" else "order"
    rows = "A,x\nA,y\nB,x\n"
    start(tmp_path, BY_LINE)
    assert load("order,sku\n" + rows, type="t.bill").exit_code == 0
    with pytest.raises(SetupError, match="imported without a result") as refused:
        start(tmp_path, coarser)
    with Embedded(BY_LINE, data_dir=tmp_path / "data") as onceward:
        onceward.submit("t.bill", {"order": "live", "sku": "x"}, wait=30)

    resume = follow(shop, refused)
    with Embedded(coarser, data_dir=tmp_path / "data") as onceward:
        onceward.submit(coarser.type, {field: "A", "sku": "z"}, wait=0.2)
    for more in (["--dry-run"], []):
        told = load(f"{field},sku\n{rows}live,x\n", *more, type="t.bill").stdout
        assert "Imported: 1\n" in told
        assert "Waiting actions stopped: 1\nKeys that exist as actions: 1\n" in told
    assert shop(*resume).exit_code == 0
    with Embedded(coarser, data_dir=tmp_path / "data") as onceward:
        for order in "ABC":
            onceward.submit(coarser.type, {field: order, "sku": "z"}, wait=30)
    assert done == ["live x", "C z"]


def test_a_scope_field_is_not_dropped_from_under_imported_keys(load, tmp_path):
    start(tmp_path, billing("t.bill", key="order", scope="customer"))
    load("order,customer\nA,acme\n", type="t.bill")
    with pytest.raises(SetupError, match="imported without a result"):
        start(tmp_path, billing("t.bill", key="order", formerly={"scope": "customer"}))


def test_keys_with_a_result_and_dry_runs_do_not_stop_a_change(load, tmp_path):
    load("order,scope,result\nA,acme,1\n")
    load("order,scope\nB,acme\n", "--dry-run")
    with Embedded(pay, data_dir=tmp_path / "data", unscoped=["t.pay"]) as onceward:
        assert onceward.submit("t.pay", {"order": "A"}).imported


def test_a_change_that_still_finds_imported_keys_is_not_refused(load, tmp_path):
    load("A\n")
    start(tmp_path, pay, scoped=["t.pay"])
    start(tmp_path, pay, unscoped=["t.pay"])
    finer = billing("t.pay", key=("order", "sku"), formerly={"key": "order"})
    with Embedded(finer, data_dir=tmp_path / "data") as onceward:
        assert onceward.submit("t.pay", {"order": "A", "sku": "x"}).imported
