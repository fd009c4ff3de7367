"""What checking an event finds out before the store is asked."""

import uuid

import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field

from onceward.core.reach import Reach
from onceward.errors import BadInput
from onceward.transport.message import Event, Message
from tests.rules.test_pinned import fleet  # noqa: F401
from tests.support.sidecars_topics import event

ACME = Reach(name="acme", scopes=("acme",))
ANY_ACME = Reach(name="any-acme", scopes=("acme*",))


class Aliased(BaseModel):
    model_config = ConfigDict(validate_by_name=True)

    order: str
    user: str = ""
    owner: str = Field(
        validation_alias=AliasChoices(AliasPath("for", 0, "id"), "customer", "client", "user")
    )


class Drafted(BaseModel):
    order: str
    cents: int
    draft: uuid.UUID = Field(default_factory=uuid.uuid4)


@pytest.fixture
def flags(tmp_path):
    return {"embedded": True, "data_dir": tmp_path / "data"}


def prepare(sidecar, data, reach=None):
    given = Event("1", "/test", "t", {"order": "a"} | data, reach=reach or Reach())
    return sidecar.node.admitter.checker.prepare(given, "test")


@pytest.mark.parametrize("has_handler", [True, False])
async def test_a_tenant_names_no_other_scope_under_any_alias(fleet, has_handler):  # noqa: F811
    worker = await fleet.deploy(Aliased, scope="owner")
    sidecar = worker if has_handler else await fleet.hub()
    for scope in ("globex", "acme"):
        for named in ({"client": scope}, {"owner": scope}, {"for": [{"id": scope}]}):
            own = named | {"customer": "acme"}
            for data, reach in ((named, ACME), (own, ACME), (own, ANY_ACME)):
                if scope == "acme":
                    assert (await prepare(sidecar, data, reach)).names.current.scope == "acme"
                else:
                    with pytest.raises(BadInput, match="is limited to the scopes acme"):
                        await prepare(sidecar, data, reach)
    for nothing in ({"user": "bob"}, {"client": None}, {"for": []}):
        assert (await prepare(sidecar, nothing, ACME)).names.current.scope == "acme"


async def test_the_loaded_payload_is_what_the_stored_bytes_give(fleet):  # noqa: F811
    await fleet.deploy(dict)
    worker = await fleet.deploy(Drafted, formerly=[{"renamed": {"amount": "cents"}}])
    arrival = await prepare(worker, {"amount": "5"})
    again = worker.node.catalog.handlers["t"]._payload.load(arrival.proposal.payload)
    assert arrival.loaded == again.model_copy(update={"draft": arrival.loaded.draft})
    assert (arrival.loaded.cents, arrival.loaded.model_fields_set) == (5, {"order", "cents"})
    assert (await prepare(await fleet.hub(), {"amount": 5})).loaded is None


async def test_a_batch_is_refused_only_by_the_model_that_the_store_has_now(fleet):  # noqa: F811
    async def take(cents):
        it = event("t", {"order": str(cents), "cents": cents})
        (taken,) = await hub.node.intake.take([Message("file", 0, 0, it.value, it.headers)])
        return taken

    await fleet.deploy(Drafted)
    hub = await fleet.hub()
    assert (await take(5)).answer == "accepted"
    assert (await take("five")).code == "invalid_payload"
    await fleet.deploy(dict)
    assert (await take("five")).answer == "accepted"
