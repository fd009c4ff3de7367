"""What the runtime reports about itself."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import structlog

from onceward.core.change import Change
from onceward.core.record import Record
from onceward.core.states import State

guest_loggers: list[Any] = []
"""One for each sidecar inside an application, whose structlog is not ours to write to."""
_OWN = structlog.get_logger()


class _Log:
    def __getattr__(self, level: str) -> Any:
        return getattr(next(iter(guest_loggers), _OWN), level)


log = _Log()

_NO_SPAN = nullcontext()
_TROUBLED = (State.UNKNOWN, State.STALLED, State.FAILED)


class Observer:
    """Metrics, tracing and logs each override what they need. No method may raise or wait."""

    def committed(self, change: Change) -> None:
        """A change is durable. Its `entries` say what happened."""

    def refused_write(self, action_id: str, constraint: str) -> None:
        """The store refused a change that breaks one of its constraints. This is a bug."""

    def dead_letter(self, code: str, reason: str, via: str) -> None: ...

    def alarm(self, code: str, detail: str) -> None:
        """Something that needs a person and belongs to no one action."""

    def span(self, name: str, record: Record, **attributes: Any) -> AbstractContextManager[object]:
        """Surrounds an `attempt`, `send`, `lookup`, `check` or `verification`."""
        return _NO_SPAN


class Logs(Observer):
    def committed(self, change: Change) -> None:
        for record, alarm in change.announced:
            if alarm:
                log.error("alarm", code=alarm, **_about(record))
            elif record.state in _TROUBLED:
                log.warning(record.state, reason=record.reason, **_about(record))
            elif record.failures and record.state is State.PENDING:
                log.warning("will try again", reason=record.reason, **_about(record))

    def refused_write(self, action_id: str, constraint: str) -> None:
        log.error("the store refused a write", action=action_id, constraint=constraint)

    def dead_letter(self, code: str, reason: str, via: str) -> None:
        log.warning("dead letter", code=code, reason=reason, via=via)

    def alarm(self, code: str, detail: str) -> None:
        log.error("alarm", code=code, detail=detail)


def _about(record: Record) -> dict[str, str]:
    traced = {"trace_id": record.traceparent.split("-")[1]} if record.traceparent else {}
    return {"action": record.id, "type": record.type, **traced}


class Observers(Observer):
    def __init__(self, observers: Sequence[Observer] = ()) -> None:
        self._all: list[Observer] = []
        self._tracers: list[Observer] = []
        for observer in observers:
            self.add(observer)

    def add(self, observer: Observer) -> None:
        self._all.append(observer)
        if type(observer).span is not Observer.span:
            self._tracers.append(observer)

    def all_committed(self, changes: Sequence[Change]) -> None:
        for observer in self._all:
            for change in changes:
                observer.committed(change)

    def refused_write(self, action_id: str, constraint: str) -> None:
        for observer in self._all:
            observer.refused_write(action_id, constraint)

    def dead_letter(self, code: str, reason: str, via: str) -> None:
        for observer in self._all:
            observer.dead_letter(code, reason, via)

    def alarm(self, code: str, detail: str) -> None:
        for observer in self._all:
            observer.alarm(code, detail)

    def span(self, name: str, record: Record, **attributes: Any) -> AbstractContextManager[object]:
        if not self._tracers:
            return _NO_SPAN
        stack = ExitStack()
        for tracer in self._tracers:
            stack.enter_context(tracer.span(name, record, **attributes))
        return stack
