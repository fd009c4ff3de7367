"""Onceward may share its process with other users of aiokafka."""

import subprocess
import sys

PROGRAM = """
import asyncio, importlib, pkgutil, sys
import aiokafka

def contents():
    found = {}
    for name, module in modules.items():
        for attribute, value in vars(module).items():
            found[name, attribute] = value
            if isinstance(value, type) and value.__module__ == name:
                found |= {(name, attribute, it): member for it, member in vars(value).items()}
    return found

names = [it.name for it in pkgutil.walk_packages(aiokafka.__path__, "aiokafka.")]
modules = {name: importlib.import_module(name) for name in names}
before = contents()

from onceward.transport.kafka import Producer
from tests.support.kafka_clients import consuming, with_topics

async def main():
    settings = await with_topics(*sys.argv[1:])
    producer = Producer(settings)
    async with consuming(settings) as intake:
        await producer.send(settings.topics.actions, [(None, b"x", ())])
        await intake.gets(b"x")
        now = contents()
    await producer.close()
    changed = {name[-1] for name, it in before.items() if now[name] is not it}
    print(sorted(changed - {"_PRODUCER_CLIENT_ID_SEQUENCE"}))  # aiokafka counts its producers.

asyncio.run(main())
"""


def test_importing_and_running_leave_aiokafka_as_it_was(kafka, namespace):
    command = [sys.executable, "-c", PROGRAM, kafka, namespace]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90, check=False)
    assert done.stdout.splitlines()[-1:] == ["[]"], done.stdout + done.stderr
