"""A namespace with an action in every state, and how to save and restore each kind of store.

Steps store the module of their effect, so the shop's effects must stay in this module.
"""

import asyncio
import base64
import gzip
import json
import sqlite3
import uuid
from contextlib import asynccontextmanager, closing
from pathlib import Path

import redis

from onceward import Accepted, NotApplied, Rejected, effect, handler
from onceward.app.sidecar import Sidecar
from onceward.core.control import IncidentData
from onceward.core.rules import endings
from onceward.core.rules.operator import Decision
from onceward.plugins.catalog import Catalog
from onceward.settings.kafka import Topics
from onceward.settings.load import load_settings
from onceward.store.journal.protocols import Part
from onceward.transport.kafka import ensure_topics
from onceward.transport.kafka.journal import KafkaLog
from onceward.transport.message import Event

KINDS = ("sqlite", "redis", "journal")
YEARS = 9 * 365 * 86400
DECISION = Decision("operator", "for the fixture")

STATES = {
    **{it: it for it in ("pending", "awaiting_approval", "quarantined", "running", "reconciling")},
    **{it: it for it in ("unknown", "succeeded", "failed", "canceled", "superseded", "expired")},
    "unverifiable": "unverifiable",
    "behind": "pending",
    "retired": "succeeded",
    "unpublished": "succeeded",
}
"""By key. `behind` waits for its turn behind `unknown`, and `retired` is a tombstone."""


class Shop:
    def __init__(self, ledger=None):
        """Without a ledger to go on from, each order meets the fate that its key names."""
        self.ledger = ledger or []
        fated = ledger is None

        async def send(key: str, order: str) -> dict:
            if fated and order == "pending":
                raise NotApplied("busy", retry_after=20)
            if order == "failed":
                raise Rejected("declined")
            self.ledger.append([key, order])
            if fated and order == "running":
                await asyncio.Event().wait()
            if fated and order in ("reconciling", "unknown", "unverifiable"):
                raise Accepted if order == "reconciling" else ConnectionResetError
            return {"charged": order}

        terms = {"timeout": 120, "settle": 0, "provider": "psp"}
        charge, post = effect(**terms, name="charge")(send), effect(**terms, name="post")(send)
        text = effect(**terms, name="text", callback_within=YEARS)(send)
        charge.lookup(lambda key, _: [{"charged": it[1]} for it in self.ledger if it[0] == key])
        effects = {"reconciling": text, "unknown": post, "unverifiable": post}

        @handler("shop.charge", key="order", scope="customer", ordered=True, depends_on=_depends)
        async def charge_order(ctx, payload):
            order = await ctx.remember("order", lambda: payload["order"])
            if order == "awaiting_approval":
                await ctx.approval("Charge it", expires=YEARS)
            return await ctx.perform(effects.get(order, charge), order)

        @handler("shop.note", key="order", consequence="low")
        async def note(ctx, payload):
            return await ctx.perform(post, payload["order"])

        self.catalog = Catalog([charge_order, note])


def _depends(payload):
    return ["crm"] if payload["order"] == "quarantined" else []


def customer(key):
    return "unknown" if key == "behind" else key


def event(key, **attributes):
    data = {"order": key, "customer": customer(key), "cents": 2**70}
    return Event(uuid.uuid4().hex, "/fixture", "shop.charge", data, attributes=attributes)


def incident(status):
    return IncidentData(dependency="crm", incident="sync-1", status=status)


def settings_of(kind, folder, kafka=None, redis_url=None, **more):
    """The namespace is part of every id, so it is fixed. The topics are new each time."""
    flags = {"namespace": f"stored-{kind}", "name": "pod-1", "lease": 2, "retention": 10 * YEARS}
    if kind == "sqlite":
        flags |= {"embedded": True, "data_dir": folder}
    else:
        own = uuid.uuid4().hex
        flags |= {f"topic_{use}": f"{own}.{use}" for use in Topics._fields}
        flags |= {"kafka": kafka, "kafka_group": own, "kafka_partitions": 1, "redis": redis_url}
        flags["durability"] = "journal" if kind == "journal" else "fsync"
    return load_settings(flags | {"start_timeout": 60} | more, {})


@asynccontextmanager
async def running(settings, shop):
    sidecar = Sidecar(settings, shop.catalog)
    try:
        await sidecar.start()
        yield sidecar
    finally:
        await sidecar.stop()


async def until(sidecar, key, state):
    id = await sidecar.node.operations.id_by_name("shop.charge", key, customer(key))
    async with asyncio.timeout(90):
        while (record := await sidecar.engine.record(id)).state != state:
            await asyncio.sleep(0.05)
    return record


async def fill(sidecar):
    node, engine = sidecar.node, sidecar.engine
    await node.operations.report_incident(incident("open"), "monitor")
    await node.operations.cancel_by_name("shop.charge", "canceled", "canceled", "agent", "")
    await node.operations.cancel_by_name("shop.note", "unarrived", "", "agent", "")
    attributes = {
        "superseded": {"notbefore": "2099-01-01T00:00:00Z"},
        "expired": {"expirytime": "2001-01-01T00:00:00Z"},
    }
    for key in list(STATES)[:-1]:
        await node.admitter.admit(event(key, **attributes.get(key, {})), "fixture")
    unverifiable = await until(sidecar, "unverifiable", "unknown")
    await node.operations.resolve(unverifiable.id, DECISION, "unverifiable")
    superseded = await until(sidecar, "superseded", "pending")
    await engine.submit(superseded.id, lambda it: endings.stop(it, endings.State.SUPERSEDED, "new"))
    retired = await until(sidecar, "retired", "succeeded")
    await engine.submit(retired.id, _retire_now)
    await asyncio.sleep(3)
    node._relay.finish()
    await asyncio.wait([node._duties["relay/0"]])
    await node.admitter.admit(event("unpublished"), "fixture")
    for key, state in STATES.items():
        await until(sidecar, key, state)


def _retire_now(change):
    assert change.record.terminal
    change.retire = "tombstone"


def fixture(format, name):
    path = Path(__file__).parent / f"format{format}/{name}.json.gz"
    return json.loads(gzip.decompress(path.read_bytes()))


def _text(value):
    return base64.b64encode(value).decode()


async def save(kind, settings):
    if kind == "sqlite":
        with closing(sqlite3.connect(settings.data_dir / "store.sqlite")) as live:
            live.execute("VACUUM INTO ?", [str(copy := settings.data_dir / "copy")])
        return _text(copy.read_bytes())
    if kind == "redis":
        with redis.Redis.from_url(settings.redis.get_secret_value()) as client:
            lasting = [key for key in client.scan_iter() if client.ttl(key) == -1]
            return {_text(key): _text(client.dump(key)) for key in lasting}
    log = KafkaLog(settings)
    saved = {}
    for part in Part:
        pages = [page async for page in log.read(part, await log.end(part))]
        saved[part.name] = [_text(value) for page in pages for _, value in page]
    await log.close()
    return saved


async def restore(kind, settings, saved):
    if kind == "sqlite":
        (settings.data_dir / "store.sqlite").write_bytes(base64.b64decode(saved))
    elif kind == "redis":
        with redis.Redis.from_url(settings.redis.get_secret_value()) as client:
            for key, value in saved.items():
                client.restore(base64.b64decode(key), 0, base64.b64decode(value))
    else:  # Redis stays empty, so all of it must come from the journal.
        await ensure_topics(settings, [settings.topics.journal])
        log = KafkaLog(settings)
        for name, values in saved.items():
            await log.append(Part[name], [base64.b64decode(value) for value in values])
        await log.close()
