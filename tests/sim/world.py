"""Everything around the sidecars: the store, the topics, the provider and the clock."""

import asyncio
import json
import re
import tempfile
import traceback
from collections import Counter
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from random import Random

from msgspec.structs import replace

from onceward.core.change import Policy
from onceward.core.identity import action_id
from onceward.core.text import iso
from onceward.errors import Unavailable
from onceward.runtime import calls, committer
from onceward.runtime.operations import Operations
from onceward.runtime.telemetry import log
from onceward.store.journal import keeper
from onceward.store.sqlite import SqliteStore
from onceward.transport.cloudevents import encode
from onceward.transport.message import Event, Message
from onceward.transport.signing import ROLES, Keyring, SigningKey, sign
from tests.sim import handlers
from tests.sim.faults import Script
from tests.sim.links import at_once
from tests.sim.loop import PROCESS, Process, Stuck, VirtualLoop
from tests.sim.pod import Pod
from tests.sim.provider import Provider
from tests.sim.watch import Watch
from tests.support.checker import Violation

START_S = 1_800_000_000
POLICY = Policy(
    namespace="sim",
    where="",
    lease_ms=900,
    max_attempts=5,
    backoff_ms=50,
    max_backoff_ms=400,
    reconcile_budget_ms=1500,
    max_skew_ms=50,
    release_ttl_ms=500,
)
PATIENCE_S = 60
"""How long after the last fault every action must have ended, or wait for an operator."""
_SESSION_S = 1
_LONG = re.compile(r"(.)\1{40,}")
_TYPES = ("plain", "ordered", "scoped", "gated", "low", "repair")
SCOPED = ("ordered", "scoped")
_EXPECTED_ERRORS = ("sends are stopped by clock skew",)


@cache
def _keys():
    keys = {role: SigningKey(role, role.encode().ljust(32)) for role in ROLES}
    folder = tempfile.TemporaryDirectory()
    path = Path(folder.name, "keyring.yaml")
    path.write_text(json.dumps({"keys": [keys[role].keyring_entry([role]) for role in ROLES]}))
    return keys, Keyring(path), folder


class World:
    def __init__(self, seed=0):
        self.random = Random(seed)
        self.loop = VirtualLoop(self.failed)
        self.outside = Process(self.loop, "world")
        self.policy = POLICY
        self.catalog = handlers.catalog_of(_TYPES, True)
        self.keyring = _keys()[1]
        self.store = SqliteStore(None, wall=self.wall)
        self.journal = None
        self.provider = Provider(self)
        self.watch = Watch(self)
        self.faults = Script()
        self.pods = []
        self.crm = "sound"
        """The dependency: `sound`, `stale`, `down`, or `moved_on` where sends are obsolete."""
        self.revoked = None
        """The scope whose sends the provider refuses."""
        self.mended = False
        """Until it is, a job's `bug` makes its handler raise."""
        self.outbox, self.dead, self.receipts = [], [], {}
        self.publisher = self.cursor = None
        self.keeps_cursor = True
        self.large_batch = committer._LARGE_BATCH
        """From this size a batch can be read first. A run has too few actions for the real one."""
        self.timeline, self.violations, self.reached = [], [], Counter()
        self._busy = self._offset = 0

    def run(self, schedule):
        """Run `schedule(world)`, let everything come to rest, and return the violations."""

        async def main():
            await self.store.open()
            await schedule(self)
            await self.rest()

        task = self.outside.spawn(main())
        with self._stand_ins():
            try:
                self.loop.run(task)
                self.violations += self.watch.verdict()
            except Stuck as error:
                self.violate("stuck", "the run", str(error))
            violations, lines = list(self.violations), len(self.timeline)
            self.outside.context.run(self.loop.close)
        at_once(self.store.close())
        del self.timeline[lines:]
        self.violations = violations
        return violations

    @contextmanager
    def _stand_ins(self):
        def note(event, **fields):
            self.say(PROCESS.get(self.outside).name, f"logs: {event}", fields)

        def error(event, exc_info=None, **fields):
            note(event, **fields)
            if event not in _EXPECTED_ERRORS:
                cause = "".join(traceback.format_exception(exc_info)) if exc_info else ""
                self.violate("unexpected_error", event, cause or traceback.format_exc())

        real, calls.start_thread = calls.start_thread, handlers.start_thread
        large_batch, committer._LARGE_BATCH = committer._LARGE_BATCH, self.large_batch
        levels = {"info": note, "warning": note, "error": error, "exception": error}
        for logger in (log, keeper.logger):
            vars(logger).update(levels)
        try:
            yield
        finally:
            calls.start_thread, committer._LARGE_BATCH = real, large_batch
            for level in levels:
                del vars(log)[level], vars(keeper.logger)[level]

    # Time

    def wall(self):
        return START_S + self.loop.now

    def now_ms(self):
        return int(self.wall() * 1000)

    def later(self, delay_s, callback, *args):
        """The run does not end before this has happened."""

        def run():
            self._busy -= 1
            callback(*args)

        self._busy += 1
        self.outside.after(delay_s, run)

    def spawn(self, work, process=None):
        """The run does not end before this has."""

        async def counted():
            try:
                return await work
            finally:
                self._busy -= 1

        self._busy += 1
        return (process or self.outside).spawn(counted())

    async def rest(self):
        until = self.loop.now + PATIENCE_S
        while self.loop.now < until:
            if self.at_rest():
                return
            await asyncio.sleep(0.1)

    def at_rest(self):
        closed = self.journal and self.journal.server.problem
        waiting = self._busy or closed or self.watch.unrested()
        return not (waiting or at_once(self.store.depth([])).outbox)

    # Sidecars

    def policy_of(self, name):
        return replace(self.policy, where=name)

    def add_pod(self, release="", **options):
        pod = Pod(self, f"pod{len(self.pods) + 1}", release, **options)
        self.pods.append(pod)
        return pod

    async def operations(self):
        return Operations((await self.command_line()).engine)

    async def command_line(self):
        """An operator's process. No fault touches it."""
        for _ in range(10 * PATIENCE_S):
            pod = Pod(self, "operator", serves=False)
            await pod.started
            if pod.ready:
                return pod
            await asyncio.sleep(0.1)
        raise Stuck("the store never opened")

    # What a scenario can replace

    def exited(self, pod):
        pass

    def moment(self, pod, what):
        self.faults.moment(pod, what)

    def announced(self, data):
        pass

    def repaired(self):
        pass

    # Topics

    def id_of(self, type, key):
        return action_id("sim", type, "acme" if type in SCOPED else "", key)

    def propose(self, type, job, **attributes):
        """Put an action on its topic. The task ends when its offset is committed."""
        return self.consume(self.record_of(type, job, **attributes))

    def record_of(self, type, job, *, sent_ms=None, **attributes):
        """The next record of the actions topic, for `consume`."""
        self.watch.proposed(type, job)
        attributes = {
            name: iso(it) if isinstance(it, int) else it for name, it in attributes.items()
        }
        if job.get("version"):
            attributes["actionversion"] = str(job["version"])
        event = Event(f"e{self._offset}", "agent", type, job, sent_ms or self.now_ms(), attributes)
        return self._produce("actions", event)

    def control(self, what, data, role=None):
        event = Event(f"e{self._offset}", role or "agent", f"onceward.{what}", data, self.now_ms())
        if role:
            event = sign(event, _keys()[0][role], "sim")
        return self.consume(self._produce("actions" if what == "cancel" else "control", event))

    def _produce(self, topic, event):
        self._offset += 1
        self.say(
            event.source, f"{topic}/{self._offset}: {event.type}", event.data, event.attributes
        )
        return Message(topic, 0, self._offset, encode(event)), event

    def consume(self, *batch):
        """At least once: a pod that fails or falls silent loses the batch to another."""

        async def take(pod):
            try:
                return await pod.node.intake.take([message for message, _ in batch])
            except Unavailable:
                return None

        async def deliver():
            for _ in range(20 * PATIENCE_S):
                if pods := [pod for pod in self.pods if pod.ready and pod.held is None]:
                    pod = self.random.choice(pods)
                    task = pod.spawn(take(pod))
                    await asyncio.wait([task], timeout=_SESSION_S)
                    if task.done() and task.result() is not None:
                        for at, (_, event) in enumerate(batch):
                            self.watch.acknowledged(event, *task.result()[at : at + 1])
                        self.watch.judge_batch(batch, task.result())
                        return batch
                await asyncio.sleep(0.05)

        return self.spawn(deliver())

    def published(self, stored):
        if stored.kind != "history":
            event = json.loads(stored.value)
            self.outbox.append(event)
            data = event["data"]
            self.say("outbox", f"{stored.kind} of {data['action']['key']}: {data['state']}")
            if stored.kind == "receipt":
                self.receipts[stored.action_id] = data
            self.announced(data)

    def buried(self, letter):
        self.dead.append(letter)
        self.reach(f"dead letter: {letter.code}")
        self.say("dead", f"{letter.message.topic}/{letter.message.offset}: {letter.reason}")

    # The record of the run

    def say(self, who, *what):
        self.timeline.append((self.loop.now, who, what))

    def reach(self, branch):
        self.reached[branch] += 1

    def violate(self, name, subject, detail):
        self.violations.append(Violation(name, subject, detail))
        self.say("CHECKER", f"{name}: {subject}")

    def failed(self, error):
        self.violate("unexpected_error", repr(error), "".join(traceback.format_exception(error)))

    def story(self):
        lines = [
            f"{at:8.3f}  {who:<9} "
            + " ".join(_LONG.sub(r"\1…", str(part)) for part in what if part)
            for at, who, what in self.timeline
        ]
        return "\n".join(lines + [f"VIOLATION {it}" for it in self.violations])
