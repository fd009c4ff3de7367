"""Reads the receipts on the outbox topic."""

import asyncio
from contextlib import suppress
from typing import Any, Self

import msgspec
from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition, errors
from cloudevents.core.v1.event import CloudEvent
from msgspec import Struct

from onceward.client.answers import Effect, Link, State
from onceward.core import jsonvalue
from onceward.errors import BadInput, OncewardError, SetupError, Unavailable
from onceward.settings.load import load_settings
from onceward.transport.kafka import connection
from onceward.transport.kafka.connection import connection_options
from onceward.transport.kafka.internals import shut_down
from onceward.transport.kafka.topics import describe
from onceward.transport.sdk import event_of

__all__ = ["Receipt", "Receipts"]

_REMEMBERED = 10_000
"""Receipts' ids. That is several times the one batch that a relay can publish twice."""
_REBALANCE_S = 30


class Receipt(Struct, frozen=True, kw_only=True):
    """How an action ended. `id`, `type`, `key`, `scope` and `version` are the action's."""

    id: str
    type: str
    key: str
    scope: str
    version: int
    kind: str
    """`action`, `repair` or `compensation`."""
    state: State
    result: Any
    """A number that no float holds is a Decimal."""
    reason: str
    partial: bool
    attempts: int
    effects: list[Effect]
    links: list[Link]
    correlation: str
    event: CloudEvent
    """All that was published. Its id names this receipt."""


class _Handover(ConsumerRebalanceListener):  # type: ignore[misc]
    """Keeps the partitions until the receipt in hand is committed."""

    def __init__(self) -> None:
        self.ready = asyncio.Event()
        self.ready.set()

    async def on_partitions_revoked(self, revoked: object) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.ready.wait(), _REBALANCE_S - 5)

    async def on_partitions_assigned(self, assigned: object) -> None:
        pass


class Receipts:
    """Gives each receipt once to a consumer group. Use it with `async with` and `async for`.

    A receipt counts as handled once the next is asked for, or the block ends without an exception.

    Args:
        group: Readers that share it share the receipts. A new one starts at the oldest.
        settings: The sidecar's, such as `kafka` and `namespace`. `ONCEWARD_*` variables count too.
    """

    def __init__(self, group: str, **settings: Any) -> None:
        self._settings = load_settings(settings)
        if not group or group == self._settings.group:
            raise SetupError("give the reader a consumer group of its own, not the sidecars'")
        self._group = group
        self._in_hand: dict[TopicPartition, int] = {}
        self._handled: dict[TopicPartition, int] = {}
        self._seen: dict[str, None] = {}

    async def __aenter__(self) -> Self:
        settings, topic = self._settings, self._settings.topics.outbox
        async with connection.administer(settings) as admin:
            if not (await describe(admin, [topic]))[topic].partitions:
                raise SetupError(f"Kafka shows no topic {topic}. Check the namespace and the ACLs.")
        self._consumer = AIOKafkaConsumer(
            **connection_options(settings),
            group_id=self._group,
            isolation_level="read_committed",
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            rebalance_timeout_ms=_REBALANCE_S * 1000,
        )
        self._handover = _Handover()
        try:
            self._consumer.subscribe([topic], listener=self._handover)
            await connection.start(settings, self._consumer)
        except BaseException as error:
            await shut_down(self._consumer, grace_s=0)
            if isinstance(error, connection.FAILURES):
                raise _failure(error) from None
            raise
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        try:
            async with asyncio.timeout(connection.REQUEST_TIMEOUT_S):
                await self._commit(handled=kind is None)
        except connection.FAILURES as error:
            if kind is None:
                raise _failure(error) from None
        finally:
            await shut_down(self._consumer, grace_s=2)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Receipt:
        try:
            while True:
                await self._commit(handled=True)
                record = await self._consumer.getone()
                if (receipt := _receipt(record.value or b"")) is None:
                    continue
                self._handover.ready.clear()
                self._in_hand = {TopicPartition(record.topic, record.partition): record.offset + 1}
                if (id := receipt.event.get_id()) not in self._seen:
                    self._seen[id] = None
                    if len(self._seen) > _REMEMBERED:
                        del self._seen[next(iter(self._seen))]
                    return receipt
        except connection.FAILURES as error:
            raise _failure(error) from None

    async def _commit(self, handled: bool) -> None:
        if handled:
            self._handled |= self._in_hand
        elif self._in_hand:  # It comes again, perhaps to this reader.
            self._seen.popitem()
        self._in_hand = {}
        if self._handled:
            # The partition has gone to another reader, which is given that receipt too.
            with suppress(errors.CommitFailedError, errors.IllegalStateError):
                await self._consumer.commit(self._handled)
            self._handled = {}
        self._handover.ready.set()


def _receipt(value: bytes) -> Receipt | None:
    try:
        envelope = jsonvalue.loads(value, max_depth=3 * jsonvalue.MAX_DEPTH)
    except BadInput:  # Another program wrote it.
        return None
    if not isinstance(envelope, dict) or envelope.get("type") != "onceward.receipt":
        return None
    data = envelope["data"]
    more = {"correlation": envelope.get("correlationid", ""), "event": event_of(envelope)}
    return msgspec.convert(data | data["action"] | more, Receipt)


def _failure(error: BaseException) -> OncewardError:
    kind = SetupError if isinstance(error, connection.DENIED) else Unavailable
    return kind(f"Cannot read the receipts: {connection.explain(error)}.")
