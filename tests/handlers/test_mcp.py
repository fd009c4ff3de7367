"""The `mcp` plugin at a server that misbehaves. The server's ledger is the judge."""

import asyncio
import gc
import json
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import asynccontextmanager
from decimal import Decimal
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from mcp import Client, MCPError, StdioServerParameters, stdio_client

from onceward.cli.main import main
from onceward.client.flows import Request
from onceward.client.mcp import _ask, build_server
from onceward.embedded import Embedded
from onceward.errors import BadInput, SetupError
from onceward.testing import Sidecar
from onceward_handlers import entries
from onceward_handlers.common.outcomes import Ambiguous
from onceward_handlers.mcp.config import Remote
from onceward_handlers.mcp.link import Link
from tests.handlers import cases
from tests.handlers.servers import tickets_mcp
from tests.handlers.servers.tickets_mcp import PICTURE, TEXT, TOOLS, Tickets, text, tool
from tests.support.ports import free_port
from tests.support.sidecars import is_gone, wait_for

pytestmark = pytest.mark.slow

DOCUMENTED, NOTES = (yaml.safe_load(it)["plugins"]["mcp"] for it in cases.documented("mcp", "yaml"))
WRITE = DOCUMENTED["tickets"]["tools"]["create_ticket"]
LOOKUP = WRITE["lookup"]
CURSOR = {"by": "cursor", "at": "/next", "parameter": "cursor"}
NUMBER = {"by": "number", "parameter": "cursor", "first": 0}
ERROR = text("boom", isError=True)


@pytest.fixture
def tickets(tmp_path):
    return Tickets(tmp_path)


def section(tickets, address=None, **write):
    command = [sys.executable, "-S", tickets_mcp.__file__, str(tickets.folder)]
    address = address or {"command": command, "env": {"TOKEN": "the-childs-secret"}}
    tools = {"find_tickets": "read", "get.picture": "read", "create_ticket": WRITE | write}
    return {"mcp": {"tickets": address | {"tools": tools}}}


def sidecar(tickets, address=None, **write):
    plugins = section(tickets, address, **write)
    return Sidecar(entries.mcp, plugins=plugins, max_attempts=3, backoff=20, reconcile_budget=90)


async def create(running, title="", reference="A-1", **attributes):
    payload = {"reference": reference, "title": title}
    return await running.run(await running.submit("create_ticket", payload, **attributes))


def kill(tickets):
    os.kill(pid := tickets.lines("pids")[-1], signal.SIGKILL)
    wait_for(lambda: is_gone(pid))


@pytest.mark.parametrize(("fault", "calls"), [("die before", 2), ("die after", 1)])
async def test_a_server_that_dies_in_a_call_is_started_again_and_asked(tickets, fault, calls):
    tickets.note("ledger", {"reference": "A-10"})  # Which its loose search finds too.
    async with sidecar(tickets, lookup=LOOKUP | {"pages": "none"}) as running:
        assert (await create(running, fault)).state == "succeeded"
    assert (tickets.ledger, len(tickets.lines("calls"))) == (["A-10", "A-1"], calls)


async def test_only_a_call_that_reached_a_dead_server_is_unknown(tickets):
    async with sidecar(tickets, lookup=None) as running:
        assert (await create(running, "die after")).state == "unknown"
        assert (await create(running, reference="B")).state == "succeeded"
        kill(tickets)
        assert (await create(running, reference="C")).result == {"id": 3}
        tickets.set(broken=True)
        kill(tickets)
        action = await create(running, reference="D")
        assert (action.state, action.effects[0]["state"]) == ("stalled", "not_applied")
        assert "the token is ***" in action.reason
        assert "the database is missing" in action.reason
        tickets.set()
        assert (await running.run(await running.retry(action))).state == "succeeded"
    assert tickets.ledger == ["A-1", "B", "C", "D"]
    assert all(map(is_gone, tickets.lines("pids")))


async def test_a_call_that_waits_for_a_slow_start_is_not_unknown(tickets):
    async with sidecar(tickets, lookup=None, timeout=1) as running:
        tickets.set(slow=0.6)
        kill(tickets)
        action = await create(running)
    assert action.attempts > 1
    assert (action.state, tickets.ledger) in [("succeeded", ["A-1"]), ("stalled", [])]


async def test_a_server_that_never_answers_is_ended_and_stops_the_start(tickets):
    tickets.set(slow=120)
    address = section(tickets)["mcp"]["tickets"] | {"start_timeout": 0.3}
    with pytest.raises(SetupError, match="did not answer in time"):
        async with sidecar(tickets, address):
            pass
    wait_for(lambda: all(map(is_gone, tickets.lines("pids"))), timeout_s=30)


async def test_a_server_that_has_no_handshake_works_too(tickets):
    tickets.set(modern=True)
    async with sidecar(tickets) as running:
        assert (await create(running, "die after")).state == "succeeded"
    assert tickets.ledger == ["A-1"]


async def test_a_call_past_its_timeout_is_killed_before_it_is_written_off(tickets):
    async with sidecar(tickets, timeout=0.5, settle=0) as running:
        action = await create(running, "hang")
        assert is_gone(tickets.lines("pids")[0])
        if action.state == "stalled":  # A loaded machine starts the next server too slowly.
            action = await running.run(await running.retry(action))
    assert (action.state, tickets.ledger) == ("succeeded", ["A-1"])


async def test_a_late_server_is_killed_although_a_forked_worker_lives(tickets):
    async with sidecar(tickets, timeout=0.5, settle=0, lookup=None) as running:
        with multiprocessing.get_context("fork").Pool(1):
            pid = tickets.lines("pids")[0]
            action = asyncio.create_task(create(running, "hang"))
            await asyncio.to_thread(wait_for, lambda: is_gone(pid), timeout_s=15)
        assert (await action).state == "unknown"


async def test_a_call_that_fails_after_its_timeout_logs_no_traceback(tickets, caplog):
    async with sidecar(tickets, timeout=0.5, settle=0, lookup=None) as running:
        assert (await create(running, "hang")).state == "unknown"
    gc.collect()
    assert [it.getMessage() for it in caplog.records if it.name == "asyncio"] == []


@pytest.mark.parametrize(
    ("reply", "declared", "state"),
    [
        (ERROR, {}, "unknown"),
        ({"error": {"code": -32602, "message": "bad"}}, {}, "unknown"),
        ({"error": {"code": -32602, "message": "bad"}}, {"rejected_if": "-32602"}, "failed"),
        ({"result": {"resultType": "input_required", "requestState": "again"}}, {}, "unknown"),
        (text("Database error: locked"), {}, "unknown"),
        (text("Permission denied"), {}, "unknown"),
        (text("Invalid project: X"), {}, "unknown"),
        (text("404 Not Found"), {}, "unknown"),
        (text("Created invalid-login ticket"), {}, "succeeded"),
        (text('{"success": false}'), {}, "unknown"),
        (text("Declined"), {"rejected_if": "Declined"}, "unknown"),
        (text("Declined"), {"rejected_if": "Declined", "applied_if": "^Made"}, "failed"),
        (text("Made: Declined"), {"rejected_if": "Declined", "applied_if": "^Made"}, "succeeded"),
        (ERROR, {"rejected_if": "other"}, "unknown"),
        (ERROR, {"not_applied_if": "boom"}, "stalled"),
        (text("x" * 300_000), {}, "succeeded"),
    ],
)
async def test_an_error_is_ambiguous_unless_it_is_declared(tickets, reply, declared, state):
    tickets.set(reply=reply)
    async with sidecar(tickets, lookup=None, **declared) as running:
        assert (await create(running)).state == state
    assert len(tickets.lines("calls")) == (3 if state == "stalled" else 1)


@pytest.mark.parametrize("title", ["half an emoji", "latin-1"])
async def test_an_unreadable_answer_ends_its_call_and_spares_the_server(tickets, caplog, title):
    caplog.set_level("INFO", "onceward.mcp")
    async with sidecar(tickets, rejected_if=".", timeout=5) as running:
        assert (await create(running, title)).state == "succeeded"
    assert (tickets.ledger, len(tickets.lines("pids"))) == (["A-1"], 1)
    assert "Created" not in caplog.text


async def test_a_servers_log_is_a_warning_only_when_it_dies(tickets, caplog):
    def logged(level):
        ours = [it for it in caplog.records if it.name == "onceward.mcp"]
        return [it.getMessage() for it in ours if it.levelname == level]

    caplog.set_level("INFO", "onceward.mcp")
    async with sidecar(tickets) as running:
        await create(running)
    assert "tickets: the token is ***" in logged("INFO")
    assert logged("WARNING") == []
    async with sidecar(tickets) as running:
        await create(running, "die after", "A-2")
    [warning] = logged("WARNING")
    assert "the token is ***" in warning


def listing(*references, **more):
    return text(json.dumps({"tickets": [{"reference": it} for it in references], **more}))


PROSE = {"items": None, "found": r"#\d+ ${data.reference}", "absent": "Nothing for .*"}


@pytest.mark.parametrize(
    ("pages", "declared", "verdict"),
    [
        ([listing()], {}, "absent"),
        ([text("", structuredContent={"tickets": [{"reference": "A-1"}]})], {}, "found"),
        ([listing("B", next=1), listing("A-1")], {"pages": CURSOR}, "found"),
        ([listing("B", next=1), listing("C", next=None)], {"pages": CURSOR}, "absent"),
        ([listing("B", next=1), ERROR], {"pages": CURSOR}, "no evidence"),
        ([listing("B"), listing("A-1"), listing()], {"pages": NUMBER}, "found"),
        ([listing("B"), listing("C"), listing()], {"pages": NUMBER}, "absent"),
        ([ERROR, listing("A-1"), listing()], {"pages": NUMBER | {"first": 1}}, "found"),
        ([listing("B"), ERROR], {"pages": NUMBER}, "no evidence"),
        ([listing("B", total=2), listing(total=2)], {"pages": NUMBER}, "no evidence"),
        ([listing(has_more=True)], {}, "no evidence"),
        ([listing("B")], {}, "no evidence"),
        ([listing("a-1")], {"pages": "none"}, "no evidence"),
        ([listing(error="index offline")], {}, "no evidence"),
        ([text('{"tickets": []}', isError=True)], {}, "no evidence"),
        ([text('{"tickets": [{"id": 1}]}')], {"pages": "none"}, "no evidence"),
        ([text("Please sign in")], {}, "no evidence"),
        ([text("#7 A-1, open")], PROSE, "found"),
        ([text("Nothing for A-1")], PROSE, "absent"),
        ([text("No ticket has A-1")], PROSE | {"found": "${data.reference}"}, "no evidence"),
        ([text("#7 A-10")], PROSE, "no evidence"),
        ([text("Nothing for A-1")], PROSE | {"absent": None}, "no evidence"),
    ],
)
async def test_only_a_whole_answer_of_the_declared_shape_is_evidence(
    tickets, pages, declared, verdict
):
    tickets.set(reply=ERROR, lookup=pages)
    async with sidecar(tickets, lookup=LOOKUP | declared) as running:
        action = await create(running)
    sent_again = len(tickets.lines("calls")) > 1
    assert (action.state == "succeeded", sent_again) == (verdict == "found", verdict == "absent")


async def test_a_key_that_is_sent_in_another_form_is_not_looked_for_as_it_was_given(tickets):
    sent = {"reference": "shop-${data.reference}"}
    lookup = LOOKUP | {"arguments": sent, "pages": "none"}
    with pytest.raises(SetupError, match=r"changes reference.*lookup\.equals"):
        async with sidecar(tickets, arguments=sent, lookup=lookup) as running:
            await create(running, "die after")
            assert tickets.ledger == ["shop-A-1"]
    lookup |= {"equals": {"/reference": sent["reference"]}}
    async with sidecar(tickets, arguments=sent, lookup=lookup) as running:
        assert (await create(running, "die after")).state == "succeeded"
    assert tickets.ledger == ["shop-A-1"]


async def test_arguments_are_checked_before_they_take_the_key_and_again_before_the_call(tickets):
    async with sidecar(tickets) as running:
        for wrong in ({"title": 5}, {"more": {"cents": Decimal("0.12345678901234567890123")}}):
            with pytest.raises(BadInput, match=r"title: must fit|more digits"):
                await running.submit("create_ticket", {"reference": "A-1"} | wrong)
        for reference, tools in (("B", [tool("create_ticket", {"ref": {}})]), ("C", TOOLS[1:])):
            tickets.set(tools=tools)
            action = await create(running, reference=reference)
            assert (action.state, action.effects[0]["state"]) == ("stalled", "not_applied")
        tickets.set()
        await running.advance(3600)
        assert (await create(running)).state == "succeeded"
    assert tickets.lines("calls") == ["A-1"]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        ({"key": "ref", "lookup": None}, "create_ticket has no argument ref; it has: reference"),
        ({"lookup": LOOKUP | {"tool": "search"}}, "the server has no tool search"),
        ({"lookup": LOOKUP | {"arguments": {"q": "x"}}}, "find_tickets has no argument q"),
        ({"lookup": LOOKUP | {"tool": "create_ticket"}}, "is a write"),
        ({"lookup": LOOKUP | {"equals": {"/title": "${data.title}"}}}, "every field of key"),
        ({"lookup": LOOKUP | {"arguments": {"reference": "${key}"}}}, "put ..key. into"),
        ({"key": []}, "a lookup needs key"),
        ({"timeout": None}, "plugins.mcp.tickets.tools.create_ticket.timeout"),
    ],
)
async def test_a_mistake_stops_the_start(tickets, write, message):
    with pytest.raises(SetupError, match=message):
        async with sidecar(tickets, **write):
            pass


def test_the_manuals_other_example_loads_and_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setenv("NOTES_TOKEN", "a-token")
    Sidecar(entries.mcp, plugins={"mcp": NOTES})
    monkeypatch.setattr(entries, "find_spec", lambda _: None)
    with pytest.raises(SetupError, match=r"pip install '.\[mcp\]'"):
        Sidecar(entries.mcp, plugins={"mcp": NOTES})


async def test_over_http_a_lost_session_or_a_refusal_is_not_unknown(tickets, scripted):
    sessions, trouble = ["1"], []

    def answer(request):
        message = json.loads(request.body or "{}")
        if request.method != "POST":
            return 405, b""
        if request.headers.get("mcp-session-id", sessions[-1]) != sessions[-1]:
            return 404, b""
        if message["method"] == "tools/call" and trouble:
            return trouble.pop(), b""
        headers = {"content-type": "application/json", "mcp-session-id": sessions[-1]}
        return (200, reply, headers) if (reply := tickets.answer(message)) else (202, b"")

    scripted.answer = answer
    address = {"url": f"http://127.0.0.1:{scripted.port}/mcp", "auth": {"bearer": "a-token"}}
    async with sidecar(tickets, address, lookup=None) as running:
        sessions.append("2")
        assert (await create(running, reference="expired")).attempts == 1
        for status, state in [(404, "succeeded"), (429, "succeeded"), (502, "unknown")]:
            trouble.append(status)
            assert (await create(running, reference=str(status))).state == state
    assert tickets.ledger == ["expired", "404", "429"]
    assert {it.headers["authorization"] for it in scripted.requests} == {"Bearer a-token"}


JSON, EVENTS = ({"content-type": it} for it in ("application/json", "text/event-stream"))
UNREAD = {
    "cut short": (200, b'{"jsonrpc": "2.0", "resu', JSON),
    "broken event": (200, b"data: {\n\n", EVENTS),
    "large event": (200, b"data: %s\n\n" % (b"x" * 9000), EVENTS),
    "web page": (200, b"<p>Done", {"content-type": "text/html"}),
    "accepted": (202, b""),
    "gateway": (504, b""),
    "no route": (404, b""),
}


@pytest.mark.parametrize("name", UNREAD)
async def test_the_sdks_words_for_an_unread_answer_prove_nothing(tickets, scripted, name):
    def answer(request):
        message = json.loads(request.body or "{}")
        reply = tickets.answer(message)
        if message.get("method") == "tools/call":
            return UNREAD[name]
        return (200, reply, JSON) if reply else (202, b"")

    scripted.answer = answer
    address = {"url": f"{scripted.url}/mcp", "max_response_bytes": 8000}
    lookup = LOOKUP | PROSE | {"absent": "(?s).*error.*"}
    async with sidecar(tickets, address, rejected_if="error", lookup=lookup) as running:
        assert (await create(running)).state == "unknown"
    assert tickets.ledger == ["A-1"]


@pytest.mark.parametrize("status", [404, 429])
async def test_a_refusal_of_the_sdks_next_request_is_not_the_calls(tickets, scripted, status):
    """The SDK lists the tools after a call of one that it has meanwhile seen withdrawn."""
    called, withdrawn, trouble = threading.Event(), threading.Event(), []

    def answer(request):
        message = json.loads(request.body or "{}")
        if request.method != "POST":
            return 405, b""
        if message["method"] == "tools/list" and trouble:
            return trouble.pop(), b""
        reply = tickets.answer(message)
        if message["method"] == "tools/call":
            called.set()
            withdrawn.wait(30)
            trouble.append(status)
        return (200, reply, JSON | {"mcp-session-id": "1"}) if reply else (202, b"")

    scripted.answer = answer
    link = Link("tickets", Remote(url=f"{scripted.url}/mcp", tools={"find_tickets": "read"}), {})
    async with link.session():
        call = asyncio.create_task(link.call("create_ticket", {"reference": "A-1"}))
        await asyncio.to_thread(called.wait, 30)
        tickets.set(tools=TOOLS[1:])
        assert await link.is_alive()
        withdrawn.set()
        with pytest.raises(Ambiguous):
            await call
    assert tickets.ledger == ["A-1"]


async def test_a_url_that_is_down_stops_no_start_and_leaves_nothing_unknown(tickets):
    async with sidecar(tickets, {"url": f"http://127.0.0.1:{free_port()}/mcp"}) as running:
        action = await create(running)
    assert action.effects[0]["state"] == "not_applied"


async def test_an_argument_that_is_filled_in_is_still_required(tickets):
    marked = {"reference": "${data.reference} ${key}"}
    async with sidecar(tickets, key=[], arguments=marked, lookup=None) as running:
        with pytest.raises(BadInput, match="'reference' is a required"):
            await running.submit("create_ticket", {}, actionkey="1")


async def test_a_write_with_no_key_of_its_own_carries_the_external_one(tickets):
    lookup = LOOKUP | {"arguments": {"reference": "${key}"}}
    plugins = section(tickets, key=[], arguments={"reference": "ref:${key}"}, lookup=lookup)
    with Embedded(plugins=plugins, data_dir=tickets.folder / "data", backoff=0.01) as onceward:
        async with Client(build_server(onceward, ["create_ticket"], 60)) as client:
            (offered,) = (await client.list_tools()).tools
            assert list(offered.input_schema["properties"]) == ["title", "more", "actionkey"]
            given = {"title": "die after", "more": {"free": None}}
            arguments = given | {"actionkey": "order-1", "invented": 1}
            result = await client.call_tool("create_ticket", arguments)
        with pytest.raises(BadInput, match="no tool that only reads"):
            body = b'{"tool": "create_ticket", "arguments": {"reference": "around"}}'
            await _ask(onceward, {}, Request("POST", "/v1/reads", body=body))
        (sent,) = onceward.find("create_ticket", "order-1").effects
    assert result.structured_content["state"] == "succeeded"
    assert tickets.lines("ledger") == [given | {"reference": f"ref:{sent.key}"}]


@asynccontextmanager
async def desktop(folder, cwd):
    """As a desktop client starts it. Gives the client, and a function that kills the process."""
    run = 'echo $$ > "$0"; exec "$@"'
    words = [sys.executable, "-m", "onceward", "mcp", "--embedded", "--wait", "60"]
    words += ["--data-dir", str(folder / "data"), "--config", str(folder / "onceward.yaml")]
    arguments = ["-c", run, str(folder / "pid"), *words]
    server = StdioServerParameters(command="sh", args=arguments, cwd=cwd, env={"PRIVATE": "x"})
    with (folder / "log").open("a") as log:
        async with Client(stdio_client(server, log), mode="legacy") as client:
            pid = int((folder / "pid").read_text())
            yield client, lambda: os.kill(pid, signal.SIGKILL)


async def test_two_desktop_clients_share_a_folder_and_a_killed_one_leaves_no_child(tickets):
    folder, plugins = tickets.folder, section(tickets)
    plugins["mcp"]["tickets"]["command"][-1] = "."  # Beside the file, wherever it is started.
    (folder / "onceward.yaml").write_text(json.dumps({"plugins": plugins}))
    async with desktop(folder, "/") as (one, kill_one):
        async with desktop(folder, Path.home()) as (other, _):
            tools = {it.name: it for it in (await other.list_tools()).tools}
            assert {name: (it.description, it.input_schema) for name, it in tools.items()} == {
                it["name"]: (it["description"], it["inputSchema"]) for it in TOOLS[:3]
            }
            with pytest.raises(MCPError, match="no tool"):
                await other.call_tool(TOOLS[3]["name"], {})
            read = (await other.call_tool("get.picture", {})).model_dump(
                by_alias=True, exclude_none=True
            )
            assert read["content"] == PICTURE
            assert {"TOKEN", "PRIVATE"} & {*read["structuredContent"]["env"]} == {"TOKEN"}
            calls = [it.call_tool("create_ticket", {"reference": "A"}) for it in (one, other)]
            results = [it.structured_content["result"] for it in await asyncio.gather(*calls)]
            assert results == [{"id": 1}] * 2

        call = asyncio.create_task(
            one.call_tool("create_ticket", {"reference": "B", "title": "hang"})
        )
        await asyncio.to_thread(wait_for, lambda: "B" in tickets.lines("calls"))
        kill_one()
        with pytest.raises(MCPError):
            await call
    wait_for(lambda: all(map(is_gone, tickets.lines("pids"))), timeout_s=30)
    assert tickets.ledger == ["A"]
    assert "the token is ***" in (folder / "log").read_text()


def test_a_first_configuration_guesses_no_read(tickets, monkeypatch):
    monkeypatch.setenv("TOKEN", "the-childs-secret")
    tickets.set(tools=[*TOOLS, tool("null", {"a\nb": TEXT})])
    command = section(tickets)["mcp"]["tickets"]["command"]
    printed = (
        CliRunner().invoke(main, ["wrap", "--name", "desk", "--env", "TOKEN", *command]).stdout
    )
    write = {"timeout": 30, "settle": 60}
    tools = {it["name"]: write for it in TOOLS} | {"find_tickets": "read", "null": write}
    server = {"command": command, "env": {"TOKEN": {"env": "TOKEN"}}, "tools": tools}
    assert yaml.safe_load(printed) == {"plugins": {"mcp": {"desk": server}}}

    tickets.set(broken=True)
    failed = CliRunner().invoke(main, ["wrap", "--env", "TOKEN", *command])
    assert (failed.exit_code, failed.stdout) == (2, "")
    assert "the token is ***" in failed.stderr
