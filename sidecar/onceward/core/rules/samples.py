"""Testing a lookup on effects that are known to be applied, before its "no match" counts (R18).

A few confirmed effects become samples. A sample keeps its request, and is looked up until it shows,
which measures the lookup's lag. It is listed in an index of its effect and lane, by when it took
effect, and in another of its scope.

Samples also serve as controls. Before "no match" counts for an effect in doubt, the lookup must
show one that was sent after that effect could have landed, or else the newest, which proves that
it has caught up. One that was sent at the same time will not do: at an overloaded provider, those
that get a reply are the fast ones. Afterwards the lookup must show an earlier one, which proves
that it does not list only the newest. A few are tried, since a person may have deleted one.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from onceward.core.change import Change, Policy
from onceward.core.record import Record, Sample, SendStatus, Step
from onceward.core.states import State

FIRST_SAMPLES = 3
SAMPLE_EVERY_MS = 60_000
"""For each effect and lane, in one process."""
NEIGHBOURS = 3
"""The samples on each side of an effect in doubt that are tried as its controls."""
NO_CONTROL_SHOWN = (
    "the lookup does not show confirmed effects of about that time, so it proves no absence"
)
_SOONEST_LOOK_MS = 20
_MOST_BOUNDS = 4


class Confirmed(Struct, frozen=True, gc=False):
    """An effect that can be made a sample, with the request that its ending drops."""

    id: str
    created_ms: int
    step: Step
    at_ms: int

    @property
    def place_ms(self) -> int:
        return self.step.took_effect_ms(self.at_ms)


class Control(Struct, frozen=True):
    record: Record
    step: Step
    sample: Sample

    @property
    def place_ms(self) -> int:
        return self.step.took_effect_ms(self.sample.confirmed_ms)


class Lag(Struct, frozen=True):
    """What is known about the lookup of one effect in one lane."""

    type: str
    lane: str
    effect: str
    provider: str
    declared_ms: int
    """The effect's `settle`."""
    observed_ms: int | None = None
    """How long confirmed effects took to show, at worst. None until one has shown."""
    observed_at_ms: int = 0
    alarmed: str = ""
    """The action that has the alarm `lookup_lags`, until the lookup keeps its bound again."""
    missed_at_ms: int = 0


def confirmed_by(change: Change) -> Confirmed | None:
    """The effect that a reply or callback confirms here. One that a lookup found is biased."""
    was = change.before.open_step if change.before else None
    if not (was and was.terms.lookup and was.terms.proves_absence and was.request):
        return None
    step = change.record.step(was.name)
    for send in step.sends if step else ():
        if send.status is SendStatus.APPLIED:
            return Confirmed(change.id, change.record.created_ms, was, change.now_ms)
    return None


def next_sample_at(due_ms: int, now_ms: int) -> int:
    """When the next sample is due. After a quiet time, the first few are due at once."""
    return max(due_ms, now_ms - (FIRST_SAMPLES - 1) * SAMPLE_EVERY_MS) + SAMPLE_EVERY_MS


def keep(confirmed: Confirmed, change: Change) -> None:
    """Make a confirmed effect a sample."""
    record, was = change.after, confirmed.step
    if record is None or record.erased or record.created_ms != confirmed.created_ms:
        return
    step = record.step(was.name)
    if not (step and step.matches) or step.sample or is_undone(record, step):
        return
    if change.now_ms < confirmed.at_ms + change.policy.reconcile_budget_ms:
        change.put(
            replace(step, request=was.request, origin=was.origin, sample=Sample(confirmed.at_ms))
        )
        if record.terminal:
            due_ms = confirmed.at_ms + _first_wait_ms(change.policy, step)
            record.due_ms = min(due_ms, record.due_ms or due_ms)


def is_undone(record: Record, step: Step) -> bool:
    return step.terms.undo and record.terminal and record.state is not State.SUCCEEDED


def _first_wait_ms(policy: Policy, step: Step) -> int:
    return max(min(step.terms.settle_ms, policy.backoff_ms), _SOONEST_LOOK_MS)


def _overdue_at(policy: Policy, step: Step, sample: Sample) -> int:
    return sample.confirmed_ms + step.terms.settle_ms + 2 * policy.max_skew_ms


def kept_until(policy: Policy, step: Step, sample: Sample) -> int:
    """A sample serves effects sent within one `reconcile_budget`, which may wait one more."""
    return (
        _overdue_at(policy, step, sample) + step.terms.timeout_ms + 2 * policy.reconcile_budget_ms
    )


def next_look(policy: Policy, step: Step, sample: Sample, now_ms: int) -> int | None:
    """When a sample is looked up again or, once it has shown, gives up its request."""
    until_ms, overdue_ms = kept_until(policy, step, sample), _overdue_at(policy, step, sample)
    if now_ms >= until_ms:
        return None
    if sample.shown_ms:
        return until_ms
    age_ms = max((now_ms - sample.confirmed_ms) * 3 // 2, _first_wait_ms(policy, step))
    return min(sample.confirmed_ms + age_ms, overdue_ms if now_ms < overdue_ms else until_ms)


def after_lookup(policy: Policy, step: Step, sample: Sample, shows: bool, at_ms: int) -> Sample:
    if shows:
        return replace(sample, shown_ms=sample.shown_ms or at_ms)
    overdue = sample.overdue or at_ms >= _overdue_at(policy, step, sample)
    return replace(sample, missed=sample.missed or not sample.shown_ms, overdue=overdue)


def _a_few_bounds_ms(step: Step) -> int:
    return _MOST_BOUNDS * (step.terms.timeout_ms + step.terms.settle_ms)


def _lag_ms(policy: Policy, step: Step, sample: Sample, started_ms: int) -> int:
    """How long a sample took to show, less what is more likely to have another cause.

    One that shows after its time has passed tells of a mended lookup. So may one that is older than
    this worker, which began at `started_ms`. One that was never overdue was only looked up late.
    """
    if not (sample.missed and 0 < sample.shown_ms <= kept_until(policy, step, sample)):
        return 0
    lag_ms = sample.shown_ms - sample.confirmed_ms
    if not sample.overdue:
        return min(lag_ms, step.terms.settle_ms)
    return min(lag_ms, _a_few_bounds_ms(step)) if sample.confirmed_ms < started_ms else lag_ms


def observe(
    policy: Policy, lag: Lag | None, was: Control, sample: Sample, now_ms: int, started_ms: int
) -> Lag:
    """The lag after a look at a sample. A lower one takes over slowly, by half in each budget."""
    record, step, budget_ms = was.record, was.step, policy.reconcile_budget_ms
    name = f"{record.target}/undo" if record.kind == "compensation" else step.effect
    declared_ms = step.terms.settle_ms
    lag = lag or Lag(record.handler_type, record.lane, name, step.provider, declared_ms)
    if sample.overdue and not was.sample.overdue:
        if lag.observed_ms is not None and now_ms >= kept_until(policy, step, sample):
            return lag  # The lookup has shown others, so one this old may well have been deleted.
        return replace(lag, alarmed=lag.alarmed or record.id, missed_at_ms=now_ms)
    if was.sample.shown_ms or not sample.shown_ms:
        return lag
    lag_ms = _lag_ms(policy, step, sample, started_ms)
    if lag.observed_ms is None or lag_ms > lag.observed_ms:
        lag = replace(lag, observed_ms=lag_ms, observed_at_ms=now_ms)
    elif now_ms >= lag.observed_at_ms + budget_ms:
        lag = replace(lag, observed_ms=max(lag_ms, lag.observed_ms // 2), observed_at_ms=now_ms)
    mended = declared_ms > lag.declared_ms or sample.confirmed_ms >= lag.missed_at_ms + budget_ms
    alarmed = "" if mended and not sample.overdue else lag.alarmed
    return replace(lag, declared_ms=declared_ms, alarmed=alarmed)


def take_lookup(change: Change, step_name: str, shows: bool, at_ms: int, alarms: bool) -> None:
    """A look at a sample is no event of its action, so it leaves no history but an alarm."""
    step = change.after.step(step_name) if change.after else None
    if step is None or (was := step.sample) is None:
        return
    sample = after_lookup(change.policy, step, was, shows, at_ms)
    change.put(replace(step, sample=sample))
    if alarms and sample.overdue and not was.overdue:
        declared_ms, observed_ms = step.terms.settle_ms, at_ms - was.confirmed_ms
        reason = (
            f"the lookup {'stopped showing' if was.shown_ms else 'did not show'} this effect "
            f"{observed_ms / 1000:g} s after it was confirmed, "
            f"and its settle is {declared_ms / 1000:g} s"
        )
        times = {"declared_ms": declared_ms, "observed_ms": observed_ms}
        change.alarm("lookup_lags", reason, step=step.name, **times)


class Choice(Struct, frozen=True):
    """The controls that one list of samples offers. Of each kind, the lookup must show one."""

    later: list[Control]
    latest: list[Control]
    """With no later one, the newest sample."""
    older: list[Control]
    brackets: bool
    """It has both a later and an earlier one, so other scopes have nothing to add."""

    @property
    def newer(self) -> list[Control]:
        return self.later or [
            it for it in self.latest if it.step.request and not it.sample.shown_ms
        ]


def landed_by(doubted: Step) -> int:
    return doubted.sends[-1].deadline_ms + doubted.terms.settle_ms


def choose(policy: Policy, doubted: Step, samples: Sequence[Control]) -> Choice:
    sent_ms = doubted.sends[-1].at_ms
    ordered = sorted(samples, key=lambda it: it.place_ms)
    since_ms = sent_ms - policy.reconcile_budget_ms
    kept = [it for it in ordered if it.step.request and it.place_ms >= since_ms]
    later = [it for it in kept if it.step.sends[0].at_ms >= landed_by(doubted)]
    earlier = sum(it.place_ms < sent_ms for it in kept)
    # One that is missing may have been deleted, so the next has a say too.
    older = [*reversed(kept[:earlier]), *kept[earlier:]][: max(2, earlier)]
    return Choice(later, [] if later else ordered[-1:], older, bool(later and earlier))


def found_late(record: Record, doubted: Step) -> tuple[Control, Sample] | None:
    """An effect in doubt that showed up past its `settle`, as a sample of the lookup's lag."""
    terms, deadline_ms = doubted.terms, doubted.sends[-1].deadline_ms
    accepted = terms.callback_within_ms or doubted.sends[-1].status is SendStatus.ACCEPTED
    unbounded = accepted or doubted.running or not terms.proves_absence
    if unbounded or doubted.looked_at_ms <= landed_by(doubted):
        return None
    missing = Sample(deadline_ms, missed=True, overdue=True)
    return Control(record, doubted, missing), replace(missing, shown_ms=doubted.looked_at_ms)


def worst_lag_ms(policy: Policy, lags: list[Lag]) -> int:
    """The worst lag of one lookup over its type's names. An unused name's lag decays."""
    latest_ms = max([it.observed_at_ms for it in lags], default=0)
    budget_ms = policy.reconcile_budget_ms
    halved = [(it.observed_ms or 0) >> (latest_ms - it.observed_at_ms) // budget_ms for it in lags]
    return max(halved, default=0)


def bound_for(doubted: Step, observed_ms: int) -> int:
    """The lag to allow for. It is doubled past the declared `settle`, since it may yet grow."""
    return 2 * observed_ms if observed_ms > doubted.terms.settle_ms else observed_ms


def lag_for(policy: Policy, doubted: Step, control: Control, started_ms: int) -> int:
    """How long the effect in doubt may take to show, going by one control.

    It gets as long from its deadline as the control may have taken, whether or not anyone saw that
    one missing. An old control may only have been looked up late, so it counts for a few bounds.
    Where that is more than `settle`, it gets `settle` too, since it may have landed that late.
    """
    declared_ms, sample = doubted.terms.timeout_ms + doubted.terms.settle_ms, control.sample
    at_most_ms = sample.shown_ms - sample.confirmed_ms
    if not sample.missed and sample.shown_ms > kept_until(policy, control.step, sample):
        return 0  # It says nothing of today's lag.
    # A worker that froze confirms an effect long after it was applied.
    due_ms = control.step.sends[-1].deadline_ms + control.step.terms.callback_within_ms
    at_most_ms += min(max(sample.confirmed_ms - due_ms, 0), _a_few_bounds_ms(doubted))
    if control.place_ms < doubted.sends[-1].at_ms - declared_ms:
        at_most_ms = min(at_most_ms, _a_few_bounds_ms(doubted))
    if at_most_ms > doubted.terms.settle_ms:
        at_most_ms += doubted.terms.settle_ms
    return max(at_most_ms, bound_for(doubted, _lag_ms(policy, control.step, sample, started_ms)))
