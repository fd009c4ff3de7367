"""One call that takes a handler through every crash point and lost reply."""

import asyncio
import os
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onceward.errors import SetupError
from onceward.plugins.catalog import Catalog
from onceward.plugins.handlers import Handler
from onceward.testing import trials
from onceward.testing.diagnosis import Trial, mistakes_in
from onceward.testing.faults import CLEAN, HTTP_FAULTS, STEP_FAULTS, Fault, faults_for
from onceward.testing.host import Clock
from onceward.testing.report import DrillFailed, DrillReport, Mistake, Outcome, Path, verdict_of
from onceward.testing.sidecar import Source, catalog_of

_ONLY_VARIABLE = "ONCEWARD_TEST_PATH"


async def drill(
    declared: Source | Sequence[Source],
    payload: Any,
    *,
    count: Callable[[Any], Any] | None = None,
    type: str | None = None,
    attributes: Mapping[str, object] | None = None,
    plugins: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    callback: Callable[[str], Any] | None = None,
    faults: Mapping[str, Callable[[], Any]] | None = None,
    clock: Clock | None = None,
    real_time: bool = False,
    compare: bool = False,
    only: Sequence[str] = (),
) -> DrillReport:
    """Run one action for each fault, and judge each by what the provider holds afterwards.

    It sends real effects. Raises `DrillFailed`, which names each mistake. Every function given
    here may be an `async def`.

    Args:
        declared: A handler, a plugin or a module, or several.
        payload: The sample, in whose strings `{{fresh}}` becomes 12 hex digits that are new for
            each path. Or a function from those digits to the sample.
        count: `(payload) -> int`, or a dict of ints by kind: how many effects the provider itself
            holds. Only its growth matters. Without it the lookups count, and so judge themselves.
        type: Which handler to drill, if there are several.
        attributes: Of the event. An `actionkey` is made up where one is needed.
        callback: `(external key) -> Report | Incoming | None`: the provider's callback, if any.
        faults: Faults of your own, by name. Each is called just before a step's first send, and
            sets the provider or a proxy to spoil it.
        clock: The virtual clock, for a fake provider that reads it.
        real_time: Really wait for `settle`, so that a real provider's lag is tested.
        compare: Also run each fault without Onceward. That makes duplicates.
        only: The names of the paths to run, after the clean one.
    """
    __tracebackhide__ = True
    catalog = catalog_of(declared if isinstance(declared, Sequence) else [declared], plugins)
    setup = trials.Setup(
        catalog,
        handler_of(catalog, type),
        payload,
        attributes or {},
        count,
        callback,
        clock,
        real_time,
        settings or {},
    )
    only = [only] if isinstance(only, str) else only
    if not only and (named := os.environ.get(_ONLY_VARIABLE)):
        only = [named]
    report = await Drill(setup, compare, _pytest_command).run(dict(faults or {}), only)
    if not report.passed:
        raise DrillFailed(report)
    return report


class Drill:
    def __init__(
        self,
        setup: trials.Setup,
        compare: bool,
        rerun: Callable[[str], str],
        on_path: Callable[[Path], None] = lambda path: None,
    ) -> None:
        self._setup = setup
        self._compare = compare
        self._rerun = rerun
        self._on_path = on_path

    async def run(
        self, own: dict[str, Callable[[], Any]], only: Sequence[str], parallel: int = 1
    ) -> DrillReport:
        setup = self._setup
        if taken := sorted(own.keys() & {*STEP_FAULTS, *HTTP_FAULTS}):
            raise SetupError(f"the drill has a fault named {taken[0]}; give yours another name")
        first, clean = await self._path(CLEAN, None)
        paths = [first]
        if first.passed:
            steps = {sent.step: sent.interceptor.requests for sent in clean.sends}
            paths += await self._paths(_chosen(faults_for(steps, own), only), clean, parallel)
        return DrillReport(
            setup.handler.type, "count" if setup.count else "lookup", paths, clean.lags
        )

    async def _paths(self, faults: list[Fault], clean: Trial, parallel: int) -> list[Path]:
        room = asyncio.Semaphore(parallel)

        async def one(fault: Fault) -> Path:
            async with room:
                return (await self._path(fault, clean))[0]

        if not clean.action.terminal:  # It waits for a callback, so no path reaches an ending.
            faults = [fault for fault in faults if "receipt" not in fault.kind]
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(one(fault)) for fault in faults]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _path(self, fault: Fault, clean: Trial | None) -> tuple[Path, Trial]:
        began = time.monotonic()
        trial, injected = await trials.with_onceward(self._setup, fault)
        clean = clean or trial
        mistakes = mistakes_in(trial, clean)
        if not (injected or mistakes or fault is CLEAN):
            message = "the action never came to this point, as it did without a fault"
            mistakes = [Mistake("not_reached", f"{message}. Each path needs a sample of its own.")]
        state = trial.action.state.value
        ours = Outcome(
            trial.belief,
            trial.counts,
            verdict_of(trial.belief, trial.counts, clean.counts),
            state if state != trial.belief else "",
        )
        theirs = None
        if self._compare and (plain := await trials.without_onceward(self._setup, fault)):
            theirs = Outcome(*plain, verdict_of(*plain, clean.counts))
        seconds = round(time.monotonic() - began, 3)
        rerun = self._rerun(fault.name)
        path = Path(fault.name, fault.description, ours, theirs, mistakes, rerun, seconds)
        self._on_path(path)
        return path, trial


def handler_of(catalog: Catalog, type: str | None) -> Handler:
    if type is None and len(catalog.handlers) == 1:
        return next(iter(catalog.handlers.values()))
    if type is None or type not in catalog.handlers:
        problem = f"no handler has the type {type[:200]!r}" if type else "say which with type="
        raise SetupError(f"{problem}; there are: {', '.join(catalog.handlers) or 'none'}")
    return catalog.handlers[type]


def _chosen(faults: list[Fault], only: Sequence[str]) -> list[Fault]:
    names = [CLEAN.name, *(fault.name for fault in faults)]
    if unknown := [name for name in only if name not in names]:
        raise SetupError(f"there is no path {unknown[0]!r}; there are: {', '.join(names)}")
    return [fault for fault in faults if not only or fault.name in only]


def _pytest_command(path: str) -> str:
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
    if not test:
        return f"drill(..., only=[{path!r}])"
    return f"{_ONLY_VARIABLE}={shlex.quote(path)} pytest {shlex.quote(test)}"
