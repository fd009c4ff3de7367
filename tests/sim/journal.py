"""`--durability journal` in the simulation, and a store that forgets what it acknowledged."""

from onceward.store.journal import Duties, JournalStore, published_mark
from onceward.store.journal.protocols import Part
from onceward.store.redis.outbox import Handover
from tests.sim.links import Link, StoreLink, at_once
from tests.support.memory_journal import MemoryClient, MemoryLog, MemoryServer


class Journal:
    def __init__(self, world, checkpoint_s=0):
        """Made in a running world, before its first pod."""
        self._world = world
        self._checkpoint_s = checkpoint_s
        self.server = at_once(MemoryServer(world.wall).open())
        self.log = MemoryLog()
        self.losses = 0
        self._replica = None
        at_once(world.store.close())
        world.store, world.journal = self.server.data, self

    def store_for(self, pod, serves):
        world = self._world
        duties = None
        if serves:
            duties = Duties(
                world.policy_of(pod.name), pod.name, self._checkpoint_s, alarm=self._alarm
            )
        client = _RestorableLink(world, pod, MemoryClient(self.server))
        return JournalStore(client, _LogLink(world, pod), duties)

    def _alarm(self, code, detail):
        self._world.reach(f"alarm: {code}")
        self._world.say("journal", f"alarm {code}: {detail}")

    def published(self, events):
        self.log.parts[Part.FRAMES].append(published_mark(events))

    def names(self, part):
        return any(part.encode() in frame for frame in self.log.parts[Part.FRAMES])

    def replicate(self):
        """The next loss goes back to this moment, and not to nothing."""
        self._replica = self.server.snapshot()

    def restart(self):
        """The server is replaced, and has lost nothing."""
        self.replicate()
        self.lose()

    def lose(self, copy=None):
        world, self._replica = self._world, copy or self._replica
        world.say("store", "FORGETS", "its last writes" if self._replica else "everything")
        world.reach("the store was lost while closed" if self.server.problem else "store lost")
        self.server.lose(self._replica)
        self.losses, self._replica = self.losses + 1, None
        for pod in world.pods:
            pod.troubled = True


class _RestorableLink(StoreLink):
    """A call that is on its way keeps the epoch and the recovery in which it began."""

    def adopt(self, identity, epoch, tip):
        self.target, self.handover = _copy_of(self.target), Handover()
        self.target.adopt(identity, epoch, tip)

    async def inspect(self):
        self.target = _copy_of(self.target)
        return await self._timed("inspect")

    async def clear(self, identity, epoch):
        self.target = client = _copy_of(self.target)
        self._world.reach("the store was emptied")
        await self._travel("clear", lambda: at_once(client.clear(identity, epoch)))

    async def resume(self, *arguments):
        self.target = client = _copy_of(self.target)
        self._world.reach("only the journal's tail was replayed")
        return await self._travel("resume", lambda: at_once(client.resume(*arguments)))

    def held_events(self):
        async def collect(client=self.target):
            return [it async for page in client.held_events() for it in page]

        return _OnePage(self._travel("held_events", lambda: at_once(collect())))

    async def reopen(self, anchor):
        client = self.target

        def run():
            at_once(client.reopen(anchor))
            self._world.watch.recovered()

        await self._travel("reopen", run)


def _copy_of(client):
    other = MemoryClient(client.server)
    vars(other).update(vars(client))
    return other


class _LogLink(Link):
    def _call(self, name, *args):
        method = getattr(self._world.journal.log, name)
        return self._travel(name, lambda: at_once(method(*args)))

    async def append(self, part, values):
        return await self._call("append", part, values)

    async def end(self, part):
        return await self._call("end", part)

    async def drop_frames_before(self, offset):
        world = self._world
        world.reach("checkpoint")
        if any(record.parts for record in world.watch.records.values()):
            world.reach("a checkpoint copied a split record")
        await self._call("drop_frames_before", offset)

    async def frame_at(self, offset):
        return await self._call("frame_at", offset)

    def read(self, *stretch):
        async def collect():
            return [it async for page in self._world.journal.log.read(*stretch) for it in page]

        return _OnePage(self._travel("read", lambda: at_once(collect())))

    async def fence_relays(self, shards):
        def run():
            self._world.publisher = None
            return [self._world.cursor]

        return await self._travel("fence", run)


class _OnePage:
    """Not a generator, since one that a killed process leaves waiting cannot be closed."""

    def __init__(self, answer):
        self._answer = answer

    def __aiter__(self):
        return self

    async def __anext__(self):
        answer, self._answer = self._answer, None
        if answer is None or not await answer:
            raise StopAsyncIteration
        return answer.result()

    async def aclose(self):
        pass
