"""Operators' pauses and providers' breakers: the facts that stop sends across the fleet."""

import msgspec
from msgspec import Struct

from onceward.core.facts import encode_over
from onceward.core.record import Wait
from onceward.core.rules.attempts import Brake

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


def target(*, type: str | None = None, provider: str | None = None) -> str:
    return f"type:{type}" if type else f"provider:{provider}" if provider else EVERYTHING


def brake(halts: Halts, type: str, provider: str, now_ms: int) -> Brake | None:
    """The pause or the breaker that stops this type's sends to this provider."""
    if halts.pauses:
        for name in (EVERYTHING, target(type=type), target(provider=provider)):
            if pause := halts.pauses.get(name):
                reason = f"{pause.by} paused {name}: {pause.why}"
                return Brake("paused", provider, reason, Wait("pause", name))
    until_ms = halts.breakers.get(provider, 0)
    return open_breaker(provider, until_ms) if until_ms > now_ms else None


def open_breaker(provider: str, until_ms: int) -> Brake:
    wait = Wait("breaker", provider, until_ms=until_ms)
    return Brake("breaker", provider, f"{provider} is failing, so its breaker is open", wait)


def set_breaker(provider: str, until_ms: int | None, cooldown_ms: int, value: bytes) -> bytes:
    """The fact with a breaker opened until that time, or closed if there is none."""
    halts = read_halts(value)
    halts.breakers.pop(provider, None)
    halts.cooldowns.pop(provider, None)
    if until_ms:
        halts.breakers[provider], halts.cooldowns[provider] = until_ms, cooldown_ms
    return encode_over(value, halts)
