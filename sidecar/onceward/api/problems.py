"""Every error as an RFC 9457 answer."""

from collections.abc import Mapping
from functools import partial
from http import HTTPStatus

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from onceward.access import Denied
from onceward.api.models import Problem
from onceward.app.serving import STATUSES
from onceward.errors import BadInput, OncewardError, Unavailable
from onceward.runtime.admit import Conflict
from onceward.runtime.telemetry import log
from onceward.secrets import scrub

MEDIA_TYPE = "application/problem+json"

_HEADERS = {
    401: {"www-authenticate": 'Bearer realm="onceward"'},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class Overloaded(OncewardError):
    """A limit is reached. Nothing of the request was done."""


def answer_to(error: Exception, correlation: str = "") -> Response:
    problem = partial(_problem, correlation)
    match error:
        case Denied():
            return problem(error.status, error.code, str(error))
        case Conflict():
            return problem(409, error.code, str(error), id=error.action_id, fields=error.fields)
        case BadInput():
            return problem(STATUSES.get(error.code, 422), error.code, str(error))
        case Overloaded():
            return problem(429, "overloaded", f"{error}; nothing was done, so send it again later")
        case Unavailable():
            cause = str(error).rstrip(".")
            return problem(503, "unavailable", f"{cause}; it is safe to send this again")
        case HTTPException(status_code=404):
            where = "actions go to /v1/actions, and the console is at /console/"
            return problem(404, "no_route", f"there is no such route; {where}")
        case HTTPException(status_code=405):
            return problem(405, "no_route", "use a method that `Allow` lists", error.headers)
    log.error("a request failed", exc_info=error)
    return problem(500, "internal", "Onceward failed on this request; its log has the cause")


def _problem(
    correlation: str,
    status: int,
    code: str,
    detail: str,
    headers: Mapping[str, str] | None = None,
    *,
    id: str | None = None,
    fields: list[str] | None = None,
) -> Response:
    problem = Problem(
        type="about:blank",
        title=HTTPStatus(status).phrase,
        status=status,
        detail=scrub(detail),
        code=code,
        id=id,
        fields=fields,
        correlationid=correlation,
    )
    return Response(
        msgspec.json.encode(problem), status, headers or _HEADERS.get(status), MEDIA_TYPE
    )
