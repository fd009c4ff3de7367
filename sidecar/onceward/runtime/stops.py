"""Stopping an action by its name, whether or not it has arrived (R9)."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct

from onceward.core.change import Change, RulesChanged
from onceward.core.naming import Names, Naming
from onceward.core.reach import EVERYWHERE, Reach
from onceward.core.record import Record, Stop
from onceward.core.rules import admission
from onceward.core.states import State
from onceward.runtime.committer import Committed, Rule
from onceward.runtime.engine import Engine


class Stopping(Struct, frozen=True):
    """A stop whose action is named, so that it can be submitted without a wait."""

    engine: Engine
    names: Names
    rule: Rule[None]
    again: Callable[[], Awaitable[Record]]

    def submit(self) -> Awaitable[Record]:
        return self._finish(self.engine.submit(self.names.current.id, self.rule, self.names.ids))

    async def _finish(self, committed: Committed[None]) -> Record:
        try:
            return (await committed)[1]
        except RulesChanged:
            return await self.again()


async def name_stop(
    engine: Engine,
    type: str,
    key: Any,
    scope: Any,
    stop: Stop,
    who: str,
    sent_ms: int | None = None,
    reach: Reach = EVERYWHERE,
) -> Stopping:
    key_rules, namespace = engine.key_rules, engine.policy.namespace
    reach.require_type(type)
    scope = reach.only_scope if scope in (None, "") else scope

    def named(naming: Naming) -> tuple[Naming, Names]:
        reach.require_scoped(naming)
        names = naming.of_key(namespace, key, scope)
        reach.require_scope(type, names.current.scope)
        return naming, names

    naming, names = await key_rules.under_current(type, scope != "", named)

    def rule(change: Change) -> None:
        current = key_rules.cached(type) or naming
        if current is not naming and (
            current.renamings != naming.renamings or current.of_key(namespace, key, scope) != names
        ):
            raise RulesChanged
        name = names.stored_at(change)
        reach.require_own(type, names, change.after)
        # An old cancel that finds nothing is a replay, and must not block a freed key.
        if change.after is None and (at_ms := current.judged_by_age(sent_ms)):
            admission.refuse_old(change, at_ms)
        admission.stop_by_name(
            change, current.rule, name.scope, name.key, stop.state, stop.reason, who
        )

    async def again() -> Record:
        return await (await name_stop(engine, type, key, scope, stop, who, sent_ms, reach)).submit()

    return Stopping(engine, names, rule, again)


async def name_cancel(
    engine: Engine,
    type: str,
    key: Any,
    scope: Any,
    by: str,
    why: str,
    sent_ms: int | None,
    reach: Reach = EVERYWHERE,
) -> Stopping:
    stop = Stop(State.CANCELED, why or f"canceled by {by}")
    return await name_stop(engine, type, key, scope, stop, by, sent_ms, reach)


def predecessors_of(record: Record | None) -> list[str]:
    return [id for relation, id in record.links if relation == "supersedes"] if record else []


async def unsettled_predecessor(engine: Engine, successor: Record) -> Record | None:
    """The predecessor of a predecessor counts too, since that one may have ended unsent.

    It can end before its own stop is stored, so an open effect counts also without a stop.
    """
    latest, seen = [successor], {successor.id}
    while latest:
        ids = [id for record in latest for id in predecessors_of(record) if id not in seen]
        seen.update(ids)
        latest = [it for it in await engine.records(ids) if it] if ids else []
        for record in latest:
            if record.steps and not record.terminal and (record.stop or record.open_step):
                return record
    return None
