"""Loaded by schemathesis in its own process."""

from contextlib import suppress

import schemathesis

from onceward.api.models import MAX_WAIT_S


@schemathesis.hook
def before_call(context, case, kwargs):
    """A wait or a stream lasts as long as it is asked to, so shorten each that is valid."""
    query = dict(case.query or {})
    if case.path == "/v1/changes" and query.get("wait") in (None, [], {}):
        query["wait"] = 0
    wait = query.get("wait")
    with suppress(TypeError, ValueError):
        if 0 <= float(wait[0] if isinstance(wait, list) and len(wait) == 1 else wait) <= MAX_WAIT_S:
            case.query = query | {"wait": 0.01}
