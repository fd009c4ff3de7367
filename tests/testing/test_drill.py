import asyncio
import gc
import itertools
import sys
import threading
from collections import Counter
from contextlib import nullcontext, suppress
from types import ModuleType

import pytest

from onceward import Accepted, Context, NotApplied, Rejected, Report, effect, handler
from onceward.errors import SetupError
from onceward.testing import DrillFailed, drill
from tests.testing.bank import SAMPLE, Bank, Order, effect_of, handler_of

KINDS = ["lookup", "key", "write-only"]


async def failing(bank, pay, **options):
    with pytest.raises(DrillFailed) as failure:
        await drill(pay, SAMPLE, count=bank.count, clock=bank.clock, **options)
    return failure.value.report


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps", [["charge"], ["reserve", "charge", "notify"]])
async def test_a_correct_handler_passes_every_path(kind, steps):
    bank = Bank(deduplicates=kind == "key", lag_s=20)
    pay = handler_of(*[effect_of(bank, kind, name) for name in steps])

    report = await drill(pay, SAMPLE, count=bank.count, clock=bank.clock)

    assert len(report.paths) == 1 + 8 * len(steps) + 3
    assert set(Counter((it["order"], it["kind"]) for it in bank.ledger).values()) == {1}
    lost = report["charge:reply-lost"].onceward
    assert lost.provider == {"effects": len(steps)}
    if kind == "write-only":
        assert (lost.belief, lost.verdict, lost.resolved_to) == ("unknown", "unknown", "succeeded")
    else:
        assert {path.onceward.verdict for path in report.paths} == {"effect"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("where", ["before", "after"])
async def test_an_effect_outside_perform_is_named(kind, where):
    bank = Bank(deduplicates=kind == "key")
    charge, keys = effect_of(bank, kind), itertools.count()

    @handler("shop.charge", key="order")
    async def pay(ctx: Context, order: Order) -> None:
        if where == "before":
            bank.book(next(keys), order, "fee")
        await ctx.perform(charge, order)
        if where == "after":
            bank.book(next(keys), order, "fee")

    assert (await failing(bank, pay)).mistakes == {"effect_outside_perform"}


async def test_a_handler_that_never_calls_perform_is_named():
    bank = Bank()

    @handler("shop.charge", key="order")
    async def pay(ctx: Context, order: Order) -> dict:
        return await bank.post(order.order, order)

    assert (await failing(bank, pay)).mistakes == {"effect_outside_perform"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("remembered", [False, True])
async def test_a_request_that_changes_on_replay_is_named_unless_remembered(kind, remembered):
    bank = Bank(deduplicates=kind == "key")
    charge, numbers = effect_of(bank, kind), itertools.count()

    @handler("shop.charge", key="order")
    async def pay(ctx: Context, order: Order) -> dict:
        number = await ctx.remember("n", lambda: next(numbers)) if remembered else next(numbers)
        return await ctx.perform(charge, order.model_copy(update={"note": str(number)}))

    if remembered:
        assert (await drill(pay, SAMPLE, count=bank.count)).passed
    else:
        assert (await failing(bank, pay)).mistakes == {"request_changes"}


async def test_a_step_name_that_changes_on_replay_is_named():
    bank = Bank()
    charge, runs = effect_of(bank, "lookup"), Counter()

    @handler("shop.charge", key="order")
    async def pay(ctx: Context, order: Order) -> dict:
        runs[order.order] += 1
        return await ctx.perform(charge, order, step=f"charge{runs[order.order]}")

    assert (await failing(bank, pay)).mistakes == {"steps_change"}


def _raise(key):
    raise KeyError("results")


@pytest.mark.parametrize(
    ("find", "mistake"),
    [
        (lambda key: [], "lookup_misses"),
        (lambda key: [{"id": 0}], "lookup_overmatches"),
        (_raise, "lookup_fails"),
    ],
)
async def test_a_wrong_lookup_is_named(find, mistake):
    bank = Bank()
    report = await failing(bank, handler_of(effect_of(bank, "lookup", find=find)))
    assert report.mistakes == {mistake}


async def test_a_lookup_that_gives_another_type_is_named():
    bank = Bank()
    charge = effect_of(bank, "lookup", find=lambda key: [it["id"] for it in bank.search(key)])
    assert (await failing(bank, handler_of(charge))).mistakes == {"result_unfit"}


async def test_an_effect_that_gives_another_type_is_named():
    bank = Bank()

    async def send(key, order):
        return (await bank.post(key, order))["id"]

    report = await failing(bank, handler_of(effect_of(bank, "lookup", send=send)))
    assert report.mistakes == {"result_unfit"}


async def test_a_lookup_that_takes_a_failed_read_for_no_match_is_named():
    bank = Bank()
    charge = effect_of(bank, "write-only")

    @charge.lookup
    async def find(key, order):
        try:
            await asyncio.sleep(0)
        except OSError:
            return []
        return bank.search(key)

    assert (await failing(bank, handler_of(charge))).mistakes == {"lookup_guesses"}


@pytest.mark.parametrize("where", ["task", "thread"])
async def test_an_effect_that_leaves_its_work_running_is_named(where):
    bank, kept, began, over = Bank(), [], threading.Event(), threading.Event()

    def in_thread():
        began.set()
        over.wait(60)

    async def send(key, order):
        if where == "task":
            kept.append(asyncio.create_task(bank.post(key, order)))
        else:
            threading.Thread(target=in_thread).start()
            began.wait(60)
        return {}

    report = await failing(bank, handler_of(effect_of(bank, "lookup", send=send)))
    over.set()
    assert report.mistakes == {"work_left_running"}


async def test_a_step_that_comes_after_its_handler_is_named():
    bank, queue = Bank(), asyncio.Queue()
    charge = effect_of(bank, "lookup")

    async def serve():
        ctx, order = await queue.get()
        await ctx.perform(charge, order)

    @handler("shop.charge", key="order", uses=[charge])
    async def pay(ctx: Context, order: Order) -> None:
        queue.put_nowait((ctx, order))

    server = asyncio.create_task(serve())
    report = await failing(bank, pay)
    await asyncio.gather(server, return_exceptions=True)
    assert report.mistakes == {"work_left_running"}


async def test_a_lookup_that_lags_beyond_settle_is_named():
    bank = Bank(lag_s=600)
    report = await failing(bank, handler_of(effect_of(bank, "lookup")))
    assert report.mistakes == {"lookup_lags"}
    assert report["charge:reply-lost"].onceward.verdict == "duplicate"
    (lag,) = report.lags
    assert 600 <= lag.observed <= 730 and 3 * lag.observed <= lag.suggested < 3 * lag.observed + 1
    assert f"should be {lag.suggested} s or more" in str(report)


@pytest.mark.parametrize(("lag_s", "least", "most"), [(0, 30, 30), (5, 30, 30), (20, 60, 73)])
async def test_the_drill_gives_the_lag_and_suggests_a_settle(lag_s, least, most):
    bank = Bank(lag_s=lag_s)
    pay = handler_of(effect_of(bank, "lookup"))
    (lag,) = (await drill(pay, SAMPLE, count=bank.count, clock=bank.clock, only=["clean"])).lags
    assert (lag.step, lag.settle) == ("charge", 30)
    assert lag_s <= lag.observed <= 1.25 * lag_s and least <= lag.suggested <= most


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("refusal", [NotApplied, Rejected])
async def test_a_refusal_raised_after_the_provider_applied_is_named(kind, refusal):
    bank = Bank(deduplicates=kind == "key")

    async def send(key, order):
        try:
            return await bank.post(key, order)
        except TimeoutError:
            raise refusal("it timed out") from None

    report = await failing(bank, handler_of(effect_of(bank, kind, send=send)))
    assert report.mistakes == {"false_refusal"}
    assert [path.name for path in report.paths if not path.passed] == ["charge:read-timeout"]


async def test_an_effect_that_retries_by_itself_is_named():
    bank = Bank()

    async def send(key, order):
        try:
            return await bank.post(key, order)
        except ConnectionError:
            return await bank.post(key, order)

    report = await failing(bank, handler_of(effect_of(bank, "lookup", send=send)))
    assert report.mistakes == {"hidden_retry"}


async def test_a_key_window_that_the_provider_does_not_honour_is_named():
    bank = Bank(deduplicates=False)
    assert (await failing(bank, handler_of(effect_of(bank, "key")))).mistakes == {"key_ignored"}


async def test_a_fault_of_the_tests_own_shows_an_effect_that_swallows_a_failure():
    bank, down = Bank(), []

    async def send(key, order):
        return {"error": down.pop()} if down else await bank.post(key, order)

    pay = handler_of(effect_of(bank, "lookup", send=send))
    report = await failing(bank, pay, faults={"503": lambda: down.append(503)})
    assert [(it.name, it.mistakes[0].code) for it in report.paths if not it.passed] == [
        ("charge:503", "false_success")
    ]


async def test_a_drill_that_can_prove_nothing_fails():
    bank = Bank()

    @handler("shop.charge", key="order")
    async def idle(ctx: Context, order: Order) -> None: ...

    @handler("shop.charge", key="order")
    async def broken(ctx: Context, order: Order) -> None:
        raise KeyError("price")

    assert (await failing(bank, idle)).mistakes == {"nothing_sent"}
    report = await failing(bank, broken)
    assert report.mistakes == {"clean_run_fails"}
    assert "price" in str(report)
    elsewhere = handler_of(effect_of(Bank(), "lookup"))
    assert (await failing(bank, elsewhere)).mistakes == {"nothing_counted"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("caught", [False, True])
async def test_a_sample_that_the_provider_always_rejects_fails(kind, caught):
    bank = Bank()

    async def decline(key, order):
        raise Rejected("no such card")

    charge = effect_of(bank, kind, send=decline)

    @handler("shop.charge", key="order")
    async def pay(ctx: Context, order: Order) -> None:
        with suppress(Rejected) if caught else nullcontext():
            await ctx.perform(charge, order)

    report = await failing(bank, pay)
    assert (report.mistakes, len(report.paths)) == ({"nothing_counted"}, 1)
    assert "no such card" in report["clean"].mistakes[0].message


async def test_a_rejection_does_not_hide_that_the_count_misses_an_earlier_effect():
    bank = Bank()

    async def decline(key, order):
        raise Rejected("no such card")

    pay = handler_of(effect_of(Bank(), "key", "reserve"), effect_of(bank, "key", send=decline))
    assert (await failing(bank, pay)).mistakes == {"nothing_counted"}


async def test_a_clean_run_that_gives_up_names_what_its_sends_raised():
    bank = Bank()

    async def send(key, order):
        raise PermissionError("401 wrong token")

    report = await failing(bank, handler_of(effect_of(bank, "lookup", send=send)))
    assert report.mistakes == {"clean_run_fails"}
    assert "401 wrong token" in str(report)


async def test_a_callback_that_gives_another_type_is_named():
    bank = Bank()

    @effect(timeout=10, settle=30, callback_within=3600)
    async def text(key: str, order: Order) -> dict:
        await bank.post(key, order)
        raise Accepted

    def callback(key):
        return Report(key, "applied", result=7)

    report = await failing(bank, handler_of(text), callback=callback)
    assert report.mistakes == {"result_unfit"}


async def test_without_onceward_the_same_faults_make_duplicates():
    bank = Bank()
    pay = handler_of(effect_of(bank, "lookup"))

    report = await drill(pay, SAMPLE, count=bank.count, compare=True)

    harmless = {"clean", "charge:crash-before-intent", "charge:crash-before-send"}
    for path in report.paths:
        expected = "effect" if path.name in {*harmless, "charge:request-lost"} else "duplicate"
        assert (path.without.belief, path.without.verdict) == ("succeeded", expected), path.name
    counted = [sum(it.provider.values()) for p in report.paths for it in (p.onceward, p.without)]
    assert len(bank.ledger) == sum(counted)


async def test_approvals_are_granted_and_compensations_are_drilled():
    bank = Bank()
    reserve = effect_of(bank, "lookup", "reserve")

    @reserve.undo
    async def release(key: str, order: Order, result: dict) -> dict:
        return await bank.post(key, order, "release")

    @release.lookup
    async def find_release(key: str, order: Order, result: dict) -> list[dict]:
        return bank.search(key)

    async def decline(key, order):
        raise Rejected("declined")

    charge = effect_of(bank, "lookup", send=decline)

    @handler("shop.charge", key="order")
    async def pay(ctx: Context, order: Order) -> dict:
        await ctx.approval("Pay?", expires=3600)
        await ctx.perform(reserve, order)
        return await ctx.perform(charge, order)

    def count(payload):
        return Counter(it["kind"] for it in bank.ledger if it["order"] == payload["order"])

    outcome = (await drill(pay, SAMPLE, count=count))["reserve/undo:reply-lost"].onceward
    assert (outcome.belief, outcome.provider) == ("failed", {"reserve": 1, "release": 1})


@pytest.mark.parametrize("calls_back", [True, False])
async def test_an_effect_that_is_settled_by_a_callback(calls_back):
    bank = Bank()

    @effect(timeout=10, settle=30, callback_within=3600)
    async def text(key: str, order: Order) -> dict:
        await bank.post(key, order)
        raise Accepted

    def callback(key):
        return next((Report(key, "applied", result=it) for it in bank.search(key)), None)

    options = {"callback": callback} if calls_back else {}
    report = await drill(handler_of(text), SAMPLE, count=bank.count, **options)

    assert report["text:reply-lost"].onceward.belief == ("succeeded" if calls_back else "unknown")
    assert report["text:request-lost"].onceward.belief == "unknown"


async def test_without_a_count_the_lookups_count_and_a_write_only_effect_is_refused():
    bank = Bank()
    report = await drill(handler_of(effect_of(bank, "lookup")), SAMPLE)
    assert (report.counted_by, report["redelivery"].onceward.provider) == ("lookup", {"charge": 1})
    with pytest.raises(SetupError, match="has no lookup, so give the drill a count"):
        await drill(handler_of(effect_of(bank, "write-only")), SAMPLE)


@pytest.mark.parametrize("by", ["order", "key"])
async def test_the_lookups_count_each_effect_once_whatever_they_go_by(by):
    bank = Bank()
    charge = effect_of(bank, "write-only")

    @charge.lookup
    async def find(key: str, order: Order) -> list[dict]:
        wanted = {"order": order.order, "key": key}[by]
        return [{"state": "booked"} for it in bank.ledger if it[by] == wanted]

    only = ["charge:reply-lost", "charge:request-lost"]
    report = await drill(handler_of(charge), SAMPLE, compare=True, only=only)

    assert [report[it].without.provider for it in only] == [{"charge": 2}, {"charge": 1}]


async def test_wrong_arguments_are_explained():
    bank = Bank()
    pay = handler_of(effect_of(bank, "lookup"))
    with pytest.raises(SetupError, match=r"no path 'charge:lost'; there are: clean, charge:crash"):
        await drill(pay, SAMPLE, count=bank.count, only=["charge:lost"])
    with pytest.raises(SetupError, match="count returns an int or a dict of ints, not None"):
        await drill(pay, SAMPLE, count=lambda payload: None)
    with pytest.raises(SetupError, match=r"there are: shop\.charge"):
        await drill(pay, SAMPLE, type="shop.refund")


async def test_drills_side_by_side_leave_the_effects_as_they_were():
    bank = Bank()
    charge = effect_of(bank, "lookup")
    send, pay = charge._send, handler_of(charge)

    async def sample(fresh):
        return Order(order=fresh, cents=1)

    await asyncio.gather(*[drill(pay, sample, count=bank.count) for _ in range(2)])

    assert charge._send is send
    assert len({it["key"] for it in bank.ledger}) == len(bank.ledger) == 24


def _retrying(bank, then_raises=False):
    async def send(key, order):
        try:
            return await bank.post(key, order)
        except OSError:
            booked = await bank.post(key, order)
            if then_raises:
                raise
            return booked

    return send


async def test_an_effect_whose_module_is_imported_by_the_running_handler_is_drilled(monkeypatch):
    bank = Bank()
    module = ModuleType("late_effects")
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def imported():
        if not hasattr(module, "charge"):

            async def charge(key: str, order: Order) -> dict:
                return await _retrying(bank)(key, order)

            charge.__module__ = module.__name__
            module.charge = effect(timeout=10, settle=30)(charge)
        return module.charge

    @handler("shop.charge", key="order")
    async def pay(ctx: Context, order: Order) -> dict:
        return await ctx.perform(imported(), order)

    assert (await failing(bank, pay)).mistakes == {"hidden_retry"}


async def test_an_effect_that_the_collector_has_frozen_is_drilled():
    bank = Bank()
    pay = handler_of(effect_of(bank, "write-only", send=_retrying(bank)))
    gc.freeze()
    try:
        assert (await failing(bank, pay)).mistakes == {"hidden_retry"}
    finally:
        gc.unfreeze()


async def test_a_duplicate_does_not_stand_in_for_a_step_that_was_never_reached():
    bank = Bank()
    charge = effect_of(bank, "write-only", send=_retrying(bank, then_raises=True))
    pay = handler_of(charge, effect_of(bank, "write-only", "notify"))
    assert (await failing(bank, pay)).mistakes == {"hidden_retry"}


async def test_an_effect_that_is_applied_twice_even_without_a_fault_is_named():
    bank = Bank()

    async def send(key, order):
        bank.book(key, order)
        return await bank.post(key, order)

    report = await failing(bank, handler_of(effect_of(bank, "lookup", send=send)))
    assert report.mistakes == {"several_matches"}


async def test_a_count_that_misses_an_accepted_request_proves_nothing():
    elsewhere = Bank()

    @effect(timeout=10, settle=30, callback_within=3600)
    async def text(key: str, order: Order) -> dict:
        await _retrying(elsewhere)(key, order)
        raise Accepted

    assert (await failing(Bank(), handler_of(text))).mistakes == {"nothing_counted"}
