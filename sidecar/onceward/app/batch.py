"""Running a file of events to its end, embedded."""

import asyncio
import sys
from pathlib import Path

from onceward.app import status
from onceward.app.folder import OUTBOX_FILE
from onceward.app.receipts import Receipts
from onceward.app.sidecar import Sidecar
from onceward.core import indexes
from onceward.core.change import lapses_at
from onceward.core.explanation import explain
from onceward.core.printable import printable
from onceward.core.record import Record
from onceward.core.states import TRANSITIONS, State
from onceward.plugins.catalog import Catalog
from onceward.runtime.admit import Admitted
from onceward.settings.model import Settings
from onceward.transport.chunks import read_chunks
from onceward.transport.files import BadLine
from onceward.transport.message import DeadLetter, Message

HORIZON_MS = 600_000
"""What is not due within this time is left for a later run."""

_MAX_REASONS = 20


class Batch:
    """Prints the receipt of each action in the file, also those that ended in an earlier run."""

    def __init__(self, settings: Settings, catalog: Catalog, path: Path) -> None:
        self._receipts = Receipts(settings.data_dir / OUTBOX_FILE)
        self.sidecar = Sidecar(settings, catalog, self._receipts.print_new)
        self._path = path
        self._asked: set[str] = set()
        self._reasons_said: set[str] = set()
        self._bad_lines = 0

    async def run(self) -> int:
        """Returns the exit status."""
        await self._feed()
        waiting = await self._work()
        ended = self._asked - {record.id for record in waiting}
        if gone := len(await self._receipts.print_earlier(ended)):
            _say(f"{gone} of these actions ended earlier, and their receipts are no longer kept")
        waiting = [
            record for record in waiting if record.id in self._asked or record.kind != "action"
        ]
        for record in waiting:
            told = explain(record, self.sidecar.engine.policy)
            needed = f" Needed: {told.next}." if told.next else ""
            _say(f"{record.type} {record.key} ({record.id}): {told.summary}{needed}")
        if failure := self._receipts.failure:
            _say(f"cannot write to standard output: {failure}; run this again for the receipts")
        return status.REFUSED if self._bad_lines or failure else status.UNFINISHED if waiting else 0

    async def _feed(self) -> None:
        node, empty = self.sidecar.node, True
        ended: set[str] = set()
        async for chunk in read_chunks(self._path):
            if not chunk:  # A pipe's writer may be waiting for the receipt of a repeat.
                await self._receipts.print_earlier(ended)
                ended = set()
                continue
            empty = False
            now_ms = node.engine.clock.now_ms()
            letters = [
                DeadLetter(it.message, it.code, it.reason, now_ms)
                for it in chunk
                if isinstance(it, BadLine)
            ]
            await node.intake.bury(letters)
            taken = await node.intake.take([it for it in chunk if isinstance(it, Message)])
            records = [it.record for it in taken if isinstance(it, Admitted)]
            self._asked.update(record.id for record in records)
            ended.update(record.id for record in records if record.terminal)
            letters += [it for it in taken if isinstance(it, DeadLetter)]
            for letter in sorted(letters, key=lambda letter: letter.message.offset):
                _say(f"{letter.message.topic}, line {letter.message.offset}: {letter.reason}")
            self._bad_lines += len(letters)
        if empty:
            _say(f"{self._path} holds no event")

    async def _work(self) -> list[Record]:
        """Wait until nothing more will happen without a person, and return what is unfinished."""
        engine, worker = self.sidecar.engine, self.sidecar.node.worker
        while True:
            await asyncio.sleep(0.05)
            if worker and worker.tasks:
                continue
            unfinished = await self._unfinished()
            self._say_why_retried(unfinished)
            stuck = {record.id for record in unfinished if not self._will_move(record)}
            if any(it.id not in stuck and stuck.isdisjoint(_repairs_of(it)) for it in unfinished):
                await asyncio.sleep(0.2)
            elif not (worker and worker.tasks) and not (await engine.store.depth([])).outbox:
                return unfinished

    def _say_why_retried(self, unfinished: list[Record]) -> None:
        """Or a provider that is down would mean minutes of silence."""
        said = self._reasons_said
        for it in unfinished:
            retried = it.state is State.PENDING and it.failures
            if retried and it.reason not in said and len(said) < _MAX_REASONS:
                said.add(it.reason)
                _say(f"{it.type} {it.key} ({it.id}) is tried again: {it.reason}")

    async def _unfinished(self) -> list[Record]:
        engine, found = self.sidecar.engine, []
        for action_type in await engine.key_rules.types():
            for state in TRANSITIONS:
                async for page in engine.pages(indexes.by_state(state, action_type.rule.type)):
                    found += await engine.records([position.id for position in page])
        return [record for record in found if record and not record.terminal]

    def _will_move(self, record: Record) -> bool:
        node = self.sidecar.node
        if record.lane not in node.lanes() or record.state in (
            State.UNKNOWN,
            State.AWAITING_APPROVAL,
        ):
            return False
        if record.stamp.waiting:  # The action in front of it decides, and is judged itself.
            return 0 < lapses_at(record) < node.engine.clock.now_ms() + HORIZON_MS
        if record.brake and node.brakes.halt(record.handler_type, record.brake):
            return not node.brakes.halts.pauses
        if record.state is State.QUARANTINED:
            return explain(record, node.engine.policy).owner == "gate"
        due_ms = record.due_ms
        return due_ms is None or due_ms < node.engine.clock.now_ms() + HORIZON_MS


def _repairs_of(record: Record) -> list[str]:
    """The repairs that a held action waits for. Once its incident is closed, it waits for none."""
    if record.state is not State.QUARANTINED or not record.quarantine or record.quarantine.nudged:
        return []
    holds = record.quarantine.holds
    return [hold.repair_id for hold in holds if hold.repair_id in hold.needs]


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)
