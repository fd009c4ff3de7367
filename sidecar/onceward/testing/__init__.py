"""Testing a handler: a sidecar inside the test's process, and a drill through every fault."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onceward.testing.drills import drill
    from onceward.testing.host import Clock
    from onceward.testing.report import DrillFailed, DrillReport
    from onceward.testing.sidecar import Action, Sidecar

__all__ = ["Action", "Clock", "DrillFailed", "DrillReport", "Sidecar", "drill"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # On first use, since every pytest run imports this package for its plugin.
        for module in ("report", "sidecar", "drills") if name in __all__ else ():
            if found := getattr(import_module(f"{__name__}.{module}"), name, None):
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
