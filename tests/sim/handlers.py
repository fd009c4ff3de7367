"""The plugins that simulated sidecars run. A job's payload says which steps it takes."""

import asyncio
import inspect
from functools import cache
from typing import get_type_hints
from uuid import UUID

from pydantic import BaseModel

from onceward import (
    Budget,
    Clear,
    Obsolete,
    Rejected,
    Repair,
    Stale,
    action,
    current_send,
    effect,
    handler,
    verifier,
)
from onceward.core.rules.gate import Finding
from onceward.plugins.catalog import Catalog
from onceward.plugins.verifiers import ASPECTS
from tests.sim.links import settle
from tests.sim.loop import PROCESS
from tests.sim.provider import CALLBACK_S, KINDS, SETTLE_S, TIMEOUT_S, WINDOW_S, Injected

APPROVAL_S = 2.5


class Job(BaseModel):
    key: str
    steps: list[str]
    """Names from `EFFECTS`."""
    scope: str = "acme"
    version: int = 0
    variant: int = 0
    """Tells apart two payloads under one key and version."""
    remember: bool = False
    approval: bool = False
    fallback: str = ""
    """`rejected` or `anything`: the failures on which it tries another way to the same end."""
    note: str = ""
    """It goes into each request, so a long one makes the record large."""
    bug: int | None = None
    """After this many steps the handler raises, until the world is mended."""
    poison: str = ""
    """Until the world is mended, its handler `kills` or `freezes` the pod, or its `lookup` or its
    `check` kills it."""
    declines: bool = False
    """After its steps, the handler itself rejects the action."""
    budgets: list[tuple[str, int, int, float | None]] = []
    """(name, amount, limit, per) for each of its steps that is `_capped`."""


class TypedJob(Job):
    key: UUID


def spellings_of(label):
    """The key `a`, `b`, `c` or `d` as a UUID, with its normal spelling first."""
    normal = str(UUID(label * 32))
    return normal, normal.upper(), label * 32, label.upper() * 32


def label_of(key):
    key = str(key)
    return key[0].lower() if len(set(key.lower()) - {"-"}) == 1 and len(key) >= 32 else key


class _Blocking:
    """What a plain `def` returns instead of blocking its thread."""

    def __init__(self, future):
        self.future = future


def start_thread(function, *args):
    """Stands in for a real thread, which would not run in virtual time."""
    loop = asyncio.get_running_loop()
    done = loop.create_future()

    def finish(future):
        error = future.exception()
        settle(done, None if error else future.result(), error)

    def run():
        try:
            function(*args).future.add_done_callback(finish)
        except Exception as error:
            settle(done, None, error)

    loop.call_later(0.001, run)
    return done


def _world():
    return PROCESS.get().world


def _order_of(job):
    """What `_work` would send as its first step."""
    purpose = f"{label_of(job.key)}/0"
    order = {"purpose": purpose, "version": job.version, "variant": job.variant, "draft": 0}
    return order | {"note": job.note and purpose + job.note}


@cache
def _declared(type, name):
    """An `@action` whose one step is of this kind."""
    kind = KINDS[name]

    async def send(**job):
        job = Job(**job)
        # To freeze here, after the last look at the clock, would be outside the stated limit.
        await _hit_poison(job.poison, current_send().key[8:])
        return await _world().provider.send(kind, current_send().key, _order_of(job))

    def send_blocking(**job):
        return _Blocking(_world().provider.send(kind, current_send().key, _order_of(Job(**job))))

    function = send_blocking if kind.threaded else send
    function.__signature__ = inspect.signature(Job).replace(
        return_annotation=inspect.Signature.empty
    )
    function.__annotations__ = get_type_hints(Job)
    declared = action(
        type,
        key="key",
        scope="scope" if type == "scoped" else (),
        consequence="low" if type == "low" else "high",
        provider="provider",
        timeout=TIMEOUT_S,
        settle=SETTLE_S,
        key_window=WINDOW_S if kind.keyed else None,
        callback_within=CALLBACK_S if kind.calls_back else None,
    )(function)

    async def find(external_key):
        return await _world().provider.look_up(kind, external_key)

    if kind.lookup:
        declared.lookup(proves_absence=kind.proves_absence)(find)
    if kind.polled:
        declared.poll(EFFECTS[name]._poll)
    return declared._onceward_handler


def _declare(name, kind):
    async def send(key, order):
        return await _world().provider.send(kind, key, order)

    def send_blocking(key, order):
        return _Blocking(_world().provider.send(kind, key, order))

    async def find(key, order):
        await _hit_poison(order.get("poison") == "lookup", key[8:])
        return await _world().provider.look_up(kind, key)

    async def ask(key, reference):
        return await _world().provider.poll(key, reference)

    async def undo(key, order, result):
        reversal = {"purpose": f"undo of line {result['line']}", "undoes": result["line"]}
        return await _world().provider.send(KINDS["lookup"], key, reversal)

    async def find_undo(key, order, result):
        return await _world().provider.look_up(KINDS["lookup"], key)

    declared = effect(
        name=name,
        provider="provider",
        timeout=TIMEOUT_S,
        settle=SETTLE_S,
        key_window=WINDOW_S if kind.keyed else None,
        callback_within=CALLBACK_S if kind.calls_back else None,
    )(send_blocking if kind.threaded else send)
    if kind.lookup:
        declared.lookup(proves_absence=kind.proves_absence)(find)
    if kind.polled:
        declared.poll(ask)
    if "_checked" in name:
        declared.check(_check)
    if "_capped" in name:
        declared.budgets(_budgets)
    declared.undo(undo).lookup(find_undo)
    return declared


async def _budgets(key, order):
    await _think()
    return [Budget(name, amount=n, limit=most, per=per) for name, n, most, per in order["budgets"]]


async def _check(key, order):
    world = _world()
    crm = world.crm
    await _hit_poison(order.get("poison") == "check" and crm == "sound", key[8:])
    await _think()
    if crm == "stale":
        return Stale("crm", Repair("repair", {}))
    if crm == "down":
        raise Injected("the check failed")
    return Obsolete("the customer replied") if crm == "moved_on" else Clear()


EFFECTS = {
    name + suffix: _declare(name + suffix, kind)
    for name, kind in KINDS.items()
    for suffix in ("", "_checked", "_capped", "_checked_capped")
}


async def _think():
    if delay_s := _world().faults.thinking():
        await asyncio.sleep(delay_s)


async def _work(ctx, job: Job):
    pod, results = PROCESS.get(), []
    await _hit_poison(job.poison in ("kills", "freezes"), ctx.action_id, job.poison == "freezes")
    draft = await ctx.remember("draft", pod.world.random.random) if job.remember else 0
    if job.approval or pod.release == "cautious":
        await ctx.approval(f"do {label_of(job.key)}", expires=APPROVAL_S)
    for number, name in enumerate(job.steps):
        await _think()
        pod.world.faults.in_handler(pod)
        _hit_bug(job, number)
        purpose = f"{label_of(job.key)}/{number}"
        order = {"purpose": purpose, "version": job.version, "variant": job.variant}
        order["note"] = job.note and purpose + job.note
        order |= {"poison": job.poison} if job.poison else {}
        order["draft"] = "changed" if pod.release == "changed" else draft
        step = f"renamed{number}" if pod.release == "renamed" else f"step{number}"
        capped = {"budgets": job.budgets} if "_capped" in name else {}
        try:
            results.append(await ctx.perform(EFFECTS[name], order | capped, step=step))
        except {"": (), "rejected": Rejected, "anything": BaseException}[job.fallback]:
            results.append(await ctx.perform(EFFECTS["lookup"], order, step=f"{step}b"))
    await _think()
    _hit_bug(job, len(job.steps))
    if job.declines:
        pod.world.provider.rejected.add(ctx.action_id)
        raise Rejected("the handler declines")
    return results


async def _work_typed(ctx, job: TypedJob):
    return await _work(ctx, job)


async def _hit_poison(is_poison, action_id, freezes=False):
    pod = PROCESS.get()
    if is_poison and not pod.world.mended:
        pod.world.watch.poisoned(pod, action_id)
        pod.pause(2 * pod.world.policy.lease_ms / 1000) if freezes else pod.crash()
        await asyncio.sleep(0)


def _hit_bug(job, done):
    if job.bug == done and not _world().mended:
        raise Injected("a bad deploy")


async def _repair(ctx, data):
    result = await ctx.perform(EFFECTS["lookup"], {"purpose": f"repair {ctx.key}"})
    _world().repaired()
    return result


@verifier("crm", mapping="m1")
async def _verify(subject):
    sound = _world().crm in ("sound", "moved_on")
    await _think()
    return [Finding(aspect, sound or aspect != "surface") for aspect in ASPECTS]


_HANDLERS = {
    "plain": handler("plain", key="key")(_work),
    "ordered": handler("ordered", key="key", scope="scope", ordered=True)(_work),
    "scoped": handler("scoped", key="key", scope="scope")(_work),
    "untyped": handler("rollout", key="key")(_work),
    "typed": handler("rollout", key="key")(_work_typed),
    "renamed": handler("renamed", key="key", formerly=["rollout"])(_work_typed),
    "gated": handler("gated", key="key", depends_on=["crm"], policy="p1")(_work),
    "low": handler("low", key="key", consequence="low")(_work),
    "repair": handler("repair")(_repair),
}
"""`untyped` is the old release of a type, and `typed` or `renamed` is the new one."""


def first_name(type):
    return "rollout" if type == "renamed" else type


@cache
def catalog_of(types, verified):
    return Catalog([_HANDLERS[type] for type in types] + ([_verify] if verified else []))


@cache
def declared_catalog(type, kind):
    return Catalog([_declared(type, kind)])
