"""Text messages through Twilio's Messages API, settled by signed callbacks or by their SID."""

import base64
import hmac
import re
from collections.abc import Iterator
from itertools import product
from typing import Annotated, Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter

from onceward import (
    Accepted,
    Handler,
    Incoming,
    Receiver,
    Rejected,
    Report,
    Secret,
    current_send,
    effect,
    receiver,
)
from onceward_handlers.common.actions import Fixed
from onceward_handlers.common.config import Closed, Reference, Seconds, Text, Timeout
from onceward_handlers.common.outcomes import Meaning
from onceward_handlers.common.web import FORM, Auth, Destination, Url, Web

_STATUSES: dict[int, Meaning] = {400: "rejected", 403: "not_applied", 404: "not_applied"}
_DELIVERED = ("delivered", "partially_delivered", "read")
_NOT_DELIVERED = ("undelivered", "failed", "canceled")
_RETRIES = "rc=5&rp=all"
"""Twilio's connection overrides. By default it repeats a callback only after a failed connect."""
_URL: TypeAdapter[str] = TypeAdapter(Url)


def _usable_by_twilio(text: str) -> str:
    """The URL with its connection overrides, which follow a `#`."""
    url, _, overrides = text.partition("#")
    _URL.validate_python(url)
    if not re.fullmatch(r"(\w+=[\w,.-]+(&\w+=[\w,.-]+)*)?", overrides, re.ASCII):
        raise ValueError(f"after # come Twilio's connection overrides, such as {_RETRIES}")
    if "?" in url:
        raise ValueError("leave out the query, which is where the external key goes")
    if "_" in urlsplit(url).netloc:  # It would answer 400, and every message would fail for good.
        raise ValueError("Twilio refuses a host name with an underscore; use another")
    return f"{url}#{urlencode(dict(parse_qsl(f'{_RETRIES}&{overrides}')), safe=',')}"


def _sender(text: str) -> str:
    if not re.fullmatch(r"\+[1-9]\d{1,14}|MG[0-9a-f]{32}|[A-Za-z0-9 ]{1,11}", text):
        raise ValueError('give a number in quotes ("+15005550006"), a sender id or an MG… service')
    return text


class Config(Destination, Fixed):
    url: Url = "https://api.twilio.com"
    account_sid: str = Field(pattern=r"^[A-Za-z0-9-]{1,64}$")
    auth_token: Secret
    sender: Annotated[str, AfterValidator(_sender)]
    callback_url: Annotated[str, AfterValidator(_usable_by_twilio)]
    allowed_prefixes: list[Annotated[str, Field(pattern=r"^\+[0-9]+$")]] = Field(default=[])
    timeout: Timeout = 15
    settle: Seconds = 60
    callback_within: Seconds = Field(default=3600, gt=0)


class Message(Closed):
    reference: Reference
    to: str = Field(pattern=r"^\+[1-9][0-9]{1,14}$", description="One number, in E.164 form.")
    text: Text = Field(min_length=1, max_length=1600)


class Sent(BaseModel):
    sid: str
    status: str


class _Resource(BaseModel):
    """A message as the API and the callbacks describe it."""

    sid: str = Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")
    status: str
    error_code: int | str | None = None


def build(section: Any) -> Iterator[Handler | Receiver]:
    config = Config.model_validate(section)
    web = Web(config, config.timeout, Auth(username=config.account_sid, password=config.auth_token))
    messages = f"/2010-04-01/Accounts/{config.account_sid}/Messages"
    callback_url, _, overrides = config.callback_url.partition("#")
    sender_field = "MessagingServiceSid" if len(config.sender) == 34 else "From"

    @effect(
        provider="sms",
        timeout=config.timeout,
        settle=config.settle,
        callback_within=config.callback_within,
    )
    async def message(key: str, request: Message) -> Sent | None:
        """Send one text message to one number."""
        if config.allowed_prefixes and not request.to.startswith(tuple(config.allowed_prefixes)):
            raise Rejected("the number starts with none of allowed_prefixes")
        form = {
            "To": request.to,
            "Body": request.text,
            sender_field: config.sender,
            "StatusCallback": f"{callback_url}?key={key}&send={current_send().number}#{overrides}",
        }
        answer = await web.write("POST", web.at(f"{messages}.json"), FORM, urlencode(form).encode())
        answer.require_applied(_STATUSES)
        sid = _Resource.model_validate(answer.json()).sid
        raise Accepted(f"queued as {sid}", reference=sid)

    @message.poll
    async def fetch(key: str, sid: str) -> Report:
        answer = await web.read("GET", web.at(f"{messages}/{quote(sid, safe='')}.json"))
        found = _Resource.model_validate(answer.expect(200).json())
        if found.sid != sid:
            raise ValueError(f"the answer for {sid} is about {found.sid}")
        # Some carriers never report a delivery, and this one has had `settle` to report a failure.
        return _report(key, None, found, applied=(*_DELIVERED, "sent"))

    @receiver("sms")
    async def status_callback(request: Incoming) -> Report:
        pairs = parse_qsl(request.body.decode(errors="replace"), keep_blank_values=True)
        _require_signature(config, request, pairs)
        query, form = dict(parse_qsl(request.query)), dict(pairs)
        try:
            key, send = query["key"], int(query["send"])
            sid, status = form["MessageSid"], form["MessageStatus"]
        except KeyError as error:
            raise ValueError(f"the callback lacks {error}") from None
        told = _Resource(sid=sid, status=status, error_code=form.get("ErrorCode"))
        return _report(key, send, told, applied=_DELIVERED)

    yield config.declare("sms.message.send", message, Message, uses=[web.client])
    yield status_callback


def _require_signature(config: Config, request: Incoming, pairs: list[tuple[str, str]]) -> None:
    """The signature covers the URL, so it also binds the callback to its external key."""
    given = request.headers.get("x-twilio-signature", "").encode(errors="replace")
    fields = "".join(name + value for name, value in sorted(set(pairs)))
    token = config.auth_token.get_secret_value().encode()
    parts = urlsplit(config.callback_url)
    host = parts.netloc.removesuffix(f":{parts.port}")
    port = parts.port or (443 if parts.scheme == "https" else 80)
    # The URL may be signed with or without its port, and with or without its overrides.
    for netloc, fragment in product((host, f"{host}:{port}"), ("", parts.fragment)):
        url = parts._replace(netloc=netloc, query=request.query, fragment=fragment)
        signed = url.geturl() + fields
        digest = hmac.digest(token, signed.encode(errors="replace"), "sha1")
        if hmac.compare_digest(base64.b64encode(digest), given):
            return
    if "x-twilio-webhooks-signature-settings" in request.headers:
        raise PermissionError("it is signed with a shared key; have Twilio use the auth token")
    raise PermissionError("the signature is wrong; check auth_token and callback_url")


def _report(key: str, send: int | None, message: _Resource, applied: tuple[str, ...]) -> Report:
    sid, status = message.sid, message.status
    if status in applied:
        return Report(key, "applied", send, Sent(sid=sid, status=status).model_dump())
    if status in _NOT_DELIVERED:
        reason = f"{sid} {status}, error code {message.error_code or 'none'}"
        return Report(key, "rejected", send, reason=reason)
    return Report(key, "accepted", send, reference=sid)
