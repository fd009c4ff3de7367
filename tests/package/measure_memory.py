"""Prints a sidecar's resident memory and CPU use, idle and working off a backlog. Linux only."""

import os
import re
import tempfile
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

from tests.support.kafka_server import KafkaServer
from tests.support.provider import Act, Provider
from tests.support.redis_server import RedisServer
from tests.support.sidecars import Fleet
from tests.support.sidecars_topics import order

IDLE_S = 15
BACKLOGS = ((5000, 1000), (600, 100_000))
"""Actions, and bytes of payload in each."""


def cpu_s(sidecar):
    fields = Path(f"/proc/{sidecar.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_mib(sidecar):
    status = Path(f"/proc/{sidecar.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) // 1024


def measure(fleet, layout):
    fleet.env["SHOP_TIMEOUT"] = 60
    pods = {roles: fleet.start(roles=roles) for roles in layout}
    before = {roles: cpu_s(it) for roles, it in pods.items()}
    time.sleep(IDLE_S)
    for roles, it in pods.items():
        millicores = (cpu_s(it) - before[roles]) / IDLE_S * 1000
        print(f"{roles}, idle: {peak_mib(it)} MiB, {millicores:.0f} millicores", flush=True)
    total = 0
    for count, size in BACKLOGS:
        fleet.topics.send(order("lookup", f"{size}-{n}", note="x" * size) for n in range(count))
        fleet.receipts(total := total + count, timeout_s=600)
        for roles, it in pods.items():
            print(f"{roles}, {count} actions of {size} bytes: {peak_mib(it)} MiB", flush=True)


def main():
    with ExitStack() as stack:
        kafka = os.environ.get("ONCEWARD_TEST_KAFKA")
        kafka = kafka or stack.enter_context(KafkaServer()).bootstrap
        redis, provider = stack.enter_context(RedisServer()), stack.enter_context(Provider())
        provider.script = lambda _: Act(delay_s=0.2)  # So that sends fill every slot.
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for layout in (["consumer,worker,relay"], ["worker", "consumer,relay"]):
            where = (kafka, redis.url, f"memory-{uuid.uuid4().hex[:8]}", folder, provider)
            defaults = {"lease": None, "kafka_session_timeout": None, "kafka_partitions": 6}
            with Fleet(*where, durability="journal", **defaults) as fleet:
                measure(fleet, layout)


if __name__ == "__main__":
    main()
