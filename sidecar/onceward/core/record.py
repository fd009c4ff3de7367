"""What is stored about one action.

These are stored as arrays, by position: a new field goes at the end of its struct, with an
empty default. Values from handlers and agents are JSON bytes, so their numbers stay exact.
"""

from collections.abc import Mapping
from enum import IntEnum, StrEnum
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from onceward.core.budgets import Balance, Charge
from onceward.core.identity import Kind
from onceward.core.states import TERMINAL, State

Fence = tuple[int, int]
"""(epoch, n): names one lease."""
Progress = Literal["moving", "needs a person", "ended"]
UNDO_SUFFIX = ".undo"
NOTICE = "onceward.notice"
"""The type of Onceward's own messages to people. They run as actions, and count as none."""
_MOST_CHARGED = 10
"""The duplicates of one effect that its budgets count."""
DEFAULTS = "\0defaults"
"""Among the remembered values: the defaults that the payload's type filled in."""
NOT_STORED = b""
"""In place of a step's result that could not be stored. A `null` could pass for that result."""


class Stamp(Struct, frozen=True, array_like=True, gc=False):
    """Where a record stands in the store. Version 0 means that it was never stored."""

    epoch: int = 0
    """Rises when a store that lost data is recovered."""
    version: int = 0
    """Rises with every commit, claim and promotion. A renewal leaves it alone."""
    fence: int = 0
    """Rises whenever a lease is granted or revoked. (epoch, fence) names one attempt."""
    lease_until_ms: int = 0
    """On the store's clock; 0 when nobody holds a lease."""
    turn: int = 0
    """The place in its scope's queue; 0 for an action that is not ordered."""
    waiting: bool = False
    """True while an earlier action of its queue has not ended."""


class _Stored(Struct, frozen=True, array_like=True, forbid_unknown_fields=True, gc=False):
    pass


class SendStatus(IntEnum):
    IN_FLIGHT = 0
    AMBIGUOUS = 1
    """It ended in an error or a timeout that proves nothing."""
    LOST = 2
    """Its worker lost the lease."""
    ACCEPTED = 3
    """The provider took it, and will tell the outcome later."""
    APPLIED = 4
    REFUSED = 5
    """Refuted by `NotApplied` or a callback, or never started."""
    REJECTED = 6
    ABSENT = 7
    """Refuted by a lookup or an operator that found nothing."""


class Send(_Stored, frozen=True):
    number: int
    fence: Fence
    """The fence of its lease, or a negative mark if its intent shared admission's commit."""
    at_ms: int
    deadline_ms: int
    status: SendStatus = SendStatus.IN_FLIGHT
    running: bool = False
    """Its effect, or a task or a thread that it started, was not seen to end (R17)."""
    reference: str = ""
    """The provider's own name for a request that it accepted. It is never published."""

    @property
    def open(self) -> bool:
        return self.status <= SendStatus.ACCEPTED


class Terms(_Stored, frozen=True):
    """What an effect's author promised about its provider. 0 means not offered."""

    timeout_ms: int
    settle_ms: int
    key_window_ms: int = 0
    callback_within_ms: int = 0
    lookup: bool = False
    proves_absence: bool = True
    threaded: bool = False
    undo: bool = False
    poll: bool = False


class EffectState(StrEnum):
    OPEN = "open"
    APPLIED = "applied"
    NOT_APPLIED = "not_applied"
    DUPLICATE = "duplicate"


class Sample(_Stored, frozen=True):
    """A confirmed effect on which its lookup is tried (R18)."""

    confirmed_ms: int
    shown_ms: int = 0
    """When a lookup first showed it."""
    missed: bool = False
    """A lookup had not shown it before that."""
    overdue: bool = False
    """A lookup did not show it after `settle` had passed."""

    @property
    def is_missing(self) -> bool:
        return self.missed and not self.shown_ms


class Step(_Stored, frozen=True, omit_defaults=True):
    """One effect of one action, and all that is known about it."""

    name: str
    effect: str
    provider: str
    terms: Terms
    request: bytes
    sends: tuple[Send, ...] = ()
    matches: int = 0
    """How many times the provider is known to have applied it."""
    result: bytes = b"null"
    rejection: str | None = None
    void: bool = False
    """It belongs to a replaced version, and is kept so that late evidence still finds it."""
    lookups: int = 0
    """Since the last send or recheck."""
    looked_at_ms: int = 0
    """When the last lookup that gave an answer began."""
    last_error: str = ""
    rechecked_ms: int = 0
    late_lookup_done: bool = False
    origin: str = ""
    """The module that declares its effect. Dropped with the request, and empty in format 1."""
    sample: Sample | None = None
    lag_ms: int = 0
    """The bound that follows from its lookup's observed lag. It counts if `settle` is less."""
    asked: bool = False
    """The workers have been asked for a later control."""
    charge: Charge | None = None

    @property
    def open(self) -> bool:
        """Until it is applied or every one of its sends is refuted (R2)."""
        if not self.matches:
            for send in self.sends:
                if send.open:
                    return True
        return False

    def send_of(self, fence: Fence) -> Send | None:
        for send in self.sends:
            if send.fence == fence:
                return send
        return None

    @property
    def state(self) -> EffectState:
        if self.matches:
            return EffectState.APPLIED if self.matches == 1 else EffectState.DUPLICATE
        return EffectState.OPEN if self.open else EffectState.NOT_APPLIED

    @property
    def running(self) -> bool:
        """Work that a send left behind may still reach the provider."""
        return any(send.running and send.open for send in self.sends)

    @property
    def is_undercharged(self) -> bool:
        """Evidence has come of more than its budgets count (R21)."""
        if not (self.charge and self.charge.shares):
            return False
        return len(self.charge.tickets) < min(self.matches or self.open, _MOST_CHARGED)

    @property
    def polled(self) -> Send | None:
        """The send that the provider can be asked about by its reference."""
        named = [send for send in self.sends if send.open and send.reference]
        return named[-1] if named and self.terms.poll and not self.matches else None

    def took_effect_ms(self, confirmed_ms: int) -> int:
        """After a resend, what a lookup shows may be an earlier send that was not refused."""
        earlier = [it.at_ms for it in self.sends[:-1] if it.status is not SendStatus.REFUSED]
        return min(earlier, default=confirmed_ms)

    @property
    def needs_late_lookup(self) -> bool:
        """A send that was written off by "no match" may still land late (R3)."""
        return (
            self.terms.lookup
            and not self.late_lookup_done
            and any(send.status is SendStatus.ABSENT for send in self.sends)
        )


class Stop(_Stored, frozen=True):
    """A decision that nothing more is sent. The ending waits for what is open (R9)."""

    state: State
    reason: str


class Approval(_Stored, frozen=True):
    digest: str
    summary: str
    expires_ms: int
    by: str = ""
    """Empty until it is granted."""
    step: str = ""
    """The step that used it."""


class RepairRequest(_Stored, frozen=True):
    type: str
    payload: bytes


class Hold(_Stored, frozen=True):
    """One reason for a quarantine."""

    dependency: str
    incident: str
    generation: int
    reason: str
    observed_ms: int
    by_check: bool = False
    """Raised by the effect's check rather than by an incident."""
    repair: RepairRequest | None = None
    repair_id: str = ""
    repair_state: str = ""
    owner: str = ""
    """Who must act, where the gate cannot get further alone."""
    needs: str = ""
    """The evidence that is needed next."""


class Standing(_Stored, frozen=True):
    """What a release is bound to, beside the action's version."""

    policy: str
    generations: dict[str, int]


class Quarantine(_Stored, frozen=True):
    """The send that is held, and why. It lasts until a release is consumed."""

    step: str
    effect: str
    request: bytes
    standing: Standing
    holds: tuple[Hold, ...]
    since_ms: int
    reviews: int = 0
    review_again: bool = False
    """Something changed during a review, so the next one is due at once."""
    origin: str = ""
    """The module that declares the held effect."""


class Release(_Stored, frozen=True):
    number: int
    version: int
    step: str
    standing: Standing
    authority: str
    issued_ms: int
    expires_ms: int
    verifications: tuple[int, ...] = ()
    approvals: tuple[str, ...] = ()
    mappings: tuple[str, ...] = ()
    waives: tuple[str, ...] = ()
    """The dependencies that an operator's override sets aside."""
    reason: str = ""


class Wait(_Stored, frozen=True):
    """Why an action has no due time. All that have the same one are on one wait list."""

    kind: Literal["pause", "breaker", "limit", "change"]
    name: str = ""
    """The pause's target, or the name of the breaker or the limit."""
    facts: tuple[tuple[str, int], ...] = ()
    """The (name, version) of each fact whose change ends the wait."""
    actions: tuple[tuple[str, Progress], ...] = ()
    """The (id, progress) of each action whose progress ends it."""
    until_ms: int = 0
    """At a breaker or a limit, when it is worth trying again. It is no part of the list's name."""

    @property
    def listed(self) -> "Wait":
        return replace(self, until_ms=0)


class Told(_Stored, frozen=True):
    """What people were last told that an action needs. See `core.notices`."""

    round: int
    needs: tuple[str, ...]
    before: tuple[str, ...]


class Record(Struct, kw_only=True, array_like=True, forbid_unknown_fields=True, gc=False):
    """A rule changes only its own copy of a record, and replaces the values inside it whole."""

    id: str
    stamp: Stamp = Stamp()
    kind: Kind = "action"
    type: str
    key: str
    scope: str = ""
    lane: str
    state: State = State.PENDING
    reason: str = ""
    """Why it is in this state."""
    created_ms: int
    since_ms: int
    due_ms: int | None = None

    version: int = 0
    fingerprint: bytes = b""
    """Empty for an action that was stopped before it arrived."""
    field_marks: bytes = b""
    payload: bytes = b""
    """Dropped at the ending, as are requests and remembered values."""
    proposer: str = ""
    high_consequence: bool = True
    ordered: bool = False
    conceal: tuple[str, ...] = ()
    not_before_ms: int = 0
    expires_ms: int = 0
    traceparent: str = ""
    correlation: str = ""
    target: str = ""
    """The dependency that a repair is to clear, or the effect that a compensation undoes."""
    links: tuple[tuple[str, str], ...] = ()
    """(relation, action id)."""

    attempts: int = 0
    failures: int = 0
    steps: tuple[Step, ...] = ()
    remembered: dict[str, bytes] = {}
    result: bytes = b"null"
    stop: Stop | None = None
    diverged: bool = False
    brake: str = ""
    """The provider to which it could not send."""
    braked: int = 0
    """How often it has been postponed since its last send."""

    approvals: tuple[Approval, ...] = ()
    quarantine: Quarantine | None = None
    release: Release | None = None
    """The active one. All of them are in the history."""
    releases: int = 0
    verifications: int = 0
    last_release: str = ""
    """What allowed the latest gated send, in words."""

    belief: str = ""
    alarms: tuple[str, ...] = ()
    """Those that no operator has acknowledged."""
    signatures: tuple[tuple[str, str], ...] = ()
    """(nonce, delivery) of the signed control events, and the decisions, that were taken."""
    tombstone: bool = False
    erased: bool = False
    entries: int = 0
    """The length of the history, which serves as the revision that an operator saw."""
    history: bytes = b""
    dated_ms: int = 0
    """A low-consequence event's time, if that lay in the future. Retention counts from it."""
    wait: Wait | None = None
    had_effects: bool | None = None
    """Of a tombstone: whether any effect was applied. None if it does not know."""
    parts: Mapping[str, bytes] = {}
    """The parts of its stored form. Like the id and the stamp, this is the store's."""
    origin: str = ""
    """Of a compensation: that of the step which it undoes."""
    alias_of: str = ""
    """It is no action, but points to the one that has its name. See `core.naming.alias`."""
    crashes: int = 0
    """The runs in a row whose worker lost the lease. See `core.rules.suspects`."""
    unfinished_reads: int = 0
    """The lookups or reviews in a row that began, and did not give up their lease."""
    balance: Balance | None = None
    """It is no action, but holds a budget. See `core.rules.budgets`."""
    imported: bool = False
    """Its key was used before Onceward. See `core.rules.imports`."""
    told: Told | None = None

    @property
    def is_action(self) -> bool:
        return not (self.alias_of or self.balance or self.type == NOTICE)

    @property
    def fence(self) -> Fence:
        return self.stamp.epoch, self.stamp.fence

    @property
    def terminal(self) -> bool:
        return self.state in TERMINAL

    @property
    def unarrived(self) -> bool:
        """It is only a stop, which waits for a low-consequence action that may never come."""
        return not (self.fingerprint or self.high_consequence or self.terminal)

    @property
    def open_step(self) -> Step | None:
        for step in self.steps:
            if step.open:
                return step
        return None

    @property
    def applied(self) -> list[Step]:
        return [step for step in self.steps if step.matches]

    @property
    def unstored_step(self) -> Step | None:
        """One that was applied, but whose result could not be stored."""
        return next((step for step in self.steps if step.result == NOT_STORED), None)

    @property
    def handler_type(self) -> str:
        return self.type.removesuffix(UNDO_SUFFIX) if self.kind == "compensation" else self.type

    def step(self, name: str) -> Step | None:
        for step in self.steps:
            if step.name == name:
                return step
        return None
