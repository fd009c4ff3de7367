"""Putting events in from outside a sidecar, new ones or dead letters: on Kafka, or in a folder."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

from onceward.app.backend import Backend, connect, load_catalog, require_kafka
from onceward.runtime.admit import Admitter
from onceward.runtime.control import Controller
from onceward.runtime.intake import Intake
from onceward.settings.model import Settings
from onceward.transport.message import DeadLetter, Message

Inlet = Callable[[Sequence[Message]], Awaitable[list[DeadLetter]]]
"""Returns once the messages are durable, with those that are already known to be refused."""


@asynccontextmanager
async def open_inlet(settings: Settings, backend: Backend | None = None) -> AsyncIterator[Inlet]:
    """On Kafka each message goes to its `topic`, and no store is needed."""
    if not settings.embedded:
        from onceward.transport.kafka import Producer

        require_kafka(settings)
        producer = Producer(settings)

        async def produce(messages: Sequence[Message]) -> list[DeadLetter]:
            for topic in dict.fromkeys(message.topic for message in messages):
                records = [(it.key, it.value, it.headers) for it in messages if it.topic == topic]
                await producer.send(topic, records)
            return []

        try:
            yield produce
        finally:
            await producer.close()
    elif backend:
        yield partial(_take, _intake(backend))
    else:
        async with connect(settings) as backend:
            yield partial(_take, _intake(backend))


def _intake(backend: Backend) -> Intake:
    engine, catalog = backend.engine, load_catalog(backend.settings)
    controller = Controller(engine, backend.keyring, catalog)
    return Intake(engine, Admitter(engine, catalog), controller, backend.dead)


async def _take(intake: Intake, messages: Sequence[Message]) -> list[DeadLetter]:
    return [it for it in await intake.take(messages) if isinstance(it, DeadLetter)]
