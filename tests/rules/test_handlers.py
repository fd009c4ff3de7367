"""The handler API, through the real runtime on a virtual clock."""

import asyncio
import itertools
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from pydantic import BaseModel

from onceward import NotApplied, Rejected, Secret, current_send, effect, handler, resource
from onceward.core.identity import compensation_id
from onceward.errors import BadInput, SetupError
from onceward.testing import Sidecar
from tests.rules.bank import lost, whats


def performing(*effects, **options):
    @handler("t", **{"key": "k"} | options, uses=effects)
    async def handle(ctx, payload):
        return [await ctx.perform(it, payload) for it in effects]

    return handle


async def outcome(handle, payload=None, **settings):
    async with Sidecar(handle, **settings) as sidecar:
        return await sidecar.run(await sidecar.submit("t", payload or {"k": 1}))


async def test_finished_steps_and_remembered_values_replay(bank):
    first, second = bank.effect("first"), bank.effect("second", NotApplied(), lost())
    drafts = itertools.count()

    @handler("t", key="k")
    async def handle(ctx, _):
        draft = await ctx.remember("draft", lambda: next(drafts))
        return [await ctx.perform(first, draft), await ctx.perform(second, draft)]

    action = await outcome(handle)
    assert (action.result, action.attempts) == ([{"done": "first"}, {"done": "second"}], 3)
    assert [(name, request) for name, _, request in bank.ledger] == [("first", 0), ("second", 0)]


async def test_retries_back_off_honour_retry_after_and_end(bank):
    busy = [NotApplied("busy", retry_after=100), *[NotApplied("busy")] * 9]
    action = await outcome(performing(bank.effect("a", *busy)), max_attempts=5)
    times = [entry["at_ms"] for entry in action.history if entry["what"] == "intent"]
    gaps = [(later - earlier) / 1000 for earlier, later in itertools.pairwise(times)]

    assert (action.state, action.reason) == ("stalled", "5 attempts failed: a: busy")
    assert gaps[0] >= 100
    assert [low <= gap for gap, low in zip(gaps[1:], (1, 2, 4), strict=True)] == [True] * 3


async def test_the_last_attempt_still_succeeds_if_its_lookup_finds_it(bank):
    action = await outcome(performing(bank.effect("a", NotApplied(), lost())), max_attempts=2)
    assert (action.state, bank.names) == ("succeeded", ["a"])


async def test_a_key_window_allows_a_resend_under_the_same_key(bank):
    charge = bank.effect("a", lost(), lookup=False, key_window=3600)
    assert (await outcome(performing(charge))).state == "succeeded"
    assert len(bank.ledger) == 2
    assert bank.ledger[0] == bank.ledger[1]


@pytest.mark.parametrize(
    ("answer", "options", "reason"),
    [
        (None, {}, "a lookup returns a list of matches, not NoneType"),
        ([], {"proves_absence": False}, "proves nothing at this provider"),
    ],
)
async def test_a_lookup_that_proves_nothing_ends_in_unknown(bank, answer, options, reason):
    charge = bank.effect("a", lost(), lookup=False)
    (charge.lookup(**options) if options else charge.lookup)(lambda key, request: answer)
    action = await outcome(performing(charge), reconcile_budget=60)
    assert (action.state, bank.sends) == ("unknown", 1)
    assert reason in action.reason


async def test_several_matches_raise_an_alarm_and_the_handler_goes_on_with_the_first(bank):
    charge = bank.effect("a", lost(), lookup=False)
    charge.lookup(lambda key, request: [1, 2])
    action = await outcome(performing(charge))
    assert (action.result, action.alarms) == ([1], ["duplicate"])
    assert action.receipt["effects"][0]["state"] == "duplicate"


async def test_a_send_that_lands_after_no_match_is_caught_by_the_later_lookup(bank):
    async with Sidecar(performing(bank.effect("a", TimeoutError()))) as sidecar:
        action = await sidecar.run(await sidecar.submit("t", {"k": 1}))
        bank.ledger.append(bank.ledger[0])
        await sidecar.advance(60)
        after = await sidecar.get(action)
    assert (after.state, after.alarms, after.receipt) == (
        "succeeded",
        ["duplicate"],
        action.receipt,
    )


@pytest.mark.parametrize("mistake", ["twice", "varying"])
async def test_a_diverging_replay_sends_nothing_more(bank, mistake):
    charge, requests = bank.effect("a", *[lost()] * (mistake == "varying")), itertools.count()

    @handler("t", key="k")
    async def handle(ctx, _):
        for _ in range(2):
            await ctx.perform(charge, next(requests))

    action = await outcome(handle)
    assert (action.state, bank.sends) == ("unknown", 1)
    assert "diverged" in action.reason


async def test_a_rejection_reaches_the_handler_and_anything_else_does_not(bank):
    card, invoice = bank.effect("card", lost(), lookup=False), bank.effect("invoice")
    declined = bank.effect("declined", Rejected("no funds"))

    @handler("t", key="k")
    async def handle(ctx, payload):
        try:
            return await ctx.perform(declined if payload["k"] == 1 else card, None)
        except BaseException as error:
            return await ctx.perform(invoice, str(error))

    assert (await outcome(handle, {"k": 1})).state == "succeeded"
    assert (await outcome(handle, {"k": 2})).state == "unknown"
    assert [(name, it) for name, _, it in bank.ledger] == [("invoice", "no funds"), ("card", None)]


async def test_steps_in_parallel_run_one_at_a_time_and_each_once(bank):
    charge = bank.effect("a", None, lost())

    @handler("t", key="k")
    async def handle(ctx, _):
        await asyncio.gather(*(ctx.perform(charge, n, step=f"s{n}") for n in range(3)))

    assert (await outcome(handle)).state == "succeeded"
    assert [request for _, _, request in bank.ledger] == [0, 1, 2]
    assert len({key for _, key, _ in bank.ledger}) == 3


async def test_a_plain_def_that_returns_a_coroutine_is_not_taken_for_done(bank):
    inner = bank.effect("inner")._send
    wrapped = effect(timeout=5, settle=0, name="wrapped")(lambda key, it: inner(key, it))
    assert (await outcome(performing(wrapped))).result == [{"done": "inner"}]


async def test_a_result_that_cannot_be_stored_is_applied_and_goes_to_an_operator():
    sent = []
    odd = effect(timeout=5, settle=0, name="odd")(lambda key, _: sent.append(key) or object())
    async with Sidecar(performing(odd)) as sidecar:
        action = await sidecar.run(await sidecar.submit("t", {"k": 1}))
        assert (action.state, action.effects[0]["state"]) == ("unknown", "applied")
        assert (await sidecar.resolve(action, "applied", 7)).result == [7]
    assert len(sent) == 1


def paying_by_card_or_else(ledger):
    """The card's result is too large to store, and its type allows `None` too."""

    @effect(timeout=5, settle=0)
    async def card(key: str, order: int) -> str | None:
        ledger.append("card")
        return "x" * 300_000

    @card.undo
    async def refund(key: str, order: int, charge: str | None) -> None:
        ledger.append(f"refund of {charge}")

    @effect(timeout=5, settle=0)
    async def debit(key: str, order: int) -> str:
        ledger.append("debit")
        return "dd_1"

    @handler("t", key="k")
    async def pay(ctx, _):
        return await ctx.perform(card, 1) or await ctx.perform(debit, 1)

    return pay


async def test_a_result_that_could_not_be_stored_is_not_replayed_as_none():
    ledger = []
    async with Sidecar(paying_by_card_or_else(ledger)) as sidecar:
        action = await sidecar.run(await sidecar.submit("t", {"k": 1}))
        action = await sidecar.resolve(action, "recheck")
        assert (action.state, ledger) == ("unknown", ["card"])
        assert "its result could not be stored" in action.reason
        with pytest.raises(BadInput, match="give a result"):
            await sidecar.resolve(action, "applied")
        assert (await sidecar.resolve(action, "applied", "ch_1")).result == "ch_1"
    assert ledger == ["card"]


async def test_an_undo_is_not_given_none_for_a_result_that_could_not_be_stored():
    ledger = []
    async with Sidecar(paying_by_card_or_else(ledger), max_attempts=2) as sidecar:
        action = await sidecar.run(await sidecar.submit("t", {"k": 1}))
        assert (await sidecar.cancel(action)).state == "canceled"
        undo = await sidecar.get(compensation_id(action.id, "card"))
    assert (undo.state, ledger) == ("stalled", ["card"])
    assert "undo it by hand" in undo.reason


@pytest.mark.parametrize("error", [SystemExit(1), asyncio.CancelledError(), KeyError("x")])
async def test_no_exception_of_a_handler_stops_the_sidecar(error):
    @handler("t", key="k")
    async def handle(ctx, _):
        raise error

    action = await outcome(handle, max_attempts=2)
    assert (action.state, action.attempts) == ("stalled", 2)


async def test_a_handler_that_never_returns_is_stopped():
    @handler("t", key="k")
    async def handle(ctx, _):
        await asyncio.Event().wait()

    action = await outcome(handle, max_attempts=1, handler_timeout=0.1, lease=0.6)
    assert action.reason == "1 attempt failed: the handler ran for more than 0.1 s"


async def test_a_resource_is_configured_opened_closed_and_its_secret_kept_out(tmp_path):
    class Config(BaseModel):
        token: Secret

    story = []

    @resource
    def client(config: Config):
        story.append("opened")
        yield config.token.get_secret_value()
        story.append("closed")

    @effect(timeout=5, settle=0)
    def leak(key, request):
        story.append((current_send().key == key, current_send().number))
        raise ConnectionError(f"https://u:pw@127.0.0.1/?token={client()}")

    (tmp_path / "token").write_text("s3cr3t-value\n")
    plugins = {"client": {"token": {"file": str(tmp_path / "token")}}}
    action = await outcome(performing(leak), plugins=plugins)
    assert story == ["opened", (True, 1), "closed"]
    assert "https://***@127.0.0.1/?token=***" in str(action.history)
    with pytest.raises(SetupError, match=r"plugins\.client\.token: Field required"):
        await outcome(performing(leak))


async def test_an_effect_whose_name_is_ambiguous_is_refused_before_any_send(bank):
    action = await outcome(performing(bank.effect("a"), bank.effect("a")), max_attempts=1)
    assert (action.state, bank.sends) == ("stalled", 0)
    assert "several effects are named 'a'" in action.reason


async def test_numbers_reach_the_effect_exactly(bank):
    payload = {"k": 2**70, "rate": Decimal("0.1234567890123456789012345"), "none": [], "é": "注"}
    await outcome(performing(bank.effect("a")), payload)
    assert bank.ledger[0][2] == payload


async def test_notbefore_schedules_and_expirytime_ends(bank):
    async with Sidecar(performing(bank.effect("a"))) as sidecar:
        now = datetime.now(UTC)
        later = {"notbefore": now + timedelta(hours=2)}
        kept = await sidecar.submit("t", {"k": 1}, **later)
        dropped = await sidecar.submit("t", {"k": 2}, **later, expirytime=now + timedelta(hours=1))
        await sidecar.advance(timedelta(minutes=110))
        assert [(await sidecar.get(it)).state for it in (kept, dropped)] == ["pending", "expired"]
        await sidecar.advance(timedelta(minutes=20))
        assert (await sidecar.get(kept)).state == "succeeded"
    assert len(bank.ledger) == 1


async def test_the_key_rule_is_authoritative(bank):
    async with Sidecar(performing(bank.effect("a"), key=("k", "n"), scope="c")) as sidecar:
        first = await sidecar.submit("t", {"k": 7, "n": "x", "c": 1, "more": [1.0]})
        again = await sidecar.submit("t", {"more": [1], "c": 1, "n": "x", "k": 7.0})
        other = await sidecar.submit("t", {"k": 7, "n": "x", "c": 2})
        assert first.id == again.id != other.id
        for payload, attributes, said in [
            ({"k": "7", "n": "x", "c": 1, "more": [1]}, {}, "differs in k"),
            ({"k": 8, "n": "x", "c": 1}, {"actionkey": "call-1"}, "leave the attribute out"),
            ({"k": 8, "c": 1}, {}, "lacks 'n'"),
            ({"k": True, "n": "x", "c": 1}, {}, "must be a number or a string"),
            ({"k": "x" * 600, "n": "x", "c": 1}, {}, "longer than 512"),
        ]:
            with pytest.raises(BadInput, match=said):
                await sidecar.submit("t", payload, **attributes)


async def test_only_a_low_consequence_event_may_have_no_key(bank):
    charge = bank.effect("a")
    assert (await outcome(performing(charge, key=(), consequence="low"))).state == "succeeded"
    with pytest.raises(BadInput, match="needs an actionkey"):
        await outcome(performing(charge, key=()))


async def test_a_belief_is_kept_beside_the_evidence_and_settles_nothing(bank):
    async with Sidecar(performing(bank.effect("a", lost(), lookup=False))) as sidecar:
        await sidecar.run(await sidecar.submit("t", {"k": 1}))
        action = await sidecar.run(await sidecar.submit("t", {"k": 1}, actionbelief="it failed"))
    assert (action.state, whats(action, "belief"), bank.sends) == ("unknown", ["belief"], 1)
