"""Runs scripts on one shard: retries under a token, the durability wait, and loss checks."""

import asyncio
import hashlib
import itertools
import secrets
from binascii import crc_hqx
from importlib.resources import files
from typing import Any

from msgspec import msgpack

from onceward.errors import SetupError, StoreLost, Unavailable
from onceward.store.journal.protocols import Tip
from onceward.store.protocol import Reading
from onceward.store.redis.connection import Command, RedisError, ResponseError, error_code
from onceward.store.redis.link import AFTER_A_LOSS, SLOW_FSYNC, Link
from onceward.store.redis.outbox import Handover
from onceward.store.redis.servers import SLOTS, Servers
from onceward.store.shared import FORMAT, moved, no_key, not_migrated

TAGS = (
    "u0", "qp", "dj", "wz", "d2", "pv", "uh", "iy", "ly", "h9", "uv", "q6", "9s", "qn", "dt", "ha",
)  # fmt: skip
"""Each shard's hash tag. Tag n hashes to the middle of the nth sixteenth of a Cluster's slots."""
PAUSES_S = (0.0, 0.0, 0.1, 0.4)
"""Before each try of a call."""
SLOW_WAIT_S = 0.4
SLOW_WAITS_TO_WARN = 3
_IN_TOUCH_MS = 3000
"""A process that has not heard from a journaled shard for longer must catch up with the journal."""

_encode = msgpack.Encoder().encode


class Script:
    """The files of lua/ with these names, after the prelude."""

    def __init__(
        self,
        *names: str,
        durable: bool = False,
        token: bool = False,
        checked: bool = True,
        when_full: "Script | None" = None,
    ) -> None:
        self.opens = "open" in names or not checked
        """It runs before the store's identity is known."""
        self.checked = checked
        """False if it runs on any shard, closed or missing ones too."""
        self.durable = durable
        """Its answer must be on disk before it is returned."""
        self.token = token
        """It keeps its reply, since running it twice would change the effect or the answer."""
        self.when_full = when_full
        """If set, a Redis that is out of memory refuses this script, and that one runs instead."""
        folder = files(__package__) / "lua"
        parts = [(folder / f"{name}.lua").read_bytes() for name in ("prelude", *names)]
        self.source = b"\n".join([b"#!lua" if when_full else b"#!lua flags=allow-oom", *parts])
        self.sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest()


class _NewServer(Unavailable):
    """It is not used until the shard's mark has been read."""

    def __init__(self, server: str) -> None:
        super().__init__("Redis was replaced twice during one call.")
        self.server = server


class Shard:
    def __init__(self, servers: Servers, namespace: str, number: int) -> None:
        self.number = number
        self.channels = f"ow:{namespace}:"
        self.prefix = f"{self.channels}{{{TAGS[number]}}}"
        self.slot = crc_hqx(TAGS[number].encode(), 0) % SLOTS  # As a Cluster hashes a {tag}.
        self.identity: str | None = None
        """Which store this is. None until it is open."""
        self.epoch = 0
        self.oldest_format = FORMAT
        self.reading = Reading(0, 0.0, 0.0)
        self._servers = servers
        self._keys = (2, self.prefix, f"{self.prefix}:meta")
        self.tip = Tip()
        self.handover = Handover()
        self.relay_alerted = False
        """The relay was told, since its last read, that a commit has begun."""
        self.seen = (0, "")
        """The highest counter that was acknowledged as durable, and the server that did so."""
        self._in_touch_until_ms = 0
        self._numbers = itertools.count(1)
        self._free_tokens: list[str] = []
        self._token_ms = int(max(60.0, 6 * servers.timeout_s) * 1000)
        self._slow_waits = 0

    async def run(self, script: Script, args: dict[str, Any], *blobs: bytes) -> Any:
        """The script's result. An unsafe server is a `SetupError` at first, then `Unavailable`."""
        if self.identity is None and not script.opens:
            raise Unavailable("The store is not open.")
        # A token's key holds its latest call's number and reply. Using it again for the next call
        # bounds Redis's memory by the calls in flight, and turns away an older call that is late.
        token = None
        if script.token:
            token = self._free_tokens.pop() if self._free_tokens else secrets.token_hex(8)
        call = script, token, next(self._numbers), (_encode(args), *blobs)
        try:
            try:
                reply = await self._retry(*call)
            except _NewServer as new:
                assert self._servers.marks
                await self._servers.marks.learn(new.server, self.number)
                reply = await self._retry(*call, again=True)
            if reply[0] == b"away":
                await self._catch_up(reply)
                reply = await self._retry(*call, again=True)
            return self._result(reply)
        except SetupError as error:
            if self.identity is None:
                raise
            raise Unavailable(str(error)) from None
        finally:
            if token:
                self._free_tokens.append(token)

    async def _catch_up(self, refusal: list[Any]) -> None:
        """Learn how many writes the shard must have, so that the next try tells an older copy."""
        _, now_ms, counter, _, (offset, server), *_ = refusal
        assert self.tip.catch_up
        clock = asyncio.get_running_loop().time
        began = clock()
        await self.tip.catch_up(offset)
        counter = max(counter, self.seen[0], self.tip.counters.get(self.number, 0))
        self.seen = counter, server.decode()
        # This allows for a slow journal, and ends while the reply of an earlier try is still kept.
        allowed_ms = self._token_ms // 2
        if (clock() - began) * 1000 > allowed_ms:
            self._result(refusal)  # It raises, since another call may renew the allowance.
        self._in_touch_until_ms = now_ms + allowed_ms

    async def _retry(
        self, script: Script, token: str | None, number: int, argv: Command, *, again: bool = False
    ) -> Any:
        servers, clock = self._servers, asyncio.get_running_loop().time
        deadline = clock() + servers.timeout_s
        problem = "no answer in time"
        for tries, pause_s in enumerate(PAUSES_S):
            if pause_s:
                await asyncio.sleep(min(pause_s, deadline - clock()))
            if servers.closed:
                raise Unavailable("The store is not open.")
            if clock() >= deadline:
                break
            address = None
            try:
                async with asyncio.timeout_at(min(deadline, clock() + servers.timeout_s / 2)):
                    address = await servers.primary(self.slot)
                    link = await servers.borrow(address)
                    try:
                        caller = self._caller(script, link, token, number, retry=again or tries > 0)
                        reply = await self._exchange(script, link, caller, argv)
                    except BaseException:
                        await servers.discard(link)
                        raise
                    await servers.give_back(link)
            except (RedisError, OSError) as error:
                problem = servers.dialer.describe(error)
                if error_code(error) == "NOPERM" or "ACL failure" in problem:
                    raise self.denied(problem) from None
                await servers.distrust(address)
            else:
                return reply
        raise Unavailable(
            f"Redis at {servers} is unavailable: {problem}. Check that it is running, and that "
            "--redis has its address and the right scheme (rediss:// for TLS)."
        )

    def _caller(
        self, script: Script, link: Link, token: str | None, number: int, *, retry: bool
    ) -> dict[str, Any]:
        marks, mark = self._servers.marks, None
        if marks and (link.server != self.seen[1] or not self.seen[0]):
            if (cursor := marks.known.get((link.server, self.number))) is None:
                raise _NewServer(link.server)
            mark = cursor.identity, cursor.server, cursor.counter
        return {
            "format": FORMAT,
            "oldest_format": self.oldest_format,
            "checked": script.checked,
            "journal": self._servers.durability == "journal",
            "moving": self._servers.moving,
            "has_key": self._servers.has_key,
            "identity": self.identity if script.checked else None,
            "epoch": self.epoch,
            "seen_counter": self.seen[0],
            "seen_server": self.seen[1],
            "in_touch_until": self._in_touch_until_ms if self.tip.catch_up else None,
            "server": link.server,
            "promoted": link.promoted,
            "marks": self._servers.durability == "fsync",
            "mark": mark,
            "anchor": self.tip.anchor,
            "shard": self.number,
            "channels": self.channels,
            "token": token,
            "number": number,
            "token_ms": self._token_ms,
            "retry": retry,
            "shards": len(TAGS) if self._servers.cluster else 1,
            "must_write": script.durable and link.must_wait,
        }

    async def _exchange(
        self, script: Script, link: Link, caller: dict[str, Any], argv: Command
    ) -> Any:
        clock = asyncio.get_running_loop().time
        waits = script.durable and link.must_wait
        wait = ("WAITAOF", 1, 0, max(int(self._servers.timeout_s * 400), 1))
        pipelined = [wait] if waits and link.pipelines_wait else []
        for command in (("EVALSHA", script.sha), ("EVAL", script.source)):
            asked_at = clock()
            await link.send((*command, *self._keys, _encode(caller), *argv), *pipelined)
            reply = await link.read()
            answered_at = clock()
            if waits and not pipelined:
                await link.send(wait)
            synced = await link.read() if waits else None
            if error_code(reply) != "NOSCRIPT":
                break
        if error_code(reply) == "OOM" and script.when_full:
            return await self._exchange(script.when_full, link, {**caller, "full": True}, argv)
        if isinstance(reply, ResponseError):
            raise reply
        status, now_ms, counter, wrote, _, anchored_at, identified = reply
        if not identified and (await link.info()).get("run_id", "") != link.server:
            raise ConnectionResetError("another server has taken over the connection")
        if status == b"ok":
            self.tip.offset = max(self.tip.offset, anchored_at)
            if waits:
                self._check_sync(link, synced, clock() - answered_at)
            self.reading = Reading(now_ms, asked_at, answered_at)
            self._in_touch_until_ms = now_ms + _IN_TOUCH_MS
            if counter > self.seen[0] and (not link.must_wait or (waits and wrote)):
                self.seen = (counter, link.server)
            counters = self.tip.counters
            counters[self.number] = max(self.seen[0], counters.get(self.number, 0))
        return reply

    def _check_sync(self, link: Link, synced: Any, waited_s: float) -> None:
        if isinstance(synced, ResponseError) or synced[0] < 1:
            why = self._servers.dialer.describe(synced) if isinstance(synced, Exception) else "late"
            raise Unavailable(
                f"Redis at {link.address} did not confirm that a write is on disk "
                f"(WAITAOF: {why}). Check its disk, allow WAITAOF, and set `appendonly yes` and "
                "`appendfsync always`; or use --durability journal."
            )
        self._slow_waits = self._slow_waits + 1 if waited_s > SLOW_WAIT_S else 0
        if self._slow_waits == SLOW_WAITS_TO_WARN:
            self._servers.warn_once(SLOW_FSYNC)

    def _result(self, reply: list[Any]) -> Any:
        status, result = reply[0], reply[4]
        if status == b"ok":
            return result
        where = f"The store {self.channels}* in Redis at {self._servers}"
        match status:
            case b"lost" | b"recovered" if self._servers.durability == "journal":
                why = result.decode() or "it has a newer epoch"
                raise StoreLost(
                    f"{where} is closed (shard {self.number}: {why}). Nothing is sent until it "
                    "is recovered from the journal, which the sidecars do by themselves."
                )
            case b"lost":
                raise StoreLost(
                    f"{where} lost acknowledged writes (shard {self.number}: {result.decode()}) "
                    f"and is closed. {AFTER_A_LOSS}"
                )
            case b"away":
                raise Unavailable(f"{where} could not be checked against the journal in time.")
            case b"journaled":
                raise SetupError(f"{where} is kept with a journal. Pass --durability journal.")
            case b"encrypted":
                raise no_key(where)
            case b"moved":
                raise moved(where)
            case b"older":
                raise not_migrated(where)
            case b"newer":
                raise SetupError(
                    f"{where} has format {result}, and this Onceward reads format {FORMAT}. "
                    "Upgrade Onceward."
                )
            case b"foreign":
                raise SetupError(f"{where} is not Onceward's. Check --redis and --namespace.")
        raise Unavailable(f"{where} turned away a call that came after a later one.")

    def denied(self, what: str) -> SetupError:
        return SetupError(
            f"The Redis user lacks a permission: {what}. Grant it the keys ~{self.channels}*, "
            f"the channels &{self.channels}* and the commands listed in docs/redis.md."
        )
