"""Trying a lookup on failed and odd reads, for an effect that the provider is known to hold."""

from collections.abc import Callable
from itertools import product
from typing import Any

from onceward.plugins.effects import is_async
from onceward.runtime import calls
from onceward.runtime.sending import misfit, result_bytes
from onceward.testing import answers
from onceward.testing.faults import CUTS, Cut, cut_in_thread
from onceward.testing.report import Mistake
from onceward.testing.witness import ASK_TIMEOUT_MS, Sent

_MAX_REQUESTS = 5


async def guesses(sent: Sent) -> list[Mistake]:
    """Whatever befalls one of its reads, a lookup must raise or still find the effect."""
    lookup, counter = sent.effect._lookup, answers.Spoiler()
    if lookup is None or not await _matches(sent, lookup, counter):
        return []
    trials = [
        (f"a read that raised {error.__name__}", _cut(lookup, error()), answers.Spoiler())
        for error in CUTS.values()
    ]
    numbers = range(1, 1 + min(counter.requests, _MAX_REQUESTS))
    for number, answer in product(numbers, (answers.ERROR, answers.ODD, answers.PAGE)):
        what = f"{answer.description}, in answer to its request {number},"
        trials.append((what, lookup, answers.Spoiler(answer, number)))
    for what, find, spoiler in trials:
        matches = await _matches(sent, find, spoiler)
        absent = matches == [] and sent.effect._terms.proves_absence
        if absent or answers.MARK in repr(matches):
            taken_for = '"no match"' if absent else "a match"
            message = (
                f"the lookup of {sent.step!r} took {what} for {taken_for}. Check the status and "
                "the shape of every page, and raise on anything else."
            )
            return [Mistake("lookup_guesses", message)]
    return []


async def _matches(
    sent: Sent, find: Callable[..., Any], spoiler: answers.Spoiler
) -> list[Any] | None:
    """None for what the sidecar would take as no evidence."""
    try:
        with answers.spoiled_by(spoiler):
            found = await calls.read(find, sent.key, *sent.arguments, timeout_ms=ASK_TIMEOUT_MS)
    except Exception:
        return None
    if not isinstance(found, list | tuple):
        return None
    unfit = any(misfit(sent.effect, it, result_bytes(sent.effect, it)[0]) for it in found)
    return None if unfit else list(found)


def _cut(lookup: Callable[..., Any], error: OSError) -> Callable[..., Any]:
    """The lookup, with its first wait or its first socket read failing."""

    async def at_once() -> bool:
        return True

    async def awaited(*arguments: Any) -> Any:
        return await Cut(lookup(*arguments), at_once, error)

    def blocking(*arguments: Any) -> Any:
        with cut_in_thread(lambda: True, error):
            return lookup(*arguments)

    return awaited if is_async(lookup) else blocking
