"""Testing a handler: a sidecar inside the test's process, and a drill through every fault."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onceward.testing.action import Action
    from onceward.testing.clock import Clock
    from onceward.testing.drills import drill
    from onceward.testing.report import DrillFailed, DrillReport
    from onceward.testing.sidecar import Sidecar

__all__ = ["Action", "Clock", "DrillFailed", "DrillReport", "Sidecar", "drill"]

if not TYPE_CHECKING:
    _HOMES = dict(
        zip(__all__, ["action", "clock", "report", "report", "sidecar", "drills"], strict=True)
    )

    def __getattr__(name: str) -> Any:
        # On first use, since every pytest run imports this package for its plugin.
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
