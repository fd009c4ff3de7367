"""The systems under test, and the providers that they call."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks import servers


class Provider(NamedTuple):
    delay_s: float = 0
    """How long it takes to reply."""
    http: bool = False
    """Whether it is a server, and not a function in the caller's process."""


PROVIDERS = {"instant": Provider(), "50ms": Provider(delay_s=0.05), "http": Provider(http=True)}
HTTP_ACTIONS = 2000
HTTP_CONCURRENCY = 100
"""For every system, and so also the number of its connections."""


@dataclass(frozen=True)
class System:
    label: str
    module: str
    """What follows `python -m`."""
    actions: int
    """In one run: a few seconds' worth."""
    concurrency: int
    providers: tuple[str, ...] = ("instant", "50ms")
    settings: dict[str, object] = field(default_factory=dict)
    """Onceward's."""
    server: Callable[[], AbstractContextManager[str]] | None = None
    """Its store, if that is not Redis."""
    instant_concurrency: int | None = None
    """With the instant provider, if fewer at a time are faster there."""
    encrypted: bool = False
    processes: int = 1


_PEERS, _ALL = "benchmarks.systems", tuple(PROVIDERS)
_DECLARED = {"handlers": f"{_PEERS}.declared"}
_HANDLER = {"handlers": f"{_PEERS}.shop"}
_JOURNAL = _HANDLER | {"durability": "journal"}
_CONFIGURED = {"config": "benchmarks/systems/configured.yaml"}


def _onceward(label: str, settings: dict, **options) -> System:
    return System(f"Onceward, {label}", "onceward run", 12_000, 1000, settings=settings, **options)


SYSTEMS = {
    "bare": System("Bare aiokafka loop, no store", f"{_PEERS}.bare", 30_000, 1000, _ALL),
    "declared": _onceward("`@action`", _DECLARED, providers=_ALL),
    "pair": _onceward("`@action`, two sidecars", _DECLARED, providers=("instant",), processes=2),
    "onceward": _onceward("handler", _HANDLER, providers=_ALL),
    "configured": _onceward("configured `http`", _CONFIGURED, providers=("http",)),
    "journal": _onceward("handler, `journal`", _JOURNAL),
    "encrypted": _onceward("handler, encrypted", _HANDLER, encrypted=True),
    "encrypted-journal": _onceward("handler, `journal`, encrypted", _JOURNAL, encrypted=True),
    "batched": System(
        "FastStream, batched by hand", f"{_PEERS}.guarded batched", 20_000, 1000, _ALL
    ),
    "faststream": System("FastStream, per message", f"{_PEERS}.guarded", 4000, 500, _ALL),
    "powertools": System("AWS Powertools", f"{_PEERS}.powertools", 5000, 500),
    "dbos": System(
        "DBOS on PostgreSQL",
        f"{_PEERS}.durable",
        800,
        32,
        server=servers.postgres,
        instant_concurrency=8,
    ),
    "temporal": System(
        "Temporal, development server", f"{_PEERS}.temporal", 200, 100, server=servers.temporal
    ),
}
USUAL = [name for name, it in SYSTEMS.items() if not it.encrypted]
