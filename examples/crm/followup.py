"""A follow-up that is sent only while the CRM can be trusted and the customer has not replied."""

from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlencode

import httpx2
from pydantic import BaseModel

from onceward import Context, Subject, checks, effect, handler, resource, verifier, verify


class CrmConfig(BaseModel):
    url: str


@resource
async def crm(config: CrmConfig) -> AsyncIterator[httpx2.AsyncClient]:
    async with httpx2.AsyncClient(base_url=config.url, trust_env=False, timeout=30) as client:
        yield client


async def get(path: str, **query: str) -> Any:
    return (await crm().get(path, params=query)).raise_for_status().json()


async def post(path: str, **body: Any) -> Any:
    return (await crm().post(path, json=body)).raise_for_status().json()


class FollowUp(BaseModel):
    contact: str
    campaign: str
    replies_seen: int
    """How many replies the agent saw when it decided to write."""
    discount: int = 0
    approve_within: float = 3600


class Message(BaseModel):
    contact: str
    text: str
    replies_seen: int


@effect(timeout=10, settle=1, provider="crm")
async def send_message(key: str, message: Message) -> dict[str, Any]:
    return await post("/messages", key=key, contact=message.contact, text=message.text)


@send_message.lookup
async def find_messages(key: str, message: Message) -> list[dict[str, Any]]:
    return [it for it in await get("/messages", key=key) if it["key"] == key]


@send_message.check
async def no_reply_since(key: str, message: Message) -> checks.Verdict:
    url = "/view?" + urlencode({"contact": message.contact})
    return await checks.field_unchanged(crm(), url, "replies", message.replies_seen)


@handler("crm.followup", key="campaign", scope="contact", depends_on=["crm"], policy="2026-12")
async def follow_up(ctx: Context, it: FollowUp) -> dict[str, Any]:
    """Send a contact one follow-up for a campaign."""
    # A model would draft this, differently each time. `remember` keeps the first draft.
    text = await ctx.remember("draft", lambda: f"Hello {it.contact}, any news on {it.campaign}?")
    if it.discount:
        await ctx.approval(f"Offer {it.contact} {it.discount}% off", expires=it.approve_within)
    message = Message(contact=it.contact, text=text, replies_seen=it.replies_seen)
    return await ctx.perform(send_message, message)


class Gap(BaseModel):
    since: int


@effect(timeout=10, settle=1, provider="crm")
async def start_backfill(key: str, gap: Gap) -> dict[str, Any]:
    return await post("/backfills", key=key, since=gap.since)


@start_backfill.lookup
async def find_backfills(key: str, gap: Gap) -> list[dict[str, Any]]:
    return [it for it in await get("/backfills", key=key) if it["key"] == key]


@handler("crm.backfill")
async def backfill(ctx: Context, gap: Gap) -> dict[str, Any]:
    """Copy the replies that the sync missed. A repair is an action like any other."""
    return await ctx.perform(start_backfill, gap)


@verifier("crm", owner="crm-oncall", mapping="v3")
async def verify_crm(subject: Subject) -> list[verify.Finding]:
    """That the backfill succeeded proves nothing, so read what is really there."""
    mailbox = await get("/mailbox", contact=subject.scope)
    contacts = await get("/contacts", contact=subject.scope)
    view = await get("/view", contact=subject.scope)
    contact = contacts[0]
    replies = contact["replies"]
    return [
        verify.identity(expected=subject.scope, found=[it["id"] for it in contacts]),
        verify.mapping(expected="v3", found=contact["mapping"]),
        verify.authority(expected={"replies": "mailbox"}, found=contact["owners"]),
        verify.order(reply["at"] for reply in replies),
        verify.coverage(expected=[it["id"] for it in mailbox], found=[it["id"] for it in replies]),
        verify.surface(source={"replies": len(replies)}, seen=view),
    ]
