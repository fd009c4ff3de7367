"""One simulated sidecar: the production `Node`, in a process that can be made to suffer."""

import asyncio
from functools import partial

from onceward.core.change import FactsChanged, LeaseLost, RulesChanged
from onceward.errors import BadInput, Unavailable
from onceward.runtime.engine import Engine
from onceward.runtime.node import Node, Options
from tests.sim.links import DeadLetterLink, PublisherLink, StoreLink
from tests.sim.loop import Process

_EXPECTED = (BadInput, Unavailable, LeaseLost, FactsChanged, RulesChanged)


class Pod(Process):
    """One life of a sidecar, or with `serves=False` an operator's command line."""

    node = None
    ready = False
    troubled = False
    """Something happened to it that can cost it a lease."""
    ahead_s = most_ahead_s = 0.0

    def __init__(self, world, name, release="", *, serves=True, catalog=None, **options):
        super().__init__(world.loop, name)
        self.world = world
        self.release = release
        """How its deploy differs from the first: not at all, `renamed`, `changed` or `cautious`."""
        self.options = options
        journal = world.journal
        self.engine = engine = Engine(
            journal.store_for(self, serves) if journal else StoreLink(world, self, world.store),
            world.policy_of(name),
            wall=lambda: world.wall() + self.ahead_s,
            monotonic=world.loop.time,
        )
        engine.committer.post = self._watching(engine.committer.post)
        engine.committer._read = self._counting(engine.committer._read)
        if serves:
            self.node = Node(
                engine,
                catalog or world.catalog,
                Options(instance=name, actions_topic="actions", control_topic="control", **options),
                DeadLetterLink(world, self),
                lambda shard: PublisherLink(world, self),
                world.keyring,
            )
        self.started = self.spawn(self._start())

    def _watching(self, post):
        """The runtime survives an exception in a rule, and so would hide it."""

        def check(job, settle, record):
            if job.error is not None and not isinstance(job.error, _EXPECTED):
                self.world.failed(job.error)
            settle(record)

        def watched(action_id, job):
            job.settle = partial(check, job, job.settle)
            return post(action_id, job)

        return watched

    def _counting(self, read):
        def counted(batch, *more):
            if batch[0].change is None:  # No rule has run on it yet.
                self.world.reach("a batch was read first")
            return read(batch, *more)

        return counted

    async def _start(self):
        try:
            await self.engine.store.open()
            if self.node:
                await self.node.start()
            self.ready = True
        except Unavailable:
            if self.node:
                self.crash()

    def crash(self):
        if not self.dead:
            self.world.say(self.name, "EXITS" if self.node.brakes.draining else "CRASHES")
            self.troubled, self.ready = True, False
            self.kill()
            self.world.exited(self)

    def pause(self, seconds):
        if self.held is None:
            self.world.say(self.name, f"FREEZES for {seconds:.3f} s")
            self.troubled = True
            self.freeze()
            self.world.later(seconds, self.thaw)

    def stop(self, deadline_s):
        """As SIGTERM."""

        async def shut_down():
            await self.node.stop(deadline_s)
            await asyncio.sleep(0)
            self.crash()

        if self.ready:
            self.world.say(self.name, f"is told to stop within {deadline_s} s")
            self.troubled, self.ready = True, False
            self.spawn(shut_down())

    def skew(self, seconds):
        self.world.say(self.name, f"its clock is now off by {seconds:+.3f} s")
        self.ahead_s, self.most_ahead_s = seconds, max(seconds, self.most_ahead_s)
