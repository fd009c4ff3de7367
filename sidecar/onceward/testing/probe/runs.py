"""One run of the program for each fault at each write, and the mistakes that the runs show."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from onceward.errors import SetupError
from onceward.testing.faults import CLEAN, HTTP_FAULTS, STEP_FAULTS
from onceward.testing.probe.programs import Commands
from onceward.testing.probe.proxy import Proxy, Upstream
from onceward.testing.probe.writes import Write, learn
from onceward.testing.report import (
    Counts,
    Mistake,
    Outcome,
    Path,
    ProbePath,
    Retry,
    shown,
    verdict_of,
)

CRASH = "crash-after-send"
FAULTS = {
    "request-lost": STEP_FAULTS["request-lost"],
    "reply-lost": STEP_FAULTS["reply-lost"],
    "reply-late": "The provider answers, and the reply is held until the program gives up.",
    "error-after": HTTP_FAULTS["error-after"],
    CRASH: "The provider gets the request, and the program is killed and run again.",
}
MAX_WRITES = 20
_FIRST_EFFECT_WITHIN = 10


_FRESH = "Put {{fresh}} in its order, its keys and the name of any folder where it keeps state."
_REMEDIES = {
    "none": "The program repeated another of its writes.",
    "no key": "The write came again with no idempotency key.",
    "new key": "The write came again with a new idempotency key. Derive the key from the order.",
    "same key": "The write came again with the same idempotency key, so either the provider "
    "ignores that key or another write was repeated too.",
}


@dataclass(frozen=True)
class Run:
    fresh: str
    belief: str
    before: Counts
    after: Counts
    proxy: Proxy
    seconds: float

    @property
    def counts(self) -> Counts:
        kinds = self.before | self.after
        return {kind: self.after.get(kind, 0) - self.before.get(kind, 0) for kind in kinds}


def in_clean_runs(first: Run, run: Run) -> list[Mistake]:
    """Why no fault could prove anything."""
    proxy, grew = run.proxy, any(it > 0 for it in run.counts.values())
    if proxy.error:
        code, message = "not_forwarded", f"{proxy.error}."
    elif run is not first and (run.belief != "succeeded" or run.counts != first.counts):
        code = "runs_differ"
        message = (
            f"the first run with no fault made {shown(first.counts)}, and the second made "
            f"{shown(run.counts)} and {run.belief}. Each run must be new work. {_FRESH}"
        )
    elif run.belief != "succeeded":
        code = "clean_run_fails"
        how = "did not end within --timeout" if run.belief == "hung" else "did not exit with 0"
        message = f"with no fault, the program {how}. --show-output shows what it printed."
    elif not proxy.requests:
        code = "nothing_sent"
        message = "the program never called the proxy. It must take its base URL from --env. "
        message += "It reached the provider some other way." if grew else _FRESH
    elif not proxy.sent:
        code, message = "nothing_sent", f"the program only read through the proxy. {_FRESH}"
    elif not grew:
        statuses = ", ".join(sorted({str(it.status) for it in proxy.sent}))
        code = "nothing_counted"
        message = (
            f"the provider answered the writes with {statuses}, and the count did not grow, so "
            f"it cannot tell. Check --count, and raise --settle if it lags. {_FRESH}"
        )
    else:
        return []
    return [Mistake(code, message)]


def mistakes_in(write: Write, run: Run, clean: Run) -> list[Mistake]:
    shows, once = shown(run.counts), shown(clean.counts)
    found = {}
    if verdict_of(run.belief, run.counts, clean.counts) == "duplicate":
        remedy = _REMEDIES[retry_of(write, run, clean)]
        found["duplicate"] = f"the provider shows {shows} where one run makes {once}. {remedy}"
    elif run.belief == "succeeded" and run.counts != clean.counts:
        found["false_success"] = (
            f"the program succeeded, but the provider shows {shows} where one run makes {once}."
        )
    elif (
        run.belief == "failed"
        and run.counts == clean.counts
        and _accepted(write, run)
        and not hidden_duplicate(write, run, clean)
    ):
        found["false_failure"] = (
            "the program failed, but the provider shows all of its work, so whoever tries again "
            "may double it. Look the effect up, or exit with 3 for an unknown outcome."
        )
    if run.belief == "hung":
        found["hangs"] = "the program did not end within --timeout, and was killed."
    if run.proxy.error:
        found["not_forwarded"] = f"{run.proxy.error}."
    elif not run.proxy.faulted:
        found["not_reached"] = f"the program did not make this write again. {_FRESH}"
    return [Mistake(*it) for it in found.items()]


def _accepted(write: Write, run: Run) -> int:
    return sum(it.accepted for it in write.among(run.proxy.sent))


def uncounted_write(write: Write, run: Run, clean: Run) -> str:
    """What is left open, if it turns out that the count does not see this write."""
    times, once = _accepted(write, run), _accepted(write, clean)
    if times == once or (times < once and run.belief != "succeeded"):
        return ""
    return (
        f"The count cannot tell, since it does not see this write. The provider accepted {times} "
        f"of them where one run makes {once}. That is harmless if the write only reads, as a "
        "search or a request for a token does. Otherwise make --count count it."
    )


def hidden_duplicate(write: Write, run: Run, clean: Run) -> str:
    """A count that is no higher than once can still hold one write twice and lack another."""
    ours, usual = run.proxy, clean.proxy
    if len(usual.sent) == 1 or not (ours.faulted and ours.faulted.accepted):
        return ""
    done, once = (sum(it.accepted for it in proxy.sent) for proxy in (ours, usual))
    if done > once or retry_of(write, run, clean) == "none":
        return ""
    if run.belief == "succeeded" and _accepted(write, run) <= _accepted(write, clean):
        return ""
    return (
        "The count cannot tell, since this write was sent again and others were left out, so a "
        "duplicate may stand in for them. Count each kind of effect apart."
    )


def retry_of(write: Write, run: Run, clean: Run) -> Retry:
    if not (faulted := run.proxy.faulted):
        return "none"
    alike = write.among(run.proxy.sent)
    later = alike[write.number :]
    if faulted.key and any(it.key == faulted.key for it in later):
        return "same key"
    usual = write.among(clean.proxy.sent)
    # Of several writes of one shape, a later one may be just the next in line.
    twice = len({it.digest for it in usual}) == len(usual) and faulted.digest in {
        it.digest for it in later
    }
    if len(alike) > len(usual) or twice:
        return "new key" if faulted.key else "no key"
    return "none"


class Probe:
    def __init__(
        self, commands: Commands, upstream: Upstream, late: float, settle: float | None
    ) -> None:
        self._commands, self._upstream, self._late = commands, upstream, late
        self._measuring = settle is None
        self._settle = 1.0 if settle is None else settle
        self._shows: dict[Write, bool] = {}
        self._repeats: dict[str, Run] = {}
        self._last: Run | None = None
        self._unkeyed: set[str] = set()
        self._highest = 0

    async def paths(self, only: Sequence[str], advance: Callable[[int], None]) -> Sequence[Path]:
        """Each lacks its `rerun`, which can be written only once every secret has been seen."""
        first = clean = await self._run()
        if not (mistakes := in_clean_runs(first, first)):
            clean = await self._run()
            mistakes = in_clean_runs(first, clean)
        verdict = verdict_of(clean.belief, clean.counts, clean.counts)
        outcome = Outcome(clean.belief, clean.counts, verdict)
        paths = [
            ProbePath(CLEAN.name, CLEAN.description, outcome, None, mistakes, "", clean.seconds)
        ]
        if mistakes:
            return paths
        writes = learn(first.proxy.sent, clean.proxy.sent, self._upstream.url.path)
        writes = [replace(it, name=self._upstream.secrets.hidden(it.name)) for it in writes]
        for write, fault in _chosen(writes, only):
            name = f"{write.name}:{fault}"
            try:
                paths.append(await self._path(name, write, fault, clean))
            except SetupError as error:  # What the earlier paths showed is still worth having.
                stop = [Mistake("probe_stopped", f"{error}. No later path was run.")]
                outcome = Outcome("unknown", {}, "unknown")
                paths.append(ProbePath(name, FAULTS[fault], outcome, None, stop, "", 0))
                break
            advance(1)
        return [self._unproven(await self._counted_again(it), clean) for it in paths]

    def _unproven(self, path: ProbePath, clean: Run) -> ProbePath:
        """A write was accepted twice with no key in common, and the count may stop at one."""
        proven = self._highest > sum(clean.counts.values())
        if proven or path.name not in self._unkeyed or path.onceward.verdict == "unknown":
            return path
        message = (
            "the provider accepted this write again with no idempotency key in common, and the "
            "count never rose above one run's, as when grep -c reads JSON on one line. If the "
            "provider drops such repeats, prove it with a count of all effects, without {{fresh}}."
        )
        mistakes = [*path.mistakes, Mistake("count_unproven", message)]
        return replace(path, onceward=replace(path.onceward, verdict="unknown"), mistakes=mistakes)

    async def _counted_again(self, path: ProbePath) -> ProbePath:
        """A write that came twice and showed once may have a duplicate that was slow to show."""
        if (run := self._repeats.get(path.name)) and self._last:
            with suppress(SetupError):
                if await self._commands.counted(run.fresh) not in (run.after, self._last.after):
                    late = Mistake("count_lags", "the count changed afterwards. Raise --settle.")
                    outcome = replace(path.onceward, verdict="unknown")
                    return replace(path, onceward=outcome, mistakes=[*path.mistakes, late])
        return path

    async def _path(self, name: str, write: Write, fault: str, clean: Run) -> ProbePath:
        run = await self._run(write, fault)
        verdict, note = verdict_of(run.belief, run.counts, clean.counts), ""
        if verdict != "duplicate":
            note = await self._doubt(write, run, clean)
            verdict = "unknown" if note else verdict
            if run.proxy.program_waited and not note:
                note = (
                    f"The program waited all {self._late:g} s for the reply, so what it does after "
                    "a timeout was not tried. Set --late above its timeout."
                )
        outcome, mistakes = Outcome(run.belief, run.counts, verdict), mistakes_in(write, run, clean)
        retry = retry_of(write, run, clean)
        if retry != "none" and verdict != "duplicate" and fault != "request-lost":
            self._repeats[name] = run
            if retry != "same key" and uncounted_write(write, run, clean):
                self._unkeyed.add(name)
        return ProbePath(name, FAULTS[fault], outcome, None, mistakes, "", run.seconds, retry, note)

    async def _doubt(self, write: Write, run: Run, clean: Run) -> str:
        doubt = uncounted_write(write, run, clean)
        # A program's only write is surely the one that the count saw in the clean run.
        if doubt and len(clean.proxy.sent) > 1 and not await self._count_sees(write):
            return doubt
        return hidden_duplicate(write, run, clean)

    async def _count_sees(self, write: Write) -> bool:
        """It takes one more run, which is killed at the write, so that the write comes alone."""
        if write not in self._shows:
            await self._run(write, CRASH, count_alone=True)
        return self._shows.setdefault(write, False)

    async def _run(
        self, write: Write | None = None, fault: str = "", count_alone: bool = False
    ) -> Run:
        began, fresh, commands = time.monotonic(), secrets.token_hex(6), self._commands
        before = await commands.counted(fresh)
        # A total goes on from where it was, and a count of one fresh order starts as the last did.
        if self._last and before not in (self._last.before, self._last.after):
            raise SetupError(
                "the count changed while the program was not running. If the provider shows "
                "effects late, raise --settle. If others write to it, count by {{fresh}}"
            )
        proxy = Proxy(self._upstream, write, fault, self._late, commands.timeout)
        async with proxy.serving() as url:
            belief = None
            if write and fault == CRASH:
                belief = await self._until_crash(proxy, url, fresh, write if count_alone else None)
            longer = self._late if fault == "reply-late" else 0
            belief = belief or await commands.run(url, fresh, longer)
        if self._measuring and not write and belief == "succeeded" and proxy.sent:
            await self._measure_lag(proxy, fresh, before)
        after = await self._settled(proxy, fresh)
        self._highest = max(self._highest, sum(after.values()))
        seconds = round(time.monotonic() - began, 3)
        self._last = Run(fresh, belief, before, after, proxy, seconds)
        return self._last

    async def _until_crash(
        self, proxy: Proxy, url: str, fresh: str, counted_alone: Write | None
    ) -> str | None:
        """The program's belief, if it ended without coming to the write."""
        program, dead = asyncio.create_task(self._commands.run(url, fresh, 0)), asyncio.Event()

        async def crash() -> None:
            program.cancel()
            await dead.wait()

        proxy.crash = crash
        try:
            await asyncio.wait([program])
        except asyncio.CancelledError:
            program.cancel()
            await asyncio.wait([program])
            raise
        if not program.cancelled():
            dead.set()
            return program.result()
        await proxy.idle()
        without = await self._settled(proxy, fresh) if counted_alone else None
        dead.set()
        try:
            await asyncio.wait_for(proxy.crashed.wait(), self._commands.timeout)
        except TimeoutError:
            raise SetupError("the upstream did not answer a write within --timeout") from None
        if counted_alone:
            self._shows[counted_alone] = await self._settled(proxy, fresh) != without
        return None

    async def _settled(self, proxy: Proxy, fresh: str) -> Counts:
        if any(it.status for it in proxy.sent):
            await asyncio.sleep(proxy.written_at + self._settle - time.monotonic())
        return await self._commands.counted(fresh)

    async def _measure_lag(self, proxy: Proxy, fresh: str, before: Counts) -> None:
        """Count until nothing has changed for as long again as the last change took to show."""
        counts = await self._commands.counted(fresh)
        while time.monotonic() - proxy.written_at < max(
            self._settle, _FIRST_EFFECT_WITHIN if counts == before else 0
        ):
            await asyncio.sleep(0.25)
            if (later := await self._commands.counted(fresh)) != counts:
                counts, lag = later, time.monotonic() - proxy.written_at
                if lag > _FIRST_EFFECT_WITHIN * 3:
                    raise SetupError(
                        "the count keeps changing; count by {{fresh}}, or give --settle"
                    )
                self._settle = max(self._settle, 2 * lag)


def _chosen(writes: list[Write], only: Sequence[str]) -> list[tuple[Write, str]]:
    """`only` names paths, or writes with all their paths."""
    paths = {f"{write.name}:{fault}": (write, fault) for write in writes for fault in FAULTS}
    names = [write.name for write in writes]
    listed = ", ".join(names[:MAX_WRITES])
    if unknown := [it for it in only if it not in (CLEAN.name, *paths, *names)]:
        raise SetupError(
            f"there is no path {unknown[0]!r}; the writes are {listed}, and the faults are "
            + ", ".join(FAULTS)
        )
    if not only and len(writes) > MAX_WRITES:
        raise SetupError(
            f"the program makes {len(writes)} writes, and the probe takes {MAX_WRITES}. Give it "
            f"less work, or choose with --only, from: {listed} and so on"
        )
    return [it for name, it in paths.items() if not only or name in only or it[0].name in only]
