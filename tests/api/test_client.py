"""The Python client, against a real sidecar."""

import asyncio
import inspect
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal
from typing import get_args

import httpx2
import pytest

from onceward.client import (
    AsyncClient,
    Client,
    Conflict,
    Refused,
    Unavailable,
    answers,
    flows,
)
from onceward.client.clients import read_changes, read_changes_async
from onceward.client.connection import Connection
from onceward.core.states import TERMINAL, State
from onceward.errors import SetupError
from tests.api.desk import new_order, token_of

LATER = datetime(2999, 1, 1, tzinfo=UTC)


class Threaded:
    """The sync client with the async one's interface, so that one test serves both."""

    def __init__(self, *arguments, **options):
        self._client = Client(*arguments, **options)

    def __getattr__(self, name):
        return lambda *args, **more: asyncio.to_thread(getattr(self._client, name), *args, **more)


@pytest.fixture(params=[Threaded, AsyncClient])
async def connect(request):
    made = []
    yield lambda *args, **more: made.append(request.param(*args, **more)) or made[-1]
    for client in made:
        await client.close()


@pytest.fixture
async def lossy(desk):
    """A URL in front of the sidecar, and a list: one reply is lost for each item in it."""
    losses = []

    async def serve(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        length = head.lower().partition(b"content-length:")[2].partition(b"\r\n")[0]
        body = await reader.readexactly(int(length or 0))
        back, out = await asyncio.open_connection("127.0.0.1", desk.sidecar.port)
        out.write(head.replace(b"keep-alive", b"close") + body)
        reply = await back.read()
        if not (losses and losses.pop()):
            writer.write(reply)
        out.close()
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", losses


async def test_an_action_is_submitted_found_and_refused_when_it_differs(desk, connect):
    client, order = connect(desk.url), new_order(cents=5)
    assert await client.find("shop.lookup", order["order"], "c") is None
    first = await client.submit("shop.lookup", order, wait=600)
    again = await client.submit("shop.lookup", order)
    assert (first.state, first.answer, again.answer) == ("succeeded", "accepted", "duplicate")
    found = await client.find("shop.lookup", order["order"], "c")
    assert first.result == again.result == found.result == (await client.get(first.id)).result
    with pytest.raises(Conflict) as conflict:
        await client.submit("shop.lookup", order | {"cents": 6})
    assert (conflict.value.id, conflict.value.fields) == (first.id, ["cents"])
    with pytest.raises(Refused, match="cents") as refusal:
        await client.submit("shop.lookup", order | {"cents": "many"})
    assert (refusal.value.status, refusal.value.code) == (422, "invalid_payload")
    assert desk.effects(order) == 1


async def test_an_action_is_replaced_superseded_and_canceled(desk, connect):
    client, order = connect(desk.url), new_order()
    key = order["order"]
    first = await client.submit("desk.keyless", order, key=key, scope="s", not_before=LATER)
    replaced = await client.submit(
        "desk.keyless", order | {"cents": 1}, key=key, scope="s", not_before=LATER, version=1
    )
    assert (replaced.id, replaced.answer, replaced.version) == (first.id, "replaced", 1)
    second = await client.submit(
        "desk.keyless", order, key=f"{key}/2", scope="s", not_before=LATER, supersedes=key
    )
    assert (await client.get(first.id, wait=60)).state == "superseded"
    assert (await client.cancel(second.id, reason="no longer")).reason == "no longer"
    assert (await client.cancel_by_key("desk.line", [key, 1])).state == "canceled"
    assert (await client.submit("desk.line", {"order": key, "line": 1})).state == "canceled"
    assert desk.effects(order) == 0


async def test_numbers_and_text_come_back_exactly(desk, connect):
    value = [2**200 + 1, Decimal("0.12345678901234567890123"), 0.1, [], {}, "Ω\n\u2028😀", None]
    action = await connect(desk.url).submit("desk.echo", value, key=new_order()["order"], wait=60)
    assert action.result == value


async def test_lost_replies_make_one_action_even_of_a_type_without_a_key(desk, connect, lossy):
    (url, losses), order = lossy, new_order()
    losses += [True] * 3
    action = await connect(url).submit("desk.low", order, wait=60)
    assert (action.state, action.answer, losses) == ("succeeded", "duplicate", [])
    assert desk.effects(order) == 1


async def test_submitting_again_after_no_answer_makes_no_second_action(desk, connect, lossy):
    (url, losses), order = lossy, new_order()
    losses.append(True)
    with pytest.raises(Unavailable):
        await connect(url, retry_for=0).submit("desk.low", order)
    action = await connect(url).submit("desk.low", order, wait=60)
    assert (action.answer, desk.effects(order)) == ("duplicate", 1)
    on_purpose = await connect(url).submit("desk.low", order, key=order["order"], wait=60)
    assert (on_purpose.answer, desk.effects(order)) == ("accepted", 2)


async def test_changes_are_followed_by_type_and_to_one_actions_ending(desk):
    order, text = new_order("hold"), "Ω\n\u2028\x85"
    with Client(desk.url) as client:
        with client.changes(type="desk.echo") as changes:
            client.submit("shop.lookup", new_order(), wait=60)
            client.submit("desk.echo", text, key=order["order"])
            assert next(changes).result == text
        with pytest.raises(Refused, match="no action"), client.changes(id="0" * 24):
            pass
        id = client.submit("shop.lookup", order).id
        desk.held(order)
        async with AsyncClient(desk.url) as other, other.changes(id=id) as changes:
            assert (await anext(changes)).state == "running"
            desk.release(order)
            assert [it.state async for it in changes] == ["succeeded"]
        with client.changes(id=id) as changes:
            assert [it.state for it in changes] == ["succeeded"]


@pytest.mark.parametrize(
    ("body", "cause"), [(b"event: missed\ndata: {}\n\n", "says so"), (b":\n\n", "closed")]
)
async def test_a_gap_in_the_changes_is_an_error(body, cause):
    headers, request = {"content-type": "text/event-stream"}, httpx2.Request("GET", "/v1/changes")
    response = httpx2.Response(200, headers=headers, content=body, request=request)
    with pytest.raises(Unavailable, match=cause):
        next(read_changes(response, one=False))
    with pytest.raises(Unavailable, match=cause):
        await anext(read_changes_async(response, one=True))


async def test_it_gives_up_on_a_sidecar_that_never_answers(connect, lossy):
    url, losses = lossy
    losses += [True] * 1000
    with pytest.raises(Unavailable, match=url):
        await connect(url, retry_for=0.1).types()


def test_a_refused_credential_after_a_lost_reply_does_not_say_that_nothing_happened():
    flow = flows.submit(Connection(None, {}), "desk.low", {}, 0, "ended", {})
    next(flow)
    flow.send(flows.HttpReply(0, b"timed out"))
    next(flow)
    with pytest.raises(Unavailable, match="no answer"):
        flow.send(flows.HttpReply(401, b'{"code": "unauthorized", "detail": "no such token"}'))


def test_it_pauses_as_long_as_it_is_asked_to():
    flow = flows.types(Connection(None, {}))
    request = next(flow)
    assert flow.send(flows.HttpReply(429, b"", {"retry-after": "3"})) >= 3
    assert next(flow) == request


async def test_the_token_file_is_read_anew_for_each_call(guarded, connect, tmp_path, monkeypatch):
    file = tmp_path / "token"
    monkeypatch.setenv("ONCEWARD_URL", guarded.url)
    monkeypatch.setenv("ONCEWARD_TOKEN_FILE", str(file))
    client = connect()
    file.write_text(token_of("nobody"))
    with pytest.raises(Refused, match="no credential has this token"):
        await client.types()
    file.write_text(token_of("clerk") + "\r\n")
    assert "desk.low" in [it.type for it in await client.types()]
    file.write_text("two\nlines")
    with pytest.raises(SetupError) as caught:
        await client.types()
    assert "lines" not in str(caught.value)


def test_a_mistake_is_named_before_anything_is_sent(desk):
    with pytest.raises(SetupError, match="must look like"):
        Client("127.0.0.1:8473")
    with Client(desk.url) as client:
        with pytest.raises(TypeError, match="actionkey"):
            client.submit("desk.low", new_order(), actionkey="k")
        with pytest.raises(ValueError, match="time zone"):
            client.submit("desk.low", new_order(), expires=LATER.replace(tzinfo=None))
        with pytest.raises(ValueError, match="NaN"):
            client.submit("desk.echo", float("nan"), key="k")


def test_both_clients_have_one_interface_and_the_sidecars_states():
    def methods(kind):
        found = {n: inspect.signature(it) for n, it in vars(kind).items() if not n.startswith("_")}
        return found | {"changes": found["changes"].parameters}  # One gives an async iterator.

    assert methods(Client) == methods(AsyncClient)
    assert set(get_args(answers.State)) == set(State)
    assert set(answers._ENDINGS) == set(TERMINAL)


def test_importing_it_loads_nothing_heavy():
    code = "import sys, onceward.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "onceward.client" in loaded
    assert not {"pydantic", "httpx2", "asyncio", "onceward.runtime", "redis"} & set(loaded)


def test_a_token_file_may_start_at_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "token").write_text("secret\r\n", "utf-8-sig")
    assert Connection(None, {"token_file": "~/token"}).headers() == {
        "authorization": "Bearer secret"
    }
