"""A cut-off leader is not believed while enough replicas are away to have acknowledged a write."""

from types import SimpleNamespace

import pytest

from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka import journal
from onceward.transport.kafka.configs import IN_SYNC, in_sync_of
from tests.support.kafka_clients import create_topic


@pytest.mark.parametrize(
    ("replicas", "in_sync", "needed"),
    [(1, 2, 1), (2, 2, 1), (3, 2, 2), (4, 2, 3), (5, 2, 4), (5, 3, 3)],
)
async def test_a_leader_needs_a_replica_of_every_possible_write(
    monkeypatch, replicas, in_sync, needed
):
    async def send(node, request):
        partition = 0, 1, 0, 7, list(range(replicas))
        return SimpleNamespace(topics=[(0, "journal", False, [partition])])

    for reachable, leader in ((needed - 1, None), (needed, 0)):
        monkeypatch.setattr(journal, "brokers_to_ask", lambda _, count=reachable: range(count))
        assert (
            await journal.Ends(SimpleNamespace(send=send), "journal", in_sync)._leader(1) == leader
        )


async def test_a_topic_with_many_replicas_is_asked_how_many_acknowledge(kafka, namespace):
    settings = KafkaSettings(kafka=kafka, namespace=namespace)
    await create_topic(settings, settings.topics.journal, {IN_SYNC: "3"})
    assert await in_sync_of(settings, settings.topics.journal, 5) == 3
