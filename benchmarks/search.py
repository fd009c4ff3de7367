"""Times lists, searches and console pages with many actions stored in a real Redis.

    python -m benchmarks.search [--actions 1000000]

It starts a Redis of its own, which needs about 550 MB for a million actions. Records are copies of
ones that the real rules made, and go through the store's commit script in large batches.
"""

import argparse
import asyncio
import random
import secrets
import statistics
import time
from collections.abc import Awaitable, Callable

import httpx2
import redis
from msgspec.structs import replace

from onceward.app.backend import Backend
from onceward.console.app import build_console
from onceward.core.change import Change, Policy
from onceward.core.identity import KeyRule, action_id, external_key
from onceward.core.record import Record, SendStatus, Terms
from onceward.core.rules import admission, attempts, reconciliation, sends
from onceward.core.states import State
from onceward.runtime.keyrules import ActionType
from onceward.runtime.search import Query, Search
from onceward.settings.model import Settings
from onceward.store.records import write_of
from tests.support.redis_server import RedisServer

TYPES = [f"shop.type{n}" for n in range(10)]
BIG_SCOPE = "wholesaler"
BATCH = 500
WEEK_MS = 7 * 86_400_000


def lived(policy: Policy, ending: State) -> Record:
    """One action, taken by the rules from its admission to this state."""
    payload = b'{"order":"order-1","customer":"customer-1","cents":12900}'
    proposal = admission.Proposal(
        rule=KeyRule(type=TYPES[0]),
        key="k",
        scope="",
        lane=TYPES[0],
        payload=payload,
        fingerprint=bytes(16),
        field_marks=b"",
        proposer="/agent",
    )
    change = Change("0" * 24, None, 1, policy)
    admission.admit(change, proposal, admission.Delivery("actions/0/1", "/agent", "e" * 32), True)
    change = Change(change.id, change.record, 1, policy)
    fence, terms = change.record.fence, Terms(1000, 1000)
    sends.intend(change, fence, sends.SendIntent("charge", "charge", "bank", terms, payload), None)
    if ending is State.SUCCEEDED:
        sends.take_reply(change, fence, "charge", sends.Reply(SendStatus.APPLIED, b"1"))
        attempts.succeed(change, fence, b"1")
    elif ending is State.FAILED:
        sends.take_reply(change, fence, "charge", sends.Reply(SendStatus.REJECTED))
        attempts.reject(change, fence, "the card was declined")
    else:
        sends.take_reply(change, fence, "charge", sends.Reply(SendStatus.AMBIGUOUS))
        attempts.fail(change, fence, "timeout")
        change = Change(change.id, change.record, 1, policy)
        reconciliation.plan(change, fence, "charge", terms)
    assert change.record.state is ending
    return change.record


def name_of(n: int) -> tuple[str, str, str]:
    """Type, scope and key. One scope has a tenth of all actions, and the others about 20 each."""
    scope = BIG_SCOPE if n // 10 % 10 == 0 else f"customer-{n % 49_999}"
    return TYPES[n % 10], scope, f"order-{n}"


async def fill(backend: Backend, count: int) -> None:
    engine, luck = backend.engine, random.Random(1)
    policy, start_ms = engine.policy, engine.clock.now_ms() - WEEK_MS
    for type in TYPES:
        await engine.key_rules.pin(ActionType(KeyRule(type=type)))
    models = [lived(policy, it) for it in (State.SUCCEEDED, State.FAILED, State.UNKNOWN)]
    for first in range(0, count, BATCH):
        writes = []
        for n in range(first, min(first + BATCH, count)):
            (type, scope, key), at_ms = name_of(n), start_ms + WEEK_MS * n // count
            change = Change(action_id(policy.namespace, type, scope, key), None, at_ms, policy)
            change.after = replace(
                luck.choices(models, (97, 2, 1))[0],
                id=change.id,
                type=type,
                lane=type,
                scope=scope,
                key=key,
                created_ms=at_ms,
                since_ms=at_ms,
            )
            writes.append(write_of(change))
        await engine.store.commit(0, writes)
    assert (await Search(engine).counts()).of() == count


def cpu_ms(server: redis.Redis) -> float:
    """Of this process and of Redis together. Other work on the machine hardly changes it."""
    used = server.info("cpu")
    return 1000 * (time.process_time() + used["used_cpu_user"] + used["used_cpu_sys"])


async def measure(
    backend: Backend, http: httpx2.AsyncClient, server: redis.Redis, count: int, repeats: int
) -> None:
    search, luck, engine = Search(backend.engine), random.Random(2), backend.engine

    def some_id() -> str:
        return action_id(engine.policy.namespace, *name_of(luck.randrange(count)))

    async def find(cursor: str = "", **terms: object) -> None:
        assert (await search.find(Query(**terms), cursor=cursor)).records

    async def page(path: str) -> None:
        (await http.get(path)).raise_for_status()

    middle = f"state-{engine.clock.now_ms() - WEEK_MS // 2}-{'0' * 24}"
    cases: dict[str, Callable[[], Awaitable[object]]] = {
        "By external key": lambda: find(external_key=external_key(some_id(), "charge")),
        "By key": lambda: find(key=f"order-{luck.randrange(count)}"),
        "By free text": lambda: find(text=f"order-{luck.randrange(count)}"),
        "By scope": lambda: find(scope=name_of(luck.randrange(count))[1]),
        "By type": lambda: find(type=luck.choice(TYPES)),
        "By state": lambda: find(state=State.SUCCEEDED),
        "All actions, the first page": find,
        "All actions, a page in the middle": lambda: find(middle),
        "The largest scope and a rare state": lambda: find(scope=BIG_SCOPE, state=State.UNKNOWN),
        "What needs a person": search.needing_a_person,
        "Counts by type and state": search.counts,
        "Console: needs a person": lambda: page("/"),
        "Console: all actions": lambda: page("/actions"),
        "Console: the largest scope, with its total": lambda: page(f"/actions?scope={BIG_SCOPE}"),
        "Console: a search that finds nothing": lambda: page("/actions?q=nothing"),
        "Console: one action": lambda: page(f"/actions/{some_id()}"),
        "Console: overview of a week": lambda: page("/overview?window=week"),
    }
    print("| Request | Median, ms | 95th percentile, ms | Mean CPU, ms |\n|---|--:|--:|--:|")
    for name, case in cases.items():
        await case()  # Templates are compiled at their first use.
        times_ms, spent_ms = [], cpu_ms(server)
        for _ in range(repeats):
            began = time.perf_counter()
            await case()
            times_ms.append((time.perf_counter() - began) * 1000)
        slow_ms = statistics.quantiles(times_ms, n=20)[-1]
        figures = statistics.median(times_ms), slow_ms, (cpu_ms(server) - spent_ms) / repeats
        print(f"| {name} |", *(f"{it:.1f} |" for it in figures), flush=True)


async def main(url: str, count: int, repeats: int) -> None:
    token = secrets.token_hex(16)
    credentials = {"bench": {"role": "operator", "token": token}}
    backend = Backend(Settings(redis=url, durability="none", credentials=credentials))
    await backend.engine.store.open()
    began = time.perf_counter()
    await fill(backend, count)
    server = redis.Redis.from_url(url)
    info = server.info()
    print(
        f"{count:,} actions stored in {time.perf_counter() - began:.0f} s: "
        f"Redis {info['redis_version']} uses {info['used_memory'] / 1e6:,.0f} MB\n"
    )
    async with httpx2.AsyncClient(
        transport=httpx2.ASGITransport(build_console(backend)),
        base_url="http://localhost",
        headers={"authorization": f"Bearer {token}"},
    ) as http:
        await measure(backend, http, server, count, repeats)
    server.close()
    await backend.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--actions", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=40)
    options = parser.parse_args()
    with RedisServer(appendonly="no") as server:
        asyncio.run(main(server.url, options.actions, options.repeats))
