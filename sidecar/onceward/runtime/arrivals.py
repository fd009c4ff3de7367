"""Checking an event and naming its action, before anything is stored."""

import re
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from onceward.core import jsonvalue
from onceward.core.identity import key_text
from onceward.core.naming import Names, Naming
from onceward.core.record import Record, Stop
from onceward.core.rules.admission import Delivery, Proposal
from onceward.core.states import State
from onceward.core.text import unless_unset
from onceward.errors import BadInput
from onceward.plugins.catalog import Catalog
from onceward.runtime.engine import Engine
from onceward.runtime.keyrules import outline_name
from onceward.runtime.stops import Stopping, name_stop
from onceward.secrets import describe
from onceward.shapes import Shape
from onceward.transport.cloudevents import parse_time
from onceward.transport.message import Event

_VERSION = re.compile(r"[0-9]{1,10}")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_MAX_VERSION = 2**31 - 1
_ATTRIBUTES = {"actionkey", "actionscope", "actionversion", "supersedes", "notbefore", "expirytime"}
"""To ignore one of these for an underscore in its name would change what is sent, or when."""


class Arrival(Struct, gc=False):
    """An event that is checked and named."""

    event: Event
    delivery: Delivery
    received_ms: int | None
    naming: Naming
    names: Names
    proposal: Proposal
    supersedes: Stopping | None = None
    has_stopped: bool = False
    """The stop of the action that it supersedes was submitted."""
    left: bool = False
    """It is admitted some other time."""

    def differing_fields(self, record: Record) -> list[str]:
        """The fields in which its payload is known to differ from that of a stored action."""
        if not record.field_marks:
            return []
        marks, payloads = record.field_marks, self.names.payloads
        return min([jsonvalue.differing_fields(marks, it) for it in payloads], key=len)


class Checker:
    def __init__(self, engine: Engine, catalog: Catalog) -> None:
        self._engine = engine
        self._catalog = catalog

    async def prepare(
        self, event: Event, via: str, proposer: str = "", received_ms: int | None = None
    ) -> Arrival:
        engine, proposer = self._engine, (proposer or event.source)[:200]
        event.reach.require_type(event.type)
        if event.reach.only_scope:
            key_rules = engine.key_rules
            event = _with_scope(
                event, key_rules.cached(event.type) or await key_rules.get(event.type)
            )
        naming, names, proposal = await engine.key_rules.under_current(
            event.type,
            bool(event.attributes.get("actionscope")),
            lambda naming: self.propose(naming, event, proposer, received_ms),
        )
        delivery = Delivery(via, event.source[:200], event.id[:200])
        arrival = Arrival(event, delivery, received_ms, naming, names, proposal)
        if (key := event.attributes.get("supersedes")) is not None:
            scope = names.current.scope
            old = naming.of_key(engine.policy.namespace, key, scope, "supersedes, as a key")
            old_id, new_id = await engine.locate(old), await engine.locate(names)
            if old.current == names.current or old_id == new_id:
                raise BadInput("conflict", "an action cannot supersede itself; use actionversion")
            stop = Stop(State.SUPERSEDED, f"the action {new_id} supersedes it")
            arrival.supersedes = await name_stop(
                engine, event.type, key, scope, stop, proposer, reach=event.reach
            )
            arrival.proposal = replace(proposal, links=(("supersedes", old_id),))
        return arrival

    def propose(
        self, naming: Naming, event: Event, proposer: str, received_ms: int | None
    ) -> tuple[Naming, Names, Proposal]:
        data, attributes, rule = event.data, event.attributes, naming.rule
        event.reach.require_scoped(naming)
        payload = jsonvalue.dumps(data)
        if len(payload) > jsonvalue.MAX_BYTES:
            raise BadInput("too_large", f"the payload is larger than {jsonvalue.MAX_BYTES} bytes")
        readable = self._validate(naming, data, payload)
        namespace = self._engine.policy.namespace
        names = naming.of_event(namespace, data, attributes, event.source, event.id)
        event.reach.require_scope(event.type, names.current.scope)
        proposal = Proposal(
            rule=rule,
            key=names.current.key,
            scope=names.current.scope,
            lane=rule.lane_of(naming.in_todays_fields(data) if naming.renamed else data),
            payload=payload,
            fingerprint=jsonvalue.fingerprint(names.payloads[0]),
            spellings=names.payloads[1:],
            field_marks=jsonvalue.field_marks(names.payloads[0]),
            readable=readable,
            proposer=proposer,
            sent_ms=naming.judged_by_age(event.time_ms or received_ms),
            **(_options(attributes) if attributes else {}),
        )
        return naming, names, proposal

    def _validate(self, naming: Naming, data: Any, payload: bytes) -> bool:
        """False if only the model that another sidecar has deployed since accepts the payload."""
        handler = self._catalog.handler_of(naming.types)
        if handler is None:
            _load_pinned(self._engine.key_rules.shape(naming), naming, data, payload)
            return True
        try:
            _load(handler._payload, payload)
        except BadInput:
            pinned = self._engine.key_rules.shape(naming)
            if pinned is None or naming.outline == outline_name(handler._outline):
                raise
            _load_pinned(pinned, naming, data, payload)
            return False
        if (tool := self._catalog.tools.get(handler.type)) and tool.check:
            try:
                tool.check(handler._payload.load(payload))
            except ValueError as error:
                raise BadInput("invalid_payload", str(error)) from None
        return True


def _with_scope(event: Event, naming: Naming) -> Event:
    """A scope that the event names is never replaced, since it would then mean another action."""
    if not naming.rule.scope:
        scope = event.attributes.get("actionscope") or event.reach.only_scope
        return replace(event, attributes=event.attributes | {"actionscope": scope})
    if not isinstance(event.data, dict):
        return event
    given, fields = naming.in_todays_fields(event.data), event.reach.scope_fields(naming)
    lacking = {name: it for name, it in fields.items() if given.get(name) is None}
    return replace(event, data=event.data | lacking)


def _load(shape: Shape[Any] | None, payload: bytes) -> None:
    try:
        if shape:
            shape.load(payload)
    except BadInput:
        raise
    except Exception as error:  # A validator of the handler's own is broken.
        raise BadInput("invalid_payload", describe(error)) from None


def _load_pinned(shape: Shape[Any] | None, naming: Naming, data: Any, payload: bytes) -> None:
    """The pinned model may be from before or after a renaming of its fields."""
    if not naming.renamed:
        return _load(shape, payload)
    today = naming.in_todays_fields(data)
    for older in naming.in_former_fields(today):
        with suppress(BadInput):
            if older != today:
                return _load(shape, jsonvalue.dumps(older))
    return _load(shape, jsonvalue.dumps(today))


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
