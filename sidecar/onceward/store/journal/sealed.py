"""The log with every frame sealed. Markers hold no content, and stay as they are.

Kafka lets a writer append, and not alter. So a frame that does not open was added by someone else,
and to leave it out loses nothing. One that names a key which the reader lacks stops it, since the
reader's knowledge of the store's keys may be older than the journal.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing

from onceward.store.journal.frames import Frame, encode
from onceward.store.journal.protocols import Log, Part
from onceward.store.sealed.vault import Forged, Vault, key_id

_NOTHING = encode(Frame(0))


class SealedLog:
    sealed = True

    def __init__(self, log: Log, vault: Vault, follow: Callable[[], Awaitable[None]]) -> None:
        """`follow` brings the vault up to date."""
        self._log, self._vault, self._follow = log, vault, follow
        self.end, self.drop_frames_before = log.end, log.drop_frames_before
        self.fence_relays, self.close = log.fence_relays, log.close
        self.keys_met: set[str] = set()
        """By the last read that came to its end. The empty id stands for plaintext."""

    async def append(self, part: Part, values: Sequence[bytes]) -> int:
        if part is Part.FRAMES:
            await self._follow()
            values = list(map(self._vault.seal_frame, values))
        return await self._log.append(part, values)

    async def read(
        self, part: Part, end: int, start: int = 0, committed: bool = True
    ) -> AsyncGenerator[list[tuple[int, bytes]], None]:
        met: set[str] = set()
        async with aclosing(self._log.read(part, end, start, committed)) as pages:
            async for page in pages:
                yield page if part is Part.MARKERS else [self._open(*it, met) for it in page]
        if part is Part.FRAMES:
            self.keys_met = met

    def _open(self, offset: int, value: bytes, met: set[str]) -> tuple[int, bytes]:
        """Plaintext counts only before the first sealed frame, and until it is known to be gone."""
        id, state = key_id(value), self._vault.state
        self._vault.require(value)
        try:
            if id or any(met) or (state and not state.plain):
                value = self._vault.frames.open(value, "")
        except Forged:
            self._vault.refuse(f"Offset {offset} of the journal")
            return offset, _NOTHING
        met.add(id)
        return offset, value

    async def frame_at(self, offset: int) -> bytes | None:
        value = await self._log.frame_at(offset)
        return value and self._open(offset, value, set())[1]

    async def require_key(self) -> None:
        """Raise `SetupError` unless the key of the first sealed frame is at hand."""
        if end := await self.end(Part.FRAMES):
            async with aclosing(self._log.read(Part.FRAMES, end)) as pages:
                async for page in pages:
                    if sealed := [it for _, it in page if key_id(it)]:
                        return self._vault.require(sealed[0])

    async def has_stale_frames(self) -> bool:
        """Whether any is not sealed with the current key."""
        async with aclosing(self._log.read(Part.FRAMES, await self.end(Part.FRAMES))) as pages:
            async for page in pages:
                if any(key_id(value) != self._vault.current for _, value in page):
                    return True
        return False
