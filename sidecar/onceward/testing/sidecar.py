"""A sidecar inside the test's process."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self, get_args

import msgspec
from cloudevents.core.v1.event import CloudEvent

from onceward.core import jsonvalue
from onceward.core.budgets import Usage
from onceward.core.change import Policy
from onceward.core.control import IncidentData, RepairData
from onceward.core.history import history_of
from onceward.core.record import Record
from onceward.core.rules import approvals
from onceward.core.rules.operator import Answer, Decision, Finding
from onceward.core.rules.sends import Callback
from onceward.core.view import view_of
from onceward.errors import BadInput, SetupError
from onceward.plugins.catalog import Catalog, declared_by_all, load
from onceward.plugins.catalog import Source as Declaring
from onceward.plugins.configured import Configuration
from onceward.plugins.effects import ANYTHING
from onceward.plugins.receivers import Incoming, Report
from onceward.plugins.signals import Duration, Repair, to_ms
from onceward.runtime import calls
from onceward.settings.load import load_settings, refuse_ignored
from onceward.settings.model import Settings
from onceward.testing.host import Clock, Host
from onceward.transport.cloudevents import decode, parse_time
from onceward.transport.message import Event, Message
from onceward.transport.sdk import envelope_of, event_of

Source = Declaring | Catalog

_DECISION = Decision("tester", "the test says so")
_RECEIVER_TIMEOUT_MS = 10_000
_OBEYED = {
    *("namespace", "name", "lanes", "scoped", "unscoped", "concurrency", "lease"),
    *("handler_timeout", "max_attempts", "backoff", "max_backoff", "reconcile_budget", "max_skew"),
    *("release_ttl", "retention", "limits", "roles"),
}


@dataclass(frozen=True)
class Action:
    """One action at one moment. Its parts are JSON values, shaped as the HTTP API gives them."""

    id: str
    state: str
    reason: str
    result: Any
    """None until it has succeeded."""
    attempts: int
    effects: list[dict[str, Any]]
    alarms: list[str]
    correlationid: str = field(repr=False)
    links: list[dict[str, str]] = field(repr=False)
    explanation: dict[str, Any] = field(repr=False)
    receipt: dict[str, Any] | None = field(repr=False)
    """The `data` of the receipt that was published, once there is one."""
    history: list[dict[str, Any]] = field(repr=False)
    """Each entry has `at_ms`, `what` and `who`, and details that depend on `what`."""


def _snapshot(record: Record, policy: Policy, receipt: dict[str, Any] | None) -> Action:
    view = jsonvalue.loads(
        msgspec.json.encode(view_of(record, policy)), max_depth=2 * jsonvalue.MAX_DEPTH
    )
    return Action(
        id=record.id,
        state=record.state.value,
        reason=record.reason,
        result=view.get("result"),
        attempts=record.attempts,
        effects=view["effects"],
        alarms=view["alarms"],
        correlationid=record.correlation,
        links=view["links"],
        explanation=view["explanation"],
        receipt=receipt,
        history=[
            {**entry.detail, "at_ms": entry.at_ms, "what": entry.what, "who": entry.who}
            for entry in history_of(record)
        ],
    )


class _Typed(Protocol):
    """A handler or an `@action`."""

    type: str


class Sidecar:
    """The production runtime on a store in memory. Use it with `async with`.

    Args:
        declared: Actions, handlers, plugins, verifiers, receivers, or modules of them. With none,
            the installed entry points.
        plugins: The `plugins` setting.
        clock: The sidecar's clock, for a fake provider that reads it too.
        real_time: Really wait for backoffs and `settle`, as a real provider may need.
        settings: Other settings, such as `lanes` or `max_attempts`. The namespace is new each
            time, and so are the external keys.
    """

    def __init__(
        self,
        *declared: Source,
        plugins: Mapping[str, Any] | None = None,
        clock: Clock | None = None,
        real_time: bool = False,
        **settings: Any,
    ) -> None:
        why = "testing.Sidecar keeps nothing and reaches no server (onceward.embedded has a folder)"
        refuse_ignored(settings, Settings.model_fields.keys() - _OBEYED, why)
        self.clock = clock or Clock()
        own = {"embedded": True, "namespace": f"test-{secrets.token_hex(8)}", "name": "test"}
        catalog = catalog_of(declared, plugins)
        self._host = Host(catalog, load_settings(own | settings, {}, str), self.clock, real_time)

    async def __aenter__(self) -> Self:
        try:
            await self._host.start()
        except BaseException:
            await self._host.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._host.close()

    @property
    def events(self) -> list[dict[str, Any]]:
        """The receipts and notices of state that were published, as structured CloudEvents."""
        return list(self._host.published)

    @property
    def cloud_events(self) -> list[CloudEvent]:
        """The same, as events of the CloudEvents SDK."""
        return list(map(event_of, self._host.published))

    async def submit(
        self, type: str | _Typed | CloudEvent, payload: Any = None, **attributes: object
    ) -> Action:
        """Deliver an event, with attributes such as `actionkey`. Work on it starts at once.

        `type` may be a whole event of the CloudEvents SDK. What would be dead-lettered raises
        `onceward.errors.BadInput`.
        """
        if isinstance(type, CloudEvent):
            if payload is not None:
                raise TypeError("an event has its own data")
            value = ANYTHING.dump(envelope_of(type) | attributes)
            event = decode(Message("test", 0, 0, value))
            return await self.get((await self._host.node.admitter.admit(event, "test")).record.id)
        return await self.get(await self._admit(type, payload, attributes))

    async def _admit(
        self, type: str | _Typed, payload: Any, attributes: Mapping[str, object]
    ) -> str:
        texts = {name: _text(value) for name, value in attributes.items()}
        event = Event(
            id=secrets.token_hex(8),
            source="/test",
            type=type if isinstance(type, str) else type.type,
            data=as_json(payload),
            time_ms=parse_time(texts["time"]) if "time" in texts else None,
            attributes=texts,
        )
        return (await self._host.node.admitter.admit(event, "test")).record.id

    async def run(self, action: Action | str) -> Action:
        """Go on until the action has ended or waits for someone, skipping the time between.

        It waits when it is `unknown`, `stalled`, `awaiting_approval` or `quarantined`, or for a
        callback.
        """
        await self._host.run(_id(action))
        return await self.get(action)

    async def advance(self, duration: Duration) -> None:
        """Let time pass, and do all that falls due in it."""
        await self._host.advance(to_ms(duration, "the duration") / 1000)

    async def get(self, action: Action | str) -> Action:
        host = self._host
        record = await host.node.engine.record(_id(action))
        return _snapshot(record, host.policy, next(iter(host.receipts(record.id)), None))

    async def budget(self, name: str) -> Usage | None:
        """What is `spent`, `reserved` and `left` of a budget. None if it is not in use."""
        await self._host.rest()
        return next(iter(await self._host.node.engine.budgets.usage(name)), None)

    async def approve(self, action: Action | str, *, by: str = "tester") -> Action:
        """Grant the approval that it awaits. Like each method below, it then calls `run`."""
        return await self._answer(action, by, approve=True)

    async def deny(self, action: Action | str) -> Action:
        return await self._answer(action, _DECISION.by, approve=False)

    async def _answer(self, action: Action | str, by: str, approve: bool) -> Action:
        node = self._host.node
        asked = approvals.awaited(await node.engine.record(_id(action)))
        answer = Answer(approve, asked.digest if asked else "")
        await node.operations.decide(_id(action), Decision(by, _DECISION.why), answer)
        return await self.run(action)

    async def cancel(self, action: Action | str) -> Action:
        await self._host.node.operations.cancel(_id(action), _DECISION)
        return await self.run(action)

    async def retry(self, action: Action | str) -> Action:
        """Have a `stalled` action go on from its stored steps."""
        await self._host.node.operations.retry(_id(action), _DECISION)
        return await self.run(action)

    async def resolve(self, action: Action | str, finding: Finding, result: Any = None) -> Action:
        """Decide as an operator: "applied", "not_applied", "unverifiable" or "recheck"."""
        if finding not in get_args(Finding):
            raise ValueError(f"{finding!r} is not one of {', '.join(get_args(Finding))}")
        node = self._host.node
        record = await node.engine.record(_id(action))
        step, decision = record.open_step, Decision(_DECISION.by, _DECISION.why, record.entries)
        send = step.sends[-1].number if step else None
        await node.operations.resolve(
            record.id, decision, finding, result=as_json(result), send=send
        )
        return await self.run(action)

    async def callback(self, report: Report | Incoming, *, provider: str = "") -> Action | None:
        """Give a provider's word on an effect. An `Incoming` goes through `provider`'s receiver.

        Returns None if the receiver reports nothing.
        """
        told = await self._receive(report, provider) if isinstance(report, Incoming) else report
        if told is None:
            return None
        result = ANYTHING.dump(told.result)
        callback = Callback(told.key, told.outcome, told.send, result, told.reason, told.reference)
        operations = self._host.node.operations
        by = provider or "provider"
        record = await operations.report(callback, by, provider=provider, any_result=True)
        return await self.run(record.id)

    async def _receive(self, request: Incoming, provider: str) -> Report | None:
        receivers = self._host.node.catalog.receivers
        if provider not in receivers:
            known = ", ".join(receivers) or "none"
            raise BadInput("not_found", f"pass as provider= one that has a receiver: {known}")
        with self._host.clients():
            report: Report | None = await calls.read(
                receivers[provider]._function, request, timeout_ms=_RECEIVER_TIMEOUT_MS
            )
        return report

    async def incident(
        self,
        dependency: str,
        status: Literal["open", "reopened", "closed"] = "open",
        *,
        id: str = "incident",
        repair: Repair | None = None,
    ) -> None:
        """Report an incident on a dependency. `run` the actions that it holds to see them move."""
        data = IncidentData(
            dependency=dependency,
            incident=id,
            status=status,
            repair=RepairData(repair.type, as_json(repair.data)) if repair else None,
        )
        await self._host.node.operations.report_incident(data, _DECISION.by)


def catalog_of(sources: Sequence[Source], plugins: Mapping[str, Any] | None) -> Catalog:
    for source in sources:
        if isinstance(source, Catalog):
            return source
    declared = declared_by_all(sources)
    configuration = Configuration(plugins or {}, "the argument plugins=")
    catalog = Catalog(declared, configuration) if declared else load([], configuration)
    if not catalog.handlers:
        raise SetupError("there is no handler: pass one, or configure a plugin with plugins=")
    return catalog


def as_json(value: Any) -> Any:
    return ANYTHING.load(ANYTHING.dump(value))


def _text(attribute: object) -> str:
    return attribute if isinstance(attribute, str) else str(as_json(attribute))


def _id(action: Action | str) -> str:
    return action if isinstance(action, str) else action.id
