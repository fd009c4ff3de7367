"""Operators' pauses and providers' breakers: the facts that stop sends across the fleet."""

import msgspec
from msgspec import Struct

from onceward.store.protocol import Store

FACT = "brakes"
EVERYTHING = "all"


class Pause(Struct, frozen=True):
    by: str
    why: str
    at_ms: int


class Halts(Struct):
    pauses: dict[str, Pause] = {}
    """By target: `all`, `type:NAME` or `provider:NAME`."""
    resumed: dict[str, Pause] = {}
    """Who last lifted the pause of each target, and why."""
    breakers: dict[str, int] = {}
    """By provider, the time from which one send at a time may try it again."""
    cooldowns: dict[str, int] = {}
    """By provider, the length in ms of its open breaker's latest cooldown."""


def read_halts(value: bytes) -> Halts:
    return msgspec.json.decode(value, type=Halts) if value else Halts()


async def load_halts(store: Store) -> Halts:
    (fact,) = await store.facts(0, [FACT])
    return read_halts(fact.value)


def target(*, type: str | None = None, provider: str | None = None) -> str:
    return f"type:{type}" if type else f"provider:{provider}" if provider else EVERYTHING


def targets_of(type: str, provider: str) -> tuple[str, ...]:
    """Each target whose pause stops this type's sends to this provider."""
    return EVERYTHING, target(type=type), target(provider=provider)
