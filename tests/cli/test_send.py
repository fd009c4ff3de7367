import asyncio
import json

from click.testing import CliRunner

from onceward.cli.main import main
from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka import ensure_topics, read_partition
from onceward.transport.signing import SigningKey


def test_what_is_sent_keeps_its_order_within_a_file_and_from_one_file_to_the_next(
    shop, kafka, namespace
):
    settings = KafkaSettings(kafka=kafka, namespace=namespace)
    topic = settings.topics.actions
    asyncio.run(ensure_topics(settings, [topic]))
    # Only a handler knows that `customer` is the scope, and `send` may have none.
    actions = [{"type": "t", "data": {"customer": "c", "order": n}} for n in range(1500)]
    cancel = {"type": "onceward.cancel", "data": {"type": "t", "key": 0, "scope": "c"}}
    for events in (actions, [cancel]):
        command = ["send", "-", "--kafka", kafka, "--namespace", namespace]
        assert CliRunner().invoke(main, command, json.dumps(events)).exit_code == 0

    async def read(partition):
        pages = read_partition(settings, topic, partition)
        return [json.loads(it.value)["data"] async for page in pages for it in page]

    partitions = [asyncio.run(read(it)) for it in range(settings.kafka_partitions)]
    assert list(filter(None, partitions)) == [[it["data"] for it in (*actions, cancel)]]


def test_a_control_event_that_nobody_signed_is_not_reported_as_sent(shop, kafka, namespace):
    settings = KafkaSettings(kafka=kafka, namespace=namespace)
    asyncio.run(ensure_topics(settings, [settings.topics.control]))
    SigningKey.generate("monitor").save(key := shop.folder / "monitor.key")
    command = ["send", "onceward.incident", "--data", "{}", "--kafka", kafka]
    command += ["--namespace", namespace]
    refused = CliRunner().invoke(main, command)
    assert (refused.exit_code, refused.stdout) == (1, "Sent 0 events. Refused 1.\n")
    assert "pass --sign" in refused.stderr
    assert CliRunner().invoke(main, [*command, "--sign", str(key)]).stdout == "Sent 1 event.\n"
