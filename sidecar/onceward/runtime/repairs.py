"""One repair for each (incident, dependency, generation), however many actions ask for it."""

from msgspec.structs import replace

from onceward.core import jsonvalue
from onceward.core.change import Change
from onceward.core.identity import action_id
from onceward.core.record import Hold, Record
from onceward.core.rules import admission
from onceward.runtime.engine import Engine

SHARED_FOR_MS = 60_000
"""A check that finds the same thing stale this soon after a repair shares that repair."""


async def ensure_repair(engine: Engine, hold: Hold, asked_by: Record) -> tuple[Hold, Record]:
    """Find or create a hold's repair. Raises `BadInput` if it cannot be an action."""
    request = hold.repair
    assert request
    if hold.by_check and not hold.generation:
        hold = replace(hold, generation=await _current_generation(engine, hold))
    repair_id = _id_of(engine, hold)
    (repair,) = await engine.records([repair_id])
    if repair is None:
        rule = (await engine.key_rules.get(request.type)).rule
        data = jsonvalue.loads(request.payload)
        proposal = admission.Proposal(
            rule=rule,
            kind="repair",
            key=_key_of(hold),
            scope="",
            lane=rule.lane_of(data),
            payload=request.payload,
            fingerprint=jsonvalue.fingerprint(data),
            field_marks=b"",
            proposer="gate",
            target=hold.dependency,
            traceparent=asked_by.traceparent,
        )

        def create(change: Change) -> None:
            if change.after is None:
                admission.admit(change, proposal, admission.Delivery("gate", "", asked_by.id))

        _, repair = await engine.submit(repair_id, create)
    return replace(hold, repair_id=repair_id, repair_state=repair.state.value), repair


def _key_of(hold: Hold) -> str:
    return jsonvalue.dumps([hold.dependency, hold.incident, hold.generation]).decode()


def _id_of(engine: Engine, hold: Hold) -> str:
    assert hold.repair
    return action_id(engine.policy.namespace, hold.repair.type, "", _key_of(hold), "repair")


async def _current_generation(engine: Engine, hold: Hold) -> int:
    """A check has no incident to count generations in, so the repairs themselves do.

    They are numbered from 1 without gaps. The current one is the first that had not already
    ended well before the check saw its staleness.
    """

    async def is_past(generation: int) -> bool:
        (repair,) = await engine.records([_id_of(engine, replace(hold, generation=generation))])
        return bool(
            repair and repair.terminal and repair.since_ms < hold.observed_ms - SHARED_FOR_MS
        )

    past, current = 0, 1
    while await is_past(current):
        past, current = current, current * 2
    while current - past > 1:
        middle = (past + current) // 2
        past, current = (middle, current) if await is_past(middle) else (past, middle)
    return current
