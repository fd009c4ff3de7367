"""The shop's charges, made to depend on a CRM that a repair mends and a verifier clears."""

from onceward import Context, Subject, handler, verifier, verify
from tests.support.shop import Order, charge, charge_blindly, charge_by_key

EFFECTS = {"lookup": charge, "dedup": charge_by_key, "writeonly": charge_blindly}


def _gated(kind):
    @handler(f"gated.{kind}", key="order", scope="customer", depends_on=["crm"], uses=[EFFECTS])
    async def charge_once_verified(ctx: Context, order: Order) -> dict:
        return await ctx.perform(EFFECTS[kind], order)

    return charge_once_verified


with_lookup, with_key_window, write_only = map(_gated, EFFECTS)


@handler("crm.resync", key="order")
async def resync(ctx: Context, order: Order) -> dict:
    return await ctx.perform(charge, order)


@verifier("crm")
async def verify_crm(subject: Subject) -> list[verify.Finding]:
    others = ("mapping", "authority", "order", "coverage", "surface")
    return [
        verify.identity(expected=1, found=[subject.repair_result["id"]]),
        *(verify.not_applicable(aspect, "the CRM holds one object") for aspect in others),
    ]
