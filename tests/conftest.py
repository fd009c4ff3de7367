"""Fixtures for every test. Each module tests/support/*_fixtures.py adds its own."""

import importlib
import os
import uuid
from pathlib import Path

import pytest

from tests.support.kafka_server import KafkaServer

pytest_plugins = [
    f"tests.support.{path.stem}"
    for path in sorted(Path(__file__).with_name("support").glob("*_fixtures.py"))
]


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    """Mark as `servers` each test that uses Kafka or a plugin's `SERVER_FIXTURES`."""
    servers = {"kafka", "own_kafka"}
    for plugin in pytest_plugins:
        servers.update(getattr(importlib.import_module(plugin), "SERVER_FIXTURES", ()))
    for item in items:
        if servers.intersection(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.servers)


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
