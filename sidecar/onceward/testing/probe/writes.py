"""Naming a program's writes, so that each is known again in a run whose ids and bodies differ."""

import re
from collections import Counter
from dataclasses import dataclass

import h11

READS = {"GET", "HEAD", "OPTIONS", "TRACE", "QUERY", "PROPFIND", "REPORT", "SEARCH"}

_WORD = re.compile(r"v\d{1,2}|[A-Za-z][a-z]{0,19}(?:[A-Z][a-z]{2,19}|[_.-][a-z]{1,19}){0,4}")
_KEY = rb"[\w-]{0,30}(?:idempoten|dedup|client[_-]?token|(?:paypal|repeatability)-request-id)"
_KEY_HEADER = re.compile(_KEY, re.IGNORECASE)
_KEY_FIELD = re.compile(rb'\b%s[\w-]{0,30}(?:"\s*:\s*"|=)([^"&\s]+)' % _KEY, re.IGNORECASE)

Shape = tuple[str, ...]
"""A method, and the segments of a path. `*` stands for any segment."""


@dataclass(eq=False)
class SeenWrite:
    """A write as the proxy saw it. It is never reported, since any part of it may be a secret."""

    method: str
    path: str
    key: bytes
    digest: int
    status: int = 0

    @property
    def shape(self) -> Shape:
        return self.method, *(it if _WORD.fullmatch(it) else it and "*" for it in self.segments)

    @property
    def segments(self) -> list[str]:
        return self.path.split("/")

    @property
    def accepted(self) -> bool:
        return 200 <= self.status <= 303


def key_of(head: h11.Request, body: bytes) -> bytes:
    """The idempotency key, if there is one. For a PUT or a DELETE, the address is that."""
    for name, value in head.headers:
        if _KEY_HEADER.match(name):
            return value
    if found := _KEY_FIELD.search(head.target + b" " + body[:65536]):
        return found[1]
    return head.target if head.method in (b"PUT", b"DELETE") else b""


@dataclass(frozen=True)
class Write:
    """The first, second or a later request of one shape."""

    name: str
    shape: Shape
    number: int
    known: frozenset[Shape]
    """The shapes of all the program's writes."""

    def among(self, sent: list[SeenWrite]) -> list[SeenWrite]:
        return [it for it in sent if _closest(it, self.known) == self.shape]

    def is_last_of(self, sent: list[SeenWrite]) -> bool:
        return self.among(sent)[self.number - 1 :] == sent[-1:]


def _closest(sent: SeenWrite, known: frozenset[Shape]) -> Shape | None:
    """So `/orders/search` is not taken for `/orders/*`, if the program sends both."""
    fitting = [
        shape
        for shape in known
        if len(shape) == len(sent.shape)
        and all(ours in ("*", its) for ours, its in zip(shape, sent.shape, strict=True))
    ]
    return min(fitting, key=lambda shape: (shape.count("*"), shape), default=None)


def learn(first: list[SeenWrite], second: list[SeenWrite], base: str) -> list[Write]:
    """The writes of the second clean run. A segment that the first spelled otherwise is `*`."""
    seen = {it.shape for it in first}
    gone = seen - {it.shape for it in second}
    shapes = [it.shape if it.shape in seen else _widened(it.shape, gone) for it in second]
    known = frozenset(shapes)
    writes: list[Write] = []
    numbers: Counter[Shape] = Counter()
    # A base path can hold a secret, as a webhook's does.
    prefix = base.rstrip("/").split("/")
    for sent, shape in zip(second, shapes, strict=True):
        numbers[shape] += 1
        below = len(prefix) if sent.segments[: len(prefix)] == prefix else 1
        name = f"{sent.method} /{'/'.join(shape[1 + below :])}"
        if earlier := sum(it.name.partition("#")[0] == name for it in writes):
            name += f"#{earlier + 1}"
        writes.append(Write(name, shape, numbers[shape], known))
    return writes


def _widened(shape: Shape, others: set[Shape]) -> Shape:
    merged = [
        tuple(ours if ours == its else "*" for ours, its in zip(shape, other, strict=True))
        for other in others
        if (other[0], len(other)) == (shape[0], len(shape))
    ]
    return min(merged, key=lambda it: (it.count("*"), it), default=shape)
