"""Scripted schedules: the simulation's world, with every fault placed by the test."""

import asyncio
import inspect

from msgspec.structs import replace

from onceward.core.identity import external_key
from onceward.core.rules.operator import Decision, Override
from tests.sim.provider import Fate, Provider
from tests.sim.watch import Watch
from tests.sim.world import World

OPERATOR = Decision("operator", "looked at the provider")

LOST_REPLY = Fate(reply="error")
DROPPED = Fate("dropped", reply="error")
SLOW = Fate(lands_s=0.45, reply="error")
"""It fails at once for the sender, and is applied just before its `settle` is over."""


class Stage(World):
    """The action under test has the key `a`."""

    type = "plain"

    async def start(self, release="", **options):
        pod = self.add_pod(release, **options)
        await pod.started
        return pod

    def line_up(self, *fates):
        self.faults.fates.extend(fates)

    def submit(self, *steps, attributes=None, **job):
        job = {"key": "a", "scope": "acme", "steps": list(steps)} | job
        return self.propose(self.type, job, **(attributes or {}))

    def cancel(self):
        return self.control("cancel", {"type": self.type, "key": "a"})

    def approve(self, digest, role="approver"):
        return self.control("approve", {"type": self.type, "key": "a", "digest": digest}, role)

    def incident(self, status, **more):
        data = {"dependency": "crm", "incident": "sync", "status": status}
        return self.control("incident", data | more, "monitor")

    async def resolve(self, finding, **options):
        await (await self.operations()).resolve(self.id, OPERATOR, finding, **options)

    async def override(self):
        await (await self.operations()).decide(self.id, OPERATOR, Override(("crm",)))

    async def retry(self):
        await (await self.operations()).retry(self.id, OPERATOR)

    async def until(self, *states):
        """Wait until the action has been in these states, in this order."""
        for _ in range(20_000):
            seen = (entry.what for entry in self.watch.histories.get(self.id, ()))
            if all(state in seen for state in states):
                return
            await asyncio.sleep(0.001)
        raise AssertionError(f"the action never went through {states}")

    async def outcome(self):
        """The state that the action comes to rest in, and the provider's ledger."""
        await self.rest()
        return self.record.state, [line["purpose"] for line in self.provider.ledger]

    def begin_a_new_life(self):
        """Judge all so far and set it aside, so that a deleted action's key can be used again."""
        assert self.reached["retired: delete"] == len(self.watch.records)
        self.violations += self.watch.verdict()
        self.watch, self.provider = Watch(self), Provider(self)
        self.outbox, self.receipts = [], {}

    @property
    def id(self):
        return self.id_of(self.type, "a")

    @property
    def record(self):
        return self.watch.records[self.id]

    @property
    def key(self):
        return external_key(self.id, "step0")


def schedule(script=None, *, pods=1, type="plain", breaks=(), **policy):
    """Make a test of `async script(stage, ...)`. The checker must find nothing but `breaks`."""

    def declare(script):
        def test(**parameters):
            async def play(stage):
                for _ in range(pods):
                    await stage.start()
                await script(stage, **parameters)

            stage = Stage()
            stage.type, stage.policy = type, replace(stage.policy, **policy)
            found = {violation.name for violation in stage.run(play)}
            assert found == set(breaks), stage.story()

        _, *parameters = inspect.signature(script).parameters.values()
        test.__signature__ = inspect.Signature(parameters)
        return test

    return declare(script) if script else declare
