"""What one sidecar costs: to start, to keep idle, for a duplicate, and in memory."""

import asyncio
import statistics
import sys
import time
from contextlib import suppress
from http.client import HTTPConnection
from subprocess import DEVNULL

import orjson
import psutil

from benchmarks.lineup import Provider
from benchmarks.trial import Rig, Trial, event
from tests.support.sidecars import ROOT

STARTS = 3
IDLE_S = 60
"""The longest period, in which every duty comes round."""
IN_FLIGHT = 1000
ACTIONS = 10_000
ALONE = 500
KEYS = 1_000_000
SCOPES = 1000


async def idle(rig: Rig) -> dict:
    async with rig.trial("onceward", provider=Provider(delay_s=20)) as trial:
        ready_s = []
        for _ in range(STARTS):
            trial.kill()
            began = time.perf_counter()
            trial.start(limits='{"*": {"ramp": 0}}')  # All sends are to be out before one answer.
            await trial.until(lambda: _is_ready(trial.port), "being ready", 0.02)
            ready_s.append(time.perf_counter() - began)
        await asyncio.sleep(2)

        cpu_s, commands = trial.cpu_s()[0], _commands(trial)
        await asyncio.sleep(idle_s := rig.shortened(IDLE_S))
        figures = {
            "ready_s": statistics.median(ready_s),
            "core_share": (trial.cpu_s()[0] - cpu_s) / idle_s,
            "commands_per_s": (_commands(trial) - commands) / idle_s,
            "idle_mb": trial.memory_mb(),
        }
        await trial.send([event(it) for it in trial.orders(IN_FLIGHT)])
        await trial.until(lambda: trial.charges().total() == IN_FLIGHT, "its sends")
        return figures | {"in_flight_mb": trial.memory_mb()}


async def duplicates(rig: Rig) -> dict:
    """Runs of new actions, each followed by the same orders under new event ids."""
    runs, size = {"new": [], "duplicate": []}, rig.scaled(ACTIONS)
    async with rig.trial("onceward") as trial:
        await trial.warm_up()
        for _ in range(rig.rounds):
            runs["new"].append(await trial.run(size))
            runs["duplicate"].append(await trial.run(2, again=trial.expected[-size:]))
        trial.check()
    return runs


async def alone(rig: Rig) -> dict:
    """One action at a time, so that none shares a round trip with another."""
    async with rig.trial("onceward") as trial:
        await trial.warm_up()
        before, orders = trial.cpu_s(), rig.scaled(ALONE)
        for _ in range(orders):
            await trial.send([event(*trial.orders(1))])
            await trial.answered()
        spent = trial.cpu_since(before, orders)
        trial.check()
    return spent


async def stored(rig: Rig) -> dict:
    """All of Redis's growth: records, indexes and its own tables.

    A first lot of actions is finished and retired beforehand, so that no fixed cost is counted.
    """
    return {"plain": await _weigh(rig, scopes=0), "scoped": await _weigh(rig, scopes=SCOPES)}


async def imports(rig: Rig) -> dict:
    """`onceward import` of keys without a result. A first small file takes the fixed costs."""
    async with rig.trial("onceward") as trial:
        size, file = rig.scaled(KEYS), trial.ledger.with_name("keys.txt")

        async def load(prefix: str, count: int) -> tuple[float, int, float]:
            with file.open("w") as lines:
                lines.writelines(f"{prefix}-{n}\n" for n in range(count))
            command = [sys.executable, "-m", "onceward", "import", str(file), "--why", "benchmark"]
            command += ["--type", "shop.order.charge"]
            began, peak = time.perf_counter(), 0
            running = psutil.Popen(command, env=trial.environment(), cwd=ROOT, stdout=DEVNULL)
            while running.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, running.memory_info().rss)
                await asyncio.sleep(0.05)
            assert running.returncode == 0, "the import failed"
            return time.perf_counter() - began, _weight_at_rest(trial), peak / 1e6

        _, before, small_mb = await load("first", size // 100 + 1)
        took_s, after, peak_mb = await load("order", size)
        return {
            "keys": size,
            "keys_per_s": size / took_s,
            "bytes_per_key": (after - before) / size,
            "peak_mb": peak_mb,
            "peak_mb_at_a_hundredth": small_mb,
        }


async def _weigh(rig: Rig, scopes: int) -> dict:
    async with rig.trial("onceward", lease=3) as trial:
        trial.scopes = scopes
        size = rig.scaled(ACTIONS)
        _, before = await _finish_and_retire(trial, size)
        finished, retired = await _finish_and_retire(trial, size)
        trial.check()
        result = orjson.loads(trial.receipts[-1][1])["data"]["result"]
        return {
            "action_bytes": (finished - before) / size,
            "result_bytes": len(orjson.dumps(result)),
            "tombstone_bytes": (retired - before) / size,
        }


async def _finish_and_retire(trial: Trial, size: int) -> tuple[int, int]:
    trial.start()
    await trial.run(size)
    finished = await _stop_and_weigh(trial)
    trial.start(retention=1)
    await trial.until(lambda: not count_in(trial, "succeeded"), "retiring its actions")
    return finished, await _stop_and_weigh(trial)


def count_in(trial: Trial, state: str, type: str = "shop.order.charge") -> int:
    return trial.redis.call("ZCARD", f"{trial.prefix}:index:state:{state}:{type}")


async def drained(trial: Trial) -> None:
    outbox = f"{trial.prefix}:outbox"
    await trial.until(lambda: not trial.redis.call("XLEN", outbox), "an empty outbox")


async def _stop_and_weigh(trial: Trial) -> int:
    await drained(trial)
    trial.kill()
    return _weight_at_rest(trial)


def _weight_at_rest(trial: Trial) -> int:
    trial.redis.call("CONFIG", "RESETSTAT")  # Statistics would count as used.
    return weight(trial)


def weight(trial: Trial) -> int:
    trial.redis.call("SCRIPT", "FLUSH", "SYNC")  # Lua's garbage would count as used.
    memory = trial.redis.call("INFO", "memory")
    return memory["used_memory"] - memory["mem_clients_normal"] - memory["mem_aof_buffer"]


def _commands(trial: Trial) -> int:
    """Those that scripts run count too. The benchmark's own do not."""
    stats = trial.redis.call("INFO", "commandstats")
    return sum(stat["calls"] for name, stat in stats.items() if name != "cmdstat_info")


def _is_ready(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", "/readyz")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()
