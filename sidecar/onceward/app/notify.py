"""The setting `notify`, turned into a handler that posts as the `webhook` handler does."""

import asyncio
import logging
from contextvars import ContextVar
from typing import Any

from msgspec import convert
from msgspec.structs import replace
from pydantic import ValidationError

from onceward import Context, NotApplied, Rejected, current_send, effect, handler
from onceward.core import noticetext
from onceward.core.notices import News
from onceward.core.record import NOTICE
from onceward.core.text import iso
from onceward.errors import SetupError
from onceward.plugins.catalog import Catalog
from onceward.runtime.engine import Engine
from onceward.runtime.notifier import ALARM, KEPT_MS, Audience, Notifier
from onceward.runtime.paging import load
from onceward.runtime.telemetry import log
from onceward.secrets import describe
from onceward.settings.model import Settings
from onceward.store.records import unpack
from onceward_handlers import webhook
from onceward_handlers.common.actions import Payload
from onceward_handlers.common.outcomes import Ambiguous, Meaning
from onceward_handlers.common.web import Destination, Web

_TIMEOUT_S = 10
_ALARM_AT_SEND = 3
_REFUSALS: dict[int, Meaning] = {400: "rejected", 413: "rejected", 422: "rejected"}
"""These are about one message, which must not hold up the next."""
_PLAIN = {"parse": "none", "unfurl_links": False, "allowed_mentions": {"parse": ()}}
_posting = ContextVar("posting", default=False)
# The client logs each request's URL, and an application that embeds us may keep that log.
logging.getLogger("httpx2").addFilter(lambda _: not _posting.get())


class _Hook(Destination):
    secret: list[webhook.SigningSecret]


def hooks_of(settings: Settings) -> dict[str, _Hook]:
    hooks = {}
    for name, it in settings.notify.items():
        given = it.model_dump(include=set(_Hook.model_fields))
        try:
            hooks[name] = _Hook.model_validate(given | {"url": it.url.get_secret_value()})
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            where = ".".join(["notify", name, *map(str, problem["loc"][:1])])
            raise SetupError(f"{where}: {problem['msg'].removeprefix('Value error, ')}") from None
    return hooks


def notifier_of(settings: Settings, engine: Engine) -> Notifier:
    hooks = hooks_of(settings)
    webs = {name: Web(hook, _TIMEOUT_S) for name, hook in hooks.items()}
    local = f"http://localhost:{8474 if settings.embedded else settings.http_address[1]}"

    async def body_of(key: str, to: str, at: str, event: str, **data: Any) -> Payload | None:
        """The action is read for each send, so an erasure or a new `conceal` is respected."""
        console = (settings.notify[to].console or local).rstrip("/").removesuffix("/console")
        data |= {"namespace": settings.namespace, "url": f"{console}/console/"}
        if id := data.pop("id", None):
            await engine.pinned.refresh()
            if not (found := (await load(engine.store, [id])).records):
                return None
            found[0].conceal += engine.key_rules.concealed(found[0].handler_type)
            data |= noticetext.about(found[0], engine.policy)
            data["url"] += f"actions/{id}"
        if hooks[to].secret:
            return {"type": f"{NOTICE}.{event}", "timestamp": at, "data": data}
        (own,) = await engine.store.load([key[8:]])
        may_have_it = own and any(it.open for it in unpack(own).steps[-1].sends[:-1])
        return {"text": noticetext.chat_text(event, data, bool(may_have_it)), **_PLAIN}

    @effect(provider=NOTICE, timeout=_TIMEOUT_S + 5, settle=0, key_window=2 * KEPT_MS / 1000)
    async def post(key: str, message: Payload) -> None:
        to, number, body, status = message["to"], current_send().number, None, 0
        _posting.set(True)
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                if body := await body_of(key, **message):
                    answer = await webhook.post(webs[to], hooks[to].secret, key, body)
                    status = answer.status
                    webhook.require_delivered(answer, _REFUSALS)
        except Rejected:  # Raised on, it would leave an earlier send open, and block the queue.
            engine.observer.alarm(ALARM, f"{to} refused a notice: HTTP {status}")
        except Exception as error:
            # An answer may quote the message, which must not be stored.
            why = f"HTTP {status}" if status else describe(error)
            why += ", with no sign of delivery" if isinstance(error, Ambiguous) else ""
            if number >= _ALARM_AT_SEND:
                engine.observer.alarm(ALARM, f"a notice to {to} failed {number} times: {why}")
            else:
                log.warning("a notice is sent again", to=to, reason=why)
            if body and status in (0, 504) and not isinstance(error, NotApplied):
                raise Ambiguous(why) from None
            asked_s = error.retry_after_ms / 1000 if isinstance(error, NotApplied) else 0
            raise NotApplied(why, retry_after=max(asked_s, min(number**2, 300))) from None

    @handler("notice", uses=[post, *[web.client for web in webs.values()]])
    async def tell(ctx: Context, payload: Payload) -> None:
        news = convert(payload, News)
        for n, message in enumerate(news.messages()):
            await ctx.perform(post, {"to": news.to, "at": iso(news.round)} | message, step=str(n))

    tell.type, tell._rule = NOTICE, replace(tell._rule, type=NOTICE)  # No user may declare it.
    audiences = {to: Audience(it.when, it.types, it.scopes) for to, it in settings.notify.items()}
    return Notifier(engine, Catalog([tell]), audiences, alone=settings.embedded)
