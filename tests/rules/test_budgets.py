"""Budgets as a handler's author meets them."""

import asyncio
import decimal
import json
from decimal import Decimal
from random import Random

import pytest

from onceward import Budget, Clear, NotApplied, OverBudget, Rejected, Stale, action, handler
from onceward.audit.erasing import erase_scope
from onceward.client import wording
from onceward.core import budgets as stored
from onceward.core.rules import budgets as rules
from onceward.core.rules import endings
from onceward.core.rules.operator import Decision
from onceward.core.states import State
from onceward.embedded import Embedded
from onceward.errors import BadInput
from onceward.runtime import budgets as runtime
from onceward.runtime.engine import Lease
from onceward.testing import Sidecar, drill
from tests.rules.bank import lost, whats


def capped(bank, name_them, *script, **options):
    refund = bank.effect("refund", *script)
    refund.budgets(lambda key, order: name_them(order))

    @handler("refund", key="order", **options)
    async def run(ctx, order: dict):
        return await ctx.perform(refund, order)

    return run


def of(limit, per=None, name="refunds"):
    return lambda order: [Budget(name, amount=order["cents"], limit=limit, per=per)]


async def pay(sidecar, order, cents=40, **more):
    return await sidecar.run(
        await sidecar.submit("refund", {"order": order, "cents": cents} | more)
    )


async def used(sidecar, name="refunds"):
    usage = await sidecar.budget(name)
    return usage and (usage.spent, usage.reserved)


async def test_ten_refunds_at_once_stay_under_the_cap(bank):
    async with Sidecar(capped(bank, of(100), lost())) as sidecar:
        ended = await asyncio.gather(*[pay(sidecar, n) for n in range(10)])
        assert (len(bank.ledger), await used(sidecar)) == (2, ("80", "0"))
        refused = [it.receipt for it in ended if it.state == "failed"]
        assert len(refused) == 8
        assert (
            refused[0]["reason"] == "40 more would exceed the budget 'refunds', whose limit is 100"
        )
        assert refused[0]["effects"] == []
        assert (await pay(sidecar, "last", 20)).state == "succeeded"


async def test_all_budgets_are_taken_or_none(bank):
    def three(order):
        return [Budget(it, amount=1, limit=int(it != order["empty"])) for it in "abc"]

    async with Sidecar(capped(bank, three)) as sidecar:
        for name in "abc":
            assert f"budget '{name}'" in (await pay(sidecar, name, empty=name)).receipt["reason"]
            assert {await used(sidecar, it) for it in "abc"} <= {None, ("0", "0")}
        assert (await pay(sidecar, "fits", empty="")).state == "succeeded"


async def test_the_window_rolls(bank):
    async with Sidecar(capped(bank, of(80, per=3600))) as sidecar:
        await pay(sidecar, 1)
        await sidecar.advance(3000)
        await pay(sidecar, 2)
        await sidecar.advance(590)
        assert (await pay(sidecar, 3)).state == "failed"
        await sidecar.advance(15)
        assert [(await pay(sidecar, n)).state for n in (4, 5)] == ["succeeded", "failed"]


async def test_each_call_is_judged_by_its_own_limit_and_window(bank):
    def as_asked(order):
        return of(order["limit"], order["per"])(order)

    async with Sidecar(capped(bank, as_asked)) as sidecar:
        await pay(sidecar, 1, limit=40, per=3600)
        await sidecar.advance(100)
        assert (await pay(sidecar, 2, limit=40, per=60)).state == "succeeded"
        assert (await pay(sidecar, 3, limit=119, per=None)).state == "failed"
        assert (await pay(sidecar, 4, limit=120, per=None)).state == "succeeded"
        assert (await pay(sidecar, 5, cents=0, limit=1, per=None)).state == "succeeded"


@pytest.mark.parametrize("longer", [86_400, None])
async def test_a_longer_window_is_remembered_from_its_first_refusal(bank, longer):
    async with Sidecar(capped(bank, lambda order: of(40, order["per"])(order))) as sidecar:
        await pay(sidecar, 1, per=60)
        assert (await pay(sidecar, 2, per=longer)).state == "failed"
        await sidecar.advance(600)
        await sidecar._host.node.engine.budgets.sweep()
        assert ((await pay(sidecar, 3, per=longer)).state, len(bank.ledger)) == ("failed", 1)


async def test_operators_see_a_lowered_limit_that_refuses_everything(bank):
    async with Sidecar(capped(bank, lambda order: of(order["limit"])(order))) as sidecar:
        await pay(sidecar, 1, limit=1000)
        assert (await pay(sidecar, 2, limit=30)).state == "failed"
        usage = await sidecar.budget("refunds")
        assert (usage.limit, usage.left) == ("30", "0")


@pytest.mark.parametrize("customer", ["Ann\u00a0Lee", "山田\u3000太郎", "علی\u200cرضا"])
async def test_a_name_can_hold_a_customer_as_people_write_it(bank, customer):
    async with Sidecar(capped(bank, of(40, name=f"refunds:{customer}"))) as sidecar:
        assert [(await pay(sidecar, n)).state for n in (1, 2)] == ["succeeded", "failed"]


@pytest.mark.parametrize("name", ["", " ", "a\nb", "\x1b[2J", "\x9b", "\ud800", 601 * "a"])
def test_what_is_not_a_name_is_refused(name):
    with pytest.raises(ValueError, match="name"):
        Budget(name, amount=1, limit=1)


async def test_amounts_are_exact_whatever_the_decimal_context(bank):
    limit = Decimal("10000000000000000000000000000.3")

    def exact(order):
        return [Budget("refunds", amount=Decimal(order["cents"]), limit=limit)]

    with decimal.localcontext(prec=3):
        async with Sidecar(capped(bank, exact)) as sidecar:
            for n, cents in enumerate(["1e28", "0.1", "0.1", "0.1", "1e-30"]):
                await pay(sidecar, n, cents)
            assert (len(bank.ledger), await used(sidecar)) == (4, (str(limit), "0"))


@pytest.mark.parametrize("field", ["amount", "limit"])
@pytest.mark.parametrize(
    "value", [1.5, True, "1", None, -1, 10**30, *map(Decimal, ["NaN", "sNaN", "Inf", "1e-31"])]
)
def test_what_is_not_an_exact_amount_is_refused(field, value):
    with pytest.raises((TypeError, ValueError), match=field):
        Budget("refunds", **{"amount": 1, "limit": 1, field: value})


@pytest.mark.parametrize("per", [0, 0.0001, -1, "1d", float("nan")])
def test_what_is_not_a_window_is_refused(per):
    with pytest.raises((TypeError, ValueError), match="per"):
        Budget("refunds", amount=1, limit=1, per=per)


async def test_the_amounts_of_one_name_add_up(bank):
    async with Sidecar(capped(bank, lambda order: 2 * of(79)(order))) as sidecar:
        assert "80 more" in (await pay(sidecar, 1)).receipt["reason"]


async def test_the_function_can_reject_the_step(bank):
    def declines(order):
        raise Rejected("no such customer")

    async with Sidecar(capped(bank, declines)) as sidecar:
        ended = await pay(sidecar, 1)
    assert (ended.state, ended.reason, bank.sends) == ("failed", "no such customer", 0)


@pytest.mark.parametrize(
    ("name_them", "cause"),
    [
        (lambda order: None, "must return a list of Budget"),
        (lambda order: [{"name": "refunds"}], "must be a Budget"),
        (lambda order: of(100)(order) + of(100, per=60)(order), "two limits or windows"),
        (lambda order: [Budget(str(n), amount=1, limit=1) for n in range(11)], "10 budgets"),
        (lambda order: asyncio.sleep(3600), "no answer within"),
        (lambda order: order["customer"], "KeyError"),
    ],
)
async def test_a_broken_function_sends_nothing_and_uses_up_no_key(name_them, cause, monkeypatch):
    if "no answer" in cause:
        monkeypatch.setattr("onceward.plugins.effects._MIN_READ_TIMEOUT_MS", 0)

    @action("refund", key="order", timeout=0.01 if "no answer" in cause else 10)
    def refund(order: int, cents: int):
        pytest.fail("it was sent")

    refund.budgets(lambda key, cents: name_them({"cents": cents}))
    async with Sidecar(refund, max_attempts=2) as sidecar:
        stalled = await pay(sidecar, 1)
    assert (stalled.state, stalled.effects) == ("stalled", [])
    assert cause in stalled.reason


async def test_a_refusal_replays_and_an_approval_lets_the_handler_go_on(bank):
    refund, beyond = bank.effect("refund"), bank.effect("approved")
    limits = iter([10, 1000])
    refund.budgets(lambda key, order: of(next(limits))(order))

    @handler("refund", key="order")
    async def run(ctx, order: dict):
        try:
            return await ctx.perform(refund, order)
        except OverBudget as error:
            await ctx.approval(f"Go past {error.budget}?", expires=3600)
            return await ctx.perform(beyond, order)

    async with Sidecar(run) as sidecar:
        waiting = await pay(sidecar, 1)
        assert waiting.state == "awaiting_approval"
        done = await sidecar.approve(waiting)
        assert (done.state, bank.names) == ("succeeded", ["approved"])
        assert whats(done, "over_budget", "approved", "intent") == [
            "over_budget",
            "approved",
            "intent",
        ]

        limits = iter([10, 10])
        await pay(sidecar, 2)
        smaller = await sidecar.submit("refund", {"order": 2, "cents": 5}, actionversion=1)
        assert (await sidecar.run(smaller)).state == "succeeded"
        assert (bank.names, await used(sidecar)) == (["approved", "refund"], ("5", "0"))


async def test_a_stalled_action_holds_nothing_and_reserves_again_when_retried(bank):
    async with Sidecar(capped(bank, of(40), NotApplied()), max_attempts=1) as sidecar:
        stalled = await pay(sidecar, 1)
        assert (stalled.state, await used(sidecar)) == ("stalled", ("0", "0"))
        assert (await sidecar.retry(stalled)).state == "succeeded"
        assert await used(sidecar) == ("40", "0")


async def test_a_held_send_holds_nothing_and_is_not_refused_while_it_is_held(bank):
    refund, verdict = bank.effect("refund"), Stale("crm")
    refund.budgets(lambda key, order: of(40)(order))
    refund.check(lambda key, order: verdict)

    @handler("refund", key="order")
    async def run(ctx, order: dict):
        return await ctx.perform(refund, order)

    async with Sidecar(run) as sidecar:
        held = [await pay(sidecar, 1), await pay(sidecar, 2, 41)]
        assert [it.state for it in held] == 2 * ["quarantined"]
        assert await used(sidecar) == ("0", "0")
        verdict = Clear()
        await sidecar.advance(600)
        assert [(await sidecar.get(it)).state for it in held] == ["succeeded", "failed"]


async def test_a_duplicate_counts_twice(bank):
    refund = bank.effect("refund", lost(), lookup=False)
    refund.lookup(lambda key, order: [{}, {}])
    refund.budgets(lambda key, order: of(100)(order))

    @handler("refund", key="order")
    async def run(ctx, order: dict):
        return await ctx.perform(refund, order)

    async with Sidecar(run) as sidecar:
        await pay(sidecar, 1)
        assert await used(sidecar) == ("80", "0")


async def test_an_undo_gives_nothing_back_and_has_budgets_of_its_own(bank):
    refund = bank.effect("refund")
    refund.budgets(lambda key, order: of(100)(order))
    undo = refund.undo(lambda key, order, result: None)
    undo.budgets(lambda key, order, result: of(100, name="undos")(order))

    @handler("refund", key="order")
    async def run(ctx, order: dict):
        await ctx.perform(refund, order)
        raise Rejected("no")

    async with Sidecar(run) as sidecar:
        await pay(sidecar, 1)
        assert [await used(sidecar), await used(sidecar, "undos")] == 2 * [("40", "0")]


async def test_a_name_is_concealed_and_erased_and_its_money_stays_spent(bank):
    run = capped(bank, of(40, name="refunds:carol"), scope="customer", conceal=["key"])
    async with Sidecar(run) as sidecar:
        ended = [await pay(sidecar, n, customer="carol") for n in (1, 2)]
        assert "carol" not in json.dumps(sidecar.events)
        engine = sidecar._host.node.engine
        await erase_scope(engine, b"", "carol", Decision("dpo", "asked"))
        ids = [
            stored.balance_id(engine.policy.namespace, "refunds:carol"),
            *[it.id for it in ended],
        ]
        assert "carol" not in repr(list(map(runtime.unpack, await engine.store.load(ids))))
        assert (await pay(sidecar, 3, customer="carol")).state == "failed"


async def test_the_id_of_a_budget_names_no_action(bank):
    async with Sidecar(capped(bank, of(100))) as sidecar:
        await pay(sidecar, 1)
        node = sidecar._host.node
        id = stored.balance_id(node.engine.policy.namespace, "refunds")
        for asked in (sidecar.get(id), node.operations.cancel_by_id(id, "agent", "")):
            with pytest.raises(BadInput, match="there is no action"):
                await asked


async def test_past_the_most_reservations_an_action_waits(bank, monkeypatch):
    monkeypatch.setattr(rules, "MAX_RESERVING", 1)
    monkeypatch.setattr(runtime, "_PAUSES_S", (0,))
    answered = asyncio.Event()
    async with Sidecar(capped(bank, of(100), answered.wait)) as sidecar:
        both = [await sidecar.submit("refund", {"order": n, "cents": 1}) for n in (1, 2)]
        while not any([whats(await sidecar.get(it), "postponed") for it in both]):
            await asyncio.sleep(0)
        answered.set()
        assert [(await sidecar.run(it)).state for it in both] == 2 * ["succeeded"]


@pytest.mark.parametrize("windows", [(60_000,), (1000, 86_400_000), (stored.FOR_EVER_MS,)])
def test_a_balance_stays_small_and_never_counts_too_little(windows):
    balance = stored.Balance(shortest_ms=min(windows), longest_ms=max(windows))
    random, times = Random(0), [10**12]
    for _ in range(3000):
        now_ms = times[-1]
        spent = rules._spend(balance, Decimal(1), now_ms, now_ms)
        balance = rules.replace(balance, spent=spent)
        times.append(now_ms + random.choice([0, 3, 200, 20_000]))
    assert len(spent) <= {1: 102, 2: 200}[len(windows)]
    for per_ms in windows:
        least, most = (sum(it >= now_ms - per_ms * by for it in times[:-1]) for by in (1, 1.1))
        assert least <= balance.spent_within(per_ms, now_ms) <= most


def an_action(paid):
    @action("refund", key="order", timeout=5, settle=1)
    async def refund(order: str, cents: int) -> int:
        paid.append(order)
        return cents

    @refund.lookup
    async def find(key: str, order: str) -> list[int]:
        return [40 for it in paid if it == order]

    @refund.budgets
    async def caps(key: str, cents: int) -> list[Budget]:
        return [Budget("refunds", amount=cents, limit=40, per=86_400)]

    return refund


async def test_a_model_is_told_the_budget_also_after_a_restart(tmp_path):
    refund = an_action(paid := [])
    async with Embedded(refund, data_dir=tmp_path):
        await refund("A-1", 40)
    async with Embedded(refund, data_dir=tmp_path):
        told = json.loads(await refund.tool("A-2", 40))
    assert (told["state"], told["message"], paid) == ("failed", wording._NOT_DONE, ["A-1"])
    assert "the budget 'refunds', whose limit is 40 per 86400 s" in told["detail"]


async def test_every_path_of_a_drill_has_the_whole_budget():
    report = await drill(an_action([]), {"order": "{{fresh}}", "cents": 40})
    assert len(report.paths) > 5


@pytest.mark.parametrize("budget", ["refunds", "others"])
async def test_a_late_send_of_a_replaced_version_counts_at_its_own_amount(bank, budget):
    def named(order):
        return of(100, name=order.get("budget", "refunds"))(order)

    async with Sidecar(capped(bank, named, ConnectionResetError()), max_attempts=1) as sidecar:
        stalled = await pay(sidecar, 1, 90)
        assert (stalled.state, await used(sidecar)) == ("stalled", ("0", "0"))
        smaller = {"order": 1, "cents": 10, "budget": budget}
        replaced = await sidecar.run(await sidecar.submit("refund", smaller, actionversion=2))
        assert replaced.state == "succeeded"
        assert await used(sidecar, budget) == ("10", "0")
        bank.ledger.append(("refund", bank.ledger[0][1], {"order": 1, "cents": 90}))
        await sidecar.advance(600)
        assert (await sidecar.get(replaced)).alarms == ["duplicate"]
        assert await used(sidecar) == ("100" if budget == "refunds" else "90", "0")
        assert (await pay(sidecar, 2, 80)).state == "failed"


async def test_a_cancel_that_shares_a_releases_commit_leaves_no_reservation(bank, monkeypatch):
    verdicts, alone = [Stale("crm")], Lease.commit

    async def commit(lease, rule):
        def then_cancel(change):
            value = rule(change)
            if change.before.state is State.QUARANTINED and change.record.state is State.RUNNING:
                endings.stop(change, State.CANCELED, "not wanted")
            return value

        return await alone(lease, then_cancel)

    monkeypatch.setattr(Lease, "commit", commit)
    refund = bank.effect("refund")
    refund.budgets(lambda key, order: of(100)(order))
    refund.check(lambda key, order: verdicts.pop() if verdicts else Clear())

    @handler("refund", key="order")
    async def run(ctx, order: dict):
        return await ctx.perform(refund, order)

    async with Sidecar(run) as sidecar:
        action = await sidecar.submit("refund", {"order": 1, "cents": 100})
        await sidecar.advance(600)
        assert (await sidecar.get(action)).state == "canceled"
        assert (await pay(sidecar, 2, 100)).state == "succeeded"
