"""The six findings that a `@verifier` returns.

Each compares what was read with what should be there, and keeps a digest of both. A finding's
words are stored and published, so they hold names and counts, and never a field's value.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping
from datetime import datetime
from itertools import pairwise
from typing import Any

from onceward.core.rules.gate import Finding
from onceward.plugins.effects import digest_of
from onceward.plugins.verifiers import ASPECTS

__all__ = [
    "Finding",
    "authority",
    "coverage",
    "identity",
    "mapping",
    "not_applicable",
    "order",
    "surface",
]


def identity(*, expected: Hashable, found: Iterable[Hashable]) -> Finding:
    """The destination holds exactly one matching object, and it is the expected one."""
    found = list(found)
    fault = f"{len(found)} objects match, not 1" if len(found) != 1 else ""
    fault = fault or ("another object matches" if found[0] != expected else "")
    return _finding("identity", fault, [expected, found])


def mapping(*, expected: str | int, found: str | int | None) -> Finding:
    """The data was written under the expected version of the field mapping."""
    fault = f"version {found}, not {expected}" if found != expected else ""
    return _finding("mapping", fault, [expected, found])


def authority(*, expected: Mapping[str, str], found: Mapping[str, str]) -> Finding:
    """Each field was last written by the system that owns it. Both map a field to a system."""
    wrong = [field for field, owner in expected.items() if found.get(field) != owner]
    fault = f"not written by its owner: {_some(wrong)}" if wrong else ""
    return _finding("authority", fault, [dict(expected), dict(found)])


def order(event_times: Iterable[datetime] | Iterable[float]) -> Finding:
    """The destination orders events by when they happened, not by when they were processed.

    Give the events' own times, in the order in which the destination has them, oldest first.
    """
    times: list[Any] = list(event_times)
    late = sum(after < before for before, after in pairwise(times))
    return _finding("order", f"{late} of {len(times)} are out of order" if late else "", times)


def coverage(*, expected: Collection[Hashable], found: Collection[Hashable]) -> Finding:
    """Everything that the source has for the gap has reached the destination. Give their ids."""
    wanted, there = set(expected), set(found)
    fault = f"{len(wanted - there)} of {len(wanted)} are missing" if wanted - there else ""
    return _finding("coverage", fault, [sorted(map(str, wanted)), sorted(map(str, there))])


def surface(*, source: Any, seen: Any) -> Finding:
    """What the agent reads, through its own cache or index, is what the source has."""
    if source == seen:
        return _finding("surface", "", seen)
    fault = "the agent reads something else"
    if isinstance(source, Mapping) and isinstance(seen, Mapping):
        names = [it for it in {**source, **seen} if source.get(it, ...) != seen.get(it, ...)]
        fault += f" in {_some(names)}"
    return _finding("surface", fault, [source, seen])


def not_applicable(aspect: str, why: str) -> Finding:
    """Say, on the record, why one of the six means nothing for this dependency."""
    if aspect not in ASPECTS or not why.strip():
        raise ValueError(f"name one of {', '.join(ASPECTS)}, and say why it does not apply")
    return Finding(aspect, True, f"not applicable: {why}")


def _finding(aspect: str, fault: str, evidence: Any) -> Finding:
    return Finding(aspect, not fault, fault, digest_of([evidence]))


def _some(names: list[Any]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(str, names[:5])) + more
