"""What a model is told about an action."""

import re
from collections.abc import Collection
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from onceward.client import context
from onceward.client.answers import Action, Conflict
from onceward.core import jsonvalue
from onceward.errors import BadInput, Unavailable

_STOP = "Do not try again, with these or other arguments, and do not do it another way."
_UNDER_WAY = f"It is accepted and under way, and has not finished. {_STOP} Tell the user so."
_ADVICE = {
    "succeeded": "It is done.",
    "unknown": f"It may or may not have happened, and an operator will find out. {_STOP} "
    "Tell the user that it is being checked.",
    "unverifiable": f"Nobody could find out whether it happened. {_STOP} Tell the user so.",
    "awaiting_approval": f"It waits for a person's approval, and will then run by itself. {_STOP} "
    "Tell the user so.",
}
_NOT_DONE = "It was not done, and that is final. Do not try again. Tell the user why."
_PARTLY_DONE = f"It was stopped after a part of it was done. {_STOP} Tell the user so."
_PERHAPS_PARTLY = f"It was stopped, perhaps after a part was done. {_STOP} Tell the user so."
_ENDED = {False: _NOT_DONE, True: _PARTLY_DONE, None: _PERHAPS_PARTLY}
_CORRECTABLE = ("invalid_payload", "missing_key", "not_cloudevent", "too_large", "too_deep")


class Outcome(Struct, frozen=True):
    state: str
    """An action's state, or `conflict`, `invalid`, `refused` or `unconfirmed`."""
    message: str
    more: dict[str, Any] = {}
    action: Action | None = None
    """For the application. The model is not shown it."""

    @property
    def waiting(self) -> dict[str, Any] | None:
        """What a run that is suspended for it holds. None if there is nothing to wait for."""
        if (it := self.action) is None or it.ended:
            return None
        about = {"id": it.id, "type": it.type, "state": it.state, "correlationid": it.correlation}
        return {"onceward": about | {"scope": context.scope_text()}}

    def as_dict(self) -> dict[str, Any]:
        return {"state": self.state, "message": self.message, **self.more}

    def as_json(self) -> str:
        return jsonvalue.dumps(self.as_dict()).decode()


def has_result(action: Action) -> bool:
    """After retention or an erasure, its `result` is a `None` that the handler never returned."""
    return action.state == "succeeded" and not (action.retired or action.erased)


def of_action(action: Action) -> Outcome:
    message = _ADVICE.get(action.state, _ENDED[action.partial] if action.ended else _UNDER_WAY)
    if action.state == "stalled":
        message = _stalled(action)
    if action.imported:
        message = f"It was already done before Onceward, so it was not done again. {_STOP}"
    elif any(it.relation == "repeats" for it in action.links):
        message = f"This action was asked for before, so it was not done a second time. {_STOP}"
    elif action.answer in ("duplicate", "stale"):
        message = f"This action was asked for before, so no second one was made. {message}"
    if has_result(action):
        return Outcome(action.state, message, {"id": action.id, "result": action.result}, action)
    more = {"id": action.id, "detail": action.explanation.summary}
    return Outcome(action.state, message, more, action)


def redacted(outcome: Outcome, secrets: Collection[str], fields: Collection[str]) -> Outcome:
    """A handler's error may quote what the model is not to see, and its result may echo it."""
    more = dict(outcome.more)
    if "detail" in more:
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            more["detail"] = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "...", more["detail"])

    def strip(value: Any) -> Any:
        if isinstance(value, dict):
            echoes = [it for it in fields if str(value.get(it)) in secrets]
            return {name: strip(it) for name, it in value.items() if name not in echoes}
        return list(map(strip, value)) if isinstance(value, list) else value

    if fields and "result" in more:
        more["result"] = strip(more["result"])
    return replace(outcome, more=more)


def _stalled(action: Action) -> str:
    done = [it.step for it in action.effects if it.state in ("applied", "duplicate")]
    unsure = [it.step for it in action.effects if it.state == "open"]
    so_far = f"These steps were done: {', '.join(done)}. Nothing else" if done else "Nothing"
    unless = f", unless {unsure[0]} was" if unsure else ""
    return (
        f"It was interrupted by a fault, and has not finished. {so_far} was done{unless}. An "
        f"operator will finish or cancel it. {_STOP} Tell the user that it is delayed."
    )


def of_error(error: Exception) -> Outcome:
    if isinstance(error, Conflict):
        # The sidecar's own advice, to use a new key, is for a programmer and not for a model.
        message = (
            "This action was asked for before with different arguments. The first request stands, "
            f"and this one was not carried out. {_STOP} Tell the user about the difference."
        )
        return Outcome("conflict", message, {"id": error.id, "fields": error.fields})
    detail = {"detail": str(error)}
    if isinstance(error, Unavailable):
        message = (
            "There was no answer, so it may or may not have been accepted. Do not change the "
            "arguments, and do not do it another way. The very same call is safe to make later."
        )
        return Outcome("unconfirmed", message, detail)
    unfit = isinstance(error, ValueError) or (
        isinstance(error, BadInput) and error.code in _CORRECTABLE
    )
    if unfit:
        message = "The arguments are not valid, so this call did nothing. Correct them."
        return Outcome("invalid", message, detail)
    return Outcome("refused", f"This call was refused. {_STOP} Tell the user why.", detail)
