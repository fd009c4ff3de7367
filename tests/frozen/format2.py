"""A namespace with all that format 2 can hold. `python -m tests.frozen.format2` saves it.

Steps store the module of their effect, so these effects must stay in this module.
"""

import asyncio
import gzip
import json
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from os import environ
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel

from onceward import Budget, action, current_send, effect, handler
from onceward.app.importing import Importer
from onceward.core import indexes
from onceward.core.rules.operator import Decision
from onceward.plugins.catalog import Catalog, declared_in
from onceward.store.records import unpack
from onceward.transport.keyfile import KeyRow
from onceward.transport.message import Event
from tests.frozen import stored
from tests.notices.conftest import Receiver
from tests.support.kafka_server import KafkaServer
from tests.support.redis_server import RedisServer

FOLDER = Path(__file__).with_name("format2")
NAMES = [kind + ending for kind in stored.KINDS for ending in ("", "-encrypted")]
PAUSES = [Decision("ana", "stocktaking"), Decision("ben", "a strike")]
LARGE = " ".join(map(str, range(2000)))
PARCELS = [f"parcel-{n}" for n in range(20)]


class AnyCase(BaseModel):
    order: Annotated[str, AfterValidator(str.lower)]


class Shop(stored.Shop):
    def __init__(self, ledger=None):
        super().__init__(ledger)
        fated = ledger is None
        self.declared = [order for _, order in self.ledger if order.startswith("declared")]

        async def send(key: str, order: str) -> str:
            self.ledger.append([key, order])
            return order

        terms = {"timeout": 120, "settle": 0}
        pack = effect(**terms, name="pack", provider="warehouse")(send)
        ship = effect(**terms, name="ship", provider="carrier")(send)
        credit = effect(**terms, name="credit", provider="bank")(send)
        credit.budgets(lambda key, order: [Budget("credits", amount=40, limit=100)])
        bonus = effect(**terms, name="bonus", provider="bank")(send)
        bonus.budgets(lambda key, order: [Budget("bonuses", amount=1, limit=5, per=86_400)])

        @handler("shop.stall", key="order")
        async def stall(ctx, payload):
            await ctx.perform(pack, payload["order"])
            if fated:
                raise RuntimeError("a fault in the handler")

        @handler("shop.bulk", key="order")
        async def bulk(ctx, payload):
            label = await ctx.remember("label", lambda: LARGE if fated else "")
            packed = [await ctx.perform(pack, it, step=it) for it in PARCELS]
            await ctx.perform(ship, payload["order"])
            return [payload["note"], label, packed]

        @handler("shop.credit", key="order")
        async def give_credit(ctx, payload):
            await ctx.perform(credit, payload["order"])

        @handler("shop.bonus", key="order")
        async def give_bonus(ctx, payload: AnyCase):
            await ctx.perform(bonus, payload.order)

        @action("shop.refund", key="order", **terms)
        async def refund(order: str) -> str:
            await send(current_send().key, order)
            if fated and order.startswith("declared"):
                await asyncio.Event().wait()
            return order

        @refund.lookup
        async def find_refunds(key: str) -> list[str]:
            return [order for sent, order in self.ledger if sent == key]

        own = [stall, bulk, give_credit, give_bonus, *declared_in(refund)]
        self.catalog = Catalog([*self.catalog.handlers.values(), *own])


@contextmanager
def receiving():
    with Receiver() as receiver:
        threading.Thread(target=receiver.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield receiver
        finally:
            receiver.shutdown()


def settings_of(name, folder, kafka, redis_url, receivers, **more):
    kind, _, encrypted = name.partition("-")
    if encrypted:
        (folder / "data.key").write_text("ab" * 32)
        more["data_key_file"] = folder / "data.key"
    more |= {"notify": {name: it.signed for name, it in receivers.items()}}
    more |= {"limits": {"*": {"ramp": 0}}, "max_attempts": 3, "backoff": 0.05}
    (data := folder / "data").mkdir()
    return stored.settings_of(kind, data, kafka, redis_url, **more)


async def propose(sidecar, type, order, **data):
    event = Event(order, "/fixture", f"shop.{type}", {"order": order} | data)
    return await sidecar.node.admitter.admit(event, "fixture")


async def eventually(read):
    async with asyncio.timeout(90):
        while not (found := await read()):
            await asyncio.sleep(0.05)
    return found


async def reach(sidecar, type, order, condition):
    """The action's record, once it has that state or passes that test."""

    async def read():
        record = await sidecar.node.operations.find(f"shop.{type}", order)
        return (condition(record) if callable(condition) else record.state == condition) and record

    return await eventually(read)


async def load(sidecar, ids):
    """The engine would leave out records that are no actions."""
    return [unpack(it) for it in await sidecar.engine.store.load(ids)]


async def notices_to(sidecar, receiver):
    ids = [it.id for it in await sidecar.engine.store.scan(indexes.NOTICES, limit=100)]
    return [it for it in await load(sidecar, ids) if it.lane.endswith(f"/{receiver}")]


async def _fill(sidecar):
    engine = sidecar.engine
    for pause in PAUSES:
        await sidecar.node.operations.pause("provider:carrier", pause, force=True)
    await sidecar.node.brakes.refresh()
    importer = Importer(engine, await engine.key_rules.get("shop.credit"), None)
    rows = [
        KeyRow("1", {"order": "imported"}, b'"cr_1"'),
        KeyRow("2", {"order": "imported-bare"}, b""),
    ]
    assert all([it.taken async for it in importer.run(iter(rows), stored.DECISION, dry=False)])
    for type, order, data, condition in [
        ("stall", "stalled", {}, "stalled"),
        ("bulk", "split", {"note": LARGE}, lambda it: it.wait),
        ("credit", "budgeted", {}, "succeeded"),
        ("bonus", "ALIASED", {}, "succeeded"),
        ("refund", "refunded", {}, "succeeded"),
    ]:
        await propose(sidecar, type, order, **data)
        await reach(sidecar, type, order, condition)
    for n in range(10):  # An intent shares admission's commit only if no claim is under way.
        shared = (await propose(sidecar, "refund", f"declared-{n}")).record.open_step
        await reach(sidecar, "refund", f"declared-{n}", lambda it: it.open_step)
        if shared:
            break
    assert shared
    await stored.fill(sidecar)

    async def all_is_told():
        untold = any(await engine.store.count([indexes.UNTOLD]))
        (round,) = await engine.store.facts(0, ["notices"])
        resting = json.loads(round.value or "{}").get("phase") == "resting"
        notices = await notices_to(sidecar, "up")
        return resting and not untold and notices and all(it.terminal for it in notices)

    await eventually(all_is_told)


async def _write(name, kafka):
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer() as server,
        receiving() as up,
        receiving() as down,
    ):
        down.answer = lambda request: 503
        shop, receivers = Shop(), {"up": up, "down": down}
        settings = settings_of(name, Path(folder), kafka, server.url, receivers, shutdown_timeout=1)
        async with stored.running(settings, shop) as sidecar:
            await _fill(sidecar)
            files = {it.name: it.read_text() for it in settings.data_dir.glob("store.id")}
            store = await stored.save(name.partition("-")[0], settings)
    fixture = {"ledger": shop.ledger, "store": store, "files": files}
    (FOLDER / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(fixture).encode(), mtime=0))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    with ExitStack() as stack:
        broker = environ.get("ONCEWARD_TEST_KAFKA") or stack.enter_context(KafkaServer()).bootstrap
        for name in NAMES:
            asyncio.run(_write(name, broker))
