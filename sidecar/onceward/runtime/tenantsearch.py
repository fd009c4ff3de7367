"""Search for a caller that is limited to scopes, which must learn nothing of the others.

Only the index of a scope lists one tenant's actions. It is walked whenever a page can read it
whole, and then nothing that others store changes an answer. Otherwise the smallest index is walked
and filtered. That may stop at another tenant's action, so a cursor is encrypted.
"""

from collections.abc import Callable

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from msgspec.structs import replace

from onceward.core import indexes
from onceward.core.identity import digest
from onceward.core.naming import Spellings
from onceward.core.reach import Reach
from onceward.core.record import Record
from onceward.errors import BadInput
from onceward.runtime.engine import Engine
from onceward.runtime.paging import MAX_EXAMINED, Page, Source, walk
from onceward.runtime.search import Query, Search


class TenantSearch(Search):
    def __init__(self, engine: Engine, reach: Reach, secret: bytes) -> None:
        super().__init__(engine, reach)
        self._cipher = AESSIV(bytes.fromhex(digest("cursor", secret.hex(), reach.name)))

    async def find(self, query: Query, *, cursor: str = "", limit: int = 50) -> Page:
        """Its only scope goes without saying, which lets a key find its action through an alias."""
        query = replace(query, scope=query.scope or self._reach.only_scope)
        return await super().find(query, cursor=cursor, limit=limit)

    async def _page(
        self,
        sources: list[Source],
        wanted: Callable[[Record, int], bool],
        cursor: str,
        limit: int,
        reverse: bool = False,
    ) -> Page:
        try:
            cursor = cursor and self._cipher.decrypt(bytes.fromhex(cursor), None).decode()
        except (ValueError, InvalidTag):
            reason = "this cursor is not from this search; start at its first page"
            raise BadInput("refused", reason) from None
        sources = [replace(it, named=[*filter(self.sees, it.named)]) for it in sources]
        if own := await self._own():
            small = not cursor and sum(await self._store.count(own.indexes)) < MAX_EXAMINED
            sources = [own] if small else [own, *sources]
        source = await self._choose(sources, cursor)

        def once(record: Record, score: int) -> bool:
            """Its own indexes list an action once, and not by the time of a need."""
            return wanted(record, 0 if source is own else score)

        page = await walk(self._store, source, once, cursor, limit, reverse)
        cursor = page.cursor and self._cipher.encrypt(page.cursor.encode(), None).hex()
        return Page(page.records, cursor, page.unreadable if source is own else [])

    async def _own(self) -> Source | None:
        """No index lists the scopes that a pattern matches."""
        scopes = self._reach.scopes or ()
        if any("*" in it for it in scopes):
            return None
        namings = await self._engine.key_rules.namings()
        texts = {text for it in scopes for text in Spellings.of(namings, "scope", it).texts}
        return Source("own", [indexes.by_scope(it) for it in sorted(texts)])
