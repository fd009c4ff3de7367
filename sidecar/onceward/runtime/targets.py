"""The names that a pause or an incident can stop something under. Any other is a typing error."""

import re
from collections.abc import Collection
from difflib import get_close_matches

from onceward.core import incidents, indexes
from onceward.errors import BadInput
from onceward.runtime import pauses
from onceward.runtime.engine import Engine

_MAX_LISTED = 10


async def pause_targets(engine: Engine) -> set[str]:
    types = await engine.key_rules.types()
    return {
        pauses.EVERYTHING,
        *(pauses.target(type=it.rule.type) for it in types),
        *(pauses.target(provider=name) for it in types for name in it.providers),
    }


async def require_pause_target(engine: Engine, target: str) -> None:
    known = await pause_targets(engine)
    if target not in known:
        kind, _, name = target.partition(":")
        names = [it.partition(":")[2] for it in known if it.startswith(f"{kind}:")]
        raise _unknown(f"no handler has the {kind}", name, names)


async def require_dependency(engine: Engine, name: str) -> None:
    types = await engine.key_rules.types()
    prefix = incidents.fact_name("")
    known = {it.removeprefix(prefix) for it in await engine.store.list_facts(prefix)}
    known.update(*[it.dependencies or () for it in types])
    if name in known or any(await engine.store.count([indexes.held_on(name)])):
        return
    # A function can give any name, and to refuse a real one would let its actions through.
    if any(it.dependencies is None for it in types):
        known = {it for it in known if _folded(it) == _folded(name)}
        if not known:
            return
    raise _unknown("no handler depends on", name, known)


def _unknown(lead: str, name: str, known: Collection[str]) -> BadInput:
    by_folded = {_folded(it): it for it in known}
    if near := get_close_matches(_folded(name), by_folded):
        hint = f"Did you mean {' or '.join(repr(by_folded[it]) for it in near)}?"
    else:
        hint = f"There are: {', '.join(sorted(known)[:_MAX_LISTED]) or 'none'}."
    return BadInput(
        "refused",
        f"{lead} {name!r}, so this would stop nothing. {hint} "
        "If the name is right, and its handler is yet to be deployed, say so with `force`.",
    )


def _folded(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
