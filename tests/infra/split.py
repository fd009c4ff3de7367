"""A Kafka leader that is cut off from its cluster, beside a Redis primary that was deposed.

Broker 1 leads the journal's markers, and loses its route to brokers 2 and 3. The sidecars reach all
three. Some stay on the old Redis primary, while another recovers the store on its replica.

It needs root and iproute2. Everything runs in three network namespaces of its own, which have no
link to the machine's.
"""

import asyncio
import json
import os
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException

import click
from aiokafka.admin import NewTopic

from onceward.errors import Unavailable
from onceward.settings.model import Settings
from onceward.transport.kafka.connection import administer
from onceward.transport.kafka.internals import client_of
from onceward.transport.kafka.topics import new_topic
from onceward.transport.kafka.wire import describe_topics
from tests.support.kafka_server import KafkaCluster
from tests.support.provider import Provider
from tests.support.redis_server import RedisServer
from tests.support.sidecars import Fleet, wait_for

INSIDE = "ONCEWARD_SOAK_NETNS"
SIDES = {"alone": "10.0.1", "rest": "10.0.2"}
DEPOSED = 3
WATCH_S = 12
"""How long the deposed sidecars get new orders after the recovery."""


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@contextmanager
def network():
    """Gives the name of the clients' namespace, which routes between the brokers' two."""
    hub = f"onceward{os.getpid()}"
    with ExitStack() as stack:
        for name in (hub, *[f"{hub}-{side}" for side in SIDES]):
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link set lo up")
        for side, net in SIDES.items():
            ip(f"-n {hub} link add {side} type veth peer name hub netns {hub}-{side}")
            for name, link, host in ((hub, side, 1), (f"{hub}-{side}", "hub", 2)):
                ip(f"-n {name} address add {net}.{host}/24 dev {link}")
                ip(f"-n {name} link set {link} up")
            ip(f"-n {hub}-{side} route add default via {net}.1")
        forward = "echo 1 > /proc/sys/net/ipv4/ip_forward"
        subprocess.run(["ip", "netns", "exec", hub, "sh", "-c", forward], check=True)
        yield hub


def run(rounds):
    """Inside the clients' namespace."""
    hub = os.environ[INSIDE]
    sides = {1: "alone", 2: "rest", 3: "rest"}
    places = {
        n: (f"{SIDES[it]}.2", ("ip", "netns", "exec", f"{hub}-{it}")) for n, it in sides.items()
    }
    with KafkaCluster(places) as cluster:
        kafka = ",".join(cluster.brokers[node].bootstrap for node in (2, 3))
        return [
            _round(hub, Settings(kafka=kafka, durability="journal", namespace=f"split{n}"))
            for n in range(rounds)
        ]


def _round(hub, settings):
    with ExitStack() as stack:
        folder = tempfile.mkdtemp(prefix="onceward-soak-")
        click.echo(f"logs: {folder}", err=True)
        wait_for(lambda: asyncio.run(_create_journal(settings)), "broker 1 to lead the markers")
        primary = stack.enter_context(RedisServer(appendonly="no", repl_diskless_sync_delay=0))
        replica = stack.enter_context(
            RedisServer(appendonly="no", replicaof=f"127.0.0.1 {primary.port}")
        )
        provider = stack.enter_context(Provider())
        fleet = stack.enter_context(
            Fleet(settings.kafka, primary.url, settings.namespace, folder, provider)
        )
        fleet.settings |= {"durability": "journal", "roles": "worker,relay", "start_timeout": 0}
        deposed = fleet.start_several(DEPOSED)
        heir = fleet.spawn(redis=replica.url)
        fleet.until(lambda: "replica" in heir.log, "a sidecar to wait for the replica")

        orders, stop = [], threading.Event()
        threads = [threading.Thread(target=_order, args=(it, orders, stop)) for it in deposed]
        for thread in threads:
            thread.start()
            stack.callback(thread.join)
        stack.callback(stop.set)
        fleet.until(lambda: len(provider.effects) > 10, "the first sends")

        blackhole = f"blackhole {SIDES['rest']}.0/24"
        ip(f"-n {hub}-alone route add {blackhole}")
        stack.callback(ip, f"-n {hub}-alone route delete {blackhole}")
        wait_for(lambda: asyncio.run(_marker_leader(settings)) in (2, 3), "a new leader")
        replica.call("REPLICAOF", "NO", "ONE")
        fleet.until(lambda: "recovered the store" in heir.log, "the recovery", 300)
        time.sleep(WATCH_S)
        stop.set()
        for sidecar in deposed:
            sidecar.kill()
        heir.ready()
        for name in orders:
            fleet.until(lambda name=name: _propose(heir, name, 30) == "succeeded", f"{name} to end")
        figures = {"orders": len(orders), "duplicates": len(provider.duplicates())}
        click.echo(json.dumps(figures), err=True)
        return figures


async def _create_journal(settings):
    configs = new_topic(settings, settings.topics.journal, 3).topic_configs
    topic = NewTopic(settings.topics.journal, -1, -1, {0: [2, 3, 1], 1: [1, 2, 3]}, configs)
    with suppress(Unavailable):
        async with administer(settings) as admin:
            if len((await admin.describe_cluster())["brokers"]) == 3:
                await admin.create_topics([topic])
    return await _marker_leader(settings) == 1


async def _marker_leader(settings):
    """As broker 2 has it."""
    with suppress(Unavailable):
        async with administer(settings) as admin:
            answer = await client_of(admin).send(2, describe_topics([settings.topics.journal]))
            return next((it[2] for it in answer.topics[0][3] if it[1] == 1), None)


def _order(sidecar, orders, stop):
    for number in range(10_000):
        if stop.wait(0.3):
            return
        orders.append(name := f"{sidecar.name}-{number}")
        _propose(sidecar, name, 0)


def _propose(sidecar, name, wait_s):
    """The action's state, or None."""
    body = json.dumps({"type": "shop.lookup", "data": {"order": name, "customer": "c"}})
    connection = HTTPConnection("127.0.0.1", sidecar.port, timeout=wait_s + 1)
    with closing(connection), suppress(OSError, HTTPException):
        connection.request(
            "POST", f"/v1/actions?wait={wait_s}", body, {"Content-Type": "application/json"}
        )
        return json.load(connection.getresponse()).get("state")
