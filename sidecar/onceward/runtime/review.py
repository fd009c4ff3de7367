"""Reviewing a quarantined action: repair, then verify, and only then release (R12)."""

from contextlib import suppress

from msgspec.structs import replace

from onceward.core import jsonvalue
from onceward.core.change import FactsChanged, clip
from onceward.core.identity import external_key
from onceward.core.incidents import Dependency, Incident
from onceward.core.record import Hold, Record
from onceward.core.rules import gate
from onceward.core.rules.gate import Clearance, Finding, Review, Verification
from onceward.errors import BadInput
from onceward.plugins.catalog import Catalog
from onceward.plugins.verifiers import ASPECTS, Subject, Verifier
from onceward.runtime import calls
from onceward.runtime.engine import Engine
from onceward.runtime.gate import Gate
from onceward.runtime.lease import Lease
from onceward.runtime.program import Program, payload_of
from onceward.runtime.repairs import ensure_repair
from onceward.secrets import describe, scrub

_MAX_FACT_ROUNDS = 10
_MAX_FINDINGS = 50


class Reviewer:
    def __init__(self, engine: Engine, catalog: Catalog, boundary: Gate) -> None:
        self._engine = engine
        self._catalog = catalog
        self._gate = boundary

    async def review(self, lease: Lease, program: Program) -> bool:
        """True if the action was released, and its attempt has begun under the same lease."""
        for _ in range(_MAX_FACT_ROUNDS):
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
        """What a check held, only that check can clear."""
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
