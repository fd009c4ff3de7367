"""A provider on 127.0.0.1 whose own ledger is the judge of what a sidecar did.

    POST /KIND   applies its JSON body under the `Idempotency-Key` header
    GET  /lookup lists what was applied under that header

Only the kind `dedup` applies a key once; `lookup` and `writeonly` apply every request.
"""

import asyncio
import json
import random
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

KINDS = ("lookup", "dedup", "writeonly")


class Hold:
    """Keeps the requests that it is given to waiting until `release`."""

    def __init__(self):
        self.arrived = []
        self._loop, self._released = None, False
        self._event = asyncio.Event()

    def release(self):
        self._released = True
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._event.set)

    async def _keep(self, request):
        self._loop = asyncio.get_running_loop()
        self.arrived.append(request)
        if not self._released:
            await self._event.wait()


@dataclass(frozen=True)
class Act:
    """What to do with one request, in the order of these fields."""

    hold_before: Hold | None = None
    status: int = 200
    """With any other status, nothing is applied."""
    retry_after_s: float | None = None
    delay_s: float = 0
    hold_after: Hold | None = None
    lose: bool = False
    """Close the connection without a reply."""


@dataclass(eq=False)
class Request:
    """One line of the ledger. Times are `time.time()`."""

    method: str
    kind: str
    key: str
    raw: bytes
    number: int
    """Counts the requests of this method under this key, from 1."""
    at: float
    body: dict = field(default_factory=dict)
    applied: bool = False
    effect_id: int | None = None
    status: int | None = None
    lost: bool = False
    ended_at: float | None = None

    @property
    def order(self):
        return self.body.get("order")

    @property
    def customer(self):
        return self.body.get("customer", "")


class Provider:
    """Serves from a thread. Its attributes may be changed while it runs.

    `script(request)` may return an `Act` for any request, lookups included. Without one, a send
    takes `delay_s`, and loses its reply with the chance `lose`, decided by seed, order and number.
    """

    def __init__(self, *, lose=0.0, seed=0, delay_s=0.0, script=None):
        self.lose, self.seed, self.delay_s, self.script = lose, seed, delay_s, script
        self.sends, self.lookups = [], []
        self.effects = []
        """The sends that were applied, in that order."""
        self.peak = 0
        """The most sends in flight at once."""
        self.peak_by_customer = Counter()
        self._in_flight = Counter()
        self._numbers = Counter()
        self._by_key = defaultdict(list)
        self._tasks = set()

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=4096)
        )
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result(60)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(60)
        self._loop.close()

    def applied(self, kind=None):
        """How many effects the provider holds for each order."""
        return Counter(it.order for it in self.effects[:] if kind in (None, it.kind))

    def duplicates(self):
        """The orders that were applied more than once, under whatever keys."""
        counts = Counter((it.kind, it.customer, it.order) for it in self.effects[:])
        return [order for (_, _, order), count in counts.items() if count > 1]

    def ledger(self):
        """The effects, as `checker.check` takes them."""
        return [
            {
                "key": it.key,
                "purpose": it.order and f"{it.kind}/{it.customer}/{it.order}",
                "result": {"id": it.effect_id},
            }
            for it in self.effects[:]
        ]

    def usual(self, request):
        """What is done with a send that no script decides."""
        luck = f"{self.seed}/{request.order}/{request.number}"
        lose = bool(self.lose) and random.Random(luck).random() < self.lose
        return Act(delay_s=self.delay_s, lose=lose)

    async def _close(self):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, reader, writer):
        self._tasks.add(task := asyncio.current_task())
        try:
            with suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
                writer.write(await self._answer(await self._read(reader)))
        finally:
            writer.close()
            self._tasks.discard(task)

    async def _read(self, reader):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")
        method, path, _ = first.split(" ")
        headers = {n.lower(): v.strip() for n, _, v in (line.partition(":") for line in lines)}
        raw = await reader.readexactly(int(headers.get("content-length", 0)))
        key = headers.get("idempotency-key", "")
        self._numbers[method, key] += 1
        number = self._numbers[method, key]
        return Request(method, path[1:], key, raw, number, time.time(), json.loads(raw or "{}"))

    async def _answer(self, request):
        is_send = request.method == "POST"
        (self.sends if is_send else self.lookups).append(request)
        act = (self.script and self.script(request)) or (self.usual(request) if is_send else Act())
        self._count(request, is_send)
        try:
            if act.hold_before:
                await act.hold_before._keep(request)
            request.status = act.status
            result = {}
            if act.status == 200:
                result = self._apply(request) if is_send else self._list(request)
            if act.delay_s:
                await asyncio.sleep(act.delay_s)
            if act.hold_after:
                await act.hold_after._keep(request)
        finally:
            self._count(request, -is_send)
        request.lost, request.ended_at = act.lose, time.time()
        return b"" if act.lose else _response(act, result)

    def _count(self, request, step):
        for name in (None, request.customer):
            self._in_flight[name] += step
        self.peak = max(self.peak, self._in_flight[None])
        peaks, customer = self.peak_by_customer, request.customer
        peaks[customer] = max(peaks[customer], self._in_flight[customer])

    def _apply(self, request):
        held = self._by_key[request.key]
        if held and request.kind == "dedup":
            request.effect_id = held[0].effect_id
        else:
            request.applied, request.effect_id = True, len(self.effects) + 1
            held.append(request)
            self.effects.append(request)
        return {"id": request.effect_id}

    def _list(self, request):
        return [{"id": it.effect_id} for it in self._by_key[request.key] if it.kind == "lookup"]


def _response(act, result):
    body = json.dumps(result)
    wait = "" if act.retry_after_s is None else f"Retry-After: {act.retry_after_s:g}\r\n"
    head = f"HTTP/1.1 {act.status} -\r\nConnection: close\r\nContent-Type: application/json\r\n"
    return f"{head}{wait}Content-Length: {len(body)}\r\n\r\n{body}".encode()
