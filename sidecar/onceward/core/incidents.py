"""What is known about a dependency: its incidents and their generations."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from onceward.core.control import Taken
from onceward.core.record import Hold, RepairRequest
from onceward.errors import BadInput

MAX_OPEN_INCIDENTS = 50
_CLOSED_KEPT = 200


class Opening(Struct, frozen=True):
    at_ms: int
    by: str
    reason: str


class Incident(Struct, frozen=True, kw_only=True):
    id: str
    open: bool
    at_ms: int
    """When its sender reported this. Reports count in this order, not in order of arrival."""
    by: str
    reason: str = ""
    owner: str = ""
    repair: RepairRequest | None = None
    generation: int = 0
    opened: Opening | None = None
    """The report that last opened it, once a later one has replaced that."""

    @property
    def opening(self) -> Opening | None:
        return self.opened or (Opening(self.at_ms, self.by, self.reason) if self.open else None)


class Dependency(Struct, frozen=True):
    name: str
    generation: int = 0
    """Rises whenever one of its incidents opens or reopens."""
    incidents: dict[str, Incident] = {}
    signatures: Taken = ()

    def holds(self, now_ms: int) -> list[Hold]:
        return [
            Hold(self.name, it.id, it.generation, it.reason, now_ms, repair=it.repair)
            for it in self.incidents.values()
            if it.open
        ]


def fact_name(dependency: str) -> str:
    return f"dependency/{dependency}"


def read_dependency(name: str, value: bytes) -> Dependency:
    return msgspec.json.decode(value, type=Dependency) if value else Dependency(name)


def report(dependency: Dependency, incident: Incident, *, reopen: bool = False) -> Dependency:
    """Open, reopen or close an incident. Opening what is open keeps its generation and repair."""
    known = dependency.incidents.get(incident.id)
    if known and incident.at_ms < known.at_ms:
        raise BadInput("refused", f"a later report on incident {incident.id} was already taken")
    generation = dependency.generation
    if incident.open and (reopen or not (known and known.open)):
        generation += 1
        incident = replace(incident, generation=generation)
    elif known:
        repair = known.repair or incident.repair
        incident = replace(incident, generation=known.generation, repair=repair)
    if known:
        incident = replace(
            incident,
            repair=incident.repair or known.repair,
            owner=incident.owner or known.owner,
            reason=incident.reason or known.reason,
            opened=known.opening if known.open or not incident.open else None,
        )
    incidents = {**dependency.incidents, incident.id: incident}
    closed = sorted((it for it in incidents.values() if not it.open), key=lambda it: it.at_ms)
    if len(incidents) - len(closed) > MAX_OPEN_INCIDENTS:
        raise BadInput("too_large", f"a dependency can have {MAX_OPEN_INCIDENTS} open incidents")
    for old in closed[:-_CLOSED_KEPT]:
        del incidents[old.id]
    return replace(dependency, generation=generation, incidents=incidents)
