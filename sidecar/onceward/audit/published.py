"""Reading back what was published, as far as it is still kept."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from itertools import islice
from pathlib import Path

from onceward.settings.kafka import KafkaSettings


async def from_file(path: Path) -> AsyncIterator[list[bytes]]:
    if path.exists():
        with path.open("rb") as file:
            while lines := list(islice(file, 1000)):
                yield [line.strip() for line in lines if line.endswith(b"\n")]


async def from_topic(settings: KafkaSettings) -> AsyncIterator[list[bytes]]:
    from onceward.transport.kafka.connection import administer
    from onceward.transport.kafka.reader import read_partition
    from onceward.transport.kafka.topics import describe

    topic = settings.topics.outbox
    async with administer(settings) as admin:
        partitions = (await describe(admin, [topic]))[topic].partitions
    for partition in range(max(1, partitions)):  # Reading a topic that is not there says why.
        async with aclosing(read_partition(settings, topic, partition)) as batches:
            async for messages in batches:
                yield [it.value.replace(b"\n", b" ") for it in messages if it.value]
