"""One system as a real process, with fresh topics, a fresh Redis and the provider's ledger."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from itertools import count
from pathlib import Path
from string import Template

import orjson
import psutil
from aiokafka import AIOKafkaConsumer, TopicPartition

from benchmarks import servers
from benchmarks.lineup import HTTP_ACTIONS, HTTP_CONCURRENCY, PROVIDERS, SYSTEMS, Provider
from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka import Producer, ensure_topics
from onceward.transport.kafka.connection import administer
from tests.support.kafka_server import KafkaServer
from tests.support.ports import free_port
from tests.support.redis_server import RedisServer
from tests.support.sidecars import ROOT, environment

EVENT_BYTES = 400
PARTITIONS = 2
PATIENCE_S = 180
_HEADERS = [("content-type", b"application/cloudevents+json")]


class Rig:
    """What trials share: the broker and the peers' own servers, which start on first use."""

    def __init__(self, kafka: str | None, stack: ExitStack, rounds: int, scale: float) -> None:
        self.rounds = rounds
        self._kafka, self._stack, self._scale = kafka, stack, scale
        self._addresses: dict[str, str] = {}

    @property
    def kafka(self) -> str:
        self._kafka = self._kafka or self._stack.enter_context(KafkaServer()).bootstrap
        return self._kafka

    def shortened(self, seconds: float) -> float:
        return seconds * min(1, self._scale)

    def scaled(self, number: int) -> int:
        return max(10, round(number * self._scale))

    def address(self, name: str) -> str | None:
        if (server := SYSTEMS[name].server) and name not in self._addresses:
            self._addresses[name] = self._stack.enter_context(server())
        return self._addresses.get(name)

    @asynccontextmanager
    async def trial(self, name: str, **options) -> AsyncIterator["Trial"]:
        async with AsyncExitStack() as stack:
            trial = Trial(self, name, **options)
            await trial.open(stack)
            yield trial


def event(order: str, **attributes: str) -> bytes:
    head = {"specversion": "1.0", "id": str(uuid.uuid4()), "source": "/agents/checkout"}
    data = {"order": order, "cents": 1200, "currency": "EUR", "note": ""}
    body = head | {"type": "shop.order.charge", **attributes, "data": data}
    plain = len(orjson.dumps(head | {"type": "shop.order.charge", "data": data}))
    data["note"] = ("Leave it with the neighbour. " * 10)[: EVENT_BYTES - plain]
    return orjson.dumps(body)


class Trial:
    def __init__(
        self, rig: Rig, name: str, provider: Provider = PROVIDERS["instant"], **settings
    ) -> None:
        """`settings` are Onceward's. The peers ignore them."""
        self.rig, self.name, self.system, self.provider = rig, name, SYSTEMS[name], provider
        self.size = rig.scaled(HTTP_ACTIONS if provider.http else self.system.actions)
        """The number of actions in a timed run."""
        self.namespace, self.port = f"b{uuid.uuid4().hex[:7]}", free_port()
        self.prefix = f"ow:{self.namespace}:{{u0}}"
        """Of its keys in Redis."""
        self.processes: list[subprocess.Popen] = []
        self.receipts: list[tuple[float, bytes]] = []
        """Each with the time at which a `read_committed` consumer saw it."""
        self.expected: list[str] = []
        self.scopes = 0
        """Among how many customers `run` spreads its orders. With 0 they have no scope."""
        self.env = {"BENCH_DELAY_S": provider.delay_s}
        self._settings = self.system.settings | settings
        self._numbers = count()
        self._turns = count()
        self._arrived = asyncio.Event()

    async def open(self, stack: AsyncExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onceward-bench-")))
        self.ledger, self._log = folder / "ledger", folder / "log"
        self.ledger.touch()
        if self.system.encrypted:
            self._settings["data_key_file"] = key_file = folder / "data.key"
            key_file.write_text(os.urandom(32).hex())
        if self.provider.http:
            self.env["BENCH_URL"] = url = stack.enter_context(servers.provider(self.ledger))
        if template := self._settings.get("config"):
            self._settings["config"] = config = folder / "onceward.yaml"
            config.write_text(Template((ROOT / template).read_text()).safe_substitute(url=url))
        durable = "no" if self._settings.get("durability") == "journal" else "yes"
        self.redis = stack.enter_context(RedisServer(appendonly=durable))
        self._kafka = kafka = KafkaSettings(
            kafka=self.rig.kafka, namespace=self.namespace, kafka_partitions=PARTITIONS
        )
        await ensure_topics(kafka, kafka.topics)
        stack.push_async_callback(self._delete_topics)
        self._producer = Producer(kafka, timeout_s=PATIENCE_S)
        stack.push_async_callback(self._producer.close)
        reader = AIOKafkaConsumer(
            bootstrap_servers=kafka.kafka,
            isolation_level="read_committed",
            auto_offset_reset="earliest",
        )
        await stack.enter_async_context(reader)
        reader.assign([TopicPartition(kafka.topics.outbox, n) for n in range(PARTITIONS)])
        stack.callback(asyncio.create_task(self._read(reader)).cancel)
        stack.callback(self.kill)

    def environment(self, **settings) -> dict[str, str]:
        system, shared = self.system, {"kafka": self.rig.kafka, "namespace": self.namespace}
        concurrency = HTTP_CONCURRENCY if self.provider.http else system.concurrency
        ours = shared | {
            "redis": self.redis.url,
            "durability": "fsync",
            "concurrency": concurrency,
            "http": f"127.0.0.1:{self.port}",
            "kafka_partitions": PARTITIONS,
            "kafka_instance_id": "pod",
            "name": "agent-7d9c5b6f8-x2k4q",
        }
        fewer = None if self.provider.delay_s else system.instant_concurrency
        theirs = shared | {
            "store": self.rig.address(self.name) or self.redis.url,
            "concurrency": os.environ.get("BENCH_CONCURRENCY", fewer or concurrency),
            "ledger": self.ledger,
        }
        variables = {f"BENCH_{name.upper()}": value for name, value in theirs.items()}
        return environment(ours | self._settings | settings, variables | self.env)

    def start(self, **settings) -> None:
        command = [sys.executable, "-m", *self.system.module.split()]
        for number in range(self.system.processes):
            other = {"kafka_instance_id": f"pod-{number}", "name": f"agent-7d9c5b6f8-x2k4{number}"}
            other = other | {"http": f"127.0.0.1:{free_port()}"} if number else {}
            env = self.environment(**settings | other)
            with self._log.open("ab") as log:
                process = subprocess.Popen(command, env=env, cwd=ROOT, stdout=log, stderr=log)
            self.processes.append(process)

    async def warm_up(self) -> None:
        self.start()
        if self.system.processes > 1:
            await self._all_joined()
        await self.run(
            max(10, self.size // (5 if self.provider.http else 15)) * len(self.processes)
        )

    async def _all_joined(self) -> None:
        async with asyncio.timeout(PATIENCE_S), administer(self._kafka) as admin:
            while True:
                [found] = await admin.describe_consumer_groups([self._kafka.group])
                _, _, state, _, _, members, *_ = found.groups[0]
                if state == "Stable" and len(members) == len(self.processes):
                    return
                await asyncio.sleep(0.1)

    def kill(self) -> None:
        while self.processes:
            process = self.processes.pop()
            process.kill()
            process.wait()

    def orders(self, number: int, *, expected: bool = True) -> list[str]:
        orders = [f"order-{next(self._numbers):07}" for _ in range(number)]
        self.expected += orders * expected
        return orders

    async def send(self, events: Sequence[bytes], partition: int | None = None) -> None:
        for first in range(0, len(events), 2000):
            records = [(None, it, _HEADERS) for it in events[first : first + 2000]]
            place = next(self._turns) % PARTITIONS if partition is None else partition
            await self._producer.send(self._kafka.topics.actions, records, partition=place)

    async def run(self, number: int, again: Sequence[str] = ()) -> dict[str, float]:
        """Time new orders from their first event to their last receipt.

        The orders in `again` go before them. Each partition ends with a new order, whose receipt
        shows that all before it were taken in.
        """
        events = [event(it, **self._scope_of(it)) for it in (*again, *self.orders(number))]
        size = len(events)
        last = [events.pop() for _ in range(PARTITIONS)]
        before, began = self.cpu_s(), time.perf_counter()
        await self.send(events)
        for partition, it in enumerate(last):
            await self.send([it], partition)
        await self.answered()
        return {"per_s": size / (self.receipts[-1][0] - began)} | self.cpu_since(before, size)

    def _scope_of(self, order: str) -> dict[str, str]:
        return {"actionscope": f"customer-{int(order[-7:]) % self.scopes}"} if self.scopes else {}

    async def answered(self) -> None:
        await self.until(lambda: len(self.receipts) >= len(self.expected), "its receipts")

    async def until(self, condition: Callable[[], object], what: str, gap_s: float = 0.1) -> None:
        deadline, loop = time.monotonic() + PATIENCE_S, asyncio.get_running_loop()
        while not condition():
            if any(it.poll() is not None for it in self.processes) or time.monotonic() > deadline:
                log = self._log.read_text(errors="replace")[-3000:]
                raise RuntimeError(f"{self.system.label} stopped short of {what}:\n{log}")
            self._arrived.clear()
            timer = loop.call_later(gap_s, self._arrived.set)
            await self._arrived.wait()
            timer.cancel()

    def cpu_s(self) -> list[float]:
        """Of the system's processes together, and of Redis."""
        return [
            sum(sum(psutil.Process(it.pid).cpu_times()[:2]) for it in processes)
            for processes in (self.processes, [self.redis.process])
        ]

    def cpu_since(self, before: list[float], actions: int) -> dict[str, float]:
        own_s, redis_s = (now - then for now, then in zip(self.cpu_s(), before, strict=True))
        return {"cpu_us": own_s * 1e6 / actions, "redis_cpu_us": redis_s * 1e6 / actions}

    def memory_mb(self) -> float:
        return psutil.Process(self.processes[0].pid).memory_info().rss / 1e6

    def peak_mb(self) -> float:
        status = Path(f"/proc/{self.processes[0].pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6

    def reports(self) -> list[tuple[float, str, str]]:
        """The time, the order and the state of each receipt."""
        parsed = [(at, orjson.loads(value)["data"]) for at, value in self.receipts]
        return [(at, data["action"]["key"], data["state"]) for at, data in parsed]

    def charges(self) -> Counter[str]:
        return Counter(self.ledger.read_text().split())

    def check(self) -> None:
        """Raise unless each order has exactly one charge and one receipt, which says so."""
        reports = Counter((order, state) for _, order, state in self.reports())
        if self.charges() != Counter(self.expected):
            raise RuntimeError(f"{self.system.label} did not charge each order exactly once.")
        if reports != Counter((order, "succeeded") for order in self.expected):
            raise RuntimeError(f"{self.system.label} did not report each order exactly once.")

    async def _read(self, reader: AIOKafkaConsumer) -> None:
        while True:
            for records in (await reader.getmany(timeout_ms=1000)).values():
                now = time.perf_counter()
                self.receipts += [(now, it.value) for it in records if b'.receipt"' in it.value]
                self._arrived.set()

    async def _delete_topics(self) -> None:
        async with administer(self._kafka) as admin:
            await admin.delete_topics(list(self._kafka.topics))
