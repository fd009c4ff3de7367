import pytest

from onceward.core.rules import admission
from onceward.errors import BadInput
from onceward.testing import Sidecar
from tests.rules.test_handlers import performing


async def test_versions_cannot_grow_a_record_without_end(bank, monkeypatch):
    monkeypatch.setattr(admission, "MAX_ENTRIES_TO_REPLACE", 5)
    later = "2099-01-01T00:00:00Z"
    async with Sidecar(performing(bank.effect("a"))) as sidecar:
        for version in range(5):
            action = await sidecar.submit("t", {"k": 1}, actionversion=version, notbefore=later)
        with pytest.raises(BadInput, match="takes no new version"):
            await sidecar.submit("t", {"k": 1}, actionversion=5, notbefore=later)
        assert (await sidecar.get(action)).history == action.history
