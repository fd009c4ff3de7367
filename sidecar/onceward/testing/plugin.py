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

    from onceward.testing import drill

    return _blocking(asyncio.run, drill)


@pytest.fixture
def onceward_sidecar() -> Iterator[Callable[..., Any]]:
    """Starts an `onceward.testing.Sidecar` whose methods need no `await`, and stops it after."""
    import asyncio
    import inspect
    from contextlib import ExitStack

    from onceward.testing import Sidecar

    class Blocking:
        def __init__(self, sidecar: Sidecar) -> None:
            self._sidecar = sidecar

        def __getattr__(self, name: str) -> Any:
            found = getattr(self._sidecar, name)
            return _blocking(runner.run, found) if inspect.iscoroutinefunction(found) else found

    async def start(*declared: Any, **options: Any) -> Blocking:
        sidecar = await Sidecar(*declared, **options).__aenter__()
        stack.callback(lambda: runner.run(sidecar.__aexit__()))
        return Blocking(sidecar)

    with asyncio.Runner() as runner, ExitStack() as stack:
        yield _blocking(runner.run, start)


def _blocking(run: Callable[[Any], Any], function: Callable[..., Any]) -> Callable[..., Any]:
    from onceward.errors import OncewardError
    from onceward.testing import DrillFailed

    def call(*arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        try:
            return run(function(*arguments, **options))
        except (DrillFailed, OncewardError) as error:
            # Its message has the cause and the remedy, which the runtime's frames would bury.
            raise error.with_traceback(None) from error.__cause__

    return call
