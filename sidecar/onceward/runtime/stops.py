"""Stopping an action by its name, whether or not it has arrived (R9)."""

from typing import Any

from onceward.core.change import Change, RulesChanged
from onceward.core.record import Record, Stop
from onceward.core.rules import admission
from onceward.runtime.engine import Engine


async def stop_by_name(
    engine: Engine,
    type: str,
    key: Any,
    scope: Any,
    stop: Stop,
    who: str,
    sent_ms: int | None = None,
) -> Record:
    key_rules, namespace = engine.key_rules, engine.policy.namespace
    naming, names = await key_rules.under_current(
        type, scope not in (None, ""), lambda it: (it, it.of_key(namespace, key, scope))
    )

    def rule(change: Change) -> None:
        current = key_rules.cached(type) or naming
        if current is not naming and current.of_key(namespace, key, scope) != names:
            raise RulesChanged
        name = names.stored_at(change)
        # An old cancel that finds nothing is a replay, and must not block a freed key.
        if change.after is None and (at_ms := current.judged_by_age(sent_ms)):
            admission.refuse_old(change, at_ms)
        admission.stop_by_name(
            change, current.rule, name.scope, name.key, stop.state, stop.reason, who
        )

    try:
        return (await engine.submit(names.current.id, rule, names.ids))[1]
    except RulesChanged:
        return await stop_by_name(engine, type, key, scope, stop, who, sent_ms)
