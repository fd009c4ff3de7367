"""The boundary before an intent: what incidents and the effect's own check say (R12)."""

import asyncio
import contextvars
from typing import Any

from msgspec.structs import replace

from onceward.core import jsonvalue
from onceward.core.change import clip
from onceward.core.identity import digest
from onceward.core.incidents import Dependency, fact_name, read_dependency
from onceward.core.record import Hold, Record, RepairRequest, Standing
from onceward.core.rules import gate, sends
from onceward.core.rules.gate import Clearance
from onceward.plugins.effects import Effect
from onceward.plugins.evidence import ANYTHING, digest_of
from onceward.plugins.signals import Clear, Obsolete, Stale
from onceward.runtime import calls
from onceward.runtime.engine import Engine
from onceward.runtime.program import Program
from onceward.runtime.reconciler import MIN_LOOKUP_TIMEOUT_MS
from onceward.secrets import describe, scrub
from onceward.store.protocol import Fact, shard_of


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
        """Those who ask before a read begins share it, so none gets an answer older than itself."""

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
        timeout_ms = max(effect._terms.timeout_ms, MIN_LOOKUP_TIMEOUT_MS)
        try:
            arguments = effect._arguments(effect._request.load(request))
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
        incident = "stale-" + digest(repair.type, digest_of(verdict.repair.data))[:12]
    reason = clip(scrub(verdict.reason)) or f"the check found {verdict.dependency} stale"
    return Hold(verdict.dependency, incident, 0, reason, now_ms, by_check=True, repair=repair)
