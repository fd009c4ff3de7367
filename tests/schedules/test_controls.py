"""A lookup that breaks its declared bound, against what controls can tell (R18)."""

import asyncio
import math
from itertools import pairwise

import pytest
from msgspec.structs import replace

from onceward.core.record import Sample
from onceward.core.rules import samples, suspects
from onceward.core.rules.reconciliation import absence_is_proof_at
from onceward.errors import BadInput
from onceward.runtime.brakes import ProviderLimits
from onceward.runtime.sampler import lags
from tests.schedules.stage import DROPPED, LOST_REPLY, schedule
from tests.sim.journal import Journal
from tests.sim.provider import SETTLE_S, TIMEOUT_S, Fate

LAG_S = 3 * (TIMEOUT_S + SETTLE_S)
PATIENT = {"reconcile_budget_ms": 6000}


async def confirm(stage, *keys, **job):
    for key in keys:
        await stage.submit("lookup", key=key, **job)
        await asyncio.sleep(0.04)


async def doubt(stage, fate=LOST_REPLY):
    stage.line_up(fate)
    await stage.submit("lookup")
    await stage.until("reconciling")


async def outcome(stage):
    """The state of `a`, how often it was sent, and how often the provider applied it."""
    state, purposes = await stage.outcome()
    return state, stage.provider.sends.count(stage.key), purposes.count("a/0")


def alarms(stage):
    return [it["data"]["alarm"] for it in stage.outbox if it["data"].get("alarm")]


async def lag_of(stage):
    (lag,) = await lags((await stage.command_line()).engine)
    return lag


@schedule(**PATIENT)
async def test_the_first_reply_is_lost_before_any_lag_was_measured(stage):
    stage.provider.lag_s = LAG_S
    await doubt(stage)
    await confirm(stage, "b")
    assert await outcome(stage) == ("succeeded", 1, 1)


@pytest.mark.parametrize(
    ("confirmed_after_ms", "lands_after_ms"), [(10, 500), (1300, 0)], ids=["lands", "confirmed"]
)
@schedule(**PATIENT)
async def test_a_late_landing_or_confirmation_hides_no_lag_that_was_never_overdue(
    stage, confirmed_after_ms, lands_after_ms
):
    await doubt(stage)
    doubted, lag_ms = stage.record.open_step, int(LAG_S * 1000)
    sent_ms = doubted.sends[-1].at_ms  # The control was sent, and applied, at the same time.
    sample = Sample(sent_ms + confirmed_after_ms, shown_ms=sent_ms + lag_ms)
    allowed_ms = samples.lag_for(
        stage.policy, doubted, samples.Control(stage.record, doubted, sample), 0
    )
    proof_ms = absence_is_proof_at(stage.policy, replace(doubted, lag_ms=allowed_ms))
    assert proof_ms >= sent_ms + lands_after_ms + lag_ms


@schedule(**PATIENT)
async def test_with_no_control_at_all_the_declared_bound_stands(stage):
    await doubt(stage, DROPPED)
    assert await outcome(stage) == ("succeeded", 2, 1)
    first, second = stage.record.steps[0].sends
    assert 600 <= second.at_ms - first.at_ms < 700


@schedule(**PATIENT)
async def test_a_lag_that_grows_suddenly_is_seen_on_an_effect_that_was_no_sample(stage):
    await confirm(stage, *"bcd")
    await asyncio.sleep(1)
    stage.provider.lag_s = LAG_S
    await doubt(stage)
    await confirm(stage, "e")
    assert await outcome(stage) == ("succeeded", 1, 1)


@schedule(pods=2, **PATIENT)
async def test_the_only_later_control_was_confirmed_by_another_pod(stage):
    one, other = stage.pods
    one.ready = False
    await confirm(stage, *"bcd")
    await asyncio.sleep(1)
    stage.provider.lag_s = LAG_S
    await doubt(stage)
    await confirm(stage, "e")
    assert stage.watch.histories[stage.id_of("plain", "e")][-1].where == other.name
    other.node.stop_claiming()
    one.ready = True
    assert await outcome(stage) == ("succeeded", 1, 1)


@pytest.mark.parametrize("earlier_s", [0.05, 0.4, 1, 5])
@schedule(**PATIENT)
async def test_a_control_that_was_sent_earlier_shows_sooner(stage, earlier_s):
    stage.provider.lag_s = LAG_S
    await confirm(stage, "b")
    await asyncio.sleep(earlier_s)
    await doubt(stage)
    assert await outcome(stage) == ("succeeded", 1, 1)


@schedule(**PATIENT)
async def test_a_request_that_lands_at_its_deadline_shows_after_a_later_control(stage):
    stage.provider.lag_s = LAG_S
    await doubt(stage, Fate(lands_s=TIMEOUT_S, reply="error"))
    await confirm(stage, "b")
    assert await outcome(stage) == ("succeeded", 1, 1)


@schedule(**PATIENT)
async def test_at_an_overloaded_provider_the_controls_of_the_same_time_are_the_fast_ones(stage):
    await doubt(stage, Fate(lands_s=TIMEOUT_S, reply="error"))
    await confirm(stage, *"bcd")
    stage.provider.lag_s = 3
    await asyncio.sleep(0.1)
    await confirm(stage, "e")
    assert await outcome(stage) == ("succeeded", 1, 1)


@schedule(**PATIENT)
async def test_a_lag_that_has_broken_its_bound_may_still_grow(stage):
    stage.provider.lag_s = LAG_S
    await confirm(stage, "b")
    await doubt(stage, Fate(lands_s=LAG_S, reply="error"))
    assert await outcome(stage) == ("succeeded", 1, 1)


@schedule(**PATIENT)
async def test_an_effect_in_doubt_that_shows_late_is_a_measurement_too(stage):
    await confirm(stage, "b")
    await asyncio.sleep(1)
    await doubt(stage, Fate(reply="error", lag_s=0.63))
    assert await outcome(stage) == ("succeeded", 1, 1)
    assert (await lag_of(stage)).observed_ms > 1000 * SETTLE_S


@schedule(**PATIENT)
async def test_a_lag_that_was_observed_long_ago_is_still_the_bound(stage):
    stage.provider.lag_s = LAG_S
    await confirm(stage, "b")
    await asyncio.sleep(3)
    stage.provider.lag_s = 0
    await confirm(stage, "c")
    await asyncio.sleep(1)
    stage.provider.lag_s = LAG_S
    await doubt(stage)
    assert await outcome(stage) == ("succeeded", 1, 1)


@schedule(**PATIENT)
async def test_what_a_lagging_provider_never_got_is_sent_again(stage):
    stage.provider.lag_s = LAG_S
    await doubt(stage, DROPPED)
    await confirm(stage, *"bcd")
    assert await outcome(stage) == ("succeeded", 2, 1)
    lag = await lag_of(stage)
    assert (lag.declared_ms, alarms(stage)) == (1000 * SETTLE_S, ["lookup_lags"])
    assert LAG_S <= lag.observed_ms / 1000 <= 1.5 * LAG_S


@schedule(**PATIENT)
async def test_a_lookup_that_has_caught_up_is_trusted_again_and_may_raise_a_new_alarm(stage):
    for key, lag_s in (("b", LAG_S), ("c", 0), ("d", 0)):
        stage.provider.lag_s = lag_s
        await confirm(stage, key)
        await asyncio.sleep(60)
    lag = await lag_of(stage)
    assert not lag.alarmed and lag.observed_ms / 1000 < LAG_S / 2
    stage.provider.lag_s = LAG_S
    await confirm(stage, "e")
    await asyncio.sleep(3)
    assert alarms(stage) == ["lookup_lags"] * 2


@schedule(**PATIENT)
async def test_one_deleted_control_among_others_changes_nothing(stage):
    await confirm(stage, *"bcd")
    await asyncio.sleep(1)
    stage.provider.hides = lambda line: line["purpose"] == "d/0"
    await doubt(stage, DROPPED)
    assert await outcome(stage) == ("succeeded", 2, 1)
    assert alarms(stage) == []


@pytest.mark.parametrize("deleted_after_s", [0, 1])
@schedule(**PATIENT)
async def test_when_the_only_control_was_deleted_the_next_one_restores_trust(
    stage, deleted_after_s
):
    await confirm(stage, "b")
    await asyncio.sleep(deleted_after_s)
    stage.provider.hides = lambda line: line["purpose"] == "b/0"
    await doubt(stage, DROPPED)
    await asyncio.sleep(3)
    assert (stage.record.state, stage.provider.sends.count(stage.key)) == ("reconciling", 1)
    await confirm(stage, "c")
    assert await outcome(stage) == ("succeeded", 2, 1)


@schedule(**PATIENT)
async def test_an_effect_that_was_undone_is_no_control(stage):
    stage.provider.hides = lambda line: line["purpose"] == "b/0"
    await confirm(stage, "b", declines=True)
    await doubt(stage, DROPPED)
    assert await outcome(stage) == ("succeeded", 2, 1)
    assert alarms(stage) == []


@pytest.mark.parametrize("idle_s", [1, 100])
@schedule(**PATIENT)
async def test_a_lookup_that_never_finds_anything_raises_one_alarm_and_proves_nothing(
    stage, idle_s
):
    stage.provider.hides = lambda line: True
    await confirm(stage, *"bcd")
    await asyncio.sleep(idle_s)
    assert alarms(stage) == ["lookup_lags"]
    await doubt(stage)
    assert await outcome(stage) == ("unknown", 1, 1)
    assert stage.record.reason == samples.NO_CONTROL_SHOWN

    stage.provider.hides = None
    await stage.resolve("recheck")
    assert await outcome(stage) == ("succeeded", 1, 1)
    assert alarms(stage) == ["lookup_lags"]


@pytest.mark.parametrize("before", ["", "b", "bcd"])
@schedule(**PATIENT)
async def test_a_lookup_that_lists_only_the_newest_page(stage, before):
    ledger = stage.provider.ledger
    stage.provider.hides = lambda line: line not in ledger[-2:]
    await confirm(stage, *before)
    stage.faults.lookups.extend([(0.005, "fails")] * 6)  # Until it has left that page.
    await doubt(stage)
    await confirm(stage, *"efghi")
    assert await outcome(stage) == ("unknown", 1, 1)


@schedule(type="scoped", **PATIENT)
async def test_a_control_of_another_scope_does_not_outweigh_one_of_its_own(stage):
    def only_acme_lags(line):
        return line["purpose"] in ("a/0", "e/0") and stage.loop.now < line["at"] + LAG_S

    stage.provider.hides = only_acme_lags
    await confirm(stage, *"bcd", scope="globex")
    await doubt(stage)
    await confirm(stage, "e")
    await confirm(stage, "f", scope="globex")
    assert await outcome(stage) == ("succeeded", 1, 1)


@schedule(type="scoped", **PATIENT)
async def test_a_scope_with_no_control_of_its_own_goes_by_the_others(stage):
    stage.provider.lag_s = LAG_S
    await doubt(stage)
    await confirm(stage, "b", scope="globex")
    assert await outcome(stage) == ("succeeded", 1, 1)


@schedule(type="scoped", **PATIENT)
async def test_a_scope_whose_own_controls_show_does_not_wait_for_a_neighbour(stage):
    stage.provider.hides = lambda line: line["purpose"] in ("b/0", "c/0", "f/0")
    await confirm(stage, "e")
    await doubt(stage, DROPPED)
    await asyncio.sleep(TIMEOUT_S + SETTLE_S)
    await confirm(stage, *"bc", scope="globex")
    await confirm(stage, "d")
    await confirm(stage, "f", scope="globex")
    assert await outcome(stage) == ("succeeded", 2, 1)


@pytest.mark.parametrize("lag_s", [3, math.inf])
@schedule(pods=0, **PATIENT)
async def test_controls_outlast_their_pod_and_the_store(stage, lag_s):
    journal, stage.provider.lag_s = Journal(stage), lag_s
    pod = await stage.start()
    await doubt(stage)
    await confirm(stage, "b")
    pod.crash()
    journal.lose()
    await stage.start()
    assert await outcome(stage) == ("unknown" if lag_s == math.inf else "succeeded", 1, 1)


@pytest.mark.parametrize("measured_first", [False, True])
@schedule(**PATIENT)
async def test_an_operators_negative_is_refused_while_the_provider_is_behind(stage, measured_first):
    stage.provider.lag_s = LAG_S
    await confirm(stage, "b")
    await asyncio.sleep(3 if measured_first else 0)
    await doubt(stage)
    await asyncio.sleep(1.1)
    with pytest.raises(BadInput, match="may still take effect" if measured_first else "yet show"):
        await stage.resolve("not_applied", send=1)
    assert await outcome(stage) == ("succeeded", 1, 1)


@schedule(**PATIENT)
async def test_an_operator_can_settle_what_a_broken_lookup_cannot(stage):
    stage.provider.lag_s = math.inf
    await confirm(stage, "b")
    await doubt(stage, DROPPED)
    assert await outcome(stage) == ("unknown", 1, 0)
    await stage.resolve("not_applied", send=1)
    assert await outcome(stage) == ("succeeded", 2, 1)


@pytest.mark.parametrize("lands_s", [5, 59])
@schedule(retention_ms=60_000, breaks=["duplicate_effect", "false_receipt", "alarm"])
async def test_a_send_that_lands_at_any_time_of_the_retention_is_noticed(stage, lands_s):
    await doubt(stage, Fate(lands_s=lands_s, reply="error"))
    await asyncio.sleep(70)
    assert alarms(stage) == ["duplicate"]
    assert sum(key == stage.key for _, key in stage.provider.looked_up) < 20


@schedule(retention_ms=5000)
async def test_late_lookups_and_samples_do_not_keep_an_action_past_its_retention(stage):
    await doubt(stage, DROPPED)
    await confirm(stage, "b")
    await asyncio.sleep(10)
    assert stage.reached["retired: tombstone"] == 2


@schedule(pods=4, **PATIENT)
async def test_the_fleets_lookups_of_samples_are_few_and_their_rate_is_bounded(stage):
    stage.provider.lag_s = math.inf
    await confirm(stage, *map(str, range(40)))
    await asyncio.sleep(15)
    assert len({key for _, key in stage.provider.looked_up}) <= 4 * samples.FIRST_SAMPLES
    assert 30 <= len(stage.provider.looked_up) <= 30 + stage.loop.now


@schedule(pods=0, **PATIENT)
async def test_samples_and_controls_keep_to_the_providers_rate(stage):
    await stage.start(limits={"provider": ProviderLimits(rate=1)})
    stage.provider.lag_s = 4
    await confirm(stage, "b")
    await doubt(stage)
    assert await outcome(stage) == ("succeeded", 1, 1)
    times = [at for at, key in stage.provider.looked_up if key != stage.key]
    assert len(times) >= 2
    assert all(later - at > 0.95 for at, later in pairwise(times))


@schedule(pods=0, **PATIENT)
async def test_a_sample_that_a_limit_kept_from_being_looked_up_may_have_lagged(stage):
    await stage.start(limits={"provider": ProviderLimits(rate=0.6)})
    stage.provider.lag_s = LAG_S
    await confirm(stage, "b")
    await asyncio.sleep(5)
    await doubt(stage)
    assert await outcome(stage) == ("succeeded", 1, 1)


async def restart(stage, after_s):
    stage.pods[-1].stop(1)
    await asyncio.sleep(after_s)
    await stage.start()
    await asyncio.sleep(0.2)


async def seconds_to_a_resend(stage):
    await doubt(stage, DROPPED)
    assert await outcome(stage) == ("succeeded", 2, 1)
    first, second = stage.record.steps[0].sends
    return (second.at_ms - first.at_ms) / 1000


@schedule(reconcile_budget_ms=30_000)
async def test_the_time_for_which_no_sidecar_ran_is_no_lag(stage):
    stage.provider.lag_s = SETTLE_S / 2
    await confirm(stage, "b")
    await asyncio.sleep(0.05)
    await restart(stage, after_s=20)
    await confirm(stage, "c")
    assert await seconds_to_a_resend(stage) < 1
    assert 0 < (await lag_of(stage)).observed_ms <= 1000 * SETTLE_S
    assert alarms(stage) == []


@schedule(reconcile_budget_ms=30_000)
async def test_the_time_until_a_deploy_mended_the_lookup_counts_for_a_few_bounds(stage):
    stage.provider.hides = lambda line: True
    await confirm(stage, "b")
    await asyncio.sleep(20)
    stage.provider.hides = None
    await restart(stage, after_s=0.1)
    await asyncio.sleep(15)
    assert await seconds_to_a_resend(stage) < 10 * (TIMEOUT_S + SETTLE_S)


@schedule(**PATIENT)
async def test_a_script_that_runs_seldom_catches_a_lookup_that_never_finds_anything(stage):
    stage.provider.hides = lambda line: True
    await confirm(stage, "b")
    await restart(stage, after_s=100)
    await doubt(stage)
    assert await outcome(stage) == ("unknown", 1, 1)
    assert alarms(stage) == ["lookup_lags"]


@schedule(**PATIENT)
async def test_what_was_deleted_between_two_runs_of_a_script_is_no_lag(stage):
    stage.provider.hides = lambda line: line["purpose"] == "c/0"
    for key in "bcd":
        await confirm(stage, key)
        await restart(stage, after_s=100)
    assert await seconds_to_a_resend(stage) < 1
    assert alarms(stage) == []


@schedule(**PATIENT)
async def test_a_missing_sample_still_counts_after_crashes_have_stopped_its_lookups(stage):
    def crash_often(change):
        change.record.unfinished_reads = suspects.IN_COMPANY + suspects.ALONE

    stage.provider.lag_s = math.inf
    await confirm(stage, "b")
    await asyncio.sleep(1)
    engine, id = (await stage.command_line()).engine, (await lag_of(stage)).alarmed
    await engine.submit(id, crash_often)
    await asyncio.sleep(2)
    assert (await engine.record(id)).due_ms is None
    await doubt(stage)
    assert await outcome(stage) == ("unknown", 1, 1)
