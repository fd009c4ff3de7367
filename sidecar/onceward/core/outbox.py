"""The events that Onceward publishes: one receipt for an ending, and notices of state."""

from typing import Generic, Literal, TypeVar

from msgspec import Raw, Struct

from onceward.core.explanation import Explanation, explain, is_partial
from onceward.core.policy import Policy
from onceward.core.record import Record
from onceward.core.states import State
from onceward.core.times import iso
from onceward.core.view import ActionName, EffectView, Link, effects_of, links_of, name_of

MAX_EFFECT_RESULTS_BYTES = 256 * 1024
"""Past this in all, a receipt leaves its effects' results out, to fit in a Kafka record."""

Data = TypeVar("Data")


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


class Notice(Struct, gc=False):
    action: ActionName
    state: State
    explanation: Explanation
    alarm: str
    """Empty, or `duplicate`, `contradiction`, `repair_failed` or `compensation_failed`."""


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


def receipt_of(record: Record, policy: Policy) -> Envelope[Receipt]:
    effects = effects_of(record)
    if sum(len(step.result) for step in record.steps) > MAX_EFFECT_RESULTS_BYTES:
        for effect in effects:
            effect.result = Raw(b"null")
    receipt = Receipt(
        name_of(record),
        record.state,
        Raw(record.result),
        record.reason,
        is_partial(record),
        effects,
        record.attempts,
        links_of(record),
    )
    return _envelope(record, policy, "onceward.receipt", "receipt", record.since_ms, receipt)


def notice_of(record: Record, policy: Policy, now_ms: int, alarm: str) -> Envelope[Notice]:
    notice = Notice(name_of(record), record.state, explain(record, policy), alarm)
    suffix = f"{record.stamp.epoch}-{record.stamp.version}-{record.entries}"
    return _envelope(record, policy, "onceward.state", suffix, now_ms, notice)


def _envelope(
    record: Record, policy: Policy, type: str, suffix: str, at_ms: int, data: Data
) -> Envelope[Data]:
    return Envelope(
        "1.0",
        f"{record.id}-{suffix}",
        f"/onceward/{policy.namespace}",
        type,
        record.id,
        iso(at_ms),
        "application/json",
        data,
        record.traceparent,
    )
