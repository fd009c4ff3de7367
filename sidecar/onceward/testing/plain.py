"""The same handler without Onceward: run again from the top after any error, crash or repeat."""

import secrets
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from onceward.core import jsonvalue
from onceward.plugins.effects import Effect, Sending, sending
from onceward.plugins.handlers import Handler
from onceward.plugins.signals import Accepted, Duration, Rejected
from onceward.runtime import calls
from onceward.testing.faults import ACTION_FAULTS, resolved
from onceward.testing.witness import ASK_TIMEOUT_MS, Witness

_TRIES = 3


class _Crash(BaseException):
    """Unwinds the code of a process that has died."""


class _Context:
    """Stores nothing, so each try has new keys and new remembered values."""

    def __init__(self, witness: Witness, type: str, key: str, scope: str) -> None:
        self.type = type
        self.action_id, self.key, self.scope = secrets.token_hex(12), key, scope
        self.dead = False
        self._witness = witness
        witness.kill = lambda: setattr(self, "dead", True)

    async def perform(
        self, effect: Effect[Any, Any], request: Any, *, step: str | None = None
    ) -> Any:
        witness, name, key = self._witness, step or effect.name, secrets.token_hex(16)
        if witness.injects("crash-before-intent", name):
            raise _Crash
        witness.steps[key] = name
        await witness.before_send(effect)
        timeout_ms = effect._terms.timeout_ms
        deadline = datetime.now(UTC) + timedelta(milliseconds=timeout_ms)
        token = sending.set(lambda: Sending(key, 1, deadline))
        try:
            stored = effect._request.load(effect._request.dump(request))
            result = await calls.read(
                _sender(effect), key, stored, timeout_ms=timeout_ms + ASK_TIMEOUT_MS
            )
        except Exception:
            if self.dead:
                raise _Crash from None
            raise
        finally:
            sending.reset(token)
        if witness.injects("crash-after-reply", name):
            raise _Crash
        return effect._result.load(effect._result.dump(result))

    async def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        return await resolved(compute())

    async def approval(self, summary: str, *, expires: Duration) -> str:
        return "tester"


def _sender(effect: Effect[Any, Any]) -> Callable[..., Any]:
    async def send(key: str, request: Any) -> Any:
        return await effect._send(key, request)

    return effect._send if effect._terms.threaded else send


async def retry_loop(handler: Handler, payload: Any, key: str, scope: str, witness: Witness) -> str:
    """Returns what the caller believes in the end."""
    for _ in range(_TRIES):
        ctx = _Context(witness, handler.type, key, scope)
        try:
            await handler._function(ctx, handler._payload.load(jsonvalue.dumps(payload)))
            belief = "succeeded"
        except Accepted:
            belief = "succeeded"
        except Rejected:
            belief = "failed"
        except (Exception, _Crash):
            continue
        if not any(witness.injects(kind) for kind in ACTION_FAULTS):
            return belief
    return "failed"
