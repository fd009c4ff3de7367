"""The official CloudEvents SDKs as peers, over real Kafka: they write actions and read receipts."""

import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path

from aiokafka import AIOKafkaProducer
from cloudevents.core.bindings import kafka as binding
from cloudevents.core.v1.event import CloudEvent

from onceward.settings.kafka import KafkaSettings
from tests.handlers import cases
from tests.handlers.servers.running import node, npm_project
from tests.support.kafka_clients import read_all
from tests.support.kafka_server import COPY_JARS, JVM_FLAGS, find_java
from tests.support.sidecars import Fleet
from tests.support.tools import cache_dir, cache_lock, conda_tool, missing

SDKS = Path(__file__).with_name("sdks")
NOTE = "é😀"
MODES = ("binary", "structured")


def output_of(*command, input=None):
    done = subprocess.run(
        list(map(str, command)), input=json.dumps(input).encode(), capture_output=True, timeout=180
    )
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def java_peer():
    java, pom = find_java(), SDKS / "pom.xml"
    jars = cache_dir() / f"sdk-java-{hashlib.sha256(pom.read_bytes()).hexdigest()[:12]}"
    with cache_lock("sdk-java"):
        if not jars.exists():
            partial = jars.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            maven = conda_tool("mvn", "maven", "ONCEWARD_TEST_MAVEN")
            done = subprocess.run(
                [maven, "-B", "-q", "-f", pom, COPY_JARS, f"-DoutputDirectory={partial}"],
                env=os.environ | {"PATH": f"{java.parent}{os.pathsep}{os.environ['PATH']}"},
                capture_output=True,
                text=True,
                timeout=900,
            )
            if done.returncode:
                missing("The CloudEvents Java SDK", f"Maven said:\n{done.stdout[-1500:]}")
            partial.rename(jars)
    return [java, *JVM_FLAGS, "-cp", f"{jars}/*", SDKS / "Peer.java"]


def python_records():
    for mode, write in zip(
        MODES, (binding.to_binary_event, binding.to_structured_event), strict=True
    ):
        attributes = {"id": mode, "source": "/python", "type": "invoice.paid", "specversion": "1.0"}
        attributes["datacontenttype"] = "application/json"
        message = write(CloudEvent(attributes, {"invoice": f"python-{mode}", "note": NOTE}))
        yield list(message.headers.items()), message.value


def javascript_records(peer):
    for record in output_of(*peer, "write"):
        headers = [(name, value.encode()) for name, value in record["headers"].items()]
        yield headers, record["value"].encode()


async def test_each_sdk_writes_actions_in_both_modes_and_reads_every_receipt(
    kafka, redis_url, namespace, tmp_path, scripted
):
    java, javascript = java_peer(), [node(), npm_project(SDKS, "sdk-javascript") / "peer.js"]
    plugins = {"webhook": cases.webhook(scripted).section}
    invoices = [f"{sdk}-{mode}" for sdk in ("java", "javascript", "python") for mode in MODES]
    with Fleet(kafka, redis_url, namespace, tmp_path, plugins=plugins) as fleet:
        fleet.start()
        async with AIOKafkaProducer(bootstrap_servers=kafka) as producer:
            for headers, value in [*python_records(), *javascript_records(javascript)]:
                await producer.send_and_wait(f"{namespace}.actions", value, headers=headers)
        by_java = output_of(*java, kafka, namespace, len(invoices))
        records = await read_all(KafkaSettings(kafka=kafka), f"{namespace}.outbox")

    delivered = sorted((it["data"]["invoice"], it["data"]["note"]) for it in scripted.taken)
    assert delivered == [(invoice, NOTE) for invoice in invoices], fleet.logs()

    as_text = [
        {"headers": {name: v.decode() for name, v in it.headers}, "value": it.value.decode()}
        for it in records
    ]
    by_javascript = output_of(*javascript, "read", input=as_text)
    messages = [binding.KafkaMessage(dict(it.headers), it.key, it.value) for it in records]
    by_python = [
        {"id": it.get_id(), "type": it.get_type(), "data": it.get_data()}
        for it in map(binding.from_kafka_event, messages)
    ]
    readings = [
        {it["id"]: it["data"] for it in events if it["type"] == "onceward.receipt"}
        for events in (by_java, by_javascript, by_python)
    ]
    assert readings[0] == readings[1] == readings[2]
    endings = sorted((it["action"]["key"], it["state"]) for it in readings[0].values())
    assert endings == [(invoice, "succeeded") for invoice in invoices]
