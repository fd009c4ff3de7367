"""What format 1 stored under another spelling stays one action (R16)."""

import pytest

from onceward import handler
from onceward.audit.erasing import erase_scope
from onceward.core.rules.operator import Decision
from onceward.core.states import State
from onceward.errors import BadInput, SetupError
from onceward.runtime import keyrules
from onceward.runtime.search import Query, Search
from tests.frozen import spelled, stored
from tests.frozen.spelled import DONE, RETIRED, WAITING, binary, short
from tests.frozen.test_format1 import fixture

IDS = fixture("spelled")["ids"]


@pytest.fixture
async def sidecar(tmp_path):
    settings, shop = stored.settings_of("sqlite", tmp_path), spelled.Shop()
    await stored.restore("sqlite", settings, fixture("spelled")["store"])
    async with stored.running(settings, shop) as running:
        yield running
    assert shop.ledger == []


async def deliver(sidecar, event):
    admitted = await sidecar.node.admitter.admit(event, "again")
    return admitted.answer, admitted.record.id


@pytest.mark.parametrize("name", [it for it in IDS if it != "unscoped"])
async def test_the_same_event_is_a_duplicate_of_its_own_action(sidecar, name):
    assert await deliver(sidecar, spelled.events()[name]) == ("duplicate", IDS[name])


@pytest.mark.parametrize(
    ("name", "event"),
    [
        ("done", short("charge", {"order": DONE.lower()})),
        ("done", short("charge", {"order": DONE.replace("-", "")})),
        ("retired", short("charge", {"order": RETIRED.lower()})),
        ("odd", short("book", {"room": 7, "at": "2030-01-01T09:00:00Z", "price": 9.5})),
        ("quoted key", binary("ship", actionkey="K-1")),
        ("quoted id", binary("note", id="n-1")),
        ("unscoped", short("mail", {"reference": "R-1"}, actionscope="acme")),
    ],
)
async def test_so_is_another_spelling_of_it(sidecar, name, event):
    assert await deliver(sidecar, event) == ("duplicate", IDS[name])


async def test_stored_actions_say_that_a_type_is_scoped_before_its_next_event_can(sidecar):
    with pytest.raises(BadInput, match="actions of mail have a scope"):
        await deliver(sidecar, short("mail", {"reference": "R-2"}))


async def test_another_payload_under_a_former_name_is_a_conflict(sidecar):
    with pytest.raises(BadInput, match=f"{IDS['done']} already has this key.*differs in cents\\."):
        await deliver(sidecar, short("charge", {"order": DONE.lower(), "cents": 1}))


async def test_a_cancel_a_read_and_a_search_reach_the_former_name(sidecar):
    operations, key = sidecar.node.operations, WAITING.lower()
    assert await operations.id_by_name("charge", key) == IDS["waiting"]
    found = await Search(sidecar.engine).find(Query(key=key))
    assert [it.id for it in found.records] == [IDS["waiting"]]
    record = await operations.cancel_by_name("charge", key, None, "agent", "")
    assert (record.id, record.state) == (IDS["waiting"], State.CANCELED)


async def test_supersedes_reaches_the_former_name(sidecar):
    successor = {"order": "0" * 32}
    event = short("charge", successor, supersedes=WAITING.lower(), notbefore=spelled.LATER)
    admitted = await sidecar.node.admitter.admit(event, "new")
    assert admitted.record.links == (("supersedes", IDS["waiting"]),)
    assert (await sidecar.engine.record(IDS["waiting"])).state is State.SUPERSEDED


async def test_a_key_does_not_get_coarser_over_tombstones_that_format_1_may_have_left(sidecar):
    @handler("book", key=("room", "at"), formerly={"key": ["room", "at", "price"]})
    async def book(ctx, slot: spelled.Slot): ...

    (refusal,) = await keyrules.conflicts(sidecar.engine.store, [book._rule])
    assert "kept past retention" in refusal


@pytest.mark.parametrize("how", ["it has become scoped", "a scope was erased"])
async def test_nor_is_a_scope_dropped_from_under_them(sidecar, how):
    engine = sidecar.engine
    if how == "a scope was erased":
        await erase_scope(engine, b"secret", "acme", Decision("ana", "asked"), cancel=True)
    else:
        await engine.key_rules.require_scope("mail")
    with pytest.raises(SetupError, match="kept past retention"):
        await engine.key_rules.drop_scope("mail")
