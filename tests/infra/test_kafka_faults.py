"""The broker goes away. `scripts/soak outage` keeps it away for a minute."""

import pytest

from tests.support.kafka_server import KafkaServer
from tests.support.provider import Act, Hold


@pytest.fixture(scope="module")
def kafka():
    with KafkaServer() as server:
        yield server


def test_the_broker_goes_down_and_comes_back(deploy, kafka, forgetful_redis, provider):
    fleet, load = deploy(forgetful_redis.url, kafka=kafka.bootstrap, durability="journal")
    sidecar = fleet.start()
    provider.delay_s = 0.2
    load.start()
    with load.paused():
        kafka.kill()
        fleet.until(lambda: sidecar.get("/readyz")[0] == 503, "the sidecar to be unready")
        assert sidecar.get("/healthz")[0] == 200
        kafka.start()
    load.flows()
    load.judge()


def test_sigterm_with_every_server_down_exits_by_the_deadline(deploy, kafka, own_redis, provider):
    fleet, load = deploy(
        own_redis.url, kafka=kafka.bootstrap, durability="journal", shutdown_timeout=2
    )
    sidecar = fleet.start()
    hold = Hold()
    provider.script = lambda it: Act(hold_after=hold)
    load.send("lookup", 5)
    fleet.until(lambda: hold.arrived, "a send in flight")
    fleet.topics.close()
    fleet._topics = None
    kafka.kill()
    own_redis.kill()
    sidecar.terminate()
    assert sidecar.wait(15) == 0  # Any one of its calls to a server would take longer.
