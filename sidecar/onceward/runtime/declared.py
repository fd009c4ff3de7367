"""Letting a declared action's first intent share the commit that admits it (R1).

A declared action does nothing but perform one effect with its payload. So its intent is known
without running its handler, and the action needs two commits where another needs three. A
duplicate's write is refused with its intent, so it still sends nothing, and an effect that
kills the process still does so under a stored lease, where it is counted.

This is only a short cut to the same stored step. An action takes the usual way if its intent
would have to wait, or would need the store or any of the user's code: behind a gate, a budget,
a limit or a brake, or with a key that its validators can change. So does every later attempt.
"""

from functools import partial
from itertools import count
from typing import Any
from zlib import crc32

from onceward.core.change import Change
from onceward.core.rules import attempts, sends
from onceward.plugins.effects import Effect
from onceward.plugins.handlers import Handler
from onceward.runtime.brakes import Brakes
from onceward.runtime.engine import Engine
from onceward.runtime.program import Program
from onceward.runtime.sending import UNCONFIRMED, Dispatch


def _needs_more_first(handler: Handler, effect: Effect[Any, Any]) -> bool:
    """Asked for each action, since a check or a budget can be declared after the start."""
    return bool(
        handler._depends_on
        or handler._policy
        or handler._key_validators.may_change
        or handler._payload.runs_code_to_dump
        or effect._request.may_convert
        or effect._check
        or effect._budgets
    )


class FirstIntents:
    def __init__(self, engine: Engine, brakes: Brakes, me: str) -> None:
        self._engine = engine
        self._brakes = brakes
        self._process = -1 - crc32(me.encode())
        self._numbers = count()

    def intend(self, change: Change, program: Program) -> Dispatch | None:
        """Add the intent to the change that admits and leases an action, if it can be sent now."""
        effect, engine = program.handler._step, self._engine
        if effect is None or _needs_more_first(program.handler, effect):
            return None
        # An intent that is not confirmed is taken back, and in an outage those would pile up.
        if engine.committer.is_failing:
            return None
        permit = self._brakes.enter_at_once(change.record, effect)
        if permit is None:
            return None
        try:
            payload = program.payload()
            request = attempts.within_limit(effect._stored(payload), "the request", "")
            effect._request.require_same_members(payload, request)
            named = effect.name, effect.name, effect.provider
            intent = sends.SendIntent(*named, effect._terms, request, program.origin(effect))
        except Exception:  # Its first attempt meets the same, and tells of it.
            self._brakes.leave(permit, None)
            return None
        mark = self._process, next(self._numbers)
        it = Dispatch(self._brakes, permit, effect, intent, mark)
        it.send = it.intend(engine.clock, sends.intend_at_admission, program.defaults, change)
        return it

    def take_back(self, unsent: Dispatch) -> None:
        """The store may have this intent, although it gave no answer. Only ours has its mark."""
        mark = unsent.mark
        refute = partial(sends.take_reply, mark, unsent.intent.step, mark, UNCONFIRMED)
        self._engine.committer.submit_until_stored(
            unsent.permit.action_id, lambda change: refute(change) if change.after else None
        )
