"""The outbox as a JSON Lines file, for embedded mode."""

import asyncio
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec.structs import replace

from onceward.errors import Unavailable
from onceward.store.protocol import OutboxEvent
from onceward.transport.linefile import LineFile, with_lock


class _Progress(msgspec.Struct):
    publisher: str = ""
    cursor: str | None = None
    start: int = 0
    """The store may offer the lines from this offset on again."""
    end: int = 0
    """The cursor covers the lines before this offset."""


class _Action(msgspec.Struct):
    type: str = ""
    scope: str = ""


class _Data(msgspec.Struct):
    action: _Action = msgspec.field(default_factory=_Action)


class Published(msgspec.Struct):
    """What tells published events apart."""

    type: str
    source: str
    subject: str
    data: _Data
    time: str = ""


_decode = msgspec.json.Decoder(Published).decode


def read_published(line: bytes) -> Published | None:
    """None for a line that is no event, such as a blank one from an editor."""
    with suppress(msgspec.DecodeError, UnicodeError):
        return _decode(line)
    return None


def published_in(file: LineFile) -> Iterator[tuple[int, Published]]:
    """Each event, with the offset of its line."""
    return ((at, event) for at, line in file.lines(0) if (event := read_published(line)))


class FilePublisher:
    """Implements `Publisher` for one shard. The file holds events only, each exactly once.

    The cursor is kept beside it in `NAME.cursor`, which may lag after a crash. The store then
    offers those events again, and they are recognised by their bytes (R11) among the newest lines.
    So only an erasure takes a whole line back from someone who follows the file.

    `on_event` gets each event in a thread, once it is on disk. A crash can cost that call, but not
    the line.

    Writes begin at least `gap_s` apart. Each costs a sync of this file and one of the store, which
    would hold up the next action, so the events of a busy caller gather and share those.
    """

    def __init__(
        self, path: Path, on_event: Callable[[OutboxEvent], None] | None = None, gap_s: float = 0
    ) -> None:
        self._gap_s, self._next_write_at = gap_s, 0.0
        self._path = path
        self._progress_path = path.with_name(path.name + ".cursor")
        self._on_event = on_event
        self._token: str | None = None

    async def open(self) -> str | None:
        token = os.urandom(8).hex()

        def work(file: LineFile) -> str | None:
            progress = self._load(file)
            progress.publisher = token
            self._save(progress)
            return progress.cursor

        cursor = await with_lock(self._path, work)
        self._token = token
        return cursor

    def expect(self, action_id: str, cursor: str | None) -> None: ...

    async def publish(self, events: Sequence[OutboxEvent], cursor: str) -> None:
        token, clock = self._token, asyncio.get_running_loop().time
        await asyncio.sleep(self._next_write_at - clock())
        self._next_write_at = clock() + self._gap_s
        # In JSON a line break can only be white space.
        lines = [event.value.replace(b"\n", b" ").replace(b"\r", b" ") for event in events]

        def work(file: LineFile) -> list[OutboxEvent]:
            progress = self._load(file)
            if progress.publisher != token:
                raise Unavailable(f"{self._path} is closed or has a newer publisher; open it again")
            end = file.size
            written = {sha256(line).digest(): at for at, line in file.lines(progress.start)}
            offsets = [written.get(sha256(line).digest(), end) for line in lines]
            file.append([line for line, at in zip(lines, offsets, strict=True) if at == end])
            fresh = [event for event, at in zip(events, offsets, strict=True) if at >= progress.end]
            if offsets:
                progress.start = min(offsets)
                progress.end = file.size if end in offsets else max(progress.end, max(offsets) + 1)
            progress.cursor = cursor
            self._save(progress)
            return fresh

        fresh = await with_lock(self._path, work)
        if on_event := self._on_event:
            await asyncio.to_thread(lambda: [on_event(event) for event in fresh])

    async def close(self) -> None:
        self._token = None

    def cursor(self) -> str | None:
        """The last one published, without fencing anyone."""
        with suppress(OSError):
            return self._read().cursor
        return None

    async def remove(self, action_ids: Collection[str]) -> int:
        """Take out these actions' events, and count them. The store must not offer them again."""

        def work(file: LineFile) -> int:
            offsets = {at for at, event in published_in(file) if event.subject in action_ids}
            if offsets:  # First, since an offset of 0 is right for either file.
                self._save(replace(self._read(), start=0, end=0))
            file.remove(offsets)
            return len(offsets)

        return await with_lock(self._path, work)

    async def forget_cursor(self) -> None:
        await with_lock(self._path, lambda _file: self._save(_Progress()))

    def _read(self) -> _Progress:
        try:
            return msgspec.json.decode(self._progress_path.read_bytes(), type=_Progress)
        except (FileNotFoundError, msgspec.DecodeError, ValueError):
            return _Progress()

    def _load(self, file: LineFile) -> _Progress:
        progress = self._read()
        if progress.end > file.size:
            progress.start = progress.end = 0  # Someone emptied or rotated the file.
        return progress

    def _save(self, progress: _Progress) -> None:
        # No fsync: an old or lost cursor only means more lines to compare with.
        draft = self._progress_path.with_name(self._progress_path.name + ".new")
        draft.write_bytes(msgspec.json.encode(progress))
        draft.replace(self._progress_path)
