"""A namespace's topics as an outside program sees them, through plain aiokafka clients."""

import asyncio
import json
import threading
import uuid
from dataclasses import dataclass, field

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka import ensure_topics
from onceward.transport.kafka.connection import administer

PATIENCE_S = 90


@dataclass
class Event:
    value: bytes | None
    headers: list = field(default_factory=list)
    key: bytes | None = None


def event(type, data, *, binary=False, **attributes):
    """A CloudEvent with a new id. `data` is a value, or the bytes of its JSON."""
    attributes = {"id": uuid.uuid4().hex, "source": "/tests", "type": type} | attributes
    attributes["specversion"] = "1.0"
    raw = data if isinstance(data, bytes) else json.dumps(data, ensure_ascii=False).encode()
    if binary:
        headers = [(f"ce_{name}", str(it).encode()) for name, it in attributes.items()]
        return Event(raw, [("content-type", b"application/json"), *headers])
    value = json.dumps(attributes).encode()[:-1] + b', "data": ' + raw + b"}"
    return Event(value, [("content-type", b"application/cloudevents+json")])


def order(kind, name, *, binary=False, **fields):
    """An event for `tests.support.shop`."""
    return event(f"shop.{kind}", {"order": name, "customer": "c", **fields}, binary=binary)


class Topics:
    """Follows the outbox and the dead letters from a thread, reading committed records only."""

    def __init__(self, bootstrap, namespace, partitions=2):
        self._settings = KafkaSettings(
            kafka=bootstrap, namespace=namespace, kafka_partitions=partitions
        )
        self.names = self._settings.topics
        self.outbox, self.dead = [], []
        """aiokafka's records."""
        self.events = []
        """The outbox's events, decoded, with any repeats."""
        self.receipts = {}
        """The `data` of each action's first receipt, by logical key."""
        self.states = {}
        """The `data` of each action's latest event, by logical key."""
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._run(self._open())

    def send(self, events, *, topic=None, partition=None):
        """Produce to the actions topic, over all partitions in turn unless one is given."""
        self._run(self._send(list(events), topic or self.names.actions, partition))

    def lag(self):
        """How many records of the actions topic the sidecars' group has yet to commit."""
        return self._run(self._lag())

    def catch_up(self):
        """Return once all that is committed on the outbox and the dead letters has been read."""
        self._run(self._catch_up())

    def in_state(self, state):
        return {key: data for key, data in dict(self.states).items() if data["state"] == state}

    def close(self):
        try:
            self._run(self._close())
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(PATIENCE_S)
            self._loop.close()

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(PATIENCE_S)

    def _partitions(self, topic):
        return [TopicPartition(topic, it) for it in range(self._settings.kafka_partitions)]

    async def _open(self):
        names, bootstrap = self.names, self._settings.kafka
        await ensure_topics(
            self._settings, [names.actions, names.control, names.outbox, names.dead]
        )
        self._producer = AIOKafkaProducer(
            bootstrap_servers=bootstrap, enable_idempotence=True, max_request_size=2**21
        )
        self._consumer = AIOKafkaConsumer(
            names.outbox,
            names.dead,
            bootstrap_servers=bootstrap,
            isolation_level="read_committed",
            auto_offset_reset="earliest",
            fetch_max_wait_ms=200,
        )
        await asyncio.gather(self._producer.start(), self._consumer.start())
        self._following = asyncio.create_task(self._follow())

    async def _close(self):
        self._following.cancel()
        await asyncio.gather(self._producer.stop(), self._consumer.stop(), return_exceptions=True)

    async def _follow(self):
        while True:
            for place, records in (await self._consumer.getmany(timeout_ms=1000)).items():
                if place.topic == self.names.dead:
                    self.dead += records
                else:
                    self._note(records)

    def _note(self, records):
        self.outbox += records
        for record in records:
            self.events.append(it := json.loads(record.value))
            key = it["data"]["action"]["key"]
            self.states[key] = it["data"]
            if it["type"] == "onceward.receipt":
                self.receipts.setdefault(key, it["data"])

    async def _send(self, events, topic, partition):
        count = len(await self._producer.partitions_for(topic))
        pending = [
            await self._producer.send(
                topic,
                it.value,
                key=it.key,
                headers=it.headers,
                partition=index % count if partition is None else partition,
            )
            for index, it in enumerate(events)
        ]
        await asyncio.gather(*pending)

    async def _lag(self):
        ends = await self._consumer.end_offsets(self._partitions(self.names.actions))
        async with administer(self._settings) as admin:
            done = await admin.list_consumer_group_offsets(self._settings.group)
        return sum(end - (max(0, done[it].offset) if it in done else 0) for it, end in ends.items())

    async def _catch_up(self):
        ends = await self._consumer.end_offsets(list(self._consumer.assignment()))
        for place, end in ends.items():
            while await self._consumer.position(place) < end:
                if self._following.done():
                    self._following.result()
                await asyncio.sleep(0.05)
