"""localstripe on 127.0.0.1, in memory, with two things of Stripe's that it lacks.

It filters payment intents by customer. And it replays an Idempotency-Key, but only for an API key
that contains "replay", so that other tests see every repeated send as a duplicate.
"""

import sys

from aiohttp import web
from localstripe import resources, server

_answers = {}
_list_all = resources.PaymentIntent._api_list_all


def list_by_customer(url, customer=None, **paging):
    found = _list_all(url, **paging)
    found._list = [it for it in found._list if customer in (None, it.customer)]
    return found


@web.middleware
async def replay(request, handler):
    key = request.headers.get("Idempotency-Key")
    if not key or "replay" not in request.headers.get("Authorization", ""):
        return await handler(request)
    if key not in _answers:
        _answers[key] = await handler(request)
    first = _answers[key]
    return web.Response(status=first.status, body=first.body, content_type="application/json")


resources.Store.dump_to_disk = lambda self: None
resources.PaymentIntent._api_list_all = staticmethod(list_by_customer)
server.app.middlewares.insert(0, replay)
web.run_app(server.app, host="127.0.0.1", port=int(sys.argv[1]), print=None)
