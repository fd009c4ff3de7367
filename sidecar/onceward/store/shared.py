"""The little that both stores do alike."""

import asyncio
from collections.abc import Iterable

from onceward.core.record import Stamp
from onceward.errors import SetupError
from onceward.store.protocol import TOMBSTONE_BYTES, Retire, Write

FORMAT = 2
"""The version of the stored layout."""
SEALED = b"\xc0"
"""The first byte of an encrypted value. No record, tombstone, frame or JSON starts so."""
_SEAL_BYTES = 40
ENCRYPTION = "encryption"
"""A store that has this fact refuses a process without a data key."""
NAMESPACES = "namespaces"
CLEAR_FACTS = {ENCRYPTION, NAMESPACES}
"""These are read before there is a secret for names."""
FREE = Stamp()
TOMBSTONE_STAMP = Stamp(version=1)
PERMIT_HINT_MS = 50
"""The longest wait suggested under a concurrency limit: a permit may come back at any moment."""
MAX_UNREAD_NAMES = 10_000
"""A listener that is further behind is told to look at everything instead."""


def not_migrated(what: str) -> SetupError:
    return SetupError(
        f"{what} has format 1, from an earlier Onceward. Start a sidecar of this one "
        f"(`onceward run`), which migrates it to format {FORMAT}, and try again. Until then, use "
        "the commands of the earlier one."
    )


def moved(what: str) -> SetupError:
    return SetupError(
        f"{what} was moved by `onceward migrate`, to another place or durability than these "
        "settings name, so nothing is sent. Use the --redis of that command, and its --to as "
        "--durability. To finish an interrupted move, or to change the durability, run "
        "`onceward migrate` again."
    )


def no_key(what: str) -> SetupError:
    return SetupError(f"{what} is encrypted. Pass the file with its key as --data-key-file.")


def check_retirement(write: Write) -> None:
    size = len(write.body) - _SEAL_BYTES * write.body.startswith(SEALED)
    if write.retire is Retire.TOMBSTONE and size > TOMBSTONE_BYTES:
        raise ValueError(f"the tombstone of {write.id} is longer than {TOMBSTONE_BYTES} bytes")


class Mailbox:
    """One listener's unread signals. Its first message is the empty list."""

    def __init__(self) -> None:
        self._names: dict[str, None] = {}
        self._missed = True
        self._ready = asyncio.Event()
        self._ready.set()

    def tell(self, names: Iterable[str]) -> None:
        for name in names:  # A repeated name takes its later place, since their order can count.
            self._names.pop(name, None)
            self._names[name] = None
        if len(self._names) > MAX_UNREAD_NAMES:
            self.tell_missed()
        self._ready.set()

    def tell_missed(self) -> None:
        self._names.clear()
        self._missed = True
        self._ready.set()

    async def take(self) -> list[str]:
        await self._ready.wait()
        self._ready.clear()
        names = [] if self._missed else list(self._names)
        self._names.clear()
        self._missed = False
        return names
