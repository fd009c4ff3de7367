"""Redis for any test."""

import pytest

from tests.support.redis_server import RedisCluster, RedisServer

SERVER_FIXTURES = ("redis_url", "own_redis", "redis_cluster", "start_redis")


@pytest.fixture(scope="session")
def redis_url():
    """The URL of a server that all tests share, each under its own namespace."""
    with RedisServer() as server:
        yield server.url


@pytest.fixture(scope="session")
def redis_cluster():
    """A `RedisCluster` without replicas that all tests share, each under its own namespace."""
    with RedisCluster() as cluster:
        yield cluster


@pytest.fixture
def own_redis():
    """A running `RedisServer` that this test may kill, restart, flush or reconfigure."""
    with RedisServer() as server:
        yield server


@pytest.fixture
def start_redis():
    """Starts the `RedisServer`, `RedisCluster` or `RedisSentinel` that it is given."""
    started = []

    def start(servers):
        started.append(servers)
        return servers.start()

    yield start
    for servers in started:
        servers.close()
