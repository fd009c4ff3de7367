"""Text messages through Twilio's Messages API, settled by its signed status callbacks."""

import base64
import hmac
import re
from collections.abc import Iterator
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from pydantic import AfterValidator, BaseModel, Field

from onceward import (
    Accepted,
    Context,
    Handler,
    Incoming,
    Receiver,
    Rejected,
    Report,
    Secret,
    current_send,
    effect,
    handler,
    receiver,
)
from onceward_handlers.common.actions import Names, dependencies
from onceward_handlers.common.config import Closed, Reference, Seconds, Text, Timeout
from onceward_handlers.common.outcomes import Meaning
from onceward_handlers.common.web import FORM, Auth, Destination, Url, Web

_STATUSES: dict[int, Meaning] = {400: "rejected", 403: "not_applied", 404: "not_applied"}
# An undelivered message went to the carrier and is billed, and `sent` may have come before it.
_LEFT = ("sent", "delivered", "partially_delivered", "undelivered", "read")
_NEVER_LEFT = ("failed", "canceled")


def _usable_by_twilio(url: str) -> str:
    if "?" in url:
        raise ValueError("leave out the query, which is where the external key goes")
    if "_" in urlsplit(url).netloc:  # It would answer 400, and every message would fail for good.
        raise ValueError("Twilio refuses a host name with an underscore; use another")
    return url


def _sender(text: str) -> str:
    if not re.fullmatch(r"\+[1-9]\d{1,14}|MG[0-9a-f]{32}|[A-Za-z0-9 ]{1,11}", text):
        raise ValueError('give a number in quotes ("+15005550006"), a sender id or an MG… service')
    return text


class Config(Destination):
    url: Url = "https://api.twilio.com"
    account_sid: str = Field(pattern=r"^[A-Za-z0-9-]{1,64}$")
    auth_token: Secret
    sender: Annotated[str, AfterValidator(_sender)]
    callback_url: Annotated[Url, AfterValidator(_usable_by_twilio)]
    allowed_prefixes: list[Annotated[str, Field(pattern=r"^\+[0-9]+$")]] = Field(default=[])
    timeout: Timeout = 15
    settle: Seconds = 60
    callback_within: Seconds = Field(default=3600, gt=0)
    depends_on: Names = Field(default=[])


class Message(Closed):
    reference: Reference
    to: str = Field(pattern=r"^\+[1-9][0-9]{1,14}$", description="One number, in E.164 form.")
    text: Text = Field(min_length=1, max_length=1600)


class Sent(BaseModel):
    sid: str
    status: str


def build(section: Any) -> Iterator[Handler | Receiver]:
    config = Config.model_validate(section)
    web = Web(config, config.timeout, Auth(username=config.account_sid, password=config.auth_token))
    url = web.at(f"/2010-04-01/Accounts/{config.account_sid}/Messages.json")
    sender_field = "MessagingServiceSid" if len(config.sender) == 34 else "From"

    @effect(
        provider="sms",
        timeout=config.timeout,
        settle=config.settle,
        callback_within=config.callback_within,
    )
    async def message(key: str, request: Message) -> Sent | None:
        if config.allowed_prefixes and not request.to.startswith(tuple(config.allowed_prefixes)):
            raise Rejected("the number starts with none of allowed_prefixes")
        form = {
            "To": request.to,
            "Body": request.text,
            sender_field: config.sender,
            "StatusCallback": f"{config.callback_url}?key={key}&send={current_send().number}",
        }
        answer = await web.write("POST", url, FORM, urlencode(form).encode())
        answer.require_applied(_STATUSES)
        raise Accepted(f"queued as {answer.json()['sid']}")

    held_by = dependencies(config.depends_on, Message)

    @handler("sms.message.send", key="reference", depends_on=held_by, uses=[web.client])
    async def send_message(ctx: Context, request: Message) -> Sent | None:
        """Send one text message to one number."""
        return await ctx.perform(message, request)

    @receiver("sms")
    async def status_callback(request: Incoming) -> Report | None:
        pairs = parse_qsl(request.body.decode(errors="replace"), keep_blank_values=True)
        _require_signature(config, request, pairs)
        return _report(dict(parse_qsl(request.query)), dict(pairs))

    yield from (send_message, status_callback)


def _require_signature(config: Config, request: Incoming, pairs: list[tuple[str, str]]) -> None:
    """The signature covers the URL, so it also binds the callback to its external key."""
    given = request.headers.get("x-twilio-signature", "").encode(errors="replace")
    fields = "".join(name + value for name, value in sorted(set(pairs)))
    token = config.auth_token.get_secret_value().encode()
    parts = urlsplit(config.callback_url)
    host = parts.netloc.removesuffix(f":{parts.port}")
    port = parts.port or (443 if parts.scheme == "https" else 80)
    for netloc in (host, f"{host}:{port}"):  # Twilio signs the URL with or without its port.
        signed = f"{parts._replace(netloc=netloc).geturl()}?{request.query}{fields}"
        digest = hmac.digest(token, signed.encode(errors="replace"), "sha1")
        if hmac.compare_digest(base64.b64encode(digest), given):
            return
    if "x-twilio-webhooks-signature-settings" in request.headers:
        raise PermissionError("it is signed with a shared key; have Twilio use the auth token")
    raise PermissionError("the signature is wrong; check auth_token and callback_url")


def _report(query: dict[str, str], form: dict[str, str]) -> Report | None:
    try:
        key, send = query["key"], int(query["send"])
        sent = Sent(sid=form["MessageSid"], status=form["MessageStatus"])
    except KeyError as error:
        raise ValueError(f"the callback lacks {error}") from None
    if sent.status in _LEFT:
        return Report(key, "applied", send, sent.model_dump())
    if sent.status in _NEVER_LEFT:
        code = form.get("ErrorCode") or "none"
        return Report(key, "rejected", send, reason=f"{sent.sid} {sent.status}, error code {code}")
    return None
