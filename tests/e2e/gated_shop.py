"""The shop's charges, made to depend on a CRM that a repair mends and a verifier reads."""

from onceward import Context, Subject, handler, verifier
from onceward.core.rules.gate import Finding
from onceward.plugins.verifiers import ASPECTS
from tests.support.shop import Order, charge, charge_blindly, charge_by_key, shop

EFFECTS = {"lookup": charge, "dedup": charge_by_key, "writeonly": charge_blindly}


def _gated(kind):
    @handler(f"gated.{kind}", key="order", scope="customer", depends_on=["crm"], uses=[EFFECTS])
    async def charge_once_verified(ctx: Context, order: Order) -> dict:
        return await ctx.perform(EFFECTS[kind], order)

    return charge_once_verified


with_lookup, with_key_window, write_only = map(_gated, EFFECTS)


@handler("crm.resync", key="order")
async def resync(ctx: Context, order: Order) -> dict:
    await ctx.perform(charge, order)
    return {"action": ctx.action_id}


@verifier("crm")
async def verify_crm(subject: Subject) -> list[Finding]:
    await shop().call("GET", "lookup", "verification")
    return [Finding(aspect, bool(subject.repair_result)) for aspect in ASPECTS]
