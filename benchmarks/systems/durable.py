"""DBOS on PostgreSQL: a workflow of one step, whose id is the order's.

The workflow is called directly, which spares it the writes and the polling of a queue.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import uvloop
from dbos import DBOS, SetWorkflowID

from benchmarks.systems import provider
from benchmarks.systems.common import CONCURRENCY, NAMESPACE, STORE, TRIES, consume

threads = ThreadPoolExecutor(CONCURRENCY)


@DBOS.step(retries_allowed=True, max_attempts=TRIES, interval_seconds=0.05)
def charge(order: dict) -> dict:
    return provider.charge_blocking(order["order"])


@DBOS.workflow()
def charge_order(order: dict) -> dict:
    return charge(order)


def perform(order: dict) -> dict:
    with SetWorkflowID(f"{NAMESPACE}/{order['order']}"):
        return charge_order(order)


if __name__ == "__main__":
    DBOS(
        config={
            "name": "shop",
            "system_database_url": STORE,
            "sys_db_pool_size": CONCURRENCY,
            "executor_id": NAMESPACE,
            "enable_otlp": False,
            "log_level": "ERROR",
        }
    )
    DBOS.launch()
    uvloop.run(consume(lambda order: asyncio.wrap_future(threads.submit(perform, order)), 1000))
