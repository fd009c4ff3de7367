"""What one seed does: a few actions, some features, some faults, and the people around them."""

import asyncio
import math
from contextlib import suppress

from msgspec.structs import replace

from onceward.core.rules.operator import Decision, Override
from onceward.errors import BadInput, Unavailable
from onceward.runtime.brakes import ProviderLimits
from onceward.runtime.clock import wait_for
from onceward.runtime.operations import Operations
from onceward.transport.cloudevents import parse_time
from tests.sim import spending
from tests.sim.faults import Chaos
from tests.sim.handlers import APPROVAL_S, catalog_of, declared_catalog, label_of, spellings_of
from tests.sim.journal import Journal
from tests.sim.provider import KINDS, SETTLE_S, TIMEOUT_S
from tests.sim.waiting import stand_still
from tests.sim.world import PATIENCE_S, SCOPED, World

FEATURES = {
    "duplicates": 0.5,
    "conflicts": 0.15,
    "versions": 0.25,
    "cancels": 0.25,
    "supersedes": 0.12,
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
    "stalls": 0.15,
    "large": 0.08,
    "rollouts": 0.1,
    "long_waits": 0.1,
    "revoked_key": 0.05,
    "poison": 0.04,
    "bad_index": 0.06,
    "budgets": 0.15,
    "declared": 0.3,
}
"""Each with the share of the seeds that have it."""
_CROWDED = 0.25
_WITHOUT_A_CONTROL = ("retention", "rollouts", "deploys", "checks", "incidents", "revoked_key")

_NEED_A_HANDLER = ("approvals", "checks", "incidents", "deploys", "rollouts", "budgets")

_OPERATOR = Decision("operator", "looked at the provider")
_MAX_DECISIONS = 12
_PERS_S = (None, None, 0.3, 1)
_LIMITS = (
    ProviderLimits(concurrency=1, breaker_failures=2, breaker_cooldown_ms=200),
    ProviderLimits(breaker_failures=1, breaker_cooldown_ms=700),
    ProviderLimits(rate=10, ramp=1),
    ProviderLimits(scope_concurrency=1),
    ProviderLimits(scope_rate=0.6),
)
"""The last two apply only to a type that has scopes."""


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
        if self.has("incidents") and self.has("rollouts"):  # Each needs a type of its own.
            self.features.remove("incidents" if "rollouts" in having else "rollouts")
        if self.has("bad_index"):  # These can keep the first effect from being a sample.
            self.features = [it for it in self.features if it not in _WITHOUT_A_CONTROL]
        if self.has("bad_index") and self.has("budgets"):  # A capped effect would have no control.
            self.features.remove("bad_index" if "budgets" in having else "budgets")
        if "declared" in having:
            self.features = [it for it in self.features if it not in _NEED_A_HANDLER]
        elif self.has("declared") and any(map(self.has, _NEED_A_HANDLER)):
            self.features.remove("declared")
        self.faults = Chaos(self)
        self.keeps_cursor = random.random() < 0.7
        self.large_batch = 1 if random.random() < 0.3 else self.large_batch
        self.stormy_s = random.choice((1, 1, 2, 4))
        self.policy = replace(
            self.policy,
            lease_ms=random.choice((600, 900, 1500)),
            max_attempts=random.choice((1, 1, 2) if self.has("stalls") else (2, 5, 5)),
            # A release must outlast the time for which a worker waits for a permit or a budget.
            release_ttl_ms=1200
            if self.has("limits") or self.has("revoked_key")
            else random.choice((500 if self.has("budgets") else 60, 500)),
            retention_ms=1000 if self.has("retention") else self.policy.retention_ms,
            reconcile_budget_ms=4000 if self.has("bad_index") else self.policy.reconcile_budget_ms,
        )
        self.type = random.choice((*["plain"] * 6, *SCOPED))
        if self.has("rollouts"):
            self.type = "rollout"
        elif self.has("incidents"):
            self.type = "gated"
        elif self.has("revoked_key") or (self.has("limits") and self.chance(0.5)):
            self.type = "scoped"
        elif self.chance(0.4 if self.has("retention") else 0.25 if self.has("stalls") else 0.06):
            self.type = "low"
        gate = self.has("incidents") or self.has("checks")
        more, verified = ("repair",) if gate else (), gate and self.chance(0.8)
        old, new = ("untyped", "typed") if self.has("rollouts") else (self.type, self.type)
        self._renames = self.has("rollouts") and self.chance(0.5)
        if self._renames:
            old, new = random.choice((old, new)), "renamed"
        self.catalog, self._new = (catalog_of((it, *more), verified) for it in (old, new))
        self._kinds = random.sample(list(KINDS), random.choice((1, 2)))
        if self.has("bad_index"):
            self._kinds = [random.choice(("lookup", "thread"))]
        if self.has("declared"):
            self.type = "scoped" if self.type in SCOPED else self.type
            self._kinds = self._kinds[:1]
            self.catalog = self._new = declared_catalog(self.type, self._kinds[0])
        self._restarts_old = self.chance(0.5)
        """In a rollout, an old pod can come back, and pin its key rule again."""
        self._typed = []
        self._scopes = {}
        self._spellings = {}
        self._awaited = {}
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
        scoped = self.type in SCOPED
        options = {"concurrency": random.choice((2, 8)), "handler_timeout_s": 1}
        if self.has("limits"):
            options["limits"] = {"*": random.choice(_LIMITS[2:] if scoped else _LIMITS[:3])}
        elif self.has("revoked_key"):
            options["limits"] = {"*": random.choice(_LIMITS[:2])}
        if self.has("declared") and self.chance(0.8):  # A ramp holds a few actions back at first.
            given = options.get("limits", {}).get("*", ProviderLimits())
            options["limits"] = {"*": replace(given, ramp=0)}
        self.revoked = "acme" if self.has("revoked_key") else None
        for number in range(random.choice((1, 1, 2, 2, 2, 3))):
            await self.add_pod(self._release(), relay=number < 2, **options).started
        kinds = self._kinds
        if self.has("bad_index"):
            await self._spoil_the_index(kinds)
        self.faults.on = True

        related = scoped or self.has("supersedes") or self.has("poison") or self.has("budgets")
        if self.has("budgets"):
            self._budgets = [(it, random.choice((2, 3, 5)), random.choice(_PERS_S)) for it in "xy"]
        batch = [] if self.has("supersedes") and self.chance(0.4) else None
        for key in random.choice(("ab", "ab", "abc") if related else ("a", "a", "a", "ab")):
            self._plan_action(key, kinds, batch)
        if batch:
            random.shuffle(batch)
            self.later(self.soon() / 3, lambda: self.consume(*[record() for record in batch]))
        if self.has("rollouts"):
            for _ in range(random.choice((1, 2, 3))):
                self.later(self.soon(), self._roll_out, options)
        if self.has("checks"):
            self.crm = random.choice(("sound", "stale", "stale", "down"))
            self.later(self.soon(), self._set_crm, random.choice(("stale", "down", "moved_on")))
        if self.has("incidents"):
            for status in ("open", *random.sample(("reopened", "closed", "open"), 2)):
                self.later(self.soon(), self._report_incident, status)
            self._reported_by_s = self.loop.now + 1.51
        pause = self.spawn(self._pause_sends()) if self.has("pauses") else None

        await asyncio.sleep(0.05)
        while self.loop.now < self.stormy_s and not self.at_rest():
            await asyncio.sleep(0.25)
        await self._calm(pause)
        if self.has("budgets"):
            await spending.sweep_and_judge(self)

    async def _spoil_the_index(self, kinds):
        """The lookup lags three times its bound, or is broken. One confirmed effect can tell."""
        self.provider.lag_s = self.random.choice((3 * (TIMEOUT_S + SETTLE_S), math.inf))
        self.say("provider", f"shows an effect in a lookup after {self.provider.lag_s} s")
        self._scopes["z"] = "acme"
        await self.propose(self.type, {"key": "z", "scope": "acme", "steps": kinds})
        await asyncio.sleep(self.random.choice((0.1, 0.1, 3)))
        assert self.provider.ledger, "a feature is missing from _WITHOUT_A_CONTROL"
        self.stormy_s += self.loop.now

    async def _calm(self, pause):
        self.say("seed", "the faults stop")
        self.faults.on, self.revoked = False, None
        for pod in self.pods:
            pod.fuse, pod.ahead_s = 0, 0
        self.crm = "sound"
        if self.has("incidents"):
            await asyncio.sleep(max(0, self._reported_by_s - self.loop.now))
        if self.has("long_waits"):
            await stand_still(self)
            if pause:
                await pause
                self.spawn(self._resume_sends())
        if self.has("incidents"):
            self._report_incident("closed")

    def _release(self):
        releases = ("", "renamed", "changed", "cautious")
        return self.random.choice(releases) if self.has("deploys") else ""

    def exited(self, pod):
        self.later(self.soon(), self._roll_out, pod.options)

    def _roll_out(self, options):
        is_old = self._restarts_old and self.chance(0.4)
        pod = self.add_pod(self._release(), catalog=None if is_old else self._new, **options)
        self._typed += [] if is_old else [pod]

    def _either_type(self):
        """Once a type has a new name, producers use both."""
        is_known = self._renames and any(pod.ready for pod in self._typed)
        return "renamed" if is_known and self.chance(0.5) else self.type

    def _spell(self, key):
        """Under the old rule two spellings are two keys, so they differ only once that is gone."""
        if self.type != "rollout":
            return key
        if not self._restarts_old and any(pod.ready for pod in self._typed):
            self._spellings[key] = None
        first = self._spellings.setdefault(key, self.random.choice(spellings_of(key)))
        return first or self.random.choice(spellings_of(key))

    def moment(self, pod, what):
        super().moment(pod, what)
        if event := self._awaited.pop(what, None):
            event.set()

    async def _next(self, what, patience_s):
        """Wait for the next history entry of this name."""
        await wait_for(self._awaited.setdefault(what, asyncio.Event()), patience_s)

    # The agent

    def _plan_action(self, key, kinds, batch):
        """With a `batch`, the first delivery is left to that."""
        random, start_s = self.random, self.soon() / 3
        start_s += self.soon() if self._renames else 0  # So that many arrive in the rollout.
        suffixes = ("", "_checked", "_checked") if self.has("checks") else ("",)
        count = 1 if self.has("declared") else random.choice((1, 1, 1, 2, 2, 3))
        alone = not self.has("supersedes") and self.chance(0.3)
        self._scopes[key] = "globex" if alone else "acme"
        job = {
            "scope": self._scopes[key],
            "steps": [random.choice(kinds) + random.choice(suffixes) for _ in range(count)],
            "remember": self.chance(0.3),
            "approval": self.has("approvals") and self.chance(0.8),
            "fallback": random.choice(("", "", "rejected", "anything")),
        }
        if self.has("bad_index") and kinds != ["lookup"]:  # That effect would have no control.
            job["fallback"] = ""
        if self.has("stalls"):
            job |= {"bug": random.choice((None, *range(count + 1))), "declines": self.chance(0.1)}
        if self.has("budgets"):
            named = random.sample(self._budgets, random.choice((1, 2, 2)))
            job["budgets"] = [[name, random.choice((1, 2)), *rest] for name, *rest in named]
            job["steps"] = [f"{it}_capped" for it in job["steps"]]
        if self.has("poison") and key == "a":
            job["poison"] = random.choice(("kills", "freezes"))
        if self.has("large") or (self.has("store_loss") and self.chance(0.5)):
            job["note"] = "x" * random.choice((900, 1500, 3500, 5000))
        attributes = {"sent_ms": self.now_ms()}
        for name in ("notbefore", "expirytime") if self.has("times") else ():
            if self.chance(0.6):
                attributes[name] = self.now_ms() + int(1000 * (start_s + self.soon()))
        old = {"b": "a", "c": random.choice("abb")}.get(key) if self.has("supersedes") else None

        def record(**changes):
            more = {"supersedes": self._spell(old)} if old else {}
            data = job | changes | {"key": self._spell(key)}
            return self.record_of(self._either_type(), data, **attributes, **more)

        def propose(delay_s, **changes):
            self.later(delay_s, lambda: self._again(self.consume(record(**changes))))

        def cancel():
            self.control("cancel", self._name(self._spell(key)))

        propose(start_s) if batch is None else batch.append(record)
        if self.has("large") and self.chance(0.2):  # Each repeat makes its history longer.
            self.later(self.soon(), lambda: self.consume(*[record() for _ in range(20)]))
        for _ in range(random.randint(1, 2) if self.has("duplicates") else 0):
            propose(start_s + self.soon())
        for _ in range(2 if self.has("rollouts") else 0):
            propose(start_s + self.soon())
        if self.has("retention"):
            propose(random.uniform(2, 4))
            if self.chance(0.3):
                self.later(random.uniform(2, 4), cancel)
        if self.has("conflicts"):
            propose(self.soon(), variant=1)
        for version in range(1, random.randint(2, 3)) if self.has("versions") else ():
            propose(start_s + self.soon(), version=version)
        if self.has("cancels") and self.chance(0.7):
            self.later(random.choice((0, start_s)) + self.soon(), cancel)

    def _name(self, key):
        scope = self._scopes[label_of(key)] if self.type in SCOPED else None
        return {"type": self._either_type(), "key": key, "scope": scope}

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
        elif data["state"] == "stalled" and (self.has("operator") or self.has("stalls")):
            self._decide(self._unstall(data["action"]["id"]))
        elif self.has("operator") and data["state"] == "quarantined" and self.chance(0.3):
            held = tuple(blocker["dependency"] for blocker in told["blockers"])
            self._decide(self._override(data["action"]["id"], held))
        if self.has("forgeries") and told.get("look_up"):
            outcome = self.random.choice(("applied", "not_applied"))
            lie = {"key": told["look_up"]["key"], "outcome": outcome, "send": 1}
            self.control("callback", lie, self.random.choice((None, "approver")))

    def _decide(self, decision, at_once=False):
        async def decide():
            await asyncio.sleep(0 if at_once else self.soon())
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
        await (await self._operator()).decide(id, _OPERATOR, Override(dependencies))

    async def _unstall(self, id):
        operations, roll = await self._operator(), self.random.random()
        if roll < 0.15:
            await operations.cancel(id, _OPERATOR)
        elif roll < 0.9:
            if self.chance(0.25):  # Long enough for an approval, a release or the action to lapse.
                await asyncio.sleep(APPROVAL_S)
            self.mended |= self.chance(0.7)
            if self.chance(0.3):
                self._decide(self._retry_too(id, await self.operations()), at_once=True)
            await operations.retry(id, _OPERATOR)

    async def _retry_too(self, id, operations):
        await operations.retry(id, _OPERATOR)
        self.reach("two operators retried at once")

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
        if self.has("long_waits"):
            return
        if self.chance(0.5):  # So that the resume races with an action that is about to park.
            await self._next(self.random.choice(("admitted", "running")), 1)
        else:
            await asyncio.sleep(self.soon())
        await self._resume_sends()

    async def _resume_sends(self):
        for _ in range(10 * PATIENCE_S):
            pod = await self.command_line()
            if self.chance(0.4):
                pod.blow, pod.fuse = pod.kill, self.random.randint(1, 12)
            resumed = pod.spawn(_resume(Operations(pod.engine)))
            await asyncio.wait([resumed], timeout=0.1)
            pod.kill()
            try:
                if not (await (await self._operator()).halts()).pauses:
                    if not resumed.done() and any(it.wait for it in self.watch.records.values()):
                        self.reach("a waker died part way")
                    return
            except Unavailable:
                await asyncio.sleep(0.1)


async def _resume(operations):
    with suppress(BadInput, Unavailable):
        await operations.resume("all", _OPERATOR)
