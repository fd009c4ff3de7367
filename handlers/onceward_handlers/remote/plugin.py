"""Steps whose send, lookup, check and undo are HTTP endpoints of another process."""

from collections.abc import Iterator
from typing import Any, Self, TypeVar

from pydantic import Field, TypeAdapter, ValidationError, model_validator

from onceward import (
    Accepted,
    Clear,
    Context,
    Effect,
    Handler,
    NotApplied,
    Obsolete,
    Rejected,
    Repair,
    Stale,
    current_send,
    effect,
)
from onceward_handlers.common.actions import Action, Budgets, Payload, cap
from onceward_handlers.common.config import Name, Timing, by_provider
from onceward_handlers.common.web import JSON, Answer, Auth, Destination, Web, to_json
from onceward_handlers.remote import protocol
from onceward_handlers.remote.protocol import ActionName, ReadCall, SendCall, Work

Reply = TypeVar("Reply")


class Endpoints(Timing):
    """What the other process offers for one effect: a step, or its undo."""

    lookup: bool = False
    proves_absence: bool = True


class Step(Endpoints):
    name: Name
    provider: Name | None = None
    check: bool = False
    undo: Endpoints | None = None
    budgets: Budgets = Field(default=[])


class Steps(Action):
    steps: list[Step] = Field(min_length=1, max_length=50)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if len({step.name for step in self.steps}) < len(self.steps):
            raise ValueError("two steps have one name; rename one")
        if self.budgets:
            raise ValueError("put budgets under the step that spends them")
        return self


class Service(Destination):
    auth: Auth | None = None
    actions: dict[str, Steps] = Field(min_length=1)


def build(section: Any) -> Iterator[Handler]:
    for name, service in by_provider(Service, section).items():
        timeout = min(step.timeout for it in service.actions.values() for step in it.steps)
        web = Web(service, timeout, service.auth)
        for type, action in service.actions.items():
            yield _declare(type, action, name, web)


def _declare(type: str, action: Steps, service: str, web: Web) -> Handler:
    effects = [_effect(step, service, web) for step in action.steps]
    for step, made in zip(action.steps, effects, strict=True):
        cap(made, step.budgets, action.fields, lambda work: work.data)

    async def run(ctx: Context, payload: Payload) -> Payload:
        name = ActionName(id=ctx.action_id, type=ctx.type, key=ctx.key, scope=ctx.scope)
        results: Payload = {}
        for step in effects:
            work = Work(action=name, step=step.name, data=payload, results=results)
            results[step.name] = await ctx.perform(step, work)
        return results

    return action.declare(type, run, uses=[web.client, *effects])


def _effect(step: Step, service: str, web: Web) -> Effect[Work, Any]:
    @effect(name=step.name, provider=step.provider or service, **step.terms())
    async def send(key: str, work: Work) -> Any:
        return await _send(web, f"/{step.name}/send", _call(key, work))

    async def lookup(key: str, work: Work) -> list[Any]:
        return await _look_up(web, f"/{step.name}/lookup", _call(key, work))

    async def check(key: str, work: Work) -> Clear | Stale | Obsolete:
        reply = await _ask(web, f"/{step.name}/check", _call(key, work), protocol.CHECK_REPLY)
        if reply.verdict == "stale":
            repair = Repair(reply.repair.type, reply.repair.data) if reply.repair else None
            return Stale(reply.dependency, repair, reply.reason)
        return Clear(reply.evidence) if reply.verdict == "clear" else Obsolete(reply.reason)

    async def undo(key: str, work: Work, result: Any) -> Any:
        return await _send(web, f"/{step.name}/undo/send", _call(key, work, result))

    async def undo_lookup(key: str, work: Work, result: Any) -> list[Any]:
        return await _look_up(web, f"/{step.name}/undo/lookup", _call(key, work, result))

    if step.lookup:
        send.lookup(proves_absence=step.proves_absence)(lookup)
    if step.check:
        send.check(check)
    if step.undo:
        undoing = send.undo(**step.undo.terms())(undo)
        if step.undo.lookup:
            undoing.lookup(proves_absence=step.undo.proves_absence)(undo_lookup)
    return send


def _call(key: str, work: Work, result: Any = None) -> ReadCall:
    return ReadCall(key=key, result=result, **dict(work))


async def _send(web: Web, path: str, about: ReadCall) -> Any:
    sending = current_send()
    call = SendCall(send=sending.number, deadline=sending.deadline, **dict(about))
    answer = await web.write("POST", web.at(path), JSON, to_json(call.model_dump()))
    if answer.status != 200:
        answer.require_applied(dict.fromkeys(range(201, 300), "ambiguous"))
    reply = _read(answer, protocol.SEND_REPLY)
    if reply.outcome == "applied":
        return reply.result
    if reply.outcome == "accepted":
        raise Accepted(reply.reason)
    if reply.outcome == "rejected":
        raise Rejected(reply.reason)
    raise NotApplied(reply.reason, retry_after=reply.retry_after)


async def _look_up(web: Web, path: str, call: ReadCall) -> list[Any]:
    return (await _ask(web, path, call, protocol.LOOKUP_REPLY)).matches or []


async def _ask(web: Web, path: str, call: ReadCall, shape: TypeAdapter[Reply]) -> Reply:
    return _read(await web.read("POST", web.at(path), JSON, to_json(call.model_dump())), shape)


def _read(answer: Answer, shape: TypeAdapter[Reply]) -> Reply:
    try:
        return shape.validate_python(answer.expect(200).json())
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "the body"
        raise ValueError(
            f"the reply of {answer.url.path} breaks the protocol: {where}: {problem['msg']}"
        ) from None
