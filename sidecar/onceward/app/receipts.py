"""The receipts of a file's run, on standard output."""

import sys
import threading
from pathlib import Path

from onceward.store.protocol import OutboxEvent
from onceward.transport.linefile import LineFile, with_lock
from onceward.transport.outboxfile import published_in


class Receipts:
    """Prints each once. It is called in threads, so a slow reader holds up no send in flight."""

    def __init__(self, outbox: Path) -> None:
        self.failure = ""
        """Why standard output takes no more. The run goes on, and the outbox has every receipt."""
        self._outbox = outbox
        self._printed: set[str] = set()
        self._lock = threading.Lock()

    def print_new(self, event: OutboxEvent) -> None:
        if event.kind == "receipt":
            self._print(event.action_id, event.value)

    async def print_earlier(self, ids: set[str]) -> set[str]:
        """Returns those of which the outbox has no receipt."""

        def print_wanted(outbox: LineFile) -> None:
            # The last of each, since a low-consequence action's id can be used again.
            places = {
                event.subject: offset
                for offset, event in published_in(outbox)
                if event.type == "onceward.receipt" and event.subject in wanted
            }
            for id, offset in places.items():
                self._print(id, next(outbox.lines(offset))[1])

        if wanted := {id for id in ids if id not in self._printed}:
            await with_lock(self._outbox, print_wanted)
        return {id for id in wanted if id not in self._printed}

    def _print(self, id: str, line: bytes) -> None:
        with self._lock:
            if id not in self._printed and not self.failure:
                try:
                    # A buffer of its own, or Python would try the failed write again at its exit.
                    with open(sys.stdout.fileno(), "wb", closefd=False) as output:
                        output.write(line + b"\n")
                except OSError as error:
                    self.failure = error.strerror or str(error)
            self._printed.add(id)
