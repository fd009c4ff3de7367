"""Each type's key rule, pinned in the store so that every pod names an action alike."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from onceward.core.identity import KeyRule
from onceward.errors import BadInput, SetupError, Unavailable
from onceward.store.protocol import Fact, Store

_PREFIX = "type/"
_MAX_ROUNDS = 20


class ActionType(Struct, frozen=True):
    rule: KeyRule
    description: str = ""
    schema: dict[str, Any] = {}
    """The JSON Schema of the payload."""
    providers: list[str] = []
    """Of the effects that its handler is seen to use."""


class KeyRules:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[str, KeyRule] = {}

    def cached(self, type: str) -> KeyRule | None:
        return self._known.get(type)

    async def get(self, type: str) -> KeyRule:
        """A type that any sidecar ever served is known, so a rolling deploy loses no event."""
        rule = self._known.get(type)
        if rule is None:
            (fact,) = await self._store.facts(0, [_PREFIX + type])
            if not fact.version:
                raise BadInput(
                    "unknown_type",
                    f"no handler was ever deployed for the type {type[:200]!r}; "
                    "check its spelling, or deploy one and redrive the event",
                )
            rule = self._known[type] = _read(fact).rule
        return rule

    async def types(self) -> list[ActionType]:
        facts = await self._store.list_facts(_PREFIX)
        return [_read(facts[name]) for name in sorted(facts)]

    async def conflicts(self, rules: Iterable[KeyRule]) -> list[str]:
        """Why each of these rules could not be pinned. It changes nothing."""
        pinned = {it.rule.type: it.rule for it in await self.types()}
        found = (_conflict(pinned[rule.type], rule) for rule in rules if rule.type in pinned)
        return [reason for reason in found if reason]

    async def pin(self, action_type: ActionType) -> None:
        rule = action_type.rule
        name, value = _PREFIX + rule.type, msgspec.json.encode(action_type)
        (fact,) = await self._store.facts(0, [name])
        for _ in range(_MAX_ROUNDS):
            if fact.version and (reason := _conflict(_read(fact).rule, rule)):
                raise SetupError(reason)
            if fact.value == value:
                self._known[rule.type] = rule
                return
            _, fact = await self._store.set_fact(name, fact.version, value)
        raise Unavailable(f"the key rule of {rule.type} kept changing; try again")


def _read(fact: Fact) -> ActionType:
    return msgspec.json.decode(fact.value, type=ActionType)


def _conflict(pinned: KeyRule, rule: KeyRule) -> str:
    if pinned.identity() == rule.identity():
        return ""
    return (
        f"the handler of {rule.type} has {rule.identity()}, but its actions are stored under "
        f"{pinned.identity()}. A repeat would look like a new action, so restore the old rule or "
        "give the handler a new type."
    )
