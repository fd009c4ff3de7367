"""The provider as an HTTP server, for `python -m uvicorn`. Any request is a charge."""

import orjson

from benchmarks.systems import provider


async def app(scope: dict, receive, send) -> None:
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body")
    reply = orjson.dumps(await provider.charge(orjson.loads(body)["order"]))
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(reply))]
    await send({"type": "http.response.start", "status": 201, "headers": headers})
    await send({"type": "http.response.body", "body": reply})
