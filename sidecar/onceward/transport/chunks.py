"""A file's or a pipe's events for the event loop, in lists that are taken together."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from onceward.transport.files import BadLine, read_events
from onceward.transport.message import Message

Chunk = list[Message | BadLine]

_MAX_ENTRIES = 256
_MAX_BYTES = 2 << 20


class _Abandoned(Exception):
    """Nobody takes the chunks any more."""


async def read_chunks(path: Path | BinaryIO, name: str | None = None) -> AsyncGenerator[Chunk]:
    """As `read_events`, in lists that take little memory, however large each entry is.

    Nothing is held back while a pipe's writer pauses. An empty list then marks the pause.
    """
    loop = asyncio.get_running_loop()
    ready: asyncio.Queue[Chunk | Exception | None] = asyncio.Queue()
    room, abandoned = threading.Semaphore(), threading.Event()

    def hand_over(item: Chunk | Exception | None) -> None:
        room.acquire()
        if abandoned.is_set():
            room.release()
            raise _Abandoned
        loop.call_soon_threadsafe(ready.put_nowait, item)

    def read() -> None:
        chunk: Chunk = []
        size = 0

        def flush() -> None:
            nonlocal chunk, size
            if chunk:
                hand_over(chunk)
                chunk, size = [], 0

        def pause() -> None:
            flush()
            hand_over([])

        failure = None
        with suppress(_Abandoned, RuntimeError):  # The latter if the loop has closed meanwhile.
            try:
                for entry in read_events(path, name, pause):
                    chunk.append(entry)
                    size += len(entry.raw if isinstance(entry, BadLine) else entry.value or b"")
                    if len(chunk) == _MAX_ENTRIES or size >= _MAX_BYTES:
                        flush()
            except Exception as error:
                failure = error
            flush()
            hand_over(failure)

    # A daemon, since nothing can wake a thread that waits for a pipe.
    threading.Thread(target=read, name="input", daemon=True).start()
    try:
        while (item := await ready.get()) is not None:
            if isinstance(item, Exception):
                raise item
            room.release()
            yield item
    finally:
        abandoned.set()
        room.release()
