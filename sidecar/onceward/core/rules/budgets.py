"""Budgets: no effect is sent that would take one past its limit (R21).

A budget's balance is a record of its own, which is committed and recovered like any other. It may
lie on another shard than the action, so the two never change in one commit. The action's record
decides, and the balance follows it.

A worker first puts a reservation into each balance, under a ticket that names its lease. Its intent
then stores that ticket in the step. From there on, whoever reads the action can tell what became of
the reservation (`fate`). It is spent if the effect was applied, and kept while the effect is open.
It is void if the effect was refuted, or if the lease ended with no intent. Spent and void are
final, so any process may act on them, at any time and more than once.

Whoever commits an outcome passes it on to the balances. If that is lost, the next action that finds
no room reads the actions behind the reservations, and so does a sweep. An action is refused only
for what is spent or open. For a reservation that has no intent yet, it waits. All take their
balances in the order of their ids, so no two wait for each other.

An open effect counts however old it is, and a spent one from a time when it was known to be
applied. So the provider's own time for it lies within the period for which it counts.
"""

from collections.abc import Collection, Mapping
from decimal import Decimal
from functools import partial
from typing import Literal, TypeVar

from msgspec import Struct, json
from msgspec.structs import replace

from onceward.core.budgets import (
    FOR_EVER_MS,
    Balance,
    Charge,
    Reservation,
    Share,
    Ticket,
    scope_digest,
    total,
)
from onceward.core.change import Change, Policy
from onceward.core.identity import external_key
from onceward.core.indexes import forgotten_at
from onceward.core.record import Fence, Record, Send, SendStatus, Step
from onceward.core.rules import endings, gate, reconciliation, sends
from onceward.core.states import State

T = TypeVar("T")
Fate = Literal["undecided", "open", "spent", "void"]
Verdict = Literal["taken", "refused", "needs_review", "crowded"]

MAX_RESERVING = 1000
"""The actions that can have a reservation in one budget at once. Any more wait."""
_SLOTS = 100
"""What is spent within one such part of a window is kept as one amount."""
_REFUSED = "\0over budget:"
"""Among the remembered values, before the start of a step's key."""


class OnBalance(partial[T]):
    """Marks a rule as one for a balance. Other rules are not given a balance's record."""


class Claim(Struct, frozen=True):
    """One budget, as an effect has named it."""

    name: str
    limit: Decimal
    share: Share


class Refusal(Struct, frozen=True, array_like=True):
    budget: str
    """Empty where the effect's `budgets` function raised `Rejected`."""
    reason: str


def refusal_of(claim: Claim) -> Refusal:
    """It does not tell what is used, since other customers may share the budget."""
    share = claim.share
    per = "" if share.per_ms == FOR_EVER_MS else f" per {share.per_ms / 1000:.12g} s"
    reason = f"{share.amount:f} more would exceed the budget {claim.name!r}"
    return Refusal(claim.name, f"{reason}, whose limit is {claim.limit:f}{per}")


# The action's side


def stored_refusal(record: Record, step_name: str) -> Refusal | None:
    """A refusal replays like a rejection (R6), unless evidence of an earlier send outweighs it."""
    raw = record.remembered.get(_REFUSED + _key_start(record, step_name))
    step = record.step(step_name)
    if raw is None or (step and (step.open or step.matches)):
        return None
    return json.decode(raw, type=Refusal)


def intend(
    answer: Charge | Refusal | None,
    change: Change,
    fence: Fence,
    intent: sends.SendIntent,
    clearance: gate.Clearance | None,
) -> Send | Refusal | None:
    """`sends.intend`, given the budgets' answer. They are not asked about an open effect."""
    record = change.require_lease(fence)
    step = record.step(intent.step)
    is_new = not (step and (step.open or step.matches or step.rejection is not None))
    if is_new and not isinstance(answer, Charge):
        if endings.end_if_stopped(change):
            return None
        if answer is None:
            endings.route(change, "evidence settled the step meanwhile")
            return None
        if not (clearance and _gate_comes_first(change, intent.step, clearance)):
            mark = _REFUSED + _key_start(record, intent.step)
            record.remembered = record.remembered | {mark: json.encode(answer)}
            change.note("over_budget", step=intent.step, reason=answer.reason)
            return answer
    send = sends.intend(change, fence, intent, clearance)
    if send and is_new:
        late, step = _shares_if_late(step), record.step(intent.step)
        assert step and isinstance(answer, Charge), "no effect is sent without its reservation"
        if late:
            answer = replace(answer, shares=_largest([*late, *answer.shares]))
        change.put(replace(step, charge=answer if answer.shares else None))
    return send


def _shares_if_late(step: Step | None) -> tuple[Share, ...]:
    """What a send that was judged absent would take, should it land after all."""
    may_land = step and any(send.status is SendStatus.ABSENT for send in step.sends)
    return step.charge.shares if step and step.charge and may_land else ()


def _largest(shares: list[Share]) -> tuple[Share, ...]:
    """Versions share their external key, so late evidence does not say whose amount it is."""
    by_balance = {it.balance: it for it in sorted(shares, key=lambda it: it.amount)}
    return tuple([by_balance[id] for id in sorted(by_balance)])


def _gate_comes_first(change: Change, step_name: str, clearance: gate.Clearance) -> bool:
    """A send that is held or obsolete is not due, so it is too early to refuse it."""
    held = gate.blocked(change.record, step_name, clearance, change.now_ms)
    return held or clearance.obsolete is not None


def adopt(change: Change, step_name: str, ticket: Ticket) -> None:
    """Count a step once more, on late evidence. The ticket is for one version of the record."""
    record = change.after
    step = record.step(step_name) if record else None
    is_current = record and (record.stamp.epoch, record.stamp.version) == ticket[:2]
    if is_current and step and step.charge and step.is_undercharged:
        charge = replace(step.charge, tickets=(*step.charge.tickets, ticket))
        change.put(replace(step, charge=charge))


def fate(record: Record, reservation: Reservation, policy: Policy, now_ms: int) -> Fate:
    """What became of a reservation. An old copy of the record can only leave it undecided."""
    ticket, stamp = reservation.ticket, record.stamp
    step = next(
        (it for it in record.steps if _key_start(record, it.name) == reservation.step), None
    )
    if step and step.charge and ticket in step.charge.tickets:
        # An action that ended as `unverifiable` will never tell, so it is taken to have spent.
        given_up = record.terminal and now_ms >= reconciliation.absence_is_proof_at(policy, step)
        return "spent" if step.matches or given_up else "open"
    if ticket[0] and not stamp.epoch:  # The store has since moved to `fsync`, which has no epochs.
        return "void"
    if ticket[2]:
        return "void" if (stamp.epoch, stamp.version) > ticket[:2] else "undecided"
    if record.fence == ticket[:2]:
        was_sent = step and step.sends[-1].fence == record.fence
        was_refused = _REFUSED + reservation.step in record.remembered
        return "void" if was_sent or was_refused else "undecided"
    return "void" if record.fence > ticket[:2] else "undecided"


def newly_settled(change: Change) -> list[Step]:
    """The steps whose budgets must hear of this change."""
    before, record = change.before, change.record
    found = []
    for step in record.steps:
        was = before.step(step.name) if before else None
        is_news = not was or (was.matches, was.charge) != (step.matches, step.charge)
        if step.is_undercharged or (step.charge and (record.terminal if step.open else is_news)):
            found.append(step)
    return found


def _key_start(record: Record, step_name: str) -> str:
    return external_key(record.id, step_name)[:8]


# The balance's side


def reservation_for(
    record: Record, step_name: str, ticket: Ticket, share: Share, now_ms: int
) -> Reservation:
    return Reservation(
        _key_start(record, step_name), ticket, share.amount, record.created_ms, now_ms
    )


def reserve(
    action: Record,
    reservation: Reservation,
    claim: Claim,
    known_open: Collection[tuple[str, Reservation]],
    change: Change,
) -> Verdict:
    """`needs_review` means that it depends on reservations that are not known to be open."""
    balance, per_ms = _balance(change), claim.share.per_ms
    if change.after:  # Also if it is refused, or a shorter window would forget what refused it.
        _take_terms(change, claim.limit, per_ms)
    if reservation in balance.reserved.get(action.id, ()):
        return "taken"
    needed = total([balance.spent_within(per_ms, change.now_ms), reservation.amount])
    still_open = [it.amount for id, it in known_open if it in balance.reserved.get(id, ())]
    if total([needed, *still_open]) > claim.limit:
        return "refused"
    if total([needed, balance.reserved_amount()]) > claim.limit:
        return "needs_review"
    if len(balance.reserved) >= MAX_RESERVING:
        return "crowded"
    add(action.id, reservation, per_ms, change)
    _take_terms(change, claim.limit, per_ms)
    scope, type = scope_digest(action.scope), action.handler_type
    change.record.balance = replace(_balance(change), name=claim.name, type=type, scope=scope)
    return "taken"


def _take_terms(change: Change, limit: Decimal, per_ms: int) -> None:
    change.record.balance = replace(_covering(_balance(change), per_ms), limit=limit, per_ms=per_ms)


def _covering(balance: Balance, per_ms: int) -> Balance:
    shortest_ms, longest_ms = min(balance.shortest_ms, per_ms), max(balance.longest_ms, per_ms)
    return replace(balance, shortest_ms=shortest_ms, longest_ms=longest_ms)


def add(action_id: str, reservation: Reservation, per_ms: int, change: Change) -> None:
    """Reserve without checking the limit."""
    if change.after is None:
        # The journal tells the lives of an id apart by this time, so the store must agree with it.
        change.not_after_ms = change.now_ms + change.policy.max_skew_ms
        change.after = change.record = Record(
            id=change.id,
            type="",
            key="",
            lane="budget",
            state=State.SUPERSEDED,  # The store deletes only what has ended.
            created_ms=change.now_ms,
            since_ms=change.now_ms,
            balance=Balance(per_ms=per_ms),
        )
    balance = _balance(change)
    others = [it for it in balance.reserved.get(action_id, ()) if it != reservation]
    change.retire, change.record.since_ms = "no", change.now_ms
    reserved = balance.reserved | {action_id: (*others, reservation)}
    change.record.balance = replace(_covering(balance, per_ms), reserved=reserved)


def follow(action: Record, latest_ms: int, change: Change) -> None:
    """Settle an action's reservations by its record, which was read no later than `latest_ms`."""
    own = _balance(change).reserved.get(action.id, ())
    own = tuple([it for it in own if it.created_ms == action.created_ms])
    fates = {(action.id, it): fate(action, it, change.policy, latest_ms) for it in own}
    settle(fates, latest_ms, change)


def settle(
    fates: Mapping[tuple[str, Reservation], Fate | None], latest_ms: int, change: Change
) -> None:
    """A fate is None where the action is no longer in the store."""
    balance, policy = _balance(change), change.policy
    at_ms = latest_ms + 2 * policy.max_skew_ms  # Another shard's clock may judge it.
    reserved, amounts = dict(balance.reserved), []
    for (id, reservation), found in fates.items():
        if found in ("undecided", "open") or reservation not in reserved.get(id, ()):
            continue
        if rest := tuple([it for it in reserved.pop(id) if it != reservation]):
            reserved[id] = rest
        # An action that has gone sooner than retention allows was lost before any intent of it.
        may_have_sent = not found and reservation.at_ms < policy.remembers_from_ms(at_ms)
        if found == "spent" or may_have_sent:
            amounts.append(reservation.amount)
    if change.after:
        spent = _spend(balance, total(amounts), at_ms, change.now_ms) if amounts else balance.spent
        change.record.balance = replace(balance, reserved=reserved, spent=spent)


def _spend(
    balance: Balance, amount: Decimal, at_ms: int, now_ms: int
) -> tuple[tuple[int, Decimal], ...]:
    """Add to what is spent. Merged amounts take the later time, so none expires early."""
    spent = [it for it in balance.spent if it[0] >= now_ms - balance.longest_ms]
    slot_ms = max(1, balance.shortest_ms // _SLOTS)
    if spent and at_ms // slot_ms <= spent[-1][0] // slot_ms:
        last_ms, last = spent.pop()
        at_ms, amount = max(at_ms, last_ms), total([last, amount])
    spent.append((at_ms, amount))
    if len(spent) > 2 * _SLOTS:  # Its windows differ. Join the two that are closest for their age.
        n = min(
            range(1, len(spent) - 2),
            key=lambda n: (spent[n + 1][0] - spent[n - 1][0]) / (at_ms - spent[n + 1][0]),
        )
        spent[n : n + 2] = [(spent[n + 1][0], total([spent[n][1], spent[n + 1][1]]))]
    return tuple(spent)


def retire(change: Change) -> None:
    """Delete a balance in which nothing counts any more."""
    record = change.after
    if record and not _balance(change).reserved and forgotten_at(record) <= change.now_ms:
        change.retire = "delete"


def erase(scope: str, change: Change) -> None:
    """Drop the name, which may be a customer's. The amounts stay, so no money is freed."""
    if (balance := _balance(change)).scope == scope_digest(scope):
        change.record.balance = replace(balance, name="", scope="")


def _balance(change: Change) -> Balance:
    if change.after is None:
        return Balance()
    assert change.after.balance, "an action has the id of a budget"
    return change.after.balance
