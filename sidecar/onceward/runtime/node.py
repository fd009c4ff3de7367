"""The runtime put together: its duties, started, supervised and stopped in order."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

from msgspec import Struct

from onceward.core.identity import lane_name
from onceward.core.reach import Reach
from onceward.core.record import UNDO_SUFFIX
from onceward.errors import BadInput, SetupError, StoreLost, Unavailable
from onceward.outline import outline_of
from onceward.plugins import resources
from onceward.plugins.catalog import Catalog
from onceward.plugins.effects import Effect
from onceward.runtime import retention
from onceward.runtime.admit import Admitter
from onceward.runtime.brakes import Brakes, ProviderLimits
from onceward.runtime.control import Controller
from onceward.runtime.engine import Engine
from onceward.runtime.intake import Backlog, Intake
from onceward.runtime.keyrules import ActionType, EffectType
from onceward.runtime.notifier import Notifier
from onceward.runtime.operations import Operations
from onceward.runtime.relay import Relay
from onceward.runtime.telemetry import log
from onceward.runtime.waker import Waker
from onceward.runtime.worker import Worker
from onceward.transport.message import DeadLetters, Publisher
from onceward.transport.signing import Keyring

_RETRY_S = 0.5
_COMPLAIN_EVERY_S = 30


class Options(Struct, frozen=True, kw_only=True):
    instance: str
    """Unique to this process."""
    work: bool = True
    relay: bool = True
    concurrency: int = 100
    lanes: tuple[str, ...] = ()
    scoped: tuple[str, ...] = ()
    """The types whose events must carry an `actionscope`."""
    unscoped: tuple[str, ...] = ()
    """The types whose events must not."""
    sets_retention: bool = False
    """Whether the policy's retention replaces that of the store."""
    handler_timeout_s: float = 300
    max_backlog: int = 100_000
    max_outbox: int = 100_000
    limits: Mapping[str, ProviderLimits] = {}
    actions_topic: str | None = None
    control_topic: str | None = None
    intake_topics: Mapping[str, Reach] = {}


class Node:
    """It knows nothing of Kafka or HTTP, so the same code runs embedded and in simulation."""

    admitter: Admitter
    intake: Intake
    backlog: Backlog

    def __init__(
        self,
        engine: Engine,
        catalog: Catalog,
        options: Options,
        dead: DeadLetters,
        publisher_for: Callable[[int], Publisher],
        keyring: Keyring | None = None,
        brakes: Callable[[Engine, Waker, Mapping[str, ProviderLimits]], Brakes] = Brakes,
    ) -> None:
        self.engine = engine
        self.catalog = catalog
        self.options = options
        self.dead = dead
        self.operations = Operations(engine, catalog)
        self.controller = Controller(engine, keyring or Keyring(None), catalog)
        self.waker = Waker(engine, options.instance)
        self.brakes = brakes(engine, self.waker, options.limits)
        self.worker: Worker | None = None
        self.notifier: Notifier | None = None
        """Set before `start`."""
        self.clients = resources.Clients()
        """Set `resources.opened` to this to call a plugin from outside the worker."""
        self._publisher_for = publisher_for
        self._relay: Relay | None = None
        self._relaying: list[asyncio.Task[None]] = []
        self._duties: dict[str, asyncio.Task[None]] = {}
        self._stack = AsyncExitStack()
        self._prepared = False

    async def prepare(self) -> None:
        """The part of `start` that needs the store. It can be tried again after an outage."""
        if not self._prepared:
            await self._pin()
            await self.brakes.refresh()
            self._prepared = True

    async def start(self) -> None:
        """The store must be open. After a failure, `stop` still closes what was opened."""
        engine, options = self.engine, self.options
        await self.prepare()
        self.clients = await self.catalog.open(self._stack)
        self._supervise("brakes", self.brakes.follow)

        if options.work and (lanes := self.lanes()):
            token = resources.opened.set(self.clients)
            self.worker = worker = Worker(
                engine,
                self.catalog,
                self.brakes,
                options.instance,
                lanes,
                options.concurrency,
                options.handler_timeout_s,
            )
            resources.opened.reset(token)
            engine.observer.add(self.waker)
            engine.observer.add(worker.sampler)
            self._supervise("controls", worker.sampler.follow)
            self._supervise("claim", worker.scheduler.run)
            self._supervise("due", worker.scheduler.listen)
            self._supervise("wake", self.waker.run)
            self._supervise("wait lists", self.waker.keep_sweeping)
            self._supervise("renew", worker.renew)

        self.admitter = Admitter(engine, self.catalog, self.worker)
        self.backlog = Backlog(engine, self.admitter, options.max_backlog, options.max_outbox)
        self.intake = Intake(
            engine,
            self.admitter,
            self.controller,
            self.dead,
            backlog=self.backlog,
            actions_topic=options.actions_topic,
            control_topic=options.control_topic,
            intake_topics=options.intake_topics,
        )
        self._supervise("backlog", self.backlog.watch)

        if options.relay:
            self._relay = relay = Relay(engine, self._publisher_for, options.instance)
            self._supervise("outbox", relay.listen)
            for shard in range(engine.store.shards):
                self._relaying.append(self._supervise(f"relay/{shard}", partial(relay.run, shard)))
            self._supervise("retention", partial(retention.keep_sweeping, engine, options.instance))
        if self.notifier:
            for name, duty in (await self.notifier.open(self._stack, options.instance)).items():
                self._supervise(name, duty)

    async def _pin(self) -> None:
        key_rules, catalog = self.engine.key_rules, self.catalog
        handlers = catalog.handlers.values()
        types = [
            ActionType(
                it._rule,
                it._doc,
                it._schema,
                catalog.providers(it.type),
                it._declared_dependencies,
                _described(catalog.effects(it.type)),
            )
            for it in handlers
        ]
        await key_rules.pin(*types, outlines=[it._outline for it in handlers])
        await key_rules.pin_retention(given=self.options.sets_retention)
        scoped, unscoped = self.options.scoped, self.options.unscoped
        for type in (*scoped, *unscoped):
            if type in scoped and type in unscoped:
                raise SetupError(f"`scoped` and `unscoped` both name {type!r}; keep one")
            try:
                await (key_rules.require_scope if type in scoped else key_rules.drop_scope)(type)
            except BadInput:
                setting = "scoped" if type in scoped else "unscoped"
                raise SetupError(f"`{setting}` names {type!r}, which no handler is for") from None

    def lanes(self) -> list[str]:
        """Those of every name that a handler's type has had, unless its lane field was another."""
        lanes, key_rules = [], self.engine.key_rules
        for own in self.catalog.handlers:
            naming = key_rules.cached(own)
            for type in key_rules.synonyms_by_lane(own):
                derived = [lane_name(type, value) for value in self.options.lanes]
                lanes += derived if naming and naming.rule.lane else [type]
        return lanes

    def _supervise(self, name: str, duty: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        self._duties[name] = asyncio.create_task(self._keep_doing(name, duty), name=name)
        return self._duties[name]

    async def _keep_doing(self, name: str, duty: Callable[[], Awaitable[None]]) -> None:
        """Every duty can start again from what the store says, so that is the cure for anything."""
        loop, quiet_until = asyncio.get_running_loop(), float("-inf")
        while True:
            try:
                return await duty()
            except Exception as error:
                if loop.time() >= quiet_until:
                    quiet_until = loop.time() + _COMPLAIN_EVERY_S
                    self._complain(name, error)
            await asyncio.sleep(_RETRY_S)

    def _complain(self, name: str, error: Exception) -> None:
        if isinstance(error, StoreLost):
            self.engine.observer.alarm("store_lost", str(error))
        elif isinstance(error, Unavailable):
            log.warning("waiting for a server", duty=name, error=str(error))
        else:
            log.error("a duty failed, and starts again", duty=name, exc_info=error)

    def stop_claiming(self) -> None:
        """Start no new send. Those in flight go on."""
        self.brakes.draining = True
        if self.worker:
            self.worker.scheduler.stop()
            self._duties["claim"].cancel()

    async def stop(self, deadline_s: float) -> None:
        """Finish the sends in flight and publish their receipts, within the deadline."""
        self.stop_claiming()
        committer, began = self.engine.committer, asyncio.get_running_loop().time()
        with suppress(TimeoutError):
            async with asyncio.timeout_at(began + deadline_s * 0.8):
                await committer.drain()
                if self.worker:
                    await self.worker.drain()
                if self.notifier and "notices" in self._duties:
                    await self.notifier.finish()
        with suppress(TimeoutError):
            async with asyncio.timeout_at(began + deadline_s * 0.95):
                if self.worker:
                    self.worker.abandon()
                    await self.worker.drain()
                await committer.drain()
                if self._relay:
                    self._relay.finish()
                    await asyncio.wait(self._relaying)
        if tasks := self.abort():
            await asyncio.wait(tasks, timeout=deadline_s * 0.025)
        with suppress(TimeoutError):
            async with asyncio.timeout(max(1.0, deadline_s * 0.025)):
                await self._stack.aclose()

    def abort(self) -> list[asyncio.Task[None]]:
        """Cancel everything at once."""
        self.brakes.close()
        self.engine.committer.abort()
        if self.worker:
            self.worker.abandon()
        if self.notifier and "notices" in self._duties:
            self.notifier.worker.abandon()
        for task in self._duties.values():
            task.cancel()
        return list(self._duties.values())


def _described(effects: list[Effect[Any, Any]]) -> list[EffectType]:
    return [
        EffectType(name, effect._modules, outline_of(it._result.core_schema), it._terms.lookup)
        for effect in effects
        for name, it in ((effect.name, effect), (effect.name + UNDO_SUFFIX, effect._undo))
        if it
    ]
