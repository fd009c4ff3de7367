"""Decides whether a server can keep the promise of a durability level (R13)."""

from collections.abc import Callable, Iterator
from typing import Literal

from onceward.errors import SetupError
from onceward.store.redis.connection import ResponseError
from onceward.store.redis.link import Link

Durability = Literal["fsync", "journal", "none"]

AFTER_A_LOSS = (
    "Nothing is sent, since an action that it forgot could be sent twice. Stop every sidecar. Then "
    "restore Redis from its latest append-only file; or check recent actions at their providers "
    "and run `onceward reopen --accept-loss`. A namespace under --durability journal recovers by "
    "itself."
)
SLOW_FSYNC = (
    "Each commit waits for Redis to sync its disk, which under `appendfsync everysec` takes up to "
    "a second. That is safe but slow. Set `appendfsync always`, or use --durability journal."
)
_HAS_REPLICAS = (
    "This Redis has replicas. One that is promoted may lack acknowledged writes, so --durability "
    "fsync then stops all sends. With automatic failover, use --durability journal."
)


def failover_error(what: str) -> SetupError:
    return SetupError(
        f"{what} can fail over to a replica that lacks acknowledged writes, which "
        "--durability fsync does not survive. Use --durability journal."
    )


async def check_server(link: Link, durability: Durability, warn: Callable[[str], None]) -> None:
    """Refuse an unsafe server, and note on the link who it is and how to wait for its disk."""
    info = await link.info()
    where = f"Redis at {link.address}"
    version = tuple(int(part) for part in info.get("redis_version", "0").split(".")[:2])
    if info.get("role") == "slave":
        raise ResponseError("it is a replica, and only the primary will do")
    if lacks := list(_lacks(info, version, durability)):
        raise SetupError(f"{where} {' It also '.join(lacks)}")
    link.server = info.get("run_id", "")
    if durability != "fsync":
        return
    if info.get("cluster_enabled") != "1":  # A Cluster may move a slot by replicating it.
        link.promoted = info.get("total_net_repl_input_bytes", "0") != "0"
    if info.get("connected_slaves", "0") != "0":
        if info.get("cluster_enabled") == "1":
            raise failover_error("A Redis Cluster with replicas")
        warn(_HAS_REPLICAS)
    config = await _read_config(link)
    policy = config.get(b"appendfsync", b"").decode()
    syncs_now = policy == "always" and config.get(b"no-appendfsync-on-rewrite") == b"no"
    # While the first append-only file is being written, replies do not wait for the disk.
    building = "1" in (info.get("aof_rewrite_in_progress"), info.get("aof_rewrite_scheduled"))
    link.must_wait = not syncs_now or (building and version >= (7, 2))
    # An idle 7.2 answers a pipelined WAITAOF only at its next timer tick, 100 ms later.
    link.pipelines_wait = int(info.get("valkey_version", str(version[0])).partition(".")[0]) >= 8
    if policy == "no" or (link.must_wait and version < (7, 2)):
        raise SetupError(
            f"{where} cannot confirm that a write is on disk. Set `appendfsync always` and "
            "`no-appendfsync-on-rewrite no`, or use --durability journal."
        )
    if policy == "everysec":
        warn(SLOW_FSYNC)


def _lacks(info: dict[str, str], version: tuple[int, ...], durability: Durability) -> Iterator[str]:
    """All at once, since a managed service may need a new instance for each."""
    if version < (7, 0):
        yield f"is version {info.get('redis_version')}. Upgrade to 7.2 or later."
    if unsaid := [name for name in ("role", "maxmemory_policy") if name not in info]:
        yield (
            f"gives no {' or '.join(unsaid)} in INFO, so it cannot be trusted to keep a record. "
            "Connect to Redis itself, not to a proxy or a serverless cache."
        )
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        yield (
            f"has maxmemory-policy {policy}, so it may evict the record that prevents a "
            "duplicate. Set `maxmemory-policy noeviction`; on a managed service, in its parameters."
        )
    if durability == "journal" and not info.get("run_id"):
        yield (
            "gives no run_id in INFO, so a failover would go unseen. Connect to Redis itself, not "
            "through a proxy."
        )
    if durability == "fsync" and info.get("aof_enabled") != "1":
        yield (
            "has no append-only file, so a restart would forget what was sent. "
            "Set `appendonly yes` and `appendfsync always`, or use --durability journal."
        )


async def _read_config(link: Link) -> dict[bytes, bytes]:
    """Empty where CONFIG is denied, as on most managed servers."""
    try:
        flat = await link.ask("CONFIG", "GET", "appendfsync", "no-appendfsync-on-rewrite")
    except ResponseError:
        return {}
    return dict(zip(flat[::2], flat[1::2], strict=True))
