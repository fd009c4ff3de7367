"""Fixtures for every test. Each module tests/support/*_fixtures.py adds its own."""

import gc
import importlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.kafka_server import KafkaServer

pytest_plugins = [
    f"tests.support.{path.stem}"
    for path in sorted(Path(__file__).with_name("support").glob("*_fixtures.py"))
]

# Parallel workers take these first, so that none is left alone with a long file at the end.
LONGEST = (
    "tests/frozen/test_upgrade.py",
    "tests/sim/test_simulation.py",
    "tests/infra/",
    "tests/rules/test_aliases.py",
    "tests/handlers/",
    "tests/transport/",
    "tests/store/",
    "tests/e2e/",
    "tests/testing/",
)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config):
    """Start one broker for all the parallel workers, which inherit its address."""
    if os.environ.get("ONCEWARD_TEST_KAFKA") or "not servers" in config.option.markexpr:
        return
    with suppress(pytest.skip.Exception, pytest.fail.Exception):  # Its tests say what is missing.
        server = KafkaServer(heap_mb=1536)
        config.add_cleanup(server.__exit__)
        os.environ["ONCEWARD_TEST_KAFKA"] = server.start().bootstrap


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    """Mark as `servers` each test that uses Kafka or a plugin's `SERVER_FIXTURES`."""
    servers = {"kafka", "own_kafka"}
    for plugin in pytest_plugins:
        servers.update(getattr(importlib.import_module(plugin), "SERVER_FIXTURES", ()))
    for item in items:
        if servers.intersection(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.servers)
    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=lambda item: [not item.nodeid.startswith(it) for it in LONGEST])


def pytest_collection_finish():
    """What all the test files import lives to the end, so the collector need not look at it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def kafka():
    """HOST:PORT of a broker that all tests share: $ONCEWARD_TEST_KAFKA, or one started here."""
    if running := os.environ.get("ONCEWARD_TEST_KAFKA"):
        yield running
    else:
        with KafkaServer() as server:
            yield server.bootstrap


@pytest.fixture
def own_kafka():
    """A running `KafkaServer` that this test may kill and restart."""
    with KafkaServer() as server:
        yield server


@pytest.fixture
def namespace():
    """A namespace that no other test uses."""
    return f"t{uuid.uuid4().hex[:12]}"
