"""Which decisions an action's page offers: those that the rules would take, and that can help."""

from collections.abc import Sequence
from dataclasses import dataclass

from onceward.core.record import Record, Step
from onceward.core.rules import operator
from onceward.core.states import State
from onceward.outline import Outline
from onceward.runtime import results
from onceward.runtime.engine import Engine
from onceward.runtime.keyrules import ActionType
from onceward.runtime.operations import can_recheck


@dataclass(frozen=True)
class Offers:
    engine: Engine
    types: Sequence[ActionType]

    def result_outline(self, record: Record, step: Step | None) -> Outline | None:
        effect = step and self.engine.key_rules.effect_of(self.types, record, step)
        return effect.result if effect else None

    def result_fields(self, record: Record, step: Step) -> list[results.Field]:
        return results.fields_of(self.result_outline(record, step))

    def recheck(self, record: Record) -> bool:
        return can_recheck(self.engine, self.types, record)

    def tick(self, record: Record) -> bool:
        """Whether a list may offer it for a recheck or a retry."""
        state = record.state
        return state is State.STALLED or (state is State.UNKNOWN and self.recheck(record))

    def ticked_states(self, records: Sequence[Record]) -> set[State]:
        return {it.state for it in records if self.tick(it)}

    def why_not_absent(self, record: Record, step: Step) -> str:
        now_ms = self.engine.clock.now_ms()
        return operator.why_not_absent(record, step, self.engine.policy, now_ms)
