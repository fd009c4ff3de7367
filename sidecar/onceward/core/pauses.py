"""Operators' pauses and open breakers: the fact that stops sends across the fleet."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from onceward.core.identity import digest
from onceward.core.record import Wait
from onceward.core.rules.attempts import Brake
from onceward.core.rules.operator import Decision
from onceward.errors import BadInput

FACT = "brakes"
EVERYTHING = "all"
_MAX_PER_TARGET = 20
_MAX_WHY_CHARS = 200
_MAX_TAKEN = 50


class Pause(Struct, frozen=True, omit_defaults=True):
    by: str
    why: str
    at_ms: int
    """No two pauses of a target have the same, so it is also the pause's id."""
    others: tuple["Pause", ...] = ()
    """The later pauses of the same target. Sends go on once each is lifted."""

    @property
    def each(self) -> list["Pause"]:
        return [replace(self, others=()), *self.others]

    def repeats(self, decision: Decision) -> bool:
        return (self.by, self.why) == (decision.by, decision.why[:_MAX_WHY_CHARS])


class ScopeBreaker(Struct):
    provider: str
    until_ms: int
    cooldown_ms: int
    action: str
    """One whose send failed. Only its record names the scope, so erasure leaves no name here."""


class Halts(Struct):
    pauses: dict[str, Pause] = {}
    """By target: `all`, `type:NAME` or `provider:NAME`."""
    resumed: dict[str, Pause] = {}
    """Who last lifted a pause of each target, and why."""
    breakers: dict[str, int] = {}
    """By provider, the time from which one send at a time may try it again."""
    cooldowns: dict[str, int] = {}
    """By provider, the length in ms of its open breaker's latest cooldown."""
    scopes: dict[str, ScopeBreaker] = {}
    """The open breakers of single scopes, by `breakers.name_of`."""
    silent: list[str] = []
    """The providers that have answered nobody since a scope's breaker opened."""
    taken: list[str] = []
    """Digests of the latest pauses that came with a revision, which each count once."""


def read_halts(value: bytes) -> Halts:
    return msgspec.json.decode(value, type=Halts) if value else Halts()


def target(*, type: str | None = None, provider: str | None = None) -> str:
    return f"type:{type}" if type else f"provider:{provider}" if provider else EVERYTHING


def add(halts: Halts, target: str, decision: Decision, now_ms: int) -> None:
    """Several people may share a name, so only one with the same reason too is a repeat."""
    standing = _standing(halts, target)
    if any(it.repeats(decision) for it in standing):
        return
    if decision.revision is not None:
        if (form := digest(repr((target, decision)))[:16]) in halts.taken:
            raise BadInput(
                "conflict", f"that pause was made, and has been lifted{_last_resume(halts, target)}"
            )
        halts.taken = [*halts.taken, form][-_MAX_TAKEN:]
    if len(standing) >= _MAX_PER_TARGET:
        raise BadInput("too_large", f"{target} has {_MAX_PER_TARGET} pauses, and takes no more")
    earlier = [it.at_ms + 1 for it in (*standing, halts.resumed.get(target)) if it]
    new = Pause(decision.by, decision.why[:_MAX_WHY_CHARS], max([now_ms, *earlier]))
    _set(halts, target, [*standing, new])


def chosen(halts: Halts, target: str, decision: Decision) -> int:
    """The id of the pause that a resume means: its `revision`, or else its author's only one.

    Another person's is meant only if it has always stood alone, so that a resume which is run
    twice does not lift two.
    """
    if decision.revision is not None:
        return decision.revision
    if not (standing := _standing(halts, target)):
        paused = ", ".join(halts.pauses) or "none"
        raise BadInput("refused", f"{target} is not paused; paused: {paused}")
    last = halts.resumed.get(target)
    if len(standing) == 1 and not (last and last.at_ms >= standing[0].at_ms):
        return standing[0].at_ms
    if len(own := [it for it in standing if it.by == decision.by]) == 1:
        return own[0].at_ms
    listed = "; ".join(f"{it.at_ms} by {it.by}: {it.why}" for it in standing)
    raise BadInput("refused", f"name the pause of {target} to lift with --pause. It has {listed}")


def lift(halts: Halts, target: str, id: int, decision: Decision, now_ms: int) -> None:
    standing, last = _standing(halts, target), halts.resumed.get(target)
    if any(it.at_ms == id for it in standing):
        _set(halts, target, [it for it in standing if it.at_ms != id])
        at_ms = max(now_ms, standing[-1].at_ms)
        halts.resumed[target] = Pause(decision.by, decision.why[:_MAX_WHY_CHARS], at_ms)
    elif not (last and last.repeats(decision) and id <= last.at_ms):
        raise BadInput(
            "conflict", f"that pause of {target} is not in force{_last_resume(halts, target)}"
        )


def _last_resume(halts: Halts, target: str) -> str:
    last = halts.resumed.get(target)
    return f"; {last.by} last resumed it: {last.why}" if last else ""


def _standing(halts: Halts, target: str) -> list[Pause]:
    return halts.pauses[target].each if target in halts.pauses else []


def _set(halts: Halts, target: str, pauses: list[Pause]) -> None:
    if pauses:
        halts.pauses[target] = replace(pauses[0], others=tuple(pauses[1:]))
    else:
        del halts.pauses[target]


def brake(halts: Halts, types: Sequence[str], provider: str) -> Brake | None:
    """The pause that stops the sends to this provider of a type, which has had these names."""
    if halts.pauses:
        providers = types if provider in types else [provider]  # That is an `@action`'s default.
        targets = [target(type=it) for it in types] + [target(provider=it) for it in providers]
        for name in (EVERYTHING, *targets):
            if pause := halts.pauses.get(name):
                reason = "; ".join([f"{it.by} paused {name}: {it.why}" for it in pause.each])
                return Brake("paused", provider, reason, Wait("pause", name))
    return None
