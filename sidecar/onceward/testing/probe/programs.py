"""Running the user's two commands: the program, and the count."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import IO

from onceward.app.status import UNFINISHED
from onceward.errors import SetupError
from onceward.testing.report import Counts

_COUNT_TRIES = 3
_MAX_COUNT_BYTES = 65536


class CountFailed(SetupError):
    pass


@dataclass(frozen=True)
class Commands:
    program: Sequence[str]
    count: str
    variable: str
    upstream: str
    timeout: float
    show_output: bool

    @asynccontextmanager
    async def _started(
        self, words: Sequence[str], url: str, fresh: str, output: IO[bytes] | None = None
    ) -> AsyncIterator[asyncio.subprocess.Process]:
        """In a process group of its own, which does not outlive the block."""
        env = os.environ | {self.variable: url, "PROBE_FRESH": fresh}
        direct = env.get("no_proxy") or env.get("NO_PROXY") or "localhost"
        env["no_proxy"] = env["NO_PROXY"] = direct if direct == "*" else f"{direct},127.0.0.1"
        shown = sys.stderr.fileno() if self.show_output else subprocess.DEVNULL
        try:
            process = await asyncio.create_subprocess_exec(
                *(word.replace("{{fresh}}", fresh) for word in words),
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output or shown,
                stderr=shown,
                start_new_session=True,
            )
        except OSError as error:
            name = words[0].replace("=", " ").partition(" ")[0]  # What follows may be a secret.
            hint = "" if name == words[0] else "; give each word by itself, or use sh -c"
            raise SetupError(f"cannot run {name}: {error.strerror}{hint}") from None
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, PermissionError):  # The group is empty.
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()

    async def run(self, url: str, fresh: str, longer: float) -> str:
        """What the program believed, by its exit status."""
        async with self._started(self.program, url, fresh) as process:
            try:
                status = await asyncio.wait_for(process.wait(), self.timeout + longer)
            except TimeoutError:
                return "hung"
        return {0: "succeeded", UNFINISHED: "unknown"}.get(status, "failed")

    async def counted(self, fresh: str) -> Counts:
        for _ in range(_COUNT_TRIES - 1):
            with suppress(CountFailed):
                return await self._count(fresh)
            await asyncio.sleep(0.2)
        return await self._count(fresh)

    async def _count(self, fresh: str) -> Counts:
        # A file, since a child that is left behind would keep a pipe open.
        with tempfile.TemporaryFile() as output:
            words = ["sh", "-c", self.count]
            async with self._started(words, self.upstream, fresh, output) as process:
                try:
                    status = await asyncio.wait_for(process.wait(), self.timeout)
                except TimeoutError:
                    raise SetupError("--count did not end within --timeout") from None
            output.seek(0)
            printed = output.read(_MAX_COUNT_BYTES)
        counts = _parsed(printed)
        if status and (status, counts) != (1, {"effects": 0}):  # As `grep -c` reports none.
            raise CountFailed(f"--count exited with {status}; --show-output shows why")
        if counts is None:
            raise CountFailed(
                f"--count printed {'something else' if printed.strip() else 'nothing'} where a "
                'whole number, or a JSON object such as {"charges": 1, "emails": 2}, is needed'
            )
        return counts


def _parsed(printed: bytes) -> Counts | None:
    try:
        found = json.loads(printed)
    except (ValueError, RecursionError):
        return None
    counts = found if isinstance(found, dict) else {"effects": found}
    return counts if counts and all(type(it) is int and it >= 0 for it in counts.values()) else None
