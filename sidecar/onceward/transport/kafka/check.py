"""Tests the connection, the topics and the permissions, without writing anything."""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.client import CoordinationType
from aiokafka.protocol.transaction import InitProducerIdRequest

from onceward.errors import OncewardError, SetupError
from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka.connection import DENIED, IDEMPOTENT, administer
from onceward.transport.kafka.internals import brokers_to_ask, client_of, requests_known
from onceward.transport.kafka.publisher import relay_id
from onceward.transport.kafka.topics import (
    TopicState,
    complete_topic,
    create,
    describe,
    how_to_create,
)

WILL_BE_CREATED = "will be created"
"""The start of the finding for a topic that no sidecar can have used."""
_REQUESTS = {
    "topic permissions (Metadata version 8)": [(3, 8)],
    "reading a topic's settings (DescribeConfigs)": [(32, 0)],
    "idempotent writes (InitProducerId)": [(22, 0)],
    "transactions": [(24, 0), (25, 0), (26, 0), (28, 0)],
    "stable offsets (OffsetFetch version 7)": [(9, 7)],
}
"""What we need of a broker, as the key and the least version of each request."""
_FOR_CHECKPOINTS = {"deleting old records (DeleteRecords)": [(21, 0)]}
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
            _require_requests(admin, checkpoints)
            found = await describe(admin, wanted)
            findings.append(CheckResult("Kafka", *await _judge_brokers(settings, admin)))
            for name in wanted:
                verdict = await _judge_topic(settings, admin, name, found[name], checkpoints)
                findings.append(CheckResult(f"topic {name}", *verdict))
            findings.append(CheckResult("idempotent writes", *await _judge_idempotence(admin)))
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
    needs = ["Read"] if name in settings.input_topics else ["Read", "Write"]
    if name == topics.history:
        needs = ["Write"]
    if name == topics.journal and checkpoints:
        needs.append("Delete")
    if state.hidden:
        return False, f"Access is denied. Grant {' and '.join(needs)} on it."
    if state.missing:
        if name in settings.kafka_intake:
            return False, "It does not exist. Correct the name in kafka_intake."
        if refused := await create(settings, admin, [name], dry_run=True):
            run = await how_to_create(settings, admin, name)
            return False, f"It does not exist, and cannot be created ({refused[name]}). Run: {run}"
        return True, WILL_BE_CREATED
    if lacking := [need for need in needs if not state.operations & _OPERATION_BITS[need]]:
        return False, f"Grant {' and '.join(lacking)} on it."
    if not state.led:
        return False, "A partition has no leader. Bring its brokers back."
    try:
        changes = await complete_topic(settings, admin, name, state, dry_run=True)
    except SetupError as error:
        return False, str(error)
    if changes:
        return (
            True,
            f"{WILL_BE_CREATED} in full, with {changes}"
            if changes.partitions
            else f"will get {changes}",
        )
    return True, f"{state.partitions} partition(s); {' and '.join(needs)} allowed"


def _require_requests(admin: AIOKafkaAdminClient, checkpoints: bool) -> None:
    client = client_of(admin)
    known = requests_known(client, brokers_to_ask(client)[0])
    if lacking := [
        what
        for what, requests in (_REQUESTS | (_FOR_CHECKPOINTS if checkpoints else {})).items()
        if any(known.get(key, (0, -1))[1] < version for key, version in requests)
    ]:
        raise SetupError(
            f"This service lacks {', '.join(lacking)}. Use a tier or a service that has the "
            "protocol of Kafka 2.5."
        )


async def _judge_idempotence(admin: AIOKafkaAdminClient) -> tuple[bool, str]:
    """It asks for a producer id, and never uses it."""
    client = client_of(admin)
    for _ in range(50):
        response = await client.send(brokers_to_ask(client)[0], InitProducerIdRequest(None, 1000))
        if not response.error_code:
            return True, "allowed"
        if issubclass(error := errors.for_code(response.error_code), DENIED):
            return False, f"Access is denied. Grant {IDEMPOTENT} on the cluster."
        if not error.retriable:
            break
        await asyncio.sleep(0.2)
    return False, f"The broker gives no producer id ({error.__name__}). See its log."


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
