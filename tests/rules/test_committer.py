import asyncio

from onceward.testing import Sidecar
from tests.rules.test_handlers import performing


async def test_a_change_that_cannot_be_encoded_takes_no_other_with_it(bank):
    def believing(text):
        return lambda change: setattr(change.record, "belief", text)

    async with Sidecar(performing(bank.effect("a"))) as sidecar:
        ids = [(await sidecar.run(await sidecar.submit("t", {"k": k}))).id for k in range(3)]
        engine, texts = sidecar._host.node.engine, ["before", "\ud800", "after"]
        commits = [engine.submit(id, believing(it)) for id, it in zip(ids, texts, strict=True)]
        outcomes = await asyncio.gather(*commits, return_exceptions=True)
        assert [isinstance(it, UnicodeError) for it in outcomes] == [False, True, False]
        assert [it.belief for it in await engine.records(ids)] == ["before", "", "after"]
