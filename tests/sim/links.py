"""What lies between a sidecar and its servers: delays, and calls that get no answer."""

import asyncio
from dataclasses import dataclass

from msgspec import msgpack

from onceward.errors import Unavailable
from onceward.store.protocol import OutboxBatch, OutboxEvent, Reading
from onceward.store.redis.outbox import Handover


@dataclass(frozen=True, slots=True)
class Trip:
    """How one call to a server goes."""

    out_s: float = 0.001
    back_s: float = 0.001
    arrives: bool = True
    gives_up_s: float | None = None
    """The caller gets `Unavailable` after this long, whether the call ran, runs later or never."""


PROMPT = Trip()


def at_once(call):
    """The result of a coroutine that never waits, as every call to the SQLite store is."""
    try:
        call.send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("the call waited")


class Link:
    """A call that has left its process runs whatever then becomes of the process."""

    def __init__(self, world, pod):
        self._world = world
        self._pod = pod

    def _travel(self, name, run):
        world = self._world
        trip, answer = world.faults.trip(self._pod, name), world.loop.create_future()
        if trip.gives_up_s is not None:
            self._pod.troubled = True
            fate = "never arrives" if not trip.arrives else f"arrives after {trip.out_s:.3f} s"
            world.say(self._pod.name, f"{name} gets no answer, and {fate}")
            error = Unavailable(f"no answer to {name}")
            world.outside.after(trip.gives_up_s, settle, answer, None, error)
        if trip.arrives and not trip.out_s:
            self._arrive(name, run, trip, answer)
        elif trip.arrives:
            world.outside.after(trip.out_s, self._arrive, name, run, trip, answer)
        return answer

    def _arrive(self, name, run, trip, answer):
        value = error = None
        try:
            value = run()
        except Unavailable as refusal:
            error = refusal
        if trip.gives_up_s is None:
            self._world.outside.after(trip.back_s, settle, answer, value, error)
        elif name in ("commit", "claim", "publish"):
            late = trip.out_s > trip.gives_up_s
            self._world.reach(f"{name} ran {'after its caller gave up' if late else 'unanswered'}")


def settle(future, value, error=None):
    if not future.done():
        future.set_exception(error) if error else future.set_result(value)


class StoreLink(Link):
    """One pod's connection to the one store."""

    shards = 1
    reading = Reading(0, 0.0, 0.0)

    def __init__(self, world, pod, target):
        super().__init__(world, pod)
        self.target = target
        self.handover = Handover()

    def __getattr__(self, name):
        async def call(*args, **options):
            method = getattr(self.target, name)
            return await self._travel(name, lambda: at_once(method(*args, **options)))

        return call

    async def _timed(self, name, *args, call=None):
        world, method = self._world, call or getattr(self.target, name)

        def run():
            value = at_once(method(*args))
            return value, world.store.reading.store_ms

        asked_at = world.loop.now
        value, store_ms = await self._travel(name, run)
        self.reading = Reading(store_ms, asked_at, world.loop.now)
        return value

    def open(self):
        return self._timed("ping")

    def ping(self):
        return self._timed("ping")

    def claim(self, *args):
        return self._timed("claim", *args)

    def renew(self, *args):
        return self._timed("renew", *args)

    async def commit(self, shard, writes):
        """As the Redis store does, it tells an idle relay ahead, and hands the events over."""
        world, target, handover, entries = self._world, self.target, self.handover, []

        async def commit():
            start = self._last_entry()
            outcomes = await target.commit(shard, writes)
            world.watch.committed(self._pod, writes, outcomes)
            if (end := self._last_entry()) > start:
                found = world.store._db.execute("SELECT events FROM outbox WHERE seq = ?", (end,))
                life = (await target.read_outbox(shard, 1)).cursor.rpartition("/")[0]
                events = msgpack.decode(found.fetchone()[0], type=list[OutboxEvent])
                entries.append((OutboxBatch(events, f"{life}/{end}"), start, end))
            return outcomes

        first = next((write for write in writes if write.events), None)
        if first and handover.idle and not world.journal:
            guess = f"{world.store.identity}/{self._last_entry() + 1}"
            world.store._signal("outbox", [f"mark {shard} {first.id} {guess}"])
        committed = first and handover.expect()
        try:
            outcomes = await self._timed("commit", call=commit)
        finally:
            if committed:
                committed.set()
        for entry in entries:
            handover.keep(*entry)
        return outcomes

    async def read_outbox(self, shard, limit, after=""):
        target, handover = self.target, self.handover
        if handed := await handover.take(after, limit):
            self._world.reach("events were handed to the relay")
            return handed

        def run():
            batch = at_once(target.read_outbox(shard, limit))
            return batch, int(batch.cursor.rpartition("/")[2]) or self._last_entry()

        batch, end = await self._travel("read_outbox", run)
        handover.note_read(batch, end)
        return batch

    def _last_entry(self):
        query = "SELECT max(seq) FROM sqlite_sequence WHERE name = 'outbox'"
        return self._world.store._db.execute(query).fetchone()[0] or 0

    async def listen(self, signal):
        async for names in self._world.store.listen(signal):
            if gap_s := self._world.faults.deafness(self._pod):
                await asyncio.sleep(gap_s)
                names = []
            yield names


class PublisherLink(Link):
    """A transactional producer: a newer one fences it, and a batch goes whole or not at all."""

    async def open(self):
        def run():
            self._world.publisher = self
            return self._world.cursor if self._world.keeps_cursor else None

        return await self._travel("fence", run)

    def expect(self, action_id, cursor):
        self._world.reach("a transaction began ahead of its events")

    async def publish(self, events, cursor):
        def run():
            if self._world.publisher is not self:
                raise Unavailable("fenced by a newer relay")
            self._world.cursor = cursor
            if self._world.journal:
                self._world.journal.published(events)
            for event in events:
                self._world.published(event)

        await self._travel("publish", run)

    async def close(self):
        pass


class DeadLetterLink(Link):
    async def put(self, letters):
        await self._travel("bury", lambda: [self._world.buried(letter) for letter in letters])
