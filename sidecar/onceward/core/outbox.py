"""The events that Onceward publishes: one receipt for an ending, changes of state, and history."""

from collections.abc import Iterator
from typing import Generic, Literal, TypeVar

from msgspec import Raw, Struct
from msgspec.structs import replace

from onceward.core.change import Policy
from onceward.core.history import Chained, action_secret, canonical, chain_of, keyed
from onceward.core.indexes import is_partial
from onceward.core.record import Record
from onceward.core.states import State
from onceward.core.text import iso
from onceward.core.view import (
    ActionName,
    EffectView,
    Explanation,
    Link,
    effects_of,
    explain,
    links_of,
    name_of,
)

# With a handler's result, all of these together fit in a Kafka record.
MAX_EFFECT_RESULTS_BYTES = 256 * 1024
"""Past this in all, a receipt leaves its effects' results out."""
MAX_HISTORY_BYTES = 256 * 1024
"""Past this, a receipt leaves its entries out, and a history event is cut into parts."""

_SURELY_FITS_BYTES = MAX_HISTORY_BYTES // 16  # As stored. No entry grows so much as JSON.
_NULL = Raw(b"null")

Data = TypeVar("Data")


class Intent(Struct, gc=False):
    """What was asked for."""

    by: str
    at: str
    payload_digest: str
    """Keyed. Empty for a compensation, and for an action that was stopped before it arrived."""


class Receipt(Struct, gc=False):
    action: ActionName
    state: State
    result: Raw
    reason: str
    partial: bool
    """True if it did not succeed although some effects were applied."""
    effects: list[EffectView]
    attempts: int
    links: list[Link]
    intent: Intent
    concealed: tuple[str, ...]
    """What the handler keeps out of events: `key`, `result` or both."""
    entries: int
    """The length of the history at the ending."""
    head: str
    """The hash of its last entry."""
    history: list[Chained]
    """Attempts, sends, evidence, repairs, verifications and approvals. Empty if too long."""


class Notice(Struct, gc=False):
    action: ActionName
    state: State
    explanation: Explanation
    alarm: str
    """Empty, or `duplicate`, `contradiction`, `lookup_lags`, `repair_failed` or
    `compensation_failed`."""


class History(Struct, gc=False):
    """Some of an ended action's entries, with their text."""

    action: ActionName
    digest_key: str
    """In hex. Empty, like every text, for an action that conceals anything or was erased."""
    history: list[Chained]


class Envelope(Struct, Generic[Data], omit_defaults=True, gc=False):
    specversion: Literal["1.0"]
    id: str
    source: str
    type: str
    subject: str
    time: str
    datacontenttype: Literal["application/json"]
    data: Data
    traceparent: str = ""
    correlationid: str = ""
    """The action's. It is left out where the key is concealed, since it may quote the key."""
    sealedby: str = ""
    """The name of the key that signed it, where one is configured."""
    sealpath: str = ""
    seal: str = ""


def receipt_of(record: Record, policy: Policy, secret: bytes = b"") -> Envelope[Receipt]:
    """`secret` is the namespace's key for digests."""
    own = action_secret(secret, record.id)
    shown = _concealed(record, own) if record.conceal else record
    effects = effects_of(shown)
    if sum([len(step.result) for step in shown.steps]) > MAX_EFFECT_RESULTS_BYTES:
        for effect in effects:
            effect.result = _NULL
    chain = chain_of(record, own)
    fits = len(record.history) < _SURELY_FITS_BYTES or len(canonical(chain)) < MAX_HISTORY_BYTES
    receipt = Receipt(
        name_of(shown),
        record.state,
        Raw(shown.result),
        shown.reason,
        is_partial(record),
        effects,
        record.attempts,
        links_of(record),
        Intent(record.proposer, iso(record.created_ms), payload_digest(record, own)),
        record.conceal,
        len(chain),
        chain[-1].hash,
        chain if fits else [],
    )
    return _envelope(record, policy, "onceward.receipt", "receipt", record.since_ms, receipt)


def payload_digest(record: Record, own: bytes) -> str:
    return keyed(own, record.fingerprint) if record.fingerprint else ""


def state_event_of(
    record: Record, policy: Policy, now_ms: int, alarm: str, secret: bytes = b""
) -> Envelope[Notice]:
    shown = _concealed(record, action_secret(secret, record.id)) if record.conceal else record
    notice = Notice(name_of(shown), record.state, explain(shown, policy), alarm)
    suffix = f"{record.stamp.epoch}-{record.stamp.version}-{record.entries}"
    return _envelope(record, policy, "onceward.state", suffix, now_ms, notice)


def history_events(
    record: Record, policy: Policy, now_ms: int, skip: int, secret: bytes
) -> Iterator[Envelope[History]]:
    """The entries after the first `skip`."""
    own = action_secret(secret, record.id)
    name = name_of(_concealed(record, own) if record.conceal else record)
    with_text = not (record.conceal or record.erased)
    chain = chain_of(record, own, with_text=with_text)[skip:]
    for part in [chain] if len(record.history) < _SURELY_FITS_BYTES else _parts(chain):
        data = History(name, own.hex() if with_text else "", part)
        suffix = f"history-{record.stamp.epoch}-{part[0].n}"
        yield _envelope(record, policy, "onceward.history", suffix, now_ms, data)


def _parts(chain: list[Chained]) -> Iterator[list[Chained]]:
    part: list[Chained] = []
    size = 0
    for link in chain:
        link_size = len(canonical(link))
        if part and size + link_size > MAX_HISTORY_BYTES:
            yield part
            part, size = [], 0
        part.append(link)
        size += link_size
    yield part


def _concealed(record: Record, own: bytes) -> Record:
    """A copy that is fit to publish. Any free text may quote a key or a result, so it goes too."""
    shown = replace(
        record,
        reason="",
        last_release="",
        steps=tuple(replace(step, last_error="") for step in record.steps),
        approvals=tuple(replace(approval, summary="") for approval in record.approvals),
    )
    if held := record.quarantine:
        holds = tuple(replace(hold, reason="", needs="concealed") for hold in held.holds)
        shown.quarantine = replace(held, holds=holds)
    if "key" in record.conceal:  # The scope is often a part of the key.
        shown.key = record.key and keyed(own, record.key.encode())
        shown.scope = record.scope and keyed(own, record.scope.encode())
    if "result" in record.conceal:
        shown.result = b"null"
        shown.steps = tuple(replace(step, result=b"null") for step in shown.steps)
    return shown


def event_id(record: Record, suffix: str) -> str:
    """A low-consequence action's id can be used again, so its events also name its creation."""
    created = "" if record.high_consequence else f".{record.created_ms}"
    return f"{record.id}{created}-{suffix}"


def _envelope(
    record: Record, policy: Policy, type: str, suffix: str, at_ms: int, data: Data
) -> Envelope[Data]:
    return Envelope(
        "1.0",
        event_id(record, suffix),
        f"/onceward/{policy.namespace}",
        type,
        record.id,
        iso(at_ms),
        "application/json",
        data,
        record.traceparent,
        "" if "key" in record.conceal else record.correlation,
    )
