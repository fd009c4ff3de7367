"""What an action has left at its providers, in the words of one row of a list."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal

from msgspec import Struct

from onceward.core.history import history_of
from onceward.core.identity import compensation_id
from onceward.core.record import Record, Step
from onceward.core.states import TERMINAL, State


class Brief(Struct, frozen=True):
    """What a row needs of an action that is linked to its own."""

    state: State
    key: str


Linked = Mapping[str, Brief]
UNREAD: Linked = MappingProxyType({})


class Line(Struct, frozen=True):
    text: str
    standing: Literal["applied", "duplicate", "open", "undone", "not_undone"]


def made_for(record: Record) -> str:
    """The id of the action that an undo is for, or that first asked for a repair."""
    if record.kind == "repair":
        return next((it.detail.get("event", "") for it in history_of(record)), "")
    return next((id for relation, id in record.links if relation == "compensates"), "")


def undo_ids(record: Record) -> dict[str, str]:
    """By step."""
    ids = {id for relation, id in record.links if relation == "compensation"}
    steps = record.applied if ids else []
    return {it.name: id for it in steps if (id := compensation_id(record.id, it.name)) in ids}


def undos_of(record: Record, linked: Linked) -> dict[str, State]:
    return {step: linked[id].state for step, id in undo_ids(record).items() if id in linked}


def title_of(record: Record, linked: Linked = UNREAD) -> str:
    """An undo or a repair also names the action that it is for."""
    if record.kind == "action" or not record.target:
        return record.key or record.id
    id = made_for(record)
    # An undo's action may be erased or past its retention. A repair's may be another tenant's.
    name = (id in linked and linked[id].key) or (id if record.kind == "compensation" else "")
    what = "Repair" if record.kind == "repair" else "Undo"
    return f"{what} of {record.target}" + (f" for {name}" if name else "")


def lines_of(record: Record, linked: Linked) -> list[Line]:
    """One for each effect that a provider holds, or may hold."""
    undos = {step: linked.get(id) for step, id in undo_ids(record).items()}
    return [_line(record, step, undos) for step in record.steps if step.matches or step.open]


def _line(record: Record, step: Step, undos: Mapping[str, Brief | None]) -> Line:
    if not step.matches:
        return Line(f"{step.name} may have been applied at {step.provider}", "open")
    several = step.matches > 1
    text = f"{step.name} applied {f'{step.matches} times ' if several else ''}at {step.provider}"
    if record.state is State.SUCCEEDED or not record.terminal:
        return Line(text, "duplicate" if several else "applied")
    if step.name not in undos:
        return Line(f"{text}, not undone", "not_undone")
    undo = undos[step.name]
    if undo is None:
        return Line(f"{text}, see its undo", "open")
    if undo.state is State.SUCCEEDED and several:
        return Line(f"{text}, undone only once", "duplicate")
    if undo.state is State.SUCCEEDED:
        return Line(f"{text}, undone", "undone")
    if undo.state is State.UNVERIFIABLE or undo.state not in TERMINAL:
        return Line(f"{text}, not known to be undone: its undo is {undo.state}", "open")
    return Line(f"{text}, not undone: its undo ended as {undo.state}", "not_undone")
