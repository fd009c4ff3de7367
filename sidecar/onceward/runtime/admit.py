"""Turning an event into an action, whichever way it came."""

import re
from collections.abc import Awaitable
from typing import Any

from msgspec import Struct

from onceward.core import jsonvalue
from onceward.core.change import Change
from onceward.core.identity import KeyRule, action_id, key_text
from onceward.core.record import Record
from onceward.core.rules import admission
from onceward.core.rules.admission import Answer, Delivery, Proposal
from onceward.core.states import State
from onceward.errors import BadInput
from onceward.plugins.catalog import Catalog
from onceward.runtime.committer import Committed
from onceward.runtime.engine import Engine
from onceward.runtime.worker import Worker
from onceward.secrets import describe
from onceward.transport.cloudevents import parse_time
from onceward.transport.message import Event

_VERSION = re.compile(r"[0-9]{1,10}")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_MAX_VERSION = 2**31 - 1


class Conflict(BadInput):
    """The same key came with another payload. The first one stands (R10)."""

    def __init__(self, record: Record, fields: list[str]) -> None:
        differs = f"it differs in {', '.join(fields)}" if fields else "its payload differs"
        super().__init__(
            "conflict",
            f"the action {record.id} already has this key, and is {record.state}; {differs}. "
            "Use a new key for a new action, or a higher actionversion to replace one that has "
            "sent nothing.",
        )
        self.action_id = record.id
        self.fields = fields


class Admitted(Struct, frozen=True, gc=False):
    answer: Answer
    record: Record


class Admitter:
    def __init__(self, engine: Engine, catalog: Catalog, worker: Worker | None = None) -> None:
        self._engine = engine
        self._catalog = catalog
        self._worker = worker
        self.lanes: set[str] = set()
        """Those that were admitted to since this was last cleared."""

    async def admit(self, event: Event, via: str, *, proposer: str = "") -> Admitted:
        """Return once the action is durable. Raises `BadInput`, or its subclass `Conflict`."""
        return await (await self.begin(event, via, proposer=proposer))

    async def begin(
        self,
        event: Event,
        via: str,
        *,
        proposer: str = "",
        received_ms: int | None = None,
        wait_until: float = 0,
    ) -> Awaitable[Admitted]:
        """Put an event in line for the next commit, so that many keep their order and share it.

        Until the loop time `wait_until`, it may wait for a slot of this sidecar's worker.
        """
        engine = self._engine
        rule = engine.key_rules.cached(event.type) or await engine.key_rules.get(event.type)
        proposal = self._proposal(rule, event, proposer or event.source)
        delivery = Delivery(via, event.source[:200], event.id[:200])
        id = action_id(engine.policy.namespace, rule.type, proposal.scope, proposal.key)
        self.lanes.add(proposal.lane)

        worker, lane = None if rule.ordered else self._worker, proposal.lane
        take = worker is not None and (
            worker.reserve(lane) or await worker.reserve_by(lane, wait_until)
        )
        sent_ms = (event.time_ms or received_ms) if rule.consequence == "low" else None

        def admit(change: Change) -> Answer:
            if sent_ms is not None:
                admission.refuse_old(change, sent_ms)
            return admission.admit(change, proposal, delivery, take)

        committed = engine.submit(id, admit)
        if take:
            committed.add_done_callback(lambda done: self._hand_over(lane, done))
        return self._finish(committed, event, proposal)

    def _hand_over(self, lane: str, committed: Committed[Answer]) -> None:
        assert self._worker
        if not committed.cancelled() and committed.exception() is None:
            answer, record = committed.result()
            if answer is Answer.ACCEPTED and record.state is State.RUNNING:
                self._worker.start(record, begun=True)
                return
        self._worker.unreserve(lane)

    async def _finish(
        self, committed: Committed[Answer], event: Event, proposal: Proposal
    ) -> Admitted:
        answer, record = await committed
        if answer is Answer.CONFLICT:
            marks = record.field_marks
            raise Conflict(record, jsonvalue.differing_fields(marks, event.data) if marks else [])
        if proposal.links and answer is not Answer.STALE:
            old_key = proposal.rule.named_key(event.attributes["supersedes"])
            await self._supersede(proposal, old_key, record.id)
        return Admitted(answer, record)

    async def _supersede(self, proposal: Proposal, old_key: str, new_id: str) -> None:
        def rule(change: Change) -> None:
            reason = f"the action {new_id} supersedes it"
            admission.stop_by_name(
                change,
                proposal.rule,
                proposal.scope,
                old_key,
                State.SUPERSEDED,
                reason,
                proposal.proposer,
            )

        await self._engine.submit(proposal.links[0][1], rule)

    def _proposal(self, rule: KeyRule, event: Event, proposer: str) -> Proposal:
        data, attributes = event.data, event.attributes
        payload = jsonvalue.dumps(data)
        if len(payload) > jsonvalue.MAX_BYTES:
            raise BadInput("too_large", f"the payload is larger than {jsonvalue.MAX_BYTES} bytes")
        self._validate(rule.type, payload)
        key = rule.key_of(data, attributes.get("actionkey"), event.source, event.id)
        scope = rule.scope_of(data, attributes.get("actionscope"))
        if rule.ordered and not scope:
            raise BadInput("missing_key", f"{rule.type} is ordered, so it needs an actionscope")
        return Proposal(
            rule=rule,
            key=key,
            scope=scope,
            lane=rule.lane_of(data),
            payload=payload,
            fingerprint=jsonvalue.fingerprint(data),
            field_marks=jsonvalue.field_marks(data),
            proposer=proposer[:200],
            **(self._options(rule, scope, key, attributes) if attributes else {}),
        )

    def _validate(self, type: str, payload: bytes) -> None:
        if handler := self._catalog.handlers.get(type):
            try:
                handler._payload.load(payload)
            except BadInput:
                raise
            except Exception as error:  # A validator of the handler's own is broken.
                raise BadInput("invalid_payload", describe(error)) from None

    def _options(
        self, rule: KeyRule, scope: str, key: str, attributes: dict[str, str]
    ) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if (version := attributes.get("actionversion")) is not None:
            if not _VERSION.fullmatch(version) or int(version) > _MAX_VERSION:
                raise BadInput("not_cloudevent", f"actionversion must be 0 to {_MAX_VERSION}")
            options["version"] = int(version)
        for name, option in (("notbefore", "not_before_ms"), ("expirytime", "expires_ms")):
            if name in attributes:
                try:
                    options[option] = max(1, parse_time(attributes[name]))
                except BadInput as error:
                    raise BadInput(error.code, f"{name}: {error}") from None
        if (old_key := attributes.get("supersedes")) is not None:
            old_key = rule.named_key(old_key, "supersedes, as a key")
            if old_key == key:
                raise BadInput("conflict", "an action cannot supersede itself; use actionversion")
            old_id = action_id(self._engine.policy.namespace, rule.type, scope, old_key)
            options["links"] = (("supersedes", old_id),)
        if _TRACEPARENT.fullmatch(attributes.get("traceparent", "")):
            options["traceparent"] = attributes["traceparent"]
        if correlation := attributes.get("correlationid"):
            options["correlation"] = key_text(correlation, "correlationid")
        options["belief"] = attributes.get("actionbelief", "")
        return options
