"""Checks, incidents, repairs, verification and approvals, on a virtual clock."""

import pytest

from onceward import Clear, Obsolete, Rejected, Repair, Stale, handler, verifier, verify
from onceward.plugins.verifiers import ASPECTS
from onceward.testing import Sidecar
from tests.rules.bank import lost, whats
from tests.rules.test_handlers import performing

CLEAN = [verify.not_applicable(aspect, "this is a test") for aspect in ASPECTS]
FIX = Repair("fix", {"since": 0})


def repairing(bank, *script):
    fix = bank.effect("fix", *script)

    @handler("fix", depends_on=["crm"])
    async def repair(ctx, payload):
        return await ctx.perform(fix, payload)

    return repair


def verifying(findings=lambda subject: CLEAN):
    async def look(subject):
        return findings(subject)

    return verifier("crm", owner="crm-oncall")(look)


async def later(sidecar, action, seconds=600):
    await sidecar.advance(seconds)
    return await sidecar.get(action)


async def test_a_check_runs_before_each_new_intent_and_never_on_replay(bank):
    first, second, checked = bank.effect("first", lost()), bank.effect("second"), []
    first.check(lambda key, _: checked.append("first") or Clear({"etag": 1}))
    second.check(lambda key, _: checked.append("second") or Obsolete("they replied"))
    async with Sidecar(performing(first, second)) as sidecar:
        action = await sidecar.run(await sidecar.submit("t", {"k": 1}))
    assert (action.state, action.reason) == ("superseded", "they replied")
    assert (checked, bank.names, action.receipt["partial"]) == (
        ["first", "second"],
        ["first"],
        True,
    )


async def test_a_check_that_raises_holds_the_action_and_announces_it_once(bank):
    charge, answers = bank.effect("a"), {}
    charge.check(lambda key, _: answers["now"])
    async with Sidecar(performing(charge)) as sidecar:
        action = await later(sidecar, await sidecar.submit("t", {"k": 1}), 3600)
        assert (action.state, bank.sends) == ("quarantined", 0)
        assert "the check failed: KeyError" in action.explanation["next"]
        assert [it["data"]["explanation"]["owner"] for it in sidecar.events] == ["gate", "operator"]
        answers["now"] = Clear()
        assert (await later(sidecar, action)).state == "succeeded"


async def test_those_who_find_the_same_staleness_share_a_repair_and_a_later_one_is_new(bank):
    charge, repairs_needed = bank.effect("a"), 0
    charge.check(
        lambda key, _: Stale("crm", FIX) if bank.names.count("fix") < repairs_needed else Clear()
    )
    async with Sidecar(performing(charge), repairing(bank)) as sidecar:
        for repairs_needed in (1, 2, 3):
            for k in range(5):
                await sidecar.submit("t", {"k": f"{repairs_needed}-{k}"})
            await sidecar.advance(600)
    assert bank.names == ["fix", *"aaaaa"] * 3


async def test_a_repair_that_does_not_help_is_not_asked_for_again(bank):
    charge = bank.effect("a")
    charge.check(lambda key, _: Stale("crm", FIX))
    async with Sidecar(performing(charge), repairing(bank), verifying()) as sidecar:
        action = await later(sidecar, await sidecar.submit("t", {"k": 1}), 7200)
    assert (action.state, action.explanation["owner"]) == ("quarantined", "crm-oncall")
    assert (bank.names, whats(action, "released")) == (["fix"], [])


async def test_only_dependent_actions_are_held_and_preparation_goes_on(bank):
    charge = bank.effect("a")

    @handler("t", key="k", depends_on=lambda payload: [f"crm:{payload['k']}"])
    async def handle(ctx, payload):
        await ctx.perform(charge, await ctx.remember("draft", lambda: payload["k"]))

    async with Sidecar(handle, verifying()) as sidecar:
        await sidecar.incident("crm:eu")
        held, free = [await later(sidecar, await sidecar.submit("t", {"k": k})) for k in ("eu", 1)]
        assert (held.state, free.state) == ("quarantined", "succeeded")
        assert whats(held, "remembered", "verification") == ["remembered"]
        await sidecar.incident("crm:eu", "closed")
        held = await later(sidecar, held, 1)
    assert (held.state, whats(held, "verification")) == ("succeeded", ["verification"])


async def test_a_repair_alone_releases_nothing(bank):
    handle = performing(bank.effect("a"), depends_on=["crm"])
    async with Sidecar(handle, repairing(bank)) as sidecar:
        await sidecar.incident("crm", repair=FIX)
        action = await later(sidecar, await sidecar.submit("t", {"k": 1}))
    assert (action.state, bank.names) == ("quarantined", ["fix"])
    assert "it has no verifier" in action.explanation["next"]


async def test_a_failed_repair_names_who_must_act_and_a_reopening_repairs_again(bank):
    handle = performing(bank.effect("a"), depends_on=["crm"])
    async with Sidecar(handle, repairing(bank, Rejected("no quota")), verifying()) as sidecar:
        await sidecar.incident("crm", repair=FIX)
        action = await later(sidecar, await sidecar.submit("t", {"k": 1}))
        assert (action.state, action.explanation["owner"]) == ("quarantined", "crm-oncall")
        assert "its repair ended as failed: no quota" in action.explanation["next"]
        assert (await sidecar.get(action.links[0]["id"])).alarms == ["repair_failed"]

        await sidecar.incident("crm", "reopened")
        action = await later(sidecar, action)
    assert (action.state, bank.names, len(action.links)) == ("succeeded", ["fix", "a"], 2)


async def test_closing_one_of_two_incidents_keeps_the_hold(bank):
    async with Sidecar(performing(bank.effect("a"), depends_on=["crm"]), verifying()) as sidecar:
        for id in "xy":
            await sidecar.incident("crm", id=id)
        action = await later(sidecar, await sidecar.submit("t", {"k": 1}))
        await sidecar.incident("crm", "closed", id="x")
        assert (await later(sidecar, action)).state == "quarantined"
        await sidecar.incident("crm", "closed", id="y")
        assert (await later(sidecar, action)).state == "succeeded"


@pytest.mark.parametrize(
    ("findings", "needed"),
    [
        (lambda _: CLEAN[:-1], "surface (the verifier did not check it)"),
        (lambda _: 1 / 0, "verifier (ZeroDivisionError"),
        (lambda _: True, "verifier (TypeError"),
    ],
)
async def test_an_incomplete_or_broken_verification_keeps_the_hold(bank, findings, needed):
    handle = performing(bank.effect("a"), depends_on=["crm"])
    async with Sidecar(handle, repairing(bank), verifying(findings)) as sidecar:
        await sidecar.incident("crm", repair=FIX)
        action = await later(sidecar, await sidecar.submit("t", {"k": 1}), 3600)
    assert (action.state, whats(action, "verification")) == ("quarantined", ["verification"])
    assert needed in action.explanation["next"]


async def test_each_send_under_an_incident_has_its_own_verification_and_release(bank):
    first = bank.effect("first", lost(), lookup=False, key_window=3600)
    handle = performing(first, bank.effect("second"), depends_on=["crm"])
    async with Sidecar(handle, repairing(bank), verifying()) as sidecar:
        await sidecar.incident("crm", repair=FIX)
        action = await later(sidecar, await sidecar.submit("t", {"k": 1}))
    each = ["verification", "released", "release_consumed", "intent"]
    assert (action.state, whats(action, *each)) == ("succeeded", each * 3)


async def test_a_request_for_approval_holds_no_worker_and_can_lapse_or_be_denied(bank):
    charge = bank.effect("a")

    @handler("t", key="k")
    async def handle(ctx, payload):
        return await ctx.approval("Go?", expires=600), await ctx.perform(charge, payload)

    async with Sidecar(handle, concurrency=1) as sidecar:
        yes, no, silent = [await sidecar.run(await sidecar.submit("t", {"k": k})) for k in "123"]
        assert (await sidecar.approve(yes, by="desk")).result[0] == "desk"
        assert (await sidecar.deny(no)).state == "canceled"
        assert (await later(sidecar, silent, 601)).state == "expired"
    assert len(bank.ledger) == 1


async def test_a_handler_without_the_gate_has_no_trace_of_it(bank):
    async with Sidecar(performing(bank.effect("a"))) as sidecar:
        action = await sidecar.run(await sidecar.submit("t", {"k": 1}))
    story = ["admitted", "running", "intent", "reply", "succeeded"]
    assert [entry["what"] for entry in action.history] == story
