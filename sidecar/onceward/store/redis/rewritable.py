"""The Redis store for a process that has a data key, with the means to rewrite it in place."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from msgspec import msgpack

from onceward.errors import Unavailable
from onceward.settings.redis import RedisSettings
from onceward.store.protocol import Fact, OutboxEvent, Rewrite, shard_of
from onceward.store.redis.connection import RedisError, ResponseError
from onceward.store.redis.link import Link
from onceward.store.redis.records import ID_BYTES, join_ids, read_fact
from onceward.store.redis.restorable import RestorableRedis
from onceward.store.redis.safety import Durability
from onceward.store.redis.shard import Script
from onceward.store.redis.store import together

_LIST = Script("list")
_READ_FACTS = Script("read_facts")
_REWRITE = Script("records", "due", "rewrite", durable=True)
_REWRITE_FACT = Script("rewrite_fact", durable=True)
_REWRITE_OUTBOX = Script("rewrite_outbox", durable=True)

_SAVING = ("aof_rewrite_in_progress", "aof_rewrite_scheduled", "rdb_bgsave_in_progress")
_LONGEST_SAVE_S = 3600


class RewritableRedis(RestorableRedis):
    def __init__(self, settings: RedisSettings, namespace: str, *, durability: Durability) -> None:
        super().__init__(settings, namespace, durability=durability)
        self._servers.has_key = True

    async def ids(self) -> AsyncIterator[list[str]]:
        for shard in self._shards:
            cursor = b""
            while cursor != b"0":
                cursor, keys = await shard.run(_LIST, {"cursor": cursor.decode() or "0"})
                yield [key[-ID_BYTES:].hex() for key in keys]

    async def rewrite(self, rewrites: Sequence[Rewrite]) -> None:
        async def of_shard(number: int, some: list[Rewrite]) -> None:
            rows = [(list(it.old.parts), list(it.new.parts), it.move) for it in some]
            blobs = [b for it in some for b in (it.old.body, it.new.body, *it.new.parts.values())]
            ids = join_ids([it.old.id for it in some])
            await self._shards[number].run(_REWRITE, {"rows": rows}, ids, *blobs)

        by_shard = defaultdict(list)
        for it in rewrites:
            by_shard[shard_of(it.old.id, self.shards)].append(it)
        await together(of_shard(*it) for it in by_shard.items())

    async def rewrite_facts(self, convert: Callable[[str, Fact], tuple[str, Fact] | None]) -> None:
        for shard in self._shards:
            for name, stored in zip(*await shard.run(_READ_FACTS, {"start": ""}), strict=True):
                if new := convert(name.decode(), read_fact(stored)):
                    args = {"old": name.decode(), "new": new[0]}
                    await shard.run(_REWRITE_FACT, args, stored, stored[:8] + new[1].value)

    async def rewrite_events(self, convert: Callable[[OutboxEvent], OutboxEvent]) -> None:
        for shard in self._shards:
            changes: list[bytes] = []
            while entries := await shard.run(_REWRITE_OUTBOX, {}, *changes):
                changes = []
                for id, (*_, count, _, old) in entries:
                    array = b"\xdd" + int(count).to_bytes(4) + old
                    lists = msgpack.decode(array, type=list[list[OutboxEvent]])
                    new = b"".join([msgpack.encode(list(map(convert, it))) for it in lists])
                    if new != old:
                        changes += id, old, new
                if not changes:
                    break

    async def compact(self) -> str:
        servers = self._servers
        try:
            for address in {await servers.primary(shard.slot) for shard in self._shards}:
                link = await servers.dialer.dial(address)
                try:
                    await _rewrite_files(link, servers.timeout_s)
                finally:
                    await link.close()
        except ResponseError as error:
            return (
                f"Redis did not rewrite its files ({servers.dialer.describe(error)}), so they "
                "still hold earlier values. Run BGREWRITEAOF and BGSAVE on each server."
            )
        except (RedisError, OSError) as error:
            raise Unavailable(f"Redis is unavailable: {servers.dialer.describe(error)}.") from None
        return ""


async def _rewrite_files(link: Link, timeout_s: float) -> None:
    async def ask(*command: str) -> Any:
        async with asyncio.timeout(timeout_s):
            return await link.ask(*command)

    async def idle() -> dict[str, str]:
        async with asyncio.timeout(_LONGEST_SAVE_S):
            while "1" in map((info := await link.info()).get, _SAVING):
                await asyncio.sleep(0.05)
        return info

    async def save(command: str, status: str) -> None:
        await ask(command)
        if (await idle()).get(status, "ok") != "ok":
            raise ResponseError(f"{command} failed")

    info = await idle()
    if info.get("aof_enabled") == "1":
        await save("BGREWRITEAOF", "aof_last_bgrewrite_status")
    has_snapshot = info.get("rdb_saves", "0") != "0" or (
        info.get("aof_enabled") != "1" and info.get("rdb_last_load_keys_loaded", "0") != "0"
    )
    if has_snapshot or (await ask("CONFIG", "GET", "save"))[1]:
        await save("BGSAVE", "rdb_last_bgsave_status")
