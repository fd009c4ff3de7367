import pytest

from onceward import handler
from onceward.core.change import MAX_CONTENT_BYTES
from onceward.core.jsonvalue import MAX_BYTES
from onceward.core.rules import admission
from onceward.errors import BadInput
from onceward.testing import Sidecar
from tests.rules.test_handlers import outcome, performing


async def test_versions_cannot_grow_a_record_without_end(bank, monkeypatch):
    monkeypatch.setattr(admission, "MAX_ENTRIES_TO_REPLACE", 5)
    later = "2099-01-01T00:00:00Z"
    async with Sidecar(performing(bank.effect("a"))) as sidecar:
        for version in range(5):
            action = await sidecar.submit("t", {"k": 1}, actionversion=version, notbefore=later)
        with pytest.raises(BadInput, match="takes no new version"):
            await sidecar.submit("t", {"k": 1}, actionversion=5, notbefore=later)
        assert (await sidecar.get(action)).history == action.history


@pytest.mark.parametrize("grows_by", ["requests", "remembered values"])
async def test_an_action_cannot_outgrow_a_record_of_the_journal(bank, grows_by):
    upload, page, kept = bank.effect("upload"), "x" * (MAX_BYTES - 100), set()

    @handler("t", key="k", uses=[upload])
    async def handle(ctx, _):
        for n in range(40):
            if grows_by == "requests":
                await ctx.perform(upload, page, step=f"page-{n}")
            else:
                await ctx.remember(f"page-{n}", lambda: page)
            kept.add(n)

    action = await outcome(handle, max_attempts=1)
    assert (action.state, len(kept)) == ("stalled", MAX_CONTENT_BYTES // MAX_BYTES)
    assert "split it into several actions" in action.reason
