from contextlib import ExitStack

import pytest

from tests.infra.load import Load
from tests.support.redis_server import RedisServer
from tests.support.sidecars import Fleet


@pytest.fixture
def deploy(kafka, namespace, tmp_path, provider):
    """`deploy(redis_url, **settings)` gives a fleet with no sidecar yet, and its `Load`.

    The provider loses a fifth of its replies.
    """
    provider.lose = 0.2
    with ExitStack() as stack:

        def make(redis_url, kafka=kafka, **settings):
            quick = {"lease": 1.5, "max_attempts": 100, "redis_timeout": 4} | settings
            fleet = stack.enter_context(
                Fleet(kafka, redis_url, namespace, tmp_path, provider, **quick)
            )
            fleet.env |= {"SHOP_TIMEOUT": 3, "SHOP_SETTLE": 0.2}
            return fleet, stack.enter_context(Load(fleet, provider))

        yield make


@pytest.fixture
def forgetful_redis(start_redis):
    """As many managed servers are: no append-only file."""
    return start_redis(RedisServer(appendonly="no"))
