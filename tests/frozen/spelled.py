"""A store whose actions are named by keys as their producers spelled them.

Commit 876f464 wrote the fixture, with `python -m tests.frozen.spelled FILE`.
"""

import asyncio
import gzip
import json
import sys
import tempfile
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

from pydantic import BaseModel

from onceward import effect, handler
from onceward.plugins.catalog import Catalog
from onceward.transport.cloudevents import complete, decode
from onceward.transport.message import Message
from tests.frozen import stored

LATER = "2099-01-01T00:00:00Z"
DONE, RETIRED, WAITING, TWICE = (f"6F1C0B52-77AA-4C1E-9D3B-0A5E4F7C2B1{n}" for n in "ABCD")


class Order(BaseModel):
    order: UUID


class Slot(BaseModel):
    room: int
    at: datetime
    price: Decimal


class Shop:
    def __init__(self):
        self.ledger = []

        @effect(timeout=10, settle=0)
        async def send(key: str, action: str) -> None:
            self.ledger.append(action)

        def sending(type, payload, **options):
            async def run(ctx, _: payload):
                await ctx.perform(send, ctx.action_id)

            return handler(type, **options)(run)

        self.catalog = Catalog(
            [
                sending("charge", Order, key="order"),
                sending("book", Slot, key=("room", "at", "price")),
                sending("ship", dict),
                sending("mail", dict, key="reference"),
                sending("note", dict, consequence="low"),
            ]
        )


def short(type, data, **attributes):
    body = json.dumps(complete({"type": type, "data": data, **attributes}, "/fixture"))
    return decode(Message("actions", 0, 0, body.encode()))


def binary(type, **attributes):
    given = {"specversion": "1.0", "id": "1", "source": "/fixture", "type": type} | attributes
    headers = tuple((f"ce_{name}", value.encode()) for name, value in given.items())
    return decode(Message("actions", 0, 0, b"{}", headers))


def events():
    return {
        "done": short("charge", {"order": DONE}),
        "retired": short("charge", {"order": RETIRED}),
        "waiting": short("charge", {"order": WAITING}, notbefore=LATER),
        "first of two": short("charge", {"order": TWICE}),
        "second of two": short("charge", {"order": TWICE.lower()}),
        "odd": short("book", {"room": "07", "at": "2030-01-01 10:00+01:00", "price": "9.50"}),
        "as text": short("book", {"room": "8", "at": "2030-01-01T09:00:00Z", "price": "9"}),
        "quoted key": binary("ship", actionkey='"K-1"'),
        "quoted id": binary("note", id='"n-1"'),
        "traced": short("note", {"text": "hi"}, correlationid="ticket-7"),
        "unscoped": short("mail", {"reference": "R-1"}),
        "scoped": short("mail", {"reference": "R-2"}, actionscope="acme"),
    }


async def _write(file):
    with tempfile.TemporaryDirectory() as data:
        settings, shop, ids = stored.settings_of("sqlite", Path(data)), Shop(), {}
        async with stored.running(settings, shop) as sidecar:
            for name, event in events().items():
                ids[name] = (await sidecar.node.admitter.admit(event, "fixture")).record.id
            await asyncio.sleep(2)
            assert sorted(shop.ledger) == sorted({*ids.values()} - {ids["waiting"]})
            await sidecar.engine.submit(ids["retired"], stored._retire_now)
            fixture = {"ids": ids, "store": await stored.save("sqlite", settings)}
    with gzip.GzipFile(file, "xb", mtime=0) as out:
        out.write(json.dumps(fixture).encode())


if __name__ == "__main__":
    asyncio.run(_write(sys.argv[1]))
