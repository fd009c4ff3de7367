"""When failed sends open a breaker, and whose: one scope's, or the whole provider's (R20).

A scope that keeps failing gets a breaker of its own, which holds back nobody else. The provider's
opens when several scopes fail with no answer between them, or sends that have no scope. Those
scopes may be the cause after all, so they get their own too, and the others probe before them.

An outage while only one scope has traffic looks the same as that scope's revoked key. Its breaker
then holds back all that there is to hold, and the provider counts as open until it answers anyone.
"""

from collections.abc import Callable, Mapping
from typing import Literal

from msgspec import Struct

from onceward.core.facts import encode_over
from onceward.core.identity import digest
from onceward.core.pauses import Halts, ScopeBreaker, read_halts
from onceward.core.record import Record, Wait
from onceward.core.rules.attempts import Brake

MAX_SCOPES = 256
"""Scopes' breakers in a namespace. One more replaces the one whose cooldown ends first."""
_OUTAGE_SCOPES = 3
_COUNTED_SCOPES = 4096
_HEAD_START_MS = 1000
_FORGOTTEN_MS = 3_600_000
"""A scope's breaker that nothing has probed for so long has nothing to hold back."""


class Blame(Struct, frozen=True):
    """The breakers that a failed send opens, or keeps open."""

    scopes: Mapping[str, str]
    """Each with an action whose send failed."""
    provider: bool = False
    silent: bool = False
    """The provider answered no other scope meanwhile."""


class _Streak(Struct, gc=False):
    failures: int = 0
    answered_at: float = float("-inf")
    """When the latest send that was answered began."""

    def answer(self, began_at: float) -> None:
        self.failures, self.answered_at = 0, max(self.answered_at, began_at)

    def fail(self, began_at: float) -> bool:
        """Count a failure, unless a later send was answered first, as happens with timeouts."""
        counts = began_at >= self.answered_at
        self.failures += counts
        return counts


class Tally:
    """One sidecar's count of the failures in a row at one provider, in all and by scope."""

    def __init__(self) -> None:
        self._all = _Streak()
        self._failing: dict[str, str] = {}
        self._by_scope: dict[str, _Streak] = {}

    def answer(self, scope: str, began_at: float) -> None:
        self._all.answer(began_at)
        self._failing.clear()
        self._streak_of(scope).answer(began_at)

    def fail(self, scope: str, action_id: str, began_at: float, limit: int) -> Blame | None:
        if self._all.fail(began_at):
            self._failing[scope] = action_id
        streak = self._streak_of(scope)
        is_over = streak.fail(began_at) and streak.failures >= limit
        silent, unscoped = self._all.failures >= limit, is_over and not scope
        if silent and (len(self._failing) >= _OUTAGE_SCOPES or unscoped):
            scopes = {scope: id for scope, id in self._failing.items() if scope}
            self._all.failures, self._failing = 0, {}
            self._by_scope.clear()
            return Blame(scopes, provider=True)
        if is_over and scope:
            streak.failures = 0
            return Blame({scope: action_id}, silent=silent)
        return None

    def _streak_of(self, scope: str) -> _Streak:
        streaks = self._by_scope
        streaks[scope] = streak = streaks.pop(scope, None) or _Streak()
        if len(streaks) > _COUNTED_SCOPES:
            del streaks[next(iter(streaks))]
        return streak


def name_of(provider: str, scope: str) -> str:
    return f"{provider}/{digest(scope)[:16]}"


def in_front_of(halts: Halts, provider: str, scope: str) -> str:
    """The name of the open breaker on whose list this scope's actions wait, or empty."""
    if scope and halts.scopes and (name := name_of(provider, scope)) in halts.scopes:
        return name
    return provider if provider in halts.breakers else ""


def probe_at(halts: Halts, name: str) -> int | None:
    """From when one send at a time may pass a breaker. None if it is closed."""
    if own := halts.scopes.get(name):
        return max(own.until_ms, halts.breakers.get(own.provider, 0))
    return halts.breakers.get(name)


def cooldown_of(halts: Halts, name: str) -> int:
    if own := halts.scopes.get(name):
        return max(own.cooldown_ms, halts.cooldowns.get(own.provider, 0))
    return halts.cooldowns.get(name, 0)


def brake(halts: Halts, provider: str, scope: str, now_ms: int) -> Brake | None:
    name = in_front_of(halts, provider, scope)
    until_ms = name and probe_at(halts, name)
    return holding(halts, provider, name, until_ms) if until_ms and until_ms > now_ms else None


def turn(halts: Halts, provider: str, name: str, record: Record, now_ms: int) -> Brake | None:
    """An action whose send failed probes only from the list, where the others come first.

    Its own delay can end just when the cooldown does, as both follow the same `retry_after`.
    """
    last = record.steps[-1] if record.steps and not record.braked else None
    if last and last.provider == provider and not last.matches:
        return holding(halts, provider, name, now_ms + _HEAD_START_MS)
    return None


def holding(halts: Halts, provider: str, name: str, until_ms: int) -> Brake:
    reason = f"{provider} is failing, so its breaker is open"
    if provider not in halts.breakers:
        reason = f"{provider} is failing for this action's scope, so that scope's breaker is open"
    elif provider not in halts.cooldowns:
        reason = f"the store is being migrated, so the breaker of {provider} is open"
    return Brake("breaker", provider, reason, Wait("breaker", name, until_ms=until_ms))


class Cooldown(Struct, frozen=True, kw_only=True):
    now_ms: int
    first_ms: int
    longest_ms: int
    retry_after_ms: int
    probe: bool

    def after(self, last_ms: int) -> tuple[int, int]:
        """Its end and its length. Each probe can leave an effect open, so they grow rarer."""
        doubled_ms = min(2 * last_ms, self.longest_ms) if self.probe else last_ms
        length_ms = max(self.first_ms, doubled_ms)
        return self.now_ms + max(length_ms, self.retry_after_ms), length_ms


def trip(provider: str, blame: Blame, cooldown: Cooldown, halts: Halts) -> None:
    if blame.provider:
        last_ms = halts.cooldowns.get(provider, 0)
        halts.breakers[provider], halts.cooldowns[provider] = cooldown.after(last_ms)
    elif blame.silent and provider not in halts.silent:
        halts.silent.append(provider)
    for scope, action_id in blame.scopes.items():
        name = name_of(provider, scope)
        last_ms = halts.scopes[name].cooldown_ms if name in halts.scopes else 0
        until_ms, length_ms = cooldown.after(last_ms)
        if blame.provider:
            until_ms = halts.breakers[provider] + min(cooldown.first_ms, _HEAD_START_MS)
            length_ms = last_ms or cooldown.first_ms
        halts.scopes[name] = ScopeBreaker(provider, until_ms, length_ms, action_id)
    by_end = sorted(of_scopes(halts, cooldown.now_ms).items(), key=lambda it: it[1].until_ms)
    halts.scopes = dict(by_end[-MAX_SCOPES:])


def close(provider: str, scope: str, now_ms: int, halts: Halts) -> None:
    """A probe was answered. Scopes that failed along with the provider may each probe at once."""
    hear_from(provider, halts)
    halts.scopes.pop(name_of(provider, scope), None)
    halts.cooldowns.pop(provider, None)
    if halts.breakers.pop(provider, None):
        for own in halts.scopes.values():
            if own.provider == provider:
                own.until_ms = min(own.until_ms, now_ms)


def hear_from(provider: str, halts: Halts) -> None:
    halts.silent = [name for name in halts.silent if name != provider]


def rewrite(rule: Callable[[Halts], None], value: bytes) -> bytes:
    halts = read_halts(value)
    rule(halts)
    return encode_over(value, halts)


def of_scopes(halts: Halts, now_ms: int) -> dict[str, ScopeBreaker]:
    return {name: it for name, it in halts.scopes.items() if now_ms < it.until_ms + _FORGOTTEN_MS}


def of_providers(halts: Halts, now_ms: int) -> dict[str, int]:
    """The providers that count as open, each with the time of its next probe."""
    latest_first = sorted(of_scopes(halts, now_ms).values(), key=lambda it: -it.until_ms)
    silent = {it.provider: it.until_ms for it in latest_first if it.provider in halts.silent}
    return silent | halts.breakers


class Failed(Struct, frozen=True):
    """An action whose send failed."""

    id: str
    handler_type: str
    scope: str


class Open(Struct, frozen=True):
    """An open breaker, as operators see it."""

    provider: str
    probe_at_ms: int
    holds: Literal["provider", "scope", "nothing"]
    """It holds nothing if the provider only counts as open, since just one scope was sending."""
    failed: Failed | None = None
    """An action of that scope whose send failed, unless it has been erased or retired."""


def listed(halts: Halts, actions: Mapping[str, Failed], now_ms: int) -> list[Open]:
    found = [
        Open(provider, at_ms, "provider" if provider in halts.breakers else "nothing")
        for provider, at_ms in sorted(of_providers(halts, now_ms).items())
    ]
    for name, it in sorted(of_scopes(halts, now_ms).items()):
        failed = actions.get(it.action)
        named = failed if failed and failed.scope else None
        found.append(Open(it.provider, probe_at(halts, name) or 0, "scope", named))
    return found
