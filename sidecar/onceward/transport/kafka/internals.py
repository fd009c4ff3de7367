"""Every use of aiokafka's private parts, with records.py. Review both on an upgrade.

Each workaround applies to our own clients alone, since the process may have others.
"""

import asyncio
import random
import struct
import time
from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.client import AIOKafkaClient, ConnectionGroup
from aiokafka.consumer import fetcher
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.protocol.metadata import MetadataRequest

from onceward.transport.kafka.records import Batches
from onceward.transport.kafka.wire import identify_topics
from onceward.transport.message import Message, size_of

BATCH_BYTES = 1 << 20
"""Decompressed. The record that reaches it is the last of a batch."""
MAX_INPUT_BYTES = 8 << 20


def _using(function: Any, **names: Any) -> Any:
    """A copy of one of aiokafka's functions, in which these global names mean something else."""
    assert names.keys() <= set(function.__code__.co_names), "aiokafka has changed"
    scope = function.__globals__ | names
    return FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)


class _Records(fetcher.PartitionRecords):  # type: ignore[misc]
    def _consumer_record(self, tp: TopicPartition, it: Any) -> Message:
        """Our consumers give a `Message` in place of a `ConsumerRecord`."""
        headers = tuple(it.headers)
        return Message(tp.topic, tp.partition, it.offset, it.value, headers, it.key, it.timestamp)


class _Result(fetcher.FetchResult):  # type: ignore[misc]
    _partition_records: Any

    def getall(self, max_records: int | None = None) -> list[Any]:
        """As aiokafka's, but it also stops at `BATCH_BYTES`."""
        if not (self.check_assignment(self._topic_partition) and self.has_more()):
            return []
        found, size = [], 0
        for record in self._partition_records._records_iterator:
            found.append(record)
            size += size_of(record)
            if len(found) == max_records or size >= BATCH_BYTES:
                self._update_position()
                return found
        self._update_position()
        self._partition_records = None
        return found


def _fetcher(largest: int) -> type:
    class Fetcher(fetcher.Fetcher):  # type: ignore[misc]
        _fetch = _using(
            fetcher.Fetcher._proc_fetch_request,
            MemoryRecords=partial(Batches, largest=largest),
            PartitionRecords=_Records,
            FetchResult=_Result,
        )
        fetched_records = _using(fetcher.Fetcher.fetched_records, FetchResult=_Result)
        next_record = _using(fetcher.Fetcher.next_record, FetchResult=_Result)

        async def _proc_fetch_request(self, *arguments: Any) -> bool:
            """aiokafka would wake the reader three loop turns later."""
            if await self._fetch(*arguments):
                for waiter in self._fetch_waiters:
                    self._notify(waiter)
            return False

    return Fetcher


class InputConsumer(AIOKafkaConsumer):  # type: ignore[misc]
    """Reads what others wrote, and so decompresses no record past `MAX_INPUT_BYTES`."""


class _Coordinator(GroupCoordinator):  # type: ignore[misc]
    async def _send_req(self, request: Any) -> Any:
        """aiokafka takes a refusal to tell a group's offsets for a group that has none.

        A coordinator that has just moved refuses so, and the whole topic would be read again.
        """
        response = await super()._send_req(request)
        if isinstance(request, OffsetFetchRequest) and (code := getattr(response, "error_code", 0)):
            self.coordinator_dead()
            raise errors.for_code(code)(self.group_id)
        return response

    async def _do_rejoin_group(self, subscription: Any) -> bool:
        """A static leader that returns is told that it follows, so nobody sees new partitions.

        A second join gives the lead back to it (KAFKA-13435), and changes nothing for a follower.
        """
        may_return = self._group_instance_id and not self.member_id
        joined: bool = await super()._do_rejoin_group(subscription)
        if joined and may_return and self._group_subscription is None:
            self.request_rejoin()
        return joined


_start_consumer, _start_input_consumer = (
    _using(AIOKafkaConsumer.start, Fetcher=_fetcher(largest), GroupCoordinator=_Coordinator)
    for largest in (2**31, MAX_INPUT_BYTES)
)
_update_metadata = _using(
    AIOKafkaClient._metadata_update,
    MetadataRequest=partial(MetadataRequest, allow_auto_topic_creation=False),
)


class _Pending(set[Any]):
    """aiokafka removes a batch twice, and logs a traceback, if it fails while awaiting a retry."""

    def remove(self, batch: Any) -> None:
        self.discard(batch)


async def start_without_creating(owner: AIOKafkaConsumer | AIOKafkaProducer) -> None:
    """Start a client whose questions about a missing topic never make the broker create it.

    Such a topic has the broker's defaults: it would discard dead letters or the journal, or take
    in a mistyped namespace's events for nobody.
    """
    client = client_of(owner)
    client._metadata_update = MethodType(_update_metadata, client)
    if isinstance(owner, AIOKafkaProducer):
        owner._message_accumulator._pending_batches = _Pending()
        await owner.start()
    elif isinstance(owner, InputConsumer):
        await _start_input_consumer(owner)
    else:
        await _start_consumer(owner)


def client_of(owner: Any) -> Any:
    """The connection pool under a consumer, a producer or one of their parts."""
    return getattr(owner, "_client", None) or getattr(owner, "client", owner)


def producer_id(producer: AIOKafkaProducer) -> tuple[int, int]:
    """With its epoch."""
    return producer._txn_manager.producer_id, producer._txn_manager.producer_epoch


async def find_coordinator(producer: AIOKafkaProducer, kind: int, key: str) -> int:
    """It is remembered until `forget_coordinator`."""
    return int(await producer._sender._find_coordinator(kind, key))


def forget_coordinator(producer: AIOKafkaProducer, kind: int) -> None:
    producer._sender._coordinator_dead(kind)


def build_batch(
    producer: AIOKafkaProducer, sequence: int, records: Iterable[tuple[Any, Any, Any]]
) -> tuple[bytes, int]:
    """A batch of the first records, as many as fit but at least one, and their number."""
    builder = producer.create_batch()._builder
    builder.set_producer_state(*producer_id(producer), sequence)
    append, now_ms, count = builder.append, time.time_ns() // 1_000_000, 0
    for key, value, headers in records:
        if append(count, now_ms, key, value, headers) is None:
            break
        count += 1
    return builder.build(), count


def brokers_to_ask(client: Any) -> list[int]:
    """The listed brokers, first those that we are connected to.

    A dead broker stays listed until its session ends, so one taken by chance may not answer.
    """
    connected = {node for (node, _), it in client._conns.items() if it.connected()}
    nodes = [broker.nodeId for broker in client.cluster.brokers()]
    return sorted(nodes, key=lambda node: (node not in connected, random.random()))


async def keep_to_live_brokers(client: Any) -> None:
    """Connect to a broker, and have it take the requests that any broker can answer."""
    client.get_random_node = lambda: brokers_to_ask(client)[0]
    for node in brokers_to_ask(client):
        if await client.ready(node):
            return
    raise errors.NodeNotReadyError


async def shut_down(owner: AIOKafkaConsumer | AIOKafkaProducer, grace_s: float) -> None:
    """Stop a client and all its tasks. Its own `stop` waits for a dead broker without end."""
    client = client_of(owner)
    stopping = asyncio.create_task(owner.stop())
    try:
        await asyncio.wait([stopping], timeout=grace_s)
    finally:
        # Several rounds, since these tasks swallow a cancellation and then wait for each other.
        for _ in range(10):
            if not (tasks := [task for task in asyncio.all_tasks() if _serves(task, client)]):
                break
            for task in tasks:
                task.cancel()
                task.add_done_callback(ignore_outcome)
            await asyncio.wait(tasks, timeout=0.02)
        stopping.add_done_callback(ignore_outcome)
        if isinstance(owner, AIOKafkaProducer):
            _fail_unsent(owner)
        for connection in list(client._conns.values()):
            connection.close()


def _fail_unsent(producer: AIOKafkaProducer) -> None:
    """Wake whoever waits for a batch that will now never be sent."""
    accumulator = producer._message_accumulator
    queued = [batch for batches in accumulator._batches.values() for batch in batches]
    for batch in (*queued, *accumulator._pending_batches):
        batch.future.add_done_callback(ignore_outcome)
        batch._drain_waiter.add_done_callback(ignore_outcome)
    accumulator.fail_all(errors.ProducerClosed("the connection was given up"))


def _serves(task: asyncio.Task[Any], client: Any) -> bool:
    frame = getattr(task.get_coro(), "cr_frame", None)
    if frame is None or not frame.f_globals.get("__name__", "").startswith(("aiokafka.", __name__)):
        return False
    return client_of(frame.f_locals.get("self")) is client


def ignore_outcome(future: asyncio.Future[Any]) -> None:
    if not future.cancelled():
        future.exception()


def fetch_only_when_drained(consumer: AIOKafkaConsumer) -> None:
    """Ask a broker for more only once its last answer is used up.

    Otherwise, 100 ms into a backlog, aiokafka long-polls the idle partitions alone, and the busy
    ones wait behind that poll.
    """
    consumer._fetcher._prefetch_backoff = 3600


def fetched(consumer: AIOKafkaConsumer) -> list[TopicPartition]:
    """The partitions with records or an error waiting, oldest first.

    Knowing them lets us take one partition at a time. An exception from a `getmany` over several
    drops the records of the healthy ones, and does not say which is at fault.
    """
    return list(consumer._fetcher._records)


def next_fetch(consumer: AIOKafkaConsumer) -> asyncio.Future[None]:
    """Resolves when `fetched` has grown."""
    waiter: asyncio.Future[None] = consumer._fetcher._create_fetch_waiter()
    return waiter


def raise_background_error(consumer: AIOKafkaConsumer) -> None:
    """Raise what the group's or the fetcher's task died of. aiokafka never checks the latter."""
    consumer._coordinator.check_errors()
    if consumer._fetcher.error_future.done():
        consumer._fetcher.error_future.result()


def knows_coordinator(consumer: AIOKafkaConsumer) -> bool:
    return consumer._coordinator is not None and consumer._coordinator.coordinator_id is not None


def position(consumer: AIOKafkaConsumer, partition: TopicPartition) -> int | None:
    """The next offset, or None while it is being looked up. The public method would block."""
    state = consumer._subscription._assigned_state(partition)
    return int(state.position) if state.has_valid_position else None


def start_from_earliest(consumer: AIOKafkaConsumer, partition: TopicPartition) -> None:
    """`seek_to_beginning`, without holding up the other partitions for the broker's answer."""
    waiting = consumer._fetcher.request_offset_reset(
        [partition], fetcher.OffsetResetStrategy.EARLIEST
    )
    waiting.add_done_callback(ignore_outcome)


async def topic_ids(consumer: AIOKafkaConsumer, topics: list[str]) -> dict[str, str]:
    """Of those that have one. It asks on the group's connection, which no fetch holds up."""
    try:
        response = await consumer._coordinator._send_req(identify_topics(topics))
    except NotImplementedError:  # Kafka has them since 2.8.
        return {}
    return {
        name: struct.pack(">qq", high, low).hex()
        for _, name, high, low, *_ in response.topics
        if high or low
    }


def requests_known(client: Any, node: int) -> dict[int, tuple[int, int]]:
    """A connected broker's lowest and highest version of each request, by its key."""
    return dict(client._conns[node, ConnectionGroup.DEFAULT]._versions)


async def commits(
    consumer: AIOKafkaConsumer, partitions: list[TopicPartition]
) -> dict[TopicPartition, tuple[int, str | None]]:
    """The group's offsets with their metadata, which the public method leaves out."""
    return dict(await consumer._coordinator.fetch_committed_offsets(partitions))
