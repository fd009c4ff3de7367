"""AWS Powertools idempotency on Redis. It is synchronous, so it runs in threads.

After an error it deletes its record, and expects the caller to try again.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import uvloop
from aws_lambda_powertools.utilities.idempotency import IdempotencyConfig, idempotent_function
from aws_lambda_powertools.utilities.idempotency.exceptions import IdempotencyAlreadyInProgressError
from aws_lambda_powertools.utilities.idempotency.persistence.cache import CachePersistenceLayer
from redis import Redis

from benchmarks.systems import provider
from benchmarks.systems.common import CONCURRENCY, RETENTION_S, STORE, TRIES, consume


class Invocation:
    """Stands for Lambda's context, whose remaining time frees the record of a dead process."""

    def get_remaining_time_in_millis(self) -> int:
        return 3000


config = IdempotencyConfig(event_key_jmespath="order", expires_after_seconds=RETENTION_S)
config.register_lambda_context(Invocation())
client = Redis.from_url(STORE, decode_responses=True, max_connections=CONCURRENCY)
threads = ThreadPoolExecutor(CONCURRENCY)


@idempotent_function(
    data_keyword_argument="order",
    config=config,
    persistence_store=CachePersistenceLayer(client=client),
)
def charge(order: dict) -> dict:
    return provider.charge_blocking(order["order"])


def insist(order: dict) -> dict | None:
    for _ in range(TRIES):
        try:
            return charge(order=order)
        except IdempotencyAlreadyInProgressError:
            time.sleep(1)
        except ConnectionError:
            pass


if __name__ == "__main__":
    uvloop.run(consume(lambda order: asyncio.wrap_future(threads.submit(insist, order)), 1000))
