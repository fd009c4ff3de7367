"""What one seed does: a few actions, some features, some faults, and the people around them."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from onceward.core.rules.operator import Decision
from onceward.errors import BadInput, Unavailable
from onceward.runtime.brakes import ProviderLimits
from onceward.transport.cloudevents import parse_time
from tests.sim.faults import Chaos
from tests.sim.handlers import catalog_of
from tests.sim.journal import Journal
from tests.sim.provider import KINDS
from tests.sim.world import PATIENCE_S, World

FEATURES = {
    "duplicates": 0.5,
    "conflicts": 0.15,
    "versions": 0.25,
    "cancels": 0.25,
    "supersedes": 0.1,
    "times": 0.2,
    "approvals": 0.2,
    "checks": 0.2,
    "incidents": 0.25,
    "operator": 0.6,
    "pauses": 0.08,
    "limits": 0.1,
    "deploys": 0.12,
    "retention": 0.08,
    "forgeries": 0.1,
    "store_loss": 0.08,
}
"""Each with the share of the seeds that have it."""
_CROWDED = 0.25

_OPERATOR = Decision("operator", "looked at the provider")
_MAX_DECISIONS = 12


class Scenario(World):
    def __init__(self, seed, having=()):
        """With `having`, it has those features, and each other one more often than usual."""
        super().__init__(seed)
        random = self.random
        least = _CROWDED if having else 0
        self.features = [
            name
            for name, share in FEATURES.items()
            if random.random() < max(share, least) or name in having
        ]
        self.faults = Chaos(self)
        self.keeps_cursor = random.random() < 0.7
        self.large_batch = 1 if random.random() < 0.3 else self.large_batch
        self.stormy_s = random.choice((1, 1, 2, 4))
        self.policy = replace(
            self.policy,
            lease_ms=random.choice((600, 900, 1500)),
            max_attempts=random.choice((2, 5, 5)),
            # A release that expires faster than a permit comes would never be used.
            release_ttl_ms=500 if self.has("limits") else random.choice((60, 500)),
            retention_ms=1000 if self.has("retention") else self.policy.retention_ms,
        )
        self.type = random.choice((*["plain"] * 5, "ordered"))
        if self.has("incidents"):
            self.type = "gated"
        elif self.has("retention") and self.chance(0.4):
            self.type = "low"
        gate = self.has("incidents") or self.has("checks")
        types = (self.type, "repair") if gate else (self.type,)
        self.catalog = catalog_of(types, gate and self.chance(0.8))
        self._decisions = 0
        self._reported_by_s = 0
        self._operations = None

    def has(self, feature):
        return feature in self.features

    def chance(self, share):
        return self.random.random() < share

    def soon(self):
        """A delay. Short ones fall inside an attempt, and long ones between attempts."""
        return self.random.random() * self.random.choice((0.02, 0.3, 1.5))

    def play(self):
        return self.run(Scenario._schedule)

    async def _schedule(self):
        random = self.random
        faults = {name: rate for name, rate in self.faults.rates.items() if rate}
        self.say("seed", f"{self.type} actions with", self.features, "and the faults", faults)
        if self.has("store_loss"):
            Journal(self, checkpoint_s=random.choice((0, 0.5)))
        options = {"concurrency": random.choice((2, 8)), "handler_timeout_s": 1}
        if self.has("limits"):
            limits = ProviderLimits(concurrency=1, breaker_failures=2, breaker_cooldown_ms=200)
            options["limits"] = {"*": random.choice((limits, ProviderLimits(rate=10)))}
        for number in range(random.choice((1, 1, 2, 2, 2, 3))):
            await self.add_pod(self._release(), relay=number < 2, **options).started
        self.faults.on = True

        kinds = random.sample(list(KINDS), random.choice((1, 2)))
        related = self.type == "ordered" or self.has("supersedes")
        for key in random.choice(("ab", "ab", "abc") if related else ("a", "a", "a", "ab")):
            self._plan_action(key, kinds)
        if self.has("checks"):
            self.crm = random.choice(("sound", "stale", "stale", "down"))
            self.later(self.soon(), self._set_crm, random.choice(("stale", "down", "moved_on")))
        if self.has("incidents"):
            for status in ("open", *random.sample(("reopened", "closed", "open"), 2)):
                self.later(self.soon(), self._report_incident, status)
            self._reported_by_s = self.loop.now + 1.51
        if self.has("pauses"):
            self.spawn(self._pause_sends())

        await asyncio.sleep(0.05)
        while self.loop.now < self.stormy_s and not self.at_rest():
            await asyncio.sleep(0.25)
        await self._calm()

    async def _calm(self):
        self.say("seed", "the faults stop")
        self.faults.on = False
        for pod in self.pods:
            pod.fuse, pod.ahead_s = 0, 0
        self.crm = "sound"
        if self.has("incidents"):
            await asyncio.sleep(max(0, self._reported_by_s - self.loop.now))
            self._report_incident("closed")

    def _release(self):
        releases = ("", "renamed", "changed", "cautious")
        return self.random.choice(releases) if self.has("deploys") else ""

    def exited(self, pod):
        self.later(self.soon(), lambda: self.add_pod(self._release(), **pod.options))

    # The agent

    def _plan_action(self, key, kinds):
        random, start_s = self.random, self.soon() / 3
        suffixes = ("", "_checked", "_checked") if self.has("checks") else ("",)
        count = random.choice((1, 1, 1, 2, 2, 3))
        job = {
            "key": key,
            "scope": "acme",
            "steps": [random.choice(kinds) + random.choice(suffixes) for _ in range(count)],
            "remember": self.chance(0.3),
            "approval": self.has("approvals") and self.chance(0.8),
            "fallback": random.choice(("", "", "rejected", "anything")),
        }
        attributes = {"sent_ms": self.now_ms()}
        for name in ("notbefore", "expirytime") if self.has("times") else ():
            if self.chance(0.6):
                attributes[name] = self.now_ms() + int(1000 * (start_s + self.soon()))
        if self.has("supersedes") and key != "a":
            attributes["supersedes"] = "a"

        def propose(delay_s, **changes):
            self.later(
                delay_s, lambda: self._again(self.propose(self.type, job | changes, **attributes))
            )

        propose(start_s)
        for _ in range(random.randint(1, 2) if self.has("duplicates") else 0):
            propose(start_s + self.soon())
        if self.has("retention"):
            propose(random.uniform(2, 4))
            if self.chance(0.3):
                self.later(random.uniform(2, 4), self.control, "cancel", self._name(key))
        if self.has("conflicts"):
            propose(self.soon(), variant=1)
        for version in range(1, random.randint(2, 3)) if self.has("versions") else ():
            propose(start_s + self.soon(), version=version)
        if self.has("cancels") and self.chance(0.7):
            self.later(
                random.choice((0, start_s)) + self.soon(), self.control, "cancel", self._name(key)
            )

    def _name(self, key):
        return {"type": self.type, "key": key, "scope": "acme" if self.type == "ordered" else None}

    def control(self, what, data, role=None):
        return self._again(super().control(what, data, role))

    def _again(self, consumed):
        """The commit of an offset can be lost, and then the same record comes again."""

        async def redeliver():
            if delivery := await consumed:
                await asyncio.sleep(self.soon())
                await self.consume(*delivery)

        if self.has("duplicates") and self.chance(0.3):
            self.spawn(redeliver())
        return consumed

    # The dependency and its monitor

    def _set_crm(self, state):
        if self.faults.on:
            self.say("crm", f"is {state}")
            self.crm = state

    def repaired(self):
        if self.chance(0.7):
            self.later(self.soon(), self._set_crm, "sound")

    def _report_incident(self, status):
        data = {"dependency": "crm", "incident": "sync", "status": status}
        if status != "closed":
            self._set_crm("stale")
            if self.chance(0.8):
                data["repair"] = {"type": "repair", "data": {}}
        self.control("incident", data, "monitor")

    # Those who read the outbox

    def announced(self, data):
        told = data.get("explanation")
        if told is None or self._decisions >= _MAX_DECISIONS:
            return
        if told.get("approval"):
            self._decide(self._approve(data["action"], told["approval"]))
        elif self.has("operator") and data["state"] == "unknown":
            self._decide(self._resolve(data["action"]["id"], told.get("look_up")))
        elif self.has("operator") and data["state"] == "quarantined" and self.chance(0.3):
            held = tuple(blocker["dependency"] for blocker in told["blockers"])
            self._decide(self._override(data["action"]["id"], held))
        if self.has("forgeries") and told.get("look_up"):
            outcome = self.random.choice(("applied", "not_applied"))
            lie = {"key": told["look_up"]["key"], "outcome": outcome, "send": 1}
            self.control("callback", lie, self.random.choice((None, "approver")))

    def _decide(self, decision):
        async def decide():
            await asyncio.sleep(self.soon())
            try:
                await decision
            except BadInput as refusal:
                self.reach("an operator was refused")
                self.say("operator", f"is refused: {refusal}")
            except Unavailable as error:
                self.say("operator", f"gives up: {error}")

        self._decisions += 1
        self.spawn(decide())

    async def _operator(self):
        self._operations = self._operations or await self.operations()
        return self._operations

    async def _approve(self, action, request):
        data = self._name(action["key"]) | {"digest": request["digest"]}
        if self.has("forgeries"):
            self.control("approve", data, self.random.choice((None, "provider")))
        elif self.chance(0.1):
            self.control("approve", data | {"decision": "deny"}, "approver")
        elif self.chance(0.9):
            self.watch.granted.add((action["id"], request["version"]))
            self.control("approve", data, "approver")

    async def _override(self, id, dependencies):
        await (await self._operator()).override(id, _OPERATOR, dependencies)

    async def _resolve(self, id, reference):
        operations, roll = await self._operator(), self.random.random()
        if roll < 0.1:
            await operations.cancel(id, _OPERATOR)
        elif roll < 0.2:
            await operations.resolve(id, _OPERATOR, "unverifiable")
        elif roll < 0.3 or reference is None:
            await operations.resolve(id, _OPERATOR, "recheck")
        else:
            quiet_in_s = parse_time(reference["quiet_at"]) / 1000 - self.wall()
            if quiet_in_s > 0 and self.chance(0.5):  # One who is hasty must be refused.
                with suppress(BadInput):
                    return await self._report_finding(operations, id, reference, 0)
                self.reach("a hasty operator was refused")
            await asyncio.sleep(max(0, quiet_in_s) + 0.005)
            await self._report_finding(operations, id, reference, self.soon())

    async def _report_finding(self, operations, id, reference, delay_s):
        found = self.provider.shows(reference["key"])
        self.say("operator", f"finds {len(found)} under {reference['key'][:8]}")
        await asyncio.sleep(delay_s)
        await operations.resolve(
            id,
            _OPERATOR,
            "applied" if found else "not_applied",
            result=found[0] if found else None,
            send=reference["last_send"],
            step=reference["step"],
        )

    async def _pause_sends(self):
        operations = await self._operator()
        await asyncio.sleep(self.soon() / 3)
        with suppress(Unavailable):
            await operations.pause("all", _OPERATOR)
        await asyncio.sleep(self.soon())
        for _ in range(10 * PATIENCE_S):
            with suppress(Unavailable):
                if (await operations.halts()).pauses:
                    await operations.resume("all", _OPERATOR)
                return
            await asyncio.sleep(0.1)
