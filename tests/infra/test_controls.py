"""Two workers on a real Redis, and a search that is behind until the test lets it catch up."""

from onceward import effect, handler
from onceward.core.rules import samples
from onceward.runtime.sampler import lags
from tests.speed.pods import numbered, pods_on, send
from tests.support.kafka_clients import until


async def test_no_lost_reply_is_sent_again_while_the_search_is_behind(own_redis):
    ledger, indexed = [], []

    @effect(timeout=1, settle=0.1)
    async def create(key: str, ticket: dict) -> int:
        ledger.append(ticket["k"])
        if ticket["k"] % 10 in (2, 5, 9):
            raise ConnectionResetError
        return ticket["k"]

    @create.lookup
    async def search(key: str, ticket: dict) -> list[int]:
        return [it for it in indexed if it == ticket["k"]]

    @handler("ticket", key="k")
    async def file(ctx, ticket: dict) -> int:
        return await ctx.perform(create, ticket)

    async with pods_on(own_redis) as pods:
        one, other = [await pods.start(file, max_skew=0.25) for _ in range(2)]
        records = await send(one, "ticket", *numbered(10))
        records += await send(other, "ticket", *numbered(10, 10))

        async def all_wait_for_their_controls():
            found = await one.engine.records([it.id for it in records])
            errors = [it.open_step.last_error for it in found if it.open_step]
            return errors == [samples.NO_CONTROL_SHOWN] * 6 or len(ledger) > 20

        await until(all_wait_for_their_controls)
        indexed += ledger
        await pods.until("succeeded", 20)
        assert sorted(ledger) == list(range(20))
        assert pods.entries["alarm"] == 1
        assert [bool(it.alarmed) for it in await lags(other.engine)] == [True]
