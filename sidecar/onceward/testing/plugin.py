"""The pytest plugin: `onceward.testing` for tests that are plain functions.

Every pytest run on a machine with Onceward loads this, so it imports nothing until it is used.
"""

from collections.abc import Callable, Iterator
from typing import Any

import pytest


@pytest.fixture
def onceward_drill() -> Callable[..., Any]:
    """`onceward.testing.drill`, without `await`."""
    import asyncio

    from onceward.testing import DrillFailed, drill

    def run(*arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        try:
            return asyncio.run(drill(*arguments, **options))
        except DrillFailed as failure:
            raise failure.with_traceback(None) from None

    return run


@pytest.fixture
def onceward_sidecar() -> Iterator[Callable[..., Any]]:
    """Starts an `onceward.testing.Sidecar` whose methods need no `await`, and stops it after."""
    import asyncio
    import inspect
    from contextlib import ExitStack

    from onceward.testing import Sidecar

    class Blocking:
        def __init__(self, *declared: Any, **options: Any) -> None:
            self._sidecar = sidecar = runner.run(Sidecar(*declared, **options).__aenter__())
            stack.callback(lambda: runner.run(sidecar.__aexit__()))

        def __getattr__(self, name: str) -> Any:
            found = getattr(self._sidecar, name)
            if not inspect.iscoroutinefunction(found):
                return found
            return lambda *arguments, **options: runner.run(found(*arguments, **options))

    with asyncio.Runner() as runner, ExitStack() as stack:
        yield Blocking
