"""Holds, verifications and releases (R12). Only this file issues or consumes a release.

The gate keeps a send from resting on data that is known to be uncertain. Just before an intent, the
worker reads the incidents on the action's dependencies and runs the effect's check. What it read is
a clearance. If that has no hold, the intent goes ahead. The commit is guarded by the versions of
the incidents, so one that opens in between is not missed.

With a hold, the action is quarantined, and a worker reviews it. A review starts each hold's repair,
if it has one, and runs the dependency's verifier once that repair has ended or the incident is
closed. Until then the action is on a wait list. A finished repair or a closed incident only causes
another review, and never a send.

When every hold is verified in one review, the gate issues a release, and the same worker runs the
handler again. A release names one step, the action's version and the incidents' generations, and it
expires. The intent consumes it. If anything that it names has changed, the action is held again.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from onceward.core.change import Change, clip
from onceward.core.incidents import fact_name
from onceward.core.record import Fence, Hold, Quarantine, Record, Release, Standing, Wait
from onceward.core.rules import approvals, attempts, endings, waits
from onceward.core.states import State


class Clearance(Struct, frozen=True):
    """What was read at the boundary, just before an intent."""

    standing: Standing
    facts: tuple[tuple[str, int], ...]
    """The versions of the dependencies as they were read. They guard the commit."""
    holds: tuple[Hold, ...] = ()
    """The open incidents, and what the check found stale."""
    obsolete: str | None = None
    evidence: str = ""
    """A digest of what a clear check saw."""


class Finding(Struct, frozen=True):
    """One result of a verification."""

    aspect: str
    passed: bool
    detail: str = ""
    digest: str = ""
    """Of the evidence that was compared."""


class Verification(Struct, frozen=True):
    observed_ms: int
    verifier: str
    findings: tuple[Finding, ...]
    mapping: str = ""

    @property
    def passed(self) -> bool:
        return all(finding.passed for finding in self.findings)


class Review(Struct, frozen=True):
    """How one hold stands now, and its verification if it got that far."""

    hold: Hold
    verification: Verification | None = None
    repair: Record | None = None
    waits: bool = False
    """Only its incident or its repair can move it on, so another review before that is no use."""

    @property
    def passed(self) -> bool:
        return self.verification is not None and self.verification.passed


_NO_CLEARANCE = Clearance(Standing("", {}), ())


def blocked(record: Record, step: str, clearance: Clearance, now_ms: int) -> bool:
    """Whether this send lacks a valid release that it needs."""
    if not (clearance.holds or record.quarantine):
        return False
    active = record.release
    return not (
        active
        and now_ms < active.expires_ms
        and (active.version, active.step) == (record.version, step)
        and active.standing == clearance.standing
        and active.approvals == _approvals_for(record, step)
        and all(hold.dependency in active.waives for hold in clearance.holds if hold.by_check)
    )


def pass_through(
    change: Change, step: str, effect: str, request: bytes, clearance: Clearance | None
) -> int | None:
    """Consume a release for this send and return its number, or end the attempt."""
    record = change.record
    clearance = clearance or _NO_CLEARANCE
    change.require_facts(clearance.facts)
    used = [approval for approval in record.approvals if approval.step in ("", step)]
    if clearance.obsolete is not None:
        endings.mark_stopped(change, State.SUPERSEDED, clearance.obsolete)
    elif any(change.now_ms >= approval.expires_ms for approval in used):
        endings.mark_stopped(change, State.EXPIRED, "its approval lapsed")
    if endings.end_if_stopped(change):
        return None
    if approvals.awaited(record):
        change.park(State.AWAITING_APPROVAL, None)
        return None
    if blocked(record, step, clearance, change.now_ms):
        _quarantine(change, step, effect, request, clearance)
        return None

    active = record.release or _issue(change, step, clearance.standing, "gate")
    change.note("release_consumed", release=active.number, evidence=clearance.evidence)
    record.last_release = _in_words(active, [approval.by for approval in used])
    record.release = record.quarantine = None
    record.approvals = tuple(replace(a, step=a.step or step) for a in record.approvals)
    return active.number


def _quarantine(
    change: Change, step: str, effect: str, request: bytes, clearance: Clearance
) -> None:
    record = change.record
    # Its turn under a limit has come, and during a backoff another would take it, every time.
    outwaited = record.braked and record.release and record.release.expires_ms <= change.now_ms
    endings.void_release(change, "it expired, or what it was issued on has changed")
    earlier = record.quarantine or Quarantine("", "", b"", clearance.standing, (), change.now_ms)
    holds = merge(earlier.holds, clearance.holds)
    record.quarantine = replace(
        earlier, step=step, effect=effect, request=request, standing=clearance.standing, holds=holds
    )
    new = _note_new(change, earlier.holds, holds)
    unsettled = record.open_step
    if unsettled and unsettled.terms.lookup:
        endings.route(change, "it is held, so its open effect is read instead of sent again")
        return
    delay_ms = 0 if new or outwaited else change.policy.backoff(record.id, earlier.reviews)
    change.park(State.QUARANTINED, change.now_ms + delay_ms, holds[0].reason)
    if new:
        change.announce()


def merge(known: Sequence[Hold], seen: Sequence[Hold]) -> tuple[Hold, ...]:
    """A hold that is known keeps its progress, unless its incident has a new generation."""
    holds = {_name(hold): hold for hold in known}
    for hold in seen:
        old = holds.get(_name(hold))
        if old is None or (not hold.by_check and old.generation != hold.generation):
            holds[_name(hold)] = hold
        elif old.repair is None:
            holds[_name(hold)] = replace(old, repair=hold.repair)
    return tuple(holds.values())


def _name(hold: Hold) -> tuple[str, str]:
    # A check holds a dependency once, so a repair that did not help is not asked for again.
    return hold.dependency, "" if hold.by_check else hold.incident


def _note_new(change: Change, known: Sequence[Hold], holds: Sequence[Hold]) -> bool:
    seen = {(_name(hold), hold.by_check or hold.generation) for hold in known}
    new = [hold for hold in holds if (_name(hold), hold.by_check or hold.generation) not in seen]
    for hold in new:
        observer = "check" if hold.by_check else "incident"
        change.note("held", **_about(hold), reason=hold.reason, observer=observer)
    return bool(new)


def _about(hold: Hold) -> dict[str, Any]:
    return {"dependency": hold.dependency, "incident": hold.incident, "generation": hold.generation}


def judge(
    hold: Hold, repair: Record | None, trouble: str, is_open: bool, has_verifier: bool, owner: str
) -> Review:
    """Whether a hold can be verified now, or what it waits for.

    `trouble` is why its repair could not be created, and `is_open` whether its incident is open.
    """
    if repair and repair.terminal and repair.state is not State.SUCCEEDED:
        trouble = f"its repair ended as {repair.state}: {repair.reason}"
    elif repair and not repair.terminal and (is_open or hold.by_check):
        stuck = waits.progress_of(repair) == "needs a person"
        hold = replace(
            hold, needs=f"the end of the repair {repair.id}", owner=owner if stuck else ""
        )
        return Review(hold, repair=repair, waits=True)
    if is_open and (trouble or not (repair and has_verifier)):
        cause = trouble or f"it has no {'verifier' if repair else 'repair'}"
        needs = f"the incident to be closed, or reopened with a repair ({cause})"
        return Review(replace(hold, needs=clip(needs), owner=owner), repair=repair, waits=True)
    return Review(replace(hold, needs=clip(trouble), owner=owner if trouble else ""), repair=repair)


def verified(review: Review, verification: Verification, owner: str) -> Review:
    hold = review.hold
    if failed := [f"{it.aspect} ({it.detail})" for it in verification.findings if not it.passed]:
        needs = ["a passing verification of " + ", ".join(failed), hold.needs]
        hold = replace(hold, needs=clip("; ".join(filter(None, needs))), owner=owner)
    return replace(review, hold=hold, verification=verification)


def conclude_review(
    change: Change,
    fence: Fence,
    clearance: Clearance,
    reviews: Sequence[Review],
) -> bool:
    """Record a review, and release only if every hold was verified clean in it.

    True if an attempt has begun. It keeps the lease, so that its release cannot expire in a queue.
    """
    record = change.require_lease(fence)
    change.require_facts(clearance.facts)
    before = record.quarantine
    assert before
    if clearance.obsolete is not None:
        endings.stop(change, State.SUPERSEDED, clearance.obsolete)
        return False
    holds = tuple(review.hold for review in reviews)
    news = _note_new(change, before.holds, holds)
    record.quarantine = replace(
        before, holds=holds, standing=clearance.standing, reviews=before.reviews + 1
    )
    clean = all(review.passed for review in reviews)
    known = {_name(hold): hold for hold in before.holds}
    first = record.verifications + 1
    for review in reviews:
        hold, old = review.hold, known.get(_name(review.hold))
        if hold.repair_id and (old is None or _repair(old) != _repair(hold)):
            change.link("repair", hold.repair_id)
            attempt = review.repair.attempts if review.repair else 0
            change.note("repair", **_about(hold), **_repair(hold), attempt=attempt)
        if review.verification and (clean or old is None or old.needs != hold.needs):
            _note_verification(change, hold, review.verification)
        news |= bool(hold.owner) and (old is None or old.owner != hold.owner)

    if clean:
        numbers = tuple(range(first, record.verifications + 1))
        mappings = tuple(
            filter(None, [it.verification and it.verification.mapping for it in reviews])
        )
        _issue(
            change,
            before.step,
            clearance.standing,
            "gate",
            verifications=numbers,
            mappings=mappings,
        )
        change.move(State.PENDING, "released")
        change.announce()
        attempts.start(change)
        return True
    due_ms = change.now_ms if before.review_again else None
    if not before.review_again and not all(review.waits or review.passed for review in reviews):
        due_ms = change.now_ms + change.policy.backoff(record.id, before.reviews + 1)
    repairs = [it.repair for it in reviews if it.repair and not it.repair.terminal]
    actions = tuple([(it.id, waits.progress_of(it)) for it in repairs])
    # Only the dependencies that hold it, so that actions which differ in others share one list.
    held_on = {fact_name(hold.dependency) for hold in holds}
    facts = tuple([fact for fact in clearance.facts if fact[0] in held_on])
    wait = Wait("change", facts=facts, actions=actions)
    if wait.facts or wait.actions:
        waits.join(change, State.QUARANTINED, holds[0].reason, wait, due_ms)
    else:  # Only a check holds it, and it asks that check again.
        change.park(State.QUARANTINED, due_ms, holds[0].reason)
    if news:
        change.announce()
    return False


def _repair(hold: Hold) -> dict[str, Any]:
    return {"repair": hold.repair_id, "state": hold.repair_state}


def _note_verification(change: Change, hold: Hold, verification: Verification) -> None:
    change.record.verifications += 1
    (change.note if verification.passed else change.note_repeat)(
        "verification",
        verification=change.record.verifications,
        passed=verification.passed,
        repair=hold.repair_id,
        **_about(hold),
        **msgspec.to_builtins(verification),
    )


def override(change: Change, by: str, waives: tuple[str, ...], reason: str) -> None:
    """Let the held send go on to its check and its intent, on an operator's word."""
    held = change.record.quarantine
    assert held
    _issue(change, held.step, held.standing, by, waives=waives, reason=reason)
    change.park(State.PENDING, change.now_ms, "released", by)
    change.announce()


def _issue(
    change: Change, step: str, standing: Standing, authority: str, **grounds: Any
) -> Release:
    record = change.record
    assert record.release is None, "at most one release is active"
    record.releases += 1
    record.release = issued = Release(
        record.releases,
        record.version,
        step,
        standing,
        authority,
        issued_ms=change.now_ms,
        expires_ms=change.now_ms + change.policy.release_ttl_ms,
        approvals=_approvals_for(record, step),
        **grounds,
    )
    change.note(
        "released",
        "" if authority == "gate" else authority,
        release=issued.number,
        version=issued.version,
        step=step,
        policy=standing.policy,
        generations=standing.generations,
        authority=authority,
        expires_ms=issued.expires_ms,
        approvals=issued.approvals,
        **grounds,
    )
    return issued


def _approvals_for(record: Record, step: str) -> tuple[str, ...]:
    return tuple(a.digest for a in record.approvals if a.step in ("", step))


def _in_words(release: Release, approvers: list[str]) -> str:
    grounds = [f"verification {number} passed" for number in release.verifications]
    if release.waives:
        waived = ", ".join(release.waives)
        grounds.append(f"{release.authority} overrode the hold on {waived}: {release.reason}")
    grounds += [f"{approver} approved" for approver in approvers]
    return f"release {release.number}: " + ("; ".join(grounds) or "nothing held it")
