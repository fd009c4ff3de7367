"""Checking an event and naming its action, before anything is stored."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from itertools import product
from operator import getitem
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from onceward.core import jsonvalue
from onceward.core.identity import fields_text, key_text
from onceward.core.jsonvalue import Encoded
from onceward.core.naming import Names, Naming
from onceward.core.record import Record, Stop
from onceward.core.rules.admission import Delivery, Proposal
from onceward.core.states import State
from onceward.core.text import unless_unset
from onceward.errors import BadInput
from onceward.outline import aliases_of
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
_NO_OPTIONS = frozenset({"time", "datacontenttype", "subject", "actionkey", "actionscope"})
"""Usual attributes that `_options` has no use for."""


class Arrival(Struct, gc=False):
    """An event that is checked and named."""

    event: Event
    delivery: Delivery
    received_ms: int | None
    naming: Naming
    names: Names
    proposal: Proposal
    loaded: Any = None
    """What the handler's model made of `proposal.payload`, or None. Only its validators saw it.

    It can stand in for one load of those bytes, in an attempt that has no stored defaults.
    """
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
        self._aliases: dict[object, list[set[tuple[str | int, ...]]]] = {}
        """For each version of a type, the other places of each of its scope fields."""

    def at_once(self, event: Event, via: str, received_ms: int | None) -> Arrival | None:
        """What `prepare` would return, or None where it has to ask the store, as for a refusal."""
        naming = self._engine.key_rules.settled(event.type)
        if naming is None or "supersedes" in event.attributes:
            return None
        try:
            return self.check(naming, event, via, "", received_ms)
        except BadInput:
            return None

    async def prepare(
        self, event: Event, via: str, proposer: str = "", received_ms: int | None = None
    ) -> Arrival:
        engine = self._engine
        event.reach.require_type(event.type)  # Before an answer could show that the type exists.
        arrival = await engine.key_rules.under_current(
            event.type,
            bool(event.attributes.get("actionscope") or event.reach.only_scope),
            lambda naming: self.check(naming, event, via, proposer, received_ms),
        )
        naming, names, proposal = arrival.naming, arrival.names, arrival.proposal
        if (key := event.attributes.get("supersedes")) is not None:
            scope = names.current.scope
            old = naming.of_key(engine.policy.namespace, key, scope, "supersedes, as a key")
            old_id, new_id = await engine.locate(old), await engine.locate(names)
            if old.current == names.current or old_id == new_id:
                raise BadInput("conflict", "an action cannot supersede itself; use actionversion")
            stop = Stop(State.SUPERSEDED, f"the action {new_id} supersedes it")
            arrival.supersedes = await name_stop(
                engine, event.type, key, scope, stop, proposal.proposer, reach=event.reach
            )
            arrival.proposal = replace(proposal, links=(("supersedes", old_id),))
        return arrival

    def check(
        self, naming: Naming, event: Event, via: str, proposer: str, received_ms: int | None
    ) -> Arrival:
        """Under this rule, which the commit checks. It leaves `supersedes` to `prepare`."""
        reach, rule = event.reach, naming.rule
        if reach.types:
            reach.require_type(event.type)
        if reach.scopes:
            reach.require_scoped(naming)
            event = _with_scope(event, naming) if reach.only_scope else event
        data, attributes, source = event.data, event.attributes, event.source[:200]
        encoded = jsonvalue.encode(data)
        if len(encoded.raw) > jsonvalue.MAX_BYTES:
            raise BadInput("too_large", f"the payload is larger than {jsonvalue.MAX_BYTES} bytes")
        readable, loaded = self._validate(naming, data, encoded)
        namespace = self._engine.policy.namespace
        names = naming.of_event(namespace, data, attributes, event.source, event.id)
        name, payloads = names.current, names.payloads
        if reach.scopes:
            reach.require_scope(event.type, name.scope)
            for scope in self._scopes_by_alias(naming, data):
                reach.require_scope(event.type, scope)
        normal = encoded if payloads[0] is data else jsonvalue.encode(payloads[0])
        proposal = Proposal(
            rule=rule,
            key=name.key,
            scope=name.scope,
            lane=rule.lane_of(naming.in_todays_fields(data) if naming.renamed else data),
            payload=encoded.raw,
            fingerprint=normal.fingerprint,
            spellings=payloads[1:],
            field_marks=normal.field_marks,
            readable=readable,
            proposer=proposer[:200] or source,
            sent_ms=naming.judged_by_age(event.time_ms or received_ms),
        )
        if attributes and not _NO_OPTIONS.issuperset(attributes):
            proposal = replace(proposal, **_options(attributes))
        delivery = Delivery(via, source, event.id[:200])
        return Arrival(event, delivery, received_ms, naming, names, proposal, loaded)

    def _validate(self, naming: Naming, data: Any, encoded: Encoded) -> tuple[bool, Any]:
        """Whether this sidecar can read the payload, and what its handler's model made of it.

        It cannot if only the model that another sidecar has deployed since accepts it.
        """
        handler = self._catalog.handler_of(naming.types)
        if handler is None:
            _load_pinned(self._engine.key_rules.shape(naming), naming, data, encoded)
            return True, None
        try:
            loaded = _load(handler._payload, encoded.raw, encoded.only_integers)
        except BadInput:
            pinned = self._engine.key_rules.shape(naming)
            if pinned is None or naming.outline == outline_name(handler._outline):
                raise
            _load_pinned(pinned, naming, data, encoded)
            return False, None
        if (tool := self._catalog.tools.get(handler.type)) and tool.check:
            try:
                tool.check(loaded)
            except ValueError as error:
                raise BadInput("invalid_payload", str(error)) from None
            return True, None  # The check may have changed it.
        return True, loaded

    def _scopes_by_alias(self, naming: Naming, data: Any) -> Iterator[str]:
        """Each scope that the payload's model could read, through any alias of its fields."""
        rule, known = naming.rule, (naming.outline, naming.rule.type, naming.rule.scope)
        if known not in self._aliases:
            handler = self._catalog.handler_of(naming.types)
            outlines = [handler and handler._outline, self._engine.key_rules.outline(naming)]
            self._aliases[known] = [
                {path for it in outlines if it for path in aliases_of(it, field)}
                for field in rule.scope
            ]
        if not any(aliases := self._aliases[known]):
            return
        data = naming.in_todays_fields(data)
        values = [
            [it for path in ((field,), *paths) if (it := _follow(data, path)) is not None]
            for field, paths in zip(rule.scope, aliases, strict=True)
        ]
        for chosen in product(*values):
            fields = rule.normalize(dict(zip(rule.scope, chosen, strict=True)))
            yield fields_text(fields, rule.scope, "scope")


def _follow(value: Any, path: tuple[str | int, ...]) -> Any:
    try:
        return reduce(getitem, path, value)
    except (LookupError, TypeError):
        return None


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


def _load(shape: Shape[Any] | None, payload: bytes, only_integers: bool = False) -> Any:
    try:
        return shape.load(payload, only_integers) if shape else None
    except BadInput:
        raise
    except Exception as error:  # A validator of the handler's own is broken.
        raise BadInput("invalid_payload", describe(error)) from None


def _load_pinned(shape: Shape[Any] | None, naming: Naming, data: Any, encoded: Encoded) -> Any:
    """The pinned model may be from before or after a renaming of its fields."""
    if not naming.renamed:
        return _load(shape, encoded.raw, encoded.only_integers)
    today = naming.in_todays_fields(data)
    for older in naming.in_former_fields(today):
        with suppress(BadInput):
            if older != today:
                return _load(shape, jsonvalue.dumps(older))
    return _load(shape, jsonvalue.dumps(today))


def _options(attributes: dict[str, str]) -> dict[str, Any]:
    for name in attributes:
        if not name.isalnum() and (meant := re.sub(r"[\W_]", "", name)) in _ATTRIBUTES:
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
