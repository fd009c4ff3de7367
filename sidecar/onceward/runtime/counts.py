"""How many actions there are of each mark, type and state: from indexes, or by reading them."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise, product

from msgspec import Struct, field

from onceward.core import indexes
from onceward.core.indexes import GROUPS, MARKS, Mark, marks_of
from onceward.core.record import Record
from onceward.core.states import TERMINAL, State
from onceward.store.protocol import Store

Cell = tuple[Mark, str, State]
"""With the type of the handler, for an undo too."""

TITLES: dict[Mark, str] = {
    "action": "Actions",
    "undo": "Undos",
    "repair": "Repairs",
    "unproposed": "Imported, or stopped before arrival",
    "partial": "Partly applied",
    "duplicate": "Duplicated",
}
_AT_ONCE = 8


class Counts(Struct):
    types: list[str]
    cells: Counter[Cell] = field(default_factory=Counter)
    needs: dict[str, int] = {}
    """An action with two needs counts under both."""
    read: dict[str, tuple[Cell, int]] | None = None
    """Where records were read to be counted: by id, the cell of each one's group and its time."""
    effects: int = 0
    """The objects that providers are known to hold for the actions that were read."""
    partial: bool = False
    """More may match than were read."""
    stored: int = 0
    """How many match in all, where that is more and an index tells."""

    def of(self, state: State | None = None, mark: Mark | None = None) -> int:
        """Without a mark, undos and repairs count too."""
        marks = (mark,) if mark else GROUPS
        return sum(n for (m, _, s), n in self.cells.items() if m in marks and state in (None, s))

    def table(self, mark: Mark) -> dict[str, dict[State, int]]:
        return {type: {it: self.cells[mark, type, it] for it in State} for type in self.types}

    def in_words(self) -> list[tuple[Mark, str]]:
        """Such as `Undos: 4 (3 succeeded, 1 failed)`, for each mark that has any."""
        told: list[tuple[Mark, str]] = []
        for mark, title in TITLES.items():
            states = [f"{n:,} {it.replace('_', ' ')}" for it in State if (n := self.of(it, mark))]
            if states:
                text = ", ".join(states)
                text = f"{self.of(mark=mark):,} ({text})" if len(states) > 1 else text
                if mark == "action" and self.read is not None:
                    text += f", with {self.effects:,} effect{'s' * (self.effects != 1)} applied"
                told.append((mark, f"{title}: {text}"))
        return told

    def add(self, records: Iterable[Record]) -> list[Record]:
        """Returns those that were not counted before."""
        self.read = read = self.read or {}
        new = [it for it in records if it.id not in read and not it.tombstone]
        for record in new:
            for mark in marks_of(record):
                self.cells[cell := (mark, record.handler_type, record.state)] += 1
                if mark in GROUPS:
                    read[record.id] = cell, record.since_ms
                if mark == "action":
                    self.effects += sum([step.matches for step in record.steps])
        return new


async def from_indexes(
    store: Store, types: list[str], states: Sequence[State], edges_ms: Sequence[int] | None
) -> Counts:
    """With `edges_ms`, of those that came to their state from the first until the second."""
    pairs = list(product(types, states))
    sizes = await store.count([indexes.by_state(state, type) for type, state in pairs])
    used = [pair for pair, size in zip(pairs, sizes, strict=True) if size]
    cells = [(mark, type, state) for type, state in used for mark in MARKS]
    sizes = await store.count([index_of(it) for it in cells])
    counted = Counter(dict(zip(cells, sizes, strict=True)))
    cells = list(+counted) if edges_ms else []
    for at in range(0, len(cells), _AT_ONCE):
        some = cells[at : at + _AT_ONCE]
        found = await asyncio.gather(
            *[store.histogram([index_of(it)], edges_ms or ()) for it in some]
        )
        for cell, (size,) in zip(some, found, strict=True):
            counted[cell] = size
    for (type, state), group in product(used, GROUPS[1:]):
        counted["action", type, state] -= counted[group, type, state]
    return Counts(types, +counted)


async def endings(store: Store, counts: Counts, edges_ms: Sequence[int]) -> dict[State, list[int]]:
    """How many of the counted actions ended each way between each edge and the next."""
    found = {}
    for state in TERMINAL:
        if counts.read is not None:
            times = [ms for (m, _, s), ms in counts.read.values() if (m, s) == ("action", state)]
            found[state] = [sum(a <= ms < b for ms in times) for a, b in pairwise(edges_ms)]
            continue
        cells = [it for it in counts.cells if it[2] is state and it[0] in GROUPS]
        every = [indexes.by_state(state, type) for type in {it[1] for it in cells}]
        others = [index_of(it) for it in cells if it[0] != "action"]
        sizes = [await store.histogram(names, edges_ms) for names in (every, others)]
        found[state] = [max(0, total - apart) for total, apart in zip(*sizes, strict=True)]
    return found


def index_of(cell: Cell) -> str:
    """That of `action` holds the other groups too."""
    mark, type, state = cell
    return indexes.by_state(state, type) if mark == "action" else indexes.by_mark(mark, state, type)
