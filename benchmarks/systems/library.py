"""A program with no server, whose threads call one function: `Embedded`, or DBOS on SQLite.

    python -m benchmarks.systems.library onceward|dbos FOLDER CALLS THREADS

It prints its figures as JSON.
"""

import json
import sqlite3
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from benchmarks.systems import provider

NOTE = "Leave it with the neighbour. " * 7


@contextmanager
def onceward(folder: str) -> Iterator[Callable[[str], dict]]:
    from onceward import action
    from onceward.embedded import Embedded

    @action("shop.order.charge", key="order")
    def charge(order: str, cents: int, currency: str, note: str) -> dict:
        return provider.charge_blocking(order)

    with Embedded(charge, data_dir=f"{folder}/data"):
        yield lambda order: charge(order, 1200, "EUR", NOTE)


@contextmanager
def dbos(folder: str) -> Iterator[Callable[[str], dict]]:
    from dbos import DBOS, SetWorkflowID

    @DBOS.step()
    def charge(order: str, cents: int, currency: str, note: str) -> dict:
        return provider.charge_blocking(order)

    @DBOS.workflow()
    def charge_order(*arguments: object) -> dict:
        return charge(*arguments)

    def call(order: str) -> dict:
        with SetWorkflowID(order):
            return charge_order(order, 1200, "EUR", NOTE)

    # DBOS leaves SQLite on its slower rollback journal. The mode is kept in the file.
    with closing(sqlite3.connect(f"{folder}/dbos.sqlite")) as database:
        database.execute("PRAGMA journal_mode = WAL")
    config = {"name": "shop", "enable_otlp": False, "log_level": "ERROR"}
    DBOS(config=config | {"system_database_url": f"sqlite:///{folder}/dbos.sqlite"})
    DBOS.launch()
    yield call
    DBOS.destroy()


def main(name: str, folder: str, calls: int, threads: int) -> dict[str, float]:
    def seconds_for(order: str) -> float:
        began = time.perf_counter()
        assert call(order) == provider.result_of(order)
        return time.perf_counter() - began

    def median_ms(orders: list[str]) -> float:
        return statistics.median(map(seconds_for, orders)) * 1000

    warm, lone, many = (
        [f"{kind}-{n:07}" for n in range(count)]
        for kind, count in (("warm", calls // 10), ("lone", calls // 5), ("many", calls))
    )
    opened = {"onceward": onceward, "dbos": dbos}[name](folder)
    with opened as call, ThreadPoolExecutor(threads) as pool:
        list(pool.map(seconds_for, warm))
        figures = {"new_ms": median_ms(lone), "repeat_ms": median_ms(lone)}
        began, cpu_s = time.perf_counter(), time.process_time()
        list(pool.map(seconds_for, many))
        figures["per_s"] = calls / (time.perf_counter() - began)
        figures["cpu_us"] = (time.process_time() - cpu_s) * 1e6 / calls
    assert sorted(provider.charges()) == sorted(warm + lone + many), "not one charge for each order"
    return figures


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:3], *map(int, sys.argv[3:]))))
