"""Erasing one scope, as its actions end."""

import asyncio
from collections.abc import Callable

from msgspec import Struct

from onceward.core import indexes
from onceward.core.change import Change
from onceward.core.record import Record
from onceward.core.rules import erasure
from onceward.core.rules.operator import Decision, require_author
from onceward.runtime.engine import Engine
from onceward.runtime.paging import load_each

_LOOK_EVERY_S = 0.5


class Erased(Struct):
    erased: int
    waiting: dict[str, str]
    """By id, why each action that is left could not be erased yet."""
    repairs: list[str]
    """Those that the scope's actions waited for. They are shared, and belong to no scope."""


async def erase_scope(
    engine: Engine,
    secret: bytes,
    scope: str,
    decision: Decision,
    *,
    cancel: bool = False,
    wait_s: float = 0,
    done: Callable[[int], None] = lambda _count: None,
) -> Erased:
    """An erased action leaves its scope's index, so this can be stopped and run again."""
    require_author(decision)
    scopes = await engine.key_rules.scope_spellings(scope)

    def belongs(record: Record | None) -> bool:
        return record is not None and scopes.match(record.handler_type, record.scope)

    def rule(change: Change) -> bool:
        return belongs(change.after) and erasure.erase(
            change, change.record.scope, decision, secret, cancel=cancel
        )

    loop, outcome = asyncio.get_running_loop(), Erased(0, {}, [])
    repairs: set[str] = set()
    until = loop.time() + wait_s
    while True:
        outcome.waiting, again = {}, False
        async for page in engine.pages(*map(indexes.by_scope, scopes.texts)):
            damaged: list[str] = []
            found = load_each(engine.store, [it.id for it in page], damaged)
            await engine.key_rules.note_losing_names(it async for it in found if belongs(it))
            outcome.waiting |= dict.fromkeys(damaged, "its record cannot be read")
            for erased, record in await engine.apply_to(page, rule):
                if erased:
                    outcome.erased += 1
                    repairs.update(id for relation, id in record.links if relation == "repair")
                    done(1)
                    # Its compensation may be newer than this page.
                    again |= any(relation == "compensation" for relation, _ in record.links)
                elif belongs(record):
                    outcome.waiting[record.id] = reason = erasure.waits_for(record)
                    again |= not reason  # This pass canceled it.
        if again:
            continue
        if not outcome.waiting or loop.time() >= until:
            for text in scopes.texts:
                await engine.budgets.erase(text)
            outcome.repairs = sorted(repairs)
            return outcome
        await asyncio.sleep(_LOOK_EVERY_S)
