"""Tests the connection, the topics and the permissions, without writing anything."""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.client import CoordinationType

from onceward.errors import OncewardError
from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka.connection import DENIED, administer
from onceward.transport.kafka.internals import client_of
from onceward.transport.kafka.publisher import relay_id
from onceward.transport.kafka.topics import (
    TopicState,
    ask_to_create,
    describe,
    journal_fault,
    loss_risk,
    new_topic,
    replicas_for,
)

WILL_BE_CREATED = "will be created"
_OPERATION_BITS = {"Read": 1 << 3, "Write": 1 << 4, "Delete": 1 << 6}


class CheckResult(NamedTuple):
    what: str
    ok: bool
    detail: str


async def check_kafka(
    settings: KafkaSettings, names: Iterable[str], *, checkpoints: bool = False
) -> list[CheckResult]:
    """One finding for each thing tested, the named topics among them."""
    wanted = list(names)
    findings = []
    try:
        async with administer(settings) as admin:
            found = await describe(admin, wanted)
            findings.append(CheckResult("Kafka", *await _judge_brokers(settings, admin)))
            for name in wanted:
                verdict = await _judge_topic(settings, admin, name, found[name], checkpoints)
                findings.append(CheckResult(f"topic {name}", *verdict))
            relay = relay_id(settings, 0)
            for what, kind, name in (
                ("group", CoordinationType.GROUP, settings.group),
                ("group", CoordinationType.GROUP, relay),
                ("transactional id", CoordinationType.TRANSACTION, relay),
            ):
                findings.append(CheckResult(f"{what} {name}", *await _judge_id(admin, kind, name)))
    except OncewardError as error:
        findings.append(CheckResult("Kafka", False, str(error)))
    return findings


async def _judge_brokers(settings: KafkaSettings, admin: AIOKafkaAdminClient) -> tuple[bool, str]:
    client = client_of(admin)
    brokers = client.cluster.brokers()
    if silent := [f"{it.host}:{it.port}" for it in brokers if not await client.ready(it.nodeId)]:
        return False, (
            f"Of its {len(brokers)} brokers, {', '.join(sorted(silent))} cannot be reached from "
            "here. Start it, or correct its advertised.listeners."
        )
    return True, f"{settings.kafka}: {len(brokers)} broker(s)"


async def _judge_topic(
    settings: KafkaSettings,
    admin: AIOKafkaAdminClient,
    name: str,
    state: TopicState,
    checkpoints: bool,
) -> tuple[bool, str]:
    topics = settings.topics
    needs = ["Read"] if name in (topics.actions, topics.control) else ["Read", "Write"]
    if name == topics.history:
        needs = ["Write"]
    if name == topics.journal and checkpoints:
        needs.append("Delete")
    if state.hidden:
        return False, f"Access is denied. Grant {' and '.join(needs)} on it."
    if state.missing:
        if not settings.kafka_create_topics:
            return False, "It does not exist. Create it, or turn on kafka_create_topics."
        if refusal := await _refusal_to_create(settings, admin, name):
            return False, f"It does not exist and Kafka would not create it ({refusal}). Create it."
        return True, WILL_BE_CREATED
    if lacking := [need for need in needs if not state.operations & _OPERATION_BITS[need]]:
        return False, f"Grant {' and '.join(lacking)} on it."
    if not state.led:
        return False, "A partition has no leader. Bring its brokers back."
    if name == topics.journal and (fault := await journal_fault(admin, name, state)):
        return False, fault
    if name == topics.dead and (risk := await loss_risk(admin, name)):
        return False, risk
    return True, f"{state.partitions} partition(s); {' and '.join(needs)} allowed"


async def _refusal_to_create(
    settings: KafkaSettings, admin: AIOKafkaAdminClient, name: str
) -> str | None:
    topic = new_topic(settings, name, await replicas_for(settings, admin, [name]))
    [(_, code, message)] = await ask_to_create(admin, [topic], only_ask=True)
    return (message or errors.for_code(code).__name__).rstrip(".") if code else None


async def _judge_id(admin: AIOKafkaAdminClient, kind: int, name: str) -> tuple[bool, str]:
    # Finding the coordinator needs Describe, which Read and Write imply. Testing those two
    # themselves would join the group or fence a running relay.
    for _ in range(50):  # A new cluster first has to create the coordinator's own topic.
        try:
            await client_of(admin).coordinator_lookup(kind, name)
        except DENIED:
            need = "Read" if kind == CoordinationType.GROUP else "Write"
            return False, f"Access is denied. Grant {need} on it."
        except errors.CoordinatorNotAvailableError:
            await asyncio.sleep(0.2)
        else:
            return True, "visible, and has a coordinator"
    return False, (
        "It has no coordinator. With fewer than three brokers, lower their "
        "offsets.topic.replication.factor and transaction.state.log.replication.factor and min.isr."
    )
