"""Asking the providers about an event, without the store.

The handler is run to learn its steps and their requests. Its `ctx` has no way to send: a step is
answered by its lookup, and the run stops at the first that finds nothing.
"""

import inspect
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Raw, Struct

from onceward.core import jsonvalue, lineage
from onceward.core.change import MAX_STEPS
from onceward.core.identity import external_key
from onceward.core.naming import Name
from onceward.errors import BadInput
from onceward.plugins.catalog import Catalog
from onceward.plugins.effects import Effect
from onceward.plugins.handlers import Handler
from onceward.plugins.signals import Duration
from onceward.runtime.reconciler import look_up
from onceward.runtime.sending import result_bytes
from onceward.secrets import describe
from onceward.transport.message import Event

Outcome = Literal["found", "duplicate", "not_found", "no_lookup", "error", "not_reached"]


class StepLookup(Struct):
    step: str
    provider: str
    key: str
    """The external key."""
    outcome: Outcome
    matches: list[Raw] = []
    note: str = ""


class Inquiry(Struct):
    id: str
    type: str
    key: str
    scope: str
    effects: list[StepLookup]
    notes: list[str]


class _Stop(BaseException):
    """Unwinds the handler. Catching it changes nothing."""


async def inquire(catalog: Catalog, namespace: str, event: Event) -> Inquiry:
    """The catalog's resources must be open. Raises `BadInput` for what could be no action."""
    handler = catalog.handler_of([event.type])
    if handler is None:
        known = ", ".join(catalog.handlers) or "none; pass --handlers"
        raise BadInput(
            "unknown_type", f"no handler is for {event.type[:200]!r}; there are: {known}"
        )
    names: list[Name] = []
    for naming in lineage.possible(handler._rule):
        try:
            named = naming.of_event(namespace, event.data, event.attributes, event.source, event.id)
        except BadInput:
            if not names:
                raise
        else:
            names.append(named.current)
    # Only the store knows under which of its former names an action was admitted.
    asked = [await _ask(catalog, handler, event, name) for name in dict.fromkeys(names)]
    found = next((it for it in asked if any(step.matches for step in it.effects)), None)
    if found is None:
        found = asked[0]
        for other in asked[1:]:
            found.effects += other.effects
            found.notes.append(f"under a former name it is the action {other.id}")
    return found


async def _ask(catalog: Catalog, handler: Handler, event: Event, name: Name) -> Inquiry:
    payload = handler._payload.load(jsonvalue.dumps(event.data))
    found = Inquiry(name.id, event.type, name.key, name.scope, [], [])
    context = _LookupContext(found)
    try:
        await handler._function(context, payload)
    except _Stop:
        pass
    except Exception as error:
        context.stopped = True
        found.notes.append(f"the handler raised {describe(error)}")
    if context.stopped:
        for step, (effect, *_) in catalog._effects[handler.type].items():
            if step not in context.effects:
                note = "its request is not known; this is its key if its step has this name"
                key = external_key(found.id, step)
                found.effects.append(
                    StepLookup(step, effect.provider, key, "not_reached", note=note)
                )
    return found


class _LookupContext:
    """A `Context` whose `perform` only looks up."""

    def __init__(self, found: Inquiry) -> None:
        self.action_id, self.key, self.scope = found.id, found.key, found.scope
        self.type = found.type
        self.effects: set[str] = set()
        self.stopped = False
        self._found = found

    async def perform(
        self, effect: Effect[Any, Any], request: Any, *, step: str | None = None
    ) -> Any:
        if self.stopped or len(self._found.effects) >= MAX_STEPS:
            raise _Stop
        name = effect.name if step is None else step
        lookup = StepLookup(name, effect.provider, external_key(self.action_id, name), "no_lookup")
        self.effects.add(effect.name)
        self._found.effects.append(lookup)
        if effect._lookup is None:
            lookup.note = "look the key up at the provider"
        else:
            await _look_up(effect, request, lookup)
        if not lookup.matches:
            self.stopped = True
            raise _Stop
        return effect._result.load(bytes(lookup.matches[0]))

    async def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        self._found.notes.append(
            f"{name!r} was computed anew; a lookup that uses it may not find what was sent"
        )
        value = compute()
        return await value if inspect.isawaitable(value) else value

    async def approval(self, summary: str, *, expires: Duration) -> str:
        return "unknown"


async def _look_up(effect: Effect[Any, Any], request: Any, lookup: StepLookup) -> None:
    try:
        matches = await look_up(effect, lookup.key, effect._stored(request))
    except Exception as error:
        lookup.outcome, lookup.note = "error", describe(error)
        return
    lookup.matches = [Raw(result_bytes(effect, match)[0]) for match in matches]
    terms = effect._terms
    if matches:
        lookup.outcome = "found" if len(matches) == 1 else "duplicate"
    elif terms.proves_absence:
        wait_s = (terms.timeout_ms + terms.settle_ms + terms.callback_within_ms) / 1000
        lookup.outcome = "not_found"
        lookup.note = f"a send from the last {wait_s:g} s may still take effect"
    else:
        lookup.outcome, lookup.note = "not_found", "at this provider that proves nothing"
