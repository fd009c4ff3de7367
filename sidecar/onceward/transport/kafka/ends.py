"""The end of a partition, from a leader that its replicas still stand behind.

A leader that is cut off from its cluster goes on answering, with an old end. A write that its
successor has acknowledged is on `min.insync.replicas` replicas, which all know of that successor.
So if fewer than that do not name one leader, its answer covers every acknowledged write.
"""

import asyncio
from collections import Counter
from typing import Any

from aiokafka import errors
from aiokafka.protocol.offset import OffsetRequest

from onceward.transport.kafka.internals import brokers_to_ask, ignore_outcome
from onceward.transport.kafka.wire import describe_topics

_CONSUMER = _LATEST = -1


class Ends:
    """For one topic and one client. One call at a time, and the caller sets its deadline."""

    def __init__(self, client: Any, topic: str, in_sync: int) -> None:
        self._client = client
        self._in_sync = in_sync
        self._topic = topic
        self._replicas: dict[int, list[int]] = {}
        self._asks: dict[int, asyncio.Task[Any]] = {}
        """The latest question to each broker. One that hangs is left to its own timeout."""

    async def of(self, partition: int) -> int:
        while True:
            if (leader := await self._leader(partition)) is not None:
                request = OffsetRequest(_CONSUMER, 0, [(self._topic, [(partition, _LATEST)])])
                try:
                    [(_, [(_, code, _, end, *_)])] = (
                        await self._client.send(leader, request)
                    ).topics
                    if not code:
                        return int(end)
                    raise errors.for_code(code)(self._topic)
                except errors.KafkaError as error:
                    if not error.retriable:
                        raise
            self._replicas.pop(partition, None)
            await asyncio.sleep(0.2)

    async def _leader(self, partition: int) -> int | None:
        listed, asked = brokers_to_ask(self._client), {}
        for node in listed:
            idle = node not in self._asks or self._asks[node].done()
            if idle and node in self._replicas.get(partition, listed):
                self._asks[node] = ask = asyncio.create_task(
                    self._client.send(node, describe_topics([self._topic]))
                )
                ask.add_done_callback(ignore_outcome)
                asked[ask] = node
        votes: Counter[tuple[int, int]] = Counter()
        while asked:
            done, _ = await asyncio.wait(asked, timeout=2, return_when=asyncio.FIRST_COMPLETED)
            if not done:
                break
            for ask in done:
                node, parts = (
                    asked.pop(ask),
                    [] if ask.cancelled() or ask.exception() else ask.result().topics[0][3],
                )
                for _, number, leader, leader_epoch, replicas, *_ in parts:
                    if number == partition and leader >= 0 and node in (replicas or [leader]):
                        self._replicas[partition] = replicas or [leader]
                        votes[leader, leader_epoch] += 1
                        if len(replicas) - votes[leader, leader_epoch] < self._in_sync:
                            return int(leader)
        return None

    def close(self) -> None:
        for ask in self._asks.values():
            ask.cancel()
