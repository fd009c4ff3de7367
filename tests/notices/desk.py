"""Handlers that come to need a person in the way that their payload asks for."""

from pydantic import BaseModel

from onceward import Context, NotApplied, Rejected, effect, handler


class Job(BaseModel):
    ref: str
    customer: str = "acme"
    how: str = "unknown"
    text: str = "the line went dead"


@effect(timeout=30, settle=0, provider="desk")
async def send(key: str, job: Job) -> None:
    if job.how == "unknown":
        raise ConnectionError(job.text)
    if job.how == "stalled":
        raise NotApplied(job.text)


@effect(timeout=30, settle=0, provider="desk")
async def reserve(key: str, job: Job) -> None: ...


@reserve.undo(timeout=30, settle=0)
async def release(key: str, job: Job, result: None) -> None:
    raise Rejected(job.text)


async def work(ctx: Context, job: Job) -> None:
    if job.how == "approval":
        for step in ("first", "second"):
            await ctx.approval(f"{step}: {job.text}", expires=3600)
            await ctx.perform(send, job, step=step)
    elif job.how == "alarm":
        await ctx.perform(reserve, job)
        raise Rejected("sold out")
    else:
        await ctx.perform(send, job)


plain = handler("desk.job", key="ref", scope="customer", depends_on=["crm"])(work)
private = handler("desk.private", key="ref", scope="customer", conceal=["key"])(work)
