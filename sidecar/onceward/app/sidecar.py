"""One sidecar: its start, its health and its shutdown."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from onceward.app import migration
from onceward.app.backend import Backend, require_kafka
from onceward.app.folder import OUTBOX_FILE
from onceward.app.stores import Serving, make_publisher
from onceward.audit.notary import NO_KEY
from onceward.core.reach import Reach
from onceward.errors import SetupError, StoreLost, Unavailable
from onceward.observe.metrics import Metrics
from onceward.plugins.catalog import Catalog
from onceward.runtime.brakes import ProviderLimits
from onceward.runtime.node import Node, Options
from onceward.runtime.telemetry import log
from onceward.settings.model import Settings
from onceward.settings.work import LimitSettings
from onceward.store.protocol import OutboxEvent
from onceward.transport.message import Publisher
from onceward.transport.outboxfile import FilePublisher

if TYPE_CHECKING:
    from onceward.observe.tracing import Tracing
    from onceward.transport.kafka import Consumer


class Sidecar:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        on_event: Callable[[OutboxEvent], None] | None = None,
    ) -> None:
        """Made inside the event loop. `on_event` sees what an embedded sidecar publishes."""
        self.settings = settings
        self.metrics = Metrics()
        self.backend = backend = Backend(settings, [self.metrics], catalog)
        self.engine = backend.engine
        self._tracing = _tracing(settings)
        if self._tracing:
            self.engine.observer.add(self._tracing)
        if not settings.embedded:
            require_kafka(settings)
        check_handlers(settings, catalog)
        self.node = Node(
            self.engine,
            catalog,
            options_of(settings),
            backend.dead,
            self._publisher,
            backend.keyring,
        )
        if settings.notify and "relay" in settings.roles:
            from onceward.app.notify import notifier_of

            self.node.notifier = notifier_of(settings, self.engine)
        self.consumer: Consumer | None = None
        self.started = False
        """From here on `node` can be used."""
        self.draining = False
        """It starts no send. It still admits actions, for other sidecars to run."""
        self.stopping = False
        self._on_event = on_event
        self._consuming: asyncio.Task[None] | None = None

    async def start(self) -> None:
        settings = self.settings
        if settings.embedded:
            try:
                settings.data_dir.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise SetupError(f"cannot use {settings.data_dir}: {error.strerror}") from None
        await self._reach_servers()
        await self.node.start()
        self.metrics.watch(
            self.node, lambda: self.consumer.lag if self.consumer else 0, settings.blocked_after
        )
        if not settings.embedded and "consumer" in settings.roles:
            from onceward.transport.kafka import Consumer

            self.consumer = Consumer(settings, on_alarm=self.engine.observer.alarm)
            work = self.consumer.run(self.node.intake)
            self._consuming = asyncio.create_task(work, name="consumer")
        self.started = True
        log.info("started", namespace=settings.namespace, types=list(self.node.catalog.handlers))

    async def _reach_servers(self) -> None:
        settings, engine, loop = self.settings, self.engine, asyncio.get_running_loop()
        give_up_at = loop.time() + (settings.start_timeout or float("inf"))
        rules = [handler._rule for handler in self.node.catalog.handlers.values()]
        recovers = False
        while True:
            try:
                if not settings.embedded:
                    from onceward.transport.kafka import ensure_topics

                    await ensure_topics(settings, topics_in_use(settings))
                await self.backend.open_to_serve(
                    Serving(engine.policy, engine.observer.alarm, rules)
                )
                recovers = settings.durability == "journal" and not settings.embedded
                await self.backend.notary.open(engine, sidecar=True)
                await migration.finish(engine)
                self.backend.notary.on_missing_key = self._stand_down
                await self.node.prepare()
                return
            except Unavailable as error:
                if (isinstance(error, StoreLost) and not recovers) or loop.time() >= give_up_at:
                    raise
                if not settings.start_timeout:
                    log.warning("waiting for a server", error=str(error))
            await asyncio.sleep(1)

    def _stand_down(self) -> None:
        """It could not store the ending of what it sent, so it leaves the work to others."""
        log.error("this sidecar starts no more sends; restart it with the key", reason=NO_KEY)
        self.node.stop_claiming()

    def _publisher(self, shard: int) -> Publisher:
        if self.settings.embedded:
            return FilePublisher(self.settings.data_dir / OUTBOX_FILE, self._on_event, gap_s=0.025)
        return make_publisher(self.settings, shard, self.backend.vault)

    def why_not_alive(self) -> str:
        """Only what a restart would cure. An outage of a server is not that."""
        if self._consuming and self._consuming.done() and not self.draining:
            return "the consumer has stopped"
        if self.consumer and self.consumer.stalled:
            return "the consumer is stuck"
        return self.node.worker.stuck.why_restart() if self.node.worker else ""

    async def why_not_ready(self) -> str:
        if not self.started or self.draining:
            return "the sidecar is draining" if self.draining else "the sidecar is starting"
        try:
            async with asyncio.timeout(2):
                await self.engine.store.ping()
        except (Unavailable, TimeoutError) as error:
            return str(error) or "the store does not answer"
        if self.backend.notary.lacks_key:
            return NO_KEY
        if trouble := self.node.clients.trouble():
            return trouble
        if self.engine.clock.skew_ms() > self.engine.policy.max_skew_ms:
            return "this pod's clock and the store's disagree by more than max_skew"
        return "Kafka is not reached" if self.consumer and not self.consumer.ready else ""

    async def drain(self) -> None:
        """Take no more work, and return once the sends in flight have ended."""
        self.draining = True
        self.node.stop_claiming()
        stopping = [self.consumer.stop(self.settings.shutdown_timeout / 4)] if self.consumer else []
        await asyncio.gather(*stopping, *([self.node.worker.drain()] if self.node.worker else []))

    async def stop(self) -> None:
        """Returns within about `shutdown_timeout`, whatever the servers do."""
        self.draining = self.stopping = True
        timeout_s = self.settings.shutdown_timeout
        self.node.stop_claiming()
        parts = [partial(self.node.stop, timeout_s * 0.9)]
        if self.consumer:
            parts.append(partial(self.consumer.stop, timeout_s / 4))
        await asyncio.gather(self.metrics.close(), *[part() for part in parts])
        if self._tracing:
            self._tracing.close(timeout_s * 0.04)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s * 0.05):
                await self.backend.close()


def topics_in_use(settings: Settings) -> list[str]:
    topics = settings.topics
    history = [topics.history] if settings.relay_history else []
    return [*settings.input_topics, topics.outbox, topics.dead, topics.journal, *history]


def _tracing(settings: Settings) -> "Tracing | None":
    if settings.otlp_endpoint is None:
        return None
    from onceward.observe.tracing import Tracing

    return Tracing.exporting_to(settings.otlp_endpoint, settings.namespace, settings.trace_ratio)


def check_handlers(settings: Settings, catalog: Catalog) -> None:
    if "worker" not in settings.roles:
        return
    if not catalog.handlers:
        raise SetupError(
            "there is no handler: pass --handlers MODULE, configure a plugin, or leave worker "
            "out of --roles"
        )
    for type, handler in catalog.handlers.items():
        if handler._rule.lane and not settings.lanes:
            log.warning("a handler has a lane, but no `lanes` are served here", type=type)


def options_of(settings: Settings) -> Options:
    return Options(
        instance=secrets.token_hex(8),
        work="worker" in settings.roles,
        relay="relay" in settings.roles,
        concurrency=settings.concurrency,
        lanes=settings.lanes,
        scoped=settings.scoped,
        unscoped=settings.unscoped,
        sets_retention="retention" in settings.model_fields_set,
        handler_timeout_s=settings.handler_timeout,
        max_backlog=settings.max_backlog,
        max_outbox=settings.max_outbox,
        limits={provider: _limits(it) for provider, it in settings.limits.items()},
        actions_topic=None if settings.embedded else settings.topics.actions,
        control_topic=None if settings.embedded else settings.topics.control,
        intake_topics={
            topic: Reach(name=f"the topic {topic}", types=it.types, scopes=it.scopes)
            for topic, it in settings.kafka_intake.items()
        },
    )


def _limits(settings: LimitSettings) -> ProviderLimits:
    cooldown_ms = round(settings.breaker_cooldown * 1000)
    return ProviderLimits(
        **settings.model_dump(exclude={"breaker_cooldown"}), breaker_cooldown_ms=cooldown_ms
    )
