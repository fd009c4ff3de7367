"""A provider's own callbacks, handed to the plugin that can check their signature."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from onceward.access import Denied, check_origin
from onceward.api.problems import Overloaded
from onceward.api.routing import Api, convert, read_body, route
from onceward.core import jsonvalue
from onceward.core.control import CallbackData
from onceward.errors import BadInput, Unavailable
from onceward.plugins import resources
from onceward.plugins.effects import ANYTHING
from onceward.plugins.receivers import Incoming, Receiver, Report
from onceward.runtime import calls
from onceward.runtime.operations import callback_of
from onceward.runtime.telemetry import log
from onceward.secrets import describe

MAX_RECEIVING = 64
RECEIVER_TIMEOUT_MS = 10_000


@route("POST", "/v1/callbacks/{provider}", None, {204: None})
async def receive_callback(api: Api, request: Request) -> Response:
    """Take a callback in the provider's own format. Its signature is its credential.

    The answer is 204 once what it reports is durable.
    """
    check_origin(request.headers)
    api.require_started()
    node, provider = api.sidecar.node, request.path_params["provider"]
    receiver = node.catalog.receivers.get(provider)
    if receiver is None:
        raise BadInput("not_found", f"no plugin receives the callbacks of {provider[:80]!r}")
    query = request.scope["query_string"].decode("latin-1")
    incoming = Incoming(query, dict(request.headers), await read_body(request))

    if report := await _ask(api, receiver, incoming):
        callback = callback_of(convert(report, CallbackData, "the report"))
        await node.operations.report(callback, provider, provider=provider, any_result=True)
    return Response(status_code=204)


async def _ask(api: Api, receiver: Receiver, incoming: Incoming) -> dict[str, Any] | None:
    """What a receiver raises may hold the right signature, so no caller is shown it."""
    if api.callbacks >= MAX_RECEIVING:
        raise Overloaded(f"{MAX_RECEIVING} callbacks are being read")
    api.callbacks += 1
    token = resources.opened.set(api.sidecar.node.clients)
    try:
        report = await calls.read(receiver._function, incoming, timeout_ms=RECEIVER_TIMEOUT_MS)
        if not isinstance(report, Report | None):
            raise TypeError(f"it returned a {type(report).__name__}, not a Report or None")
        return _fields_of(report) if report else None
    except PermissionError:
        log.warning("a callback has a wrong signature", provider=receiver.provider)
        raise Denied(403, "the callback's signature is wrong") from None
    except ValueError as error:
        log.warning("a callback is malformed", provider=receiver.provider, error=describe(error))
        raise BadInput("bad_request", "the callback is malformed; the log says how") from None
    except Exception as error:
        log.error("a receiver failed", provider=receiver.provider, error=describe(error))
        raise Unavailable("the receiver failed") from None
    finally:
        resources.opened.reset(token)
        api.callbacks -= 1


def _fields_of(report: Report) -> dict[str, Any]:
    """Its result may be of any type that an effect returns, such as a model."""
    try:
        result = jsonvalue.loads(ANYTHING.dump(report.result), keep_scale=True)
    except ValueError as error:  # The plugin's fault, and no malformed callback.
        raise TypeError(f"its result {error}") from None
    return vars(report) | {"result": result, "reason": report.reason[:1000]}


ROUTES = [receive_callback]
