"""Payments and refunds at Stripe, through its SDK."""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import httpx2
import stripe
from pydantic import BaseModel, Field

from onceward import Accepted, Handler, NotApplied, Rejected, current_send, effect, handler
from onceward_handlers.common import outcomes
from onceward_handlers.common.actions import Budgets, Names, cap, dependencies
from onceward_handlers.common.config import Closed, Reference, Seconds, Text, Timeout
from onceward_handlers.common.web import MAX_PAGES, Destination, HeaderSecret, Url, Web

_KEY_WINDOW_S = 24 * 3600
_RECENT_PAGES = 10  # Stripe lists the newest first.
_KEY_FIELD = "onceward_key"
_STATUSES: dict[int, outcomes.Meaning] = {
    400: "rejected",
    402: "rejected",
    403: "not_applied",
    404: "rejected",
}
_MOVED_NONE = ("requires_payment_method", "canceled", "failed")

_Service = stripe.PaymentIntentService | stripe.RefundService
_Owner = dict[str, str]


class Config(Destination):
    url: Url = "https://api.stripe.com"
    api_key: HeaderSecret
    account: str | None = Field(default=None, pattern=r"^acct_\w+$")
    max_amount: int | None = Field(default=None, ge=1)
    timeout: Timeout = 30
    # How late a request may show in a list. Resends do not wait for this.
    settle: Seconds = Field(default=3600, le=12 * 3600)
    depends_on: Names = Field(default=[])
    payment_budgets: Budgets = Field(default=[])
    refund_budgets: Budgets = Field(default=[])


class Payment(Closed):
    reference: Reference
    customer: str = Field(pattern=r"^cus_[A-Za-z0-9_]{1,250}$")
    payment_method: str = Field(pattern=r"^(pm|card|src)_[A-Za-z0-9_]{1,250}$")
    amount: int = Field(strict=True, ge=1, description="In the currency's smallest unit.")
    currency: str = Field(pattern=r"^[a-z]{3}$")
    description: Text | None = Field(default=None, max_length=1000)


class Refund(Closed):
    reference: Reference
    payment_intent: str = Field(pattern=r"^pi_[A-Za-z0-9_]{1,250}$")
    amount: int = Field(strict=True, ge=1, description="In the currency's smallest unit.")


class Movement(BaseModel):
    id: str
    status: str
    amount: int
    currency: str


class _Transport(stripe.HTTPClient):
    """Gives the SDK the client that all handlers use, with its limits and no retries."""

    name = "httpx2"

    def __init__(self, web: Web) -> None:
        super().__init__()
        self._web = web

    async def request_async(
        self, method: str, url: str, headers: Mapping[str, str], post_data: str | None = None
    ) -> tuple[bytes, int, Mapping[str, str]]:
        call = self._web.read if method == "get" else self._web.write
        answer = await call(method.upper(), httpx2.URL(url), headers, (post_data or "").encode())
        return answer.body, answer.status, answer.headers


def build(section: Any) -> Iterator[Handler]:
    config = Config.model_validate(section)
    web = Web(config, config.timeout)
    stripe.enable_telemetry = False
    api = stripe.StripeClient(
        config.api_key.get_secret_value(),
        stripe_account=config.account,
        base_addresses={"api": config.url.rstrip("/")},
        max_network_retries=0,
        http_client=_Transport(web),
    ).v1
    intents, refunds = _Ledger(api.payment_intents), _Ledger(api.refunds)
    at_stripe = effect(
        provider="stripe", timeout=config.timeout, settle=config.settle, key_window=_KEY_WINDOW_S
    )

    @at_stripe
    async def payment(key: str, order: Payment) -> Movement | None:
        """Charge a customer's saved payment method."""
        limit(order.amount)
        # Stripe refuses an empty description, and the action would fail for good.
        fields = {name: it for name, it in order if it and name != "reference"}
        fields |= {"confirm": True, "off_session": True}
        return await intents.create(key, {"customer": order.customer}, order.reference, fields)

    @payment.lookup
    async def find_payments(key: str, order: Payment) -> list[Movement]:
        return await intents.find(key, {"customer": order.customer})

    @at_stripe
    async def refund(key: str, order: Refund) -> Movement | None:
        """Give back a payment, or a part of it."""
        limit(order.amount)
        fields = order.model_dump(exclude={"reference"})
        return await refunds.create(
            key, {"payment_intent": order.payment_intent}, order.reference, fields
        )

    @refund.lookup
    async def find_refunds(key: str, order: Refund) -> list[Movement]:
        return await refunds.find(key, {"payment_intent": order.payment_intent})

    def limit(amount: int) -> None:
        if config.max_amount and amount > config.max_amount:
            raise Rejected(f"the amount is over max_amount ({config.max_amount})")

    cap(payment, config.payment_budgets, Payment.model_fields)
    cap(refund, config.refund_budgets, Refund.model_fields)
    held_by = dependencies(config.depends_on, Payment)

    declare = partial(handler, key="reference", uses=[web.client])
    yield declare("stripe.payment.create", depends_on=held_by)(payment.as_handler())
    yield declare("stripe.refund.create")(refund.as_handler())


class _Ledger:
    """Stripe's payments, or its refunds. `owner` narrows the list to a customer or a payment."""

    def __init__(self, service: _Service) -> None:
        self._service = service
        # The keys that Stripe lately rejected. Forgetting one costs an `unknown`, and no more.
        self._rejected: deque[str] = deque(maxlen=10_000)

    async def create(self, key: str, owner: _Owner, reference: str, fields: Any) -> Movement:
        is_resend = current_send().number > 1
        if is_resend:
            await self._refuse_to_revive(key, owner)
        fields |= {"metadata": {_KEY_FIELD: key, "onceward_reference": reference}}
        try:
            made = _movement(await self._service.create_async(fields, {"idempotency_key": key}))
        except (stripe.IdempotencyError, stripe.APIError):
            raise  # Even with a 400: the key has been used, or it was not Stripe that answered.
        except stripe.StripeError as error:
            status = 429 if isinstance(error, stripe.RateLimitError) else error.http_status or 0
            if _STATUSES.get(status) == "rejected":
                self._rejected.append(key)
            reason = f"HTTP {status} {error.code or type(error).__name__}: {error.user_message}"
            outcomes.require_applied(status, error.headers or {}, reason, _STATUSES)
            raise
        if is_resend:  # Stripe replays its first answer, whatever has happened since.
            made = _movement(await self._service.retrieve_async(made.id))
        if made.status in _MOVED_NONE:
            self._rejected.append(key)
            raise Rejected(f"{made.id} is {made.status}")
        if made.status != "succeeded":
            raise Accepted(f"{made.id} is {made.status}")
        return made

    async def find(self, key: str, owner: _Owner) -> list[Movement]:
        """Only Stripe's own refusal proves absence.

        Stripe may complete a request at any time after it answered 500, and a reply that was lost
        may have been a 500. So an empty list proves nothing, and the key window allows the resend.
        """
        found, is_whole = await self._list(key, owner, MAX_PAGES)
        if not is_whole:
            raise ValueError(f"the list has more than {MAX_PAGES} pages")
        if all(map(_never_tried, found)) and key not in self._rejected:
            raise outcomes.Ambiguous("Stripe shows no outcome, but may yet complete the request")
        for it in found:
            if it.status not in ("succeeded", *_MOVED_NONE):
                raise outcomes.Ambiguous(f"{it.id} is {it.status}; recheck once it has ended")
        return [_movement(it) for it in found if it.status == "succeeded"]

    async def _refuse_to_revive(self, key: str, owner: _Owner) -> None:
        """A bank debit can fail days later, when Stripe would take its key for a new one."""
        try:
            found, _ = await self._list(key, owner, _RECENT_PAGES)
        except Exception as error:
            raise NotApplied(f"the list could not be read before the resend: {error}") from None
        for it in found:
            is_old = time.time() - getattr(it, "created", time.time()) > _KEY_WINDOW_S / 2
            if is_old and it.status in _MOVED_NONE:
                raise Rejected(f"{it.id} is {it.status}")

    async def _list(self, key: str, owner: _Owner, most_pages: int) -> tuple[list[Any], bool]:
        """What has the key, and whether the list was read to its end. Stripe's search lags."""
        query: Any = {**owner, "limit": 100}
        found = []
        for _ in range(most_pages):
            page = await self._service.list_async(query)
            found += [it for it in page.data if _key_of(it) == key]
            if not page.has_more:
                return found, True
            query["starting_after"] = page.data[-1].id
        return found, False


def _never_tried(thing: Any) -> bool:
    """A payment whose confirmation broke off has the status of a declined one, but no error."""
    error = getattr(thing, "last_payment_error", "a refund has none")
    return thing.status == "requires_payment_method" and error is None


def _key_of(thing: Any) -> str | None:
    return getattr(thing.metadata, _KEY_FIELD, None)


def _movement(thing: Any) -> Movement:
    return Movement.model_validate(thing, from_attributes=True)
