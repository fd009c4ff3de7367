"""What the gate reads and runs (R12). `core/rules/gate.py` decides, and tells how it all works.

`Gate` reads the incidents and runs the effect's check before an intent. `Reviewer` takes up a
quarantined action: it repairs, then verifies, and only then asks for a release.
"""

import asyncio
import contextvars
from contextlib import suppress
from itertools import product
from typing import Any

from msgspec.structs import replace

from onceward.core import jsonvalue
from onceward.core.change import Change, FactsChanged, RulesChanged, clip
from onceward.core.identity import action_id, digest, external_key
from onceward.core.incidents import Dependency, Incident, fact_name, read_dependency
from onceward.core.record import Hold, Record, RepairRequest, Standing
from onceward.core.rules import admission, gate, sends
from onceward.core.rules.gate import Clearance, Finding, Review, Verification
from onceward.errors import BadInput
from onceward.plugins.catalog import Catalog
from onceward.plugins.effects import ANYTHING, Effect, digest_of
from onceward.plugins.signals import Clear, Obsolete, Stale
from onceward.plugins.verifiers import ASPECTS, Subject, Verifier
from onceward.runtime import calls
from onceward.runtime.engine import Engine, Lease
from onceward.runtime.program import Program, payload_of
from onceward.secrets import describe, scrub
from onceward.store.protocol import Fact, shard_of

MAX_FACT_ROUNDS = 10
_MAX_FINDINGS = 50
_REPAIR_SHARED_MS = 60_000
"""A check that finds the same thing stale this soon after a repair shares that repair."""


class Gate:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._reads: dict[tuple[int, tuple[str, ...]], asyncio.Task[list[Fact]]] = {}

    async def inspect(
        self,
        record: Record,
        program: Program,
        effect: Effect[Any, Any],
        intent: sends.SendIntent,
        key: str,
    ) -> Clearance | None:
        """None for a send that has nothing to do with the gate, which then costs it nothing."""
        names = program.dependencies()
        if not (names or effect._check or program.policy):
            return None
        clearance, _ = await self.read_incidents(record, program.policy, names)
        if effect._check is None or record.stop:
            return clearance
        checked = await self.check(record, program, effect, key, intent.request, clearance)
        now_ms = self._engine.clock.now_ms()
        if not (clearance.holds and gate.blocked(record, intent.step, clearance, now_ms)):
            return checked
        # During an incident the check read uncertain data, so all that counts is its repair.
        repairs = {hold.dependency: hold.repair for hold in checked.holds if hold.by_check}
        holds = [replace(h, repair=h.repair or repairs.get(h.dependency)) for h in clearance.holds]
        return replace(clearance, holds=tuple(holds))

    async def read_incidents(
        self, record: Record, policy: str, names: tuple[str, ...]
    ) -> tuple[Clearance, dict[str, Dependency]]:
        store, now_ms = self._engine.store, self._engine.clock.now_ms()
        fact_names = tuple([fact_name(name) for name in names])
        facts = await self._facts(shard_of(record.id, store.shards), fact_names) if names else []
        known = {n: read_dependency(n, fact.value) for n, fact in zip(names, facts, strict=True)}
        clearance = Clearance(
            Standing(policy, {name: it.generation for name, it in known.items()}),
            tuple(zip(fact_names, [fact.version for fact in facts], strict=True)),
            tuple(hold for it in known.values() for hold in it.holds(now_ms)),
        )
        return clearance, known

    async def _facts(self, shard: int, names: tuple[str, ...]) -> list[Fact]:
        """Callers share a read that has yet to begin, so no answer is older than its request."""

        async def read() -> list[Fact]:
            del self._reads[shard, names]
            return await self._engine.store.facts(shard, names)

        task = self._reads.get((shard, names))
        if task is None:
            task = asyncio.create_task(read(), context=contextvars.Context())
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._reads[shard, names] = task
        return await asyncio.shield(task)

    async def check(
        self,
        record: Record,
        program: Program,
        effect: Effect[Any, Any],
        key: str,
        request: bytes,
        clearance: Clearance,
    ) -> Clearance:
        """Add the verdict of the effect's check to a clearance."""
        assert effect._check
        now_ms = self._engine.clock.now_ms()
        timeout_ms = effect._read_timeout_ms
        try:
            arguments = effect._arguments(request)
            with self._engine.observer.span("check", record, key=key):
                verdict = await calls.read(effect._check, key, *arguments, timeout_ms=timeout_ms)
            if isinstance(verdict, Clear):
                return replace(clearance, evidence=digest_of(verdict.evidence))
            if isinstance(verdict, Obsolete):
                return replace(clearance, obsolete=scrub(verdict.reason))
            if not isinstance(verdict, Stale):
                raise TypeError(f"a check returns Clear, Stale or Obsolete, not {verdict!r:.80}")
            if program.clears(verdict.dependency):
                return clearance
            hold = _stale(verdict, now_ms)
        except Exception as error:
            reason = clip(f"the check failed: {describe(error)}")
            hold = Hold(f"check:{effect.name}", "error", 0, reason, now_ms, by_check=True)
        return replace(clearance, holds=(*clearance.holds, hold))


def _stale(verdict: Stale, now_ms: int) -> Hold:
    if not 0 < len(verdict.dependency) <= 200:
        raise ValueError("a dependency's name has 1 to 200 characters")
    repair, incident = None, "stale"
    if verdict.repair:
        repair = RepairRequest(verdict.repair.type, ANYTHING.dump(verdict.repair.data))
        if len(repair.payload) > jsonvalue.MAX_BYTES:
            raise ValueError(f"a repair's data is larger than {jsonvalue.MAX_BYTES} bytes")
        incident = _stale_incident(repair.type, verdict.repair.data)
    reason = clip(scrub(verdict.reason)) or f"the check found {verdict.dependency} stale"
    return Hold(verdict.dependency, incident, 0, reason, now_ms, by_check=True, repair=repair)


def _stale_incident(repair_type: str, data: Any) -> str:
    return "stale-" + digest(repair_type, digest_of(data))[:12]


class Reviewer:
    def __init__(self, engine: Engine, catalog: Catalog, boundary: Gate) -> None:
        self._engine = engine
        self._catalog = catalog
        self._gate = boundary

    async def review(self, lease: Lease, program: Program) -> bool:
        """True if the action was released, and its attempt has begun under the same lease."""
        for _ in range(MAX_FACT_ROUNDS):
            with suppress(FactsChanged):
                return await self._review_once(lease, program)
        return False

    async def _review_once(self, lease: Lease, program: Program) -> bool:
        record = lease.record
        if record.quarantine is None:
            return False
        try:
            names = program.dependencies()
        except Exception as error:  # Another release may read it, so it is reviewed again later.
            needs = clip(f"a handler that can name its dependencies: {describe(error)}")
            clearance, holds = Clearance(record.quarantine.standing, ()), record.quarantine.holds
            reviews = [Review(replace(it, needs=needs, owner="operator")) for it in holds]
        else:
            clearance, known = await self._gate.read_incidents(record, program.policy, names)
            reviews = [
                await self._review_hold(record, hold, _incident(known, hold))
                for hold in gate.merge(record.quarantine.holds, clearance.holds)
            ]
        if all(review.passed for review in reviews):
            clearance, reviews = await self._check_again(record, program, clearance, reviews)
        return await lease.commit(
            lambda change: gate.conclude_review(change, lease.fence, clearance, reviews)
        )

    async def _review_hold(self, record: Record, hold: Hold, incident: Incident | None) -> Review:
        verifier = self._catalog.verifier(hold.dependency)
        owner = (incident and incident.owner) or (verifier and verifier._owner) or "operator"
        is_open = incident is not None and incident.open
        hold, repair, trouble = replace(hold, owner="", needs=""), None, ""

        if hold.repair and (is_open or hold.by_check or hold.repair_id):
            try:
                hold, repair = await ensure_repair(self._engine, hold, record)
            except BadInput as error:
                trouble = f"its repair cannot run: {error}"
        review = gate.judge(hold, repair, trouble, is_open, verifier is not None, owner)
        if review.waits:
            return review
        verification = await self._verify(record, hold, verifier, incident, repair)
        return gate.verified(review, verification, owner)

    async def _verify(
        self,
        record: Record,
        hold: Hold,
        verifier: Verifier | None,
        incident: Incident | None,
        repair: Record | None,
    ) -> Verification:
        observed_ms = self._engine.clock.now_ms()
        if verifier is None:
            # What is left as evidence is the check, or the word of who closed the incident.
            closed = Finding("incident", True, f"closed by {incident.by}" if incident else "closed")
            return Verification(observed_ms, "gate", () if hold.by_check else (closed,))
        subject = Subject(
            hold.dependency,
            hold.incident,
            hold.generation,
            record.type,
            record.key,
            record.scope,
            payload_of(record),
            jsonvalue.loads(repair.result) if repair else None,
        )
        try:
            with self._engine.observer.span("verification", record, dependency=hold.dependency):
                got = await calls.read(verifier._function, subject, timeout_ms=verifier._timeout_ms)
            findings = [replace(it, detail=clip(scrub(it.detail))) for it in got]
            if len(findings) > _MAX_FINDINGS:
                raise ValueError(f"a verifier can return {_MAX_FINDINGS} findings")
            missing = [name for name in ASPECTS if all(it.aspect != name for it in findings)]
            findings += [Finding(name, False, "the verifier did not check it") for name in missing]
        except Exception as error:
            findings = [Finding("verifier", False, clip(describe(error)))]
        return Verification(observed_ms, repr(verifier), tuple(findings), verifier._mapping)

    async def _check_again(
        self, record: Record, program: Program, clearance: Clearance, reviews: list[Review]
    ) -> tuple[Clearance, list[Review]]:
        """Run the effect's check again, since nothing else can clear a hold that it raised."""
        held = record.quarantine
        assert held
        if not any(review.hold.by_check for review in reviews):
            return clearance, reviews
        effect, checked = program.effect(held.effect, held.origin), clearance
        if effect and effect._check:
            key = external_key(record.id, held.step)
            checked = await self._gate.check(record, program, effect, key, held.request, clearance)
        stale = [hold for hold in checked.holds if hold.by_check]
        finding = Finding("check", not stale, stale[0].reason if stale else "", checked.evidence)

        def with_finding(review: Review) -> Review:
            if not (review.hold.by_check and review.verification):
                return review
            verifier = self._catalog.verifier(review.hold.dependency)
            findings = (*review.verification.findings, finding)
            verification = replace(review.verification, findings=findings)
            return gate.verified(review, verification, verifier._owner if verifier else "operator")

        reviews = [with_finding(review) for review in reviews]
        holds = gate.merge([review.hold for review in reviews], stale)
        kept = [replace(review, hold=hold) for review, hold in zip(reviews, holds, strict=False)]
        return checked, kept + [Review(hold) for hold in holds[len(reviews) :]]


def _incident(dependencies: dict[str, Dependency], hold: Hold) -> Incident | None:
    dependency = None if hold.by_check else dependencies.get(hold.dependency)
    return dependency.incidents.get(hold.incident) if dependency else None


async def ensure_repair(engine: Engine, hold: Hold, asked_by: Record) -> tuple[Hold, Record]:
    """Find or create a hold's repair. Raises `BadInput` if it cannot be an action.

    There is one for each (incident, dependency, generation), however many actions ask for it.
    """
    request = hold.repair
    assert request
    given, types = hold, engine.key_rules.synonyms(request.type)
    if hold.by_check and not hold.generation:
        hold = replace(hold, generation=await _current_generation(engine, hold))
    repair = await _find_repair(engine, hold)
    if repair is None:
        key, repair_id = _names_of(engine, hold)[0]
        rule = (await engine.key_rules.get(request.type)).rule
        data = jsonvalue.loads(request.payload)
        private = asked_by.scope or "key" in asked_by.conceal  # A repair is shared, never erased.
        proposal = admission.Proposal(
            rule=rule,
            kind="repair",
            key=key,
            scope="",
            lane=rule.lane_of(data),
            payload=request.payload,
            fingerprint=jsonvalue.fingerprint(data),
            field_marks=b"",
            proposer="gate",
            target=hold.dependency,
            traceparent=asked_by.traceparent,
            correlation="" if private else asked_by.correlation,
        )

        def create(change: Change) -> None:
            if engine.key_rules.synonyms(request.type) != types:
                raise RulesChanged
            if change.after is None:
                admission.admit(change, proposal, admission.Delivery("gate", "", asked_by.id))

        try:
            _, repair = await engine.submit(repair_id, create)
        except RulesChanged:  # It may be stored under a name that was not looked at.
            return await ensure_repair(engine, given, asked_by)
    return replace(hold, repair_id=repair.id, repair_state=repair.state.value), repair


def _names_of(engine: Engine, hold: Hold) -> list[tuple[str, str]]:
    """Each key and id that the repair may have under its type's names. A new one gets the first."""
    assert hold.repair
    types, incidents = engine.key_rules.synonyms(hold.repair.type), [hold.incident]
    if hold.by_check and len(types) > 1:  # A check's incident is named after the repair's type.
        data = jsonvalue.loads(hold.repair.payload)
        incidents = [_stale_incident(it, data) for it in types]
    keys = [jsonvalue.dumps([hold.dependency, it, hold.generation]).decode() for it in incidents]
    namespace = engine.policy.namespace
    return [(key, action_id(namespace, it, "", key, "repair")) for it, key in product(types, keys)]


async def _find_repair(engine: Engine, hold: Hold) -> Record | None:
    """Types that were merged may each have one, and then the latest counts."""
    found = filter(None, await engine.records([id for _, id in _names_of(engine, hold)]))
    return max(found, key=lambda it: (not it.terminal, it.since_ms), default=None)


async def _current_generation(engine: Engine, hold: Hold) -> int:
    """A check has no incident to count generations in, so the repairs themselves do.

    They are numbered from 1 without gaps. The current one is the first that had not already
    ended well before the check saw its staleness.
    """

    async def is_past(generation: int) -> bool:
        repair = await _find_repair(engine, replace(hold, generation=generation))
        return bool(
            repair and repair.terminal and repair.since_ms < hold.observed_ms - _REPAIR_SHARED_MS
        )

    past, current = 0, 1
    while await is_past(current):
        past, current = current, current * 2
    while current - past > 1:
        middle = (past + current) // 2
        past, current = (middle, current) if await is_past(middle) else (past, middle)
    return current
