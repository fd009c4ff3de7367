"""Signed deliveries in the Standard Webhooks format."""

import base64
import hmac
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from onceward import Context, Handler, Secret, effect
from onceward_handlers.common.actions import Action, Payload, cap
from onceward_handlers.common.config import Seconds, Timeout, Timing, by_provider
from onceward_handlers.common.outcomes import Meaning, Statuses
from onceward_handlers.common.web import JSON, Answer, Auth, Destination, Web, to_json

_STATUSES: dict[int, Meaning] = {**dict.fromkeys(range(200, 300), "applied"), 410: "rejected"}


def _key_bytes(secret: SecretStr) -> bytes:
    text = secret.get_secret_value().removeprefix("whsec_")
    return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)


def _usable(secret: SecretStr) -> SecretStr:
    try:
        size = len(_key_bytes(secret))
    except ValueError:
        size = 0
    if size < 24:
        raise ValueError("a secret is whsec_ and then at least 24 bytes in base64")
    return secret


SigningSecret = Annotated[Secret, AfterValidator(_usable)]


class Endpoint(Destination, Timing):
    secret: Annotated[
        list[SigningSecret],
        BeforeValidator(lambda given: given if isinstance(given, list) else [given]),
        Field(min_length=1),
    ]
    auth: Auth | None = None
    timeout: Timeout = 15
    settle: Seconds = 60
    statuses: Statuses = Field(default={})
    actions: dict[str, Action] = Field(min_length=1)


def build(section: Any) -> Iterator[Handler]:
    for name, endpoint in by_provider(Endpoint, section).items():
        web = Web(endpoint, endpoint.timeout, endpoint.auth)
        for type, action in endpoint.actions.items():
            yield _declare(type, action, name, endpoint, web)


async def post(web: Web, secrets: Sequence[SecretStr], key: str, message: Payload) -> Answer:
    body, id, sent_at = to_json(message), f"msg_{key}", str(int(time.time()))
    signed = f"{id}.{sent_at}.".encode() + body
    digests = [base64.b64encode(hmac.digest(_key_bytes(it), signed, "sha256")) for it in secrets]
    headers = {"webhook-id": id, "webhook-timestamp": sent_at}
    if digests:
        headers["webhook-signature"] = " ".join(f"v1,{it.decode()}" for it in digests)
    return await web.write("POST", web.url, JSON | headers, body)


def require_delivered(answer: Answer, statuses: Mapping[int, Meaning]) -> None:
    answer.require_applied({**_STATUSES, **statuses})
    if answer.status not in statuses:
        answer.require_no_failure()


def _declare(type: str, action: Action, provider: str, endpoint: Endpoint, web: Web) -> Handler:
    @effect(provider=provider, **endpoint.terms())
    async def deliver(key: str, message: Payload) -> Payload | None:
        require_delivered(await post(web, endpoint.secret, key, message), endpoint.statuses)
        return {"id": f"msg_{key}"}

    async def run(ctx: Context, payload: Payload) -> Payload | None:
        timestamp = await ctx.remember("timestamp", _now)
        return await ctx.perform(
            deliver, {"type": ctx.type, "timestamp": timestamp, "data": payload}
        )

    cap(deliver, action.budgets, action.fields, lambda message: message["data"])
    return action.declare(type, run, uses=[web.client])


async def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
