"""Turning an event into an action, whichever way it came."""

import re
from collections.abc import Awaitable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from onceward.core import jsonvalue
from onceward.core.change import Change, RulesChanged
from onceward.core.identity import key_text
from onceward.core.naming import Names, Naming
from onceward.core.record import Record, Stop
from onceward.core.rules import admission
from onceward.core.rules.admission import Answer, Delivery, Proposal
from onceward.core.states import State
from onceward.core.times import unless_unset
from onceward.errors import BadInput
from onceward.plugins.catalog import Catalog
from onceward.runtime.committer import Committed
from onceward.runtime.engine import Engine
from onceward.runtime.stops import stop_by_name
from onceward.runtime.worker import Worker
from onceward.secrets import describe
from onceward.transport.cloudevents import parse_time
from onceward.transport.message import Event

_VERSION = re.compile(r"[0-9]{1,10}")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_MAX_VERSION = 2**31 - 1
_ATTRIBUTES = {"actionkey", "actionscope", "actionversion", "supersedes", "notbefore", "expirytime"}
"""To ignore one of these for an underscore in its name would change what is sent, or when."""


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
        engine, proposer = self._engine, (proposer or event.source)[:200]
        naming, names, proposal = await engine.key_rules.under_current(
            event.type,
            bool(event.attributes.get("actionscope")),
            lambda naming: self._prepare(naming, event, proposer, received_ms),
        )
        old = self._superseded(naming, names, event)
        links = (("supersedes", await engine.locate(old)),) if old else ()
        delivery = Delivery(via, event.source[:200], event.id[:200])
        self.lanes.add(proposal.lane)

        worker, lane = None if naming.rule.ordered else self._worker, proposal.lane
        take = worker is not None and (
            worker.scheduler.reserve(lane) or await worker.scheduler.reserve_by(lane, wait_until)
        )

        def admit(change: Change) -> Answer:
            current, latest = engine.key_rules.cached(event.type), proposal
            if current and current is not naming:
                _, renamed, latest = self._prepare(current, event, proposer, received_ms)
                if renamed != names:
                    raise RulesChanged
            if links or change.id != names.current.id:
                name = names.stored_at(change)
                latest = replace(latest, key=name.key, scope=name.scope, links=links)
            return admission.admit(change, latest, delivery, take)

        async def finish() -> Admitted:
            try:
                answer, record = await committed
            except RulesChanged:
                return await (
                    await self.begin(event, via, proposer=proposer, received_ms=received_ms)
                )
            if answer is Answer.CONFLICT:
                raise Conflict(record, _differing_fields(record, names))
            if old and answer is not Answer.STALE:
                await self._supersede(event, names.current.scope, record.id, proposer)
            return Admitted(answer, record)

        committed = engine.submit(names.current.id, admit, names.ids)
        if take:
            committed.add_done_callback(lambda done: self._hand_over(lane, done))
        return finish()

    def _hand_over(self, lane: str, committed: Committed[Answer]) -> None:
        assert self._worker
        if not committed.cancelled() and committed.exception() is None:
            answer, record = committed.result()
            if answer is Answer.ACCEPTED and record.state is State.RUNNING:
                self._worker.start(record, begun=True)
                return
        self._worker.scheduler.release(lane)

    async def _supersede(self, event: Event, scope: str, new_id: str, proposer: str) -> None:
        stop = Stop(State.SUPERSEDED, f"the action {new_id} supersedes it")
        key = event.attributes["supersedes"]
        await stop_by_name(self._engine, event.type, key, scope, stop, proposer)

    def _superseded(self, naming: Naming, names: Names, event: Event) -> Names | None:
        if (key := event.attributes.get("supersedes")) is None:
            return None
        namespace, scope = self._engine.policy.namespace, names.current.scope
        old = naming.of_key(namespace, key, scope, "supersedes, as a key")
        if old.current == names.current:
            raise BadInput("conflict", "an action cannot supersede itself; use actionversion")
        return old

    def _prepare(
        self, naming: Naming, event: Event, proposer: str, received_ms: int | None
    ) -> tuple[Naming, Names, Proposal]:
        data, attributes, rule = event.data, event.attributes, naming.rule
        payload = jsonvalue.dumps(data)
        if len(payload) > jsonvalue.MAX_BYTES:
            raise BadInput("too_large", f"the payload is larger than {jsonvalue.MAX_BYTES} bytes")
        self._validate(naming, payload)
        namespace = self._engine.policy.namespace
        names = naming.of_event(namespace, data, attributes, event.source, event.id)
        proposal = Proposal(
            rule=rule,
            key=names.current.key,
            scope=names.current.scope,
            lane=rule.lane_of(data),
            payload=payload,
            fingerprint=jsonvalue.fingerprint(names.payloads[0]),
            spellings=names.payloads[1:],
            field_marks=jsonvalue.field_marks(names.payloads[0]),
            proposer=proposer,
            sent_ms=naming.judged_by_age(event.time_ms or received_ms),
            **(_options(attributes) if attributes else {}),
        )
        return naming, names, proposal

    def _validate(self, naming: Naming, payload: bytes) -> None:
        handler = self._catalog.handlers.get(naming.rule.type)
        if shape := handler._payload if handler else self._engine.key_rules.shape(naming):
            try:
                shape.load(payload)
            except BadInput:
                raise
            except Exception as error:  # A validator of the handler's own is broken.
                raise BadInput("invalid_payload", describe(error)) from None


def _differing_fields(record: Record, names: Names) -> list[str]:
    if not record.field_marks:
        return []
    return min(
        [jsonvalue.differing_fields(record.field_marks, it) for it in names.payloads], key=len
    )


def _options(attributes: dict[str, str]) -> dict[str, Any]:
    for name in attributes.keys() - _ATTRIBUTES:
        if (meant := re.sub(r"[\W_]", "", name)) in _ATTRIBUTES:
            raise BadInput("not_cloudevent", f"the attribute {name[:60]!r} is spelled {meant}")
    options: dict[str, Any] = {}
    if (version := attributes.get("actionversion")) is not None:
        if not _VERSION.fullmatch(version) or int(version) > _MAX_VERSION:
            raise BadInput("not_cloudevent", f"actionversion must be 0 to {_MAX_VERSION}")
        options["version"] = int(version)
    for name, option in (("notbefore", "not_before_ms"), ("expirytime", "expires_ms")):
        if name in attributes:
            try:
                options[option] = unless_unset(parse_time(attributes[name])) or 0
            except BadInput as error:
                raise BadInput(error.code, f"{name}: {error}") from None
    if _TRACEPARENT.fullmatch(attributes.get("traceparent", "")):
        options["traceparent"] = attributes["traceparent"]
    if correlation := attributes.get("correlationid"):
        options["correlation"] = key_text(correlation, "correlationid")
    options["belief"] = attributes.get("actionbelief", "")
    return options
