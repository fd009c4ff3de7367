"""A run is suspended for a person, its process dies, and another process resumes it."""

import asyncio
import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from onceward import action, conversation
from onceward.cli.main import main
from onceward.client import Client
from onceward.embedded import Embedded
from onceward.errors import SetupError
from tests.api.desk import new_order, token_of
from tests.api.talks import CUSTOMER, FRAMEWORKS, TICKET, Talk, own_tool
from tests.docs.test_docs import blocks
from tests.support.sidecars import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=FRAMEWORKS)
def suspended(request, guarded, desk, tmp_path_factory):
    """Two runs that a dead process has left. They share it, since a framework is slow to import."""
    folder = tmp_path_factory.mktemp("suspended")
    remote = [("desk_scoped", {"order": new_order()["order"]}) for _ in range(2)]
    local = [("mail", {"order": new_order("lose")["order"]})]
    env = {"ONCEWARD_URL": guarded.url, "ONCEWARD_TOKEN": token_of("bot")}
    env = os.environ | env | {"PROVIDER_URL": desk.provider.url}
    command = [sys.executable, "-m", "tests.api.talks", request.param]
    command += [json.dumps([remote, local]), folder]
    printed = subprocess.check_output(command, cwd=ROOT, env=env, timeout=200)
    (ids, told), ((id,), told_too) = json.loads(printed)
    assert told == told_too == []
    return request.param, folder, {"remote": (remote, ids), "local": (local, id)}


def decide(desk, id, decision):
    asked = desk.ask("GET", f"/v1/actions/{id}", "manager").json()["explanation"]["approval"]
    body = {"decision": decision, "digest": asked["digest"], "reason": "it was checked"}
    desk.ask("POST", f"/v1/actions/{id}/approval", "manager", json=body).raise_for_status()
    return desk.ending(id, "manager")


def test_it_is_resumed_with_the_approvers_decisions(guarded, suspended, monkeypatch):
    monkeypatch.setenv("ONCEWARD_URL", guarded.url)
    monkeypatch.setenv("ONCEWARD_TOKEN", token_of("bot"))
    framework, folder, runs = suspended
    (calls, ids), saved = runs["remote"], folder / "remote"
    orders = [order for _, order in calls]
    with Client() as client:
        granted, denied = (client.find("desk.scoped", it["order"], CUSTOMER) for it in orders)
    assert ({granted.id, denied.id}, granted.correlation) == (set(ids), TICKET)

    talk = Talk(framework, ["desk.scoped"], calls, saved)
    with pytest.raises(SetupError, match="another scope"):
        talk(customer="another")
    with Client() as client:
        assert [client.find("desk.scoped", it["order"], "another") for it in orders] == [None] * 2
    assert ({it.id for it in talk()}, talk.told) == (set(ids), [])
    decide(guarded, granted.id, "approve")
    before_the_end = saved.read_bytes()
    assert ([it.id for it in talk()], talk.told) == ([denied.id], [])
    decide(guarded, denied.id, "deny")
    for _ in range(2):
        assert (talk(), [it["state"] for it in talk.told]) == ([], ["succeeded", "canceled"])
        assert not [it for it in (CUSTOMER, TICKET, "'customer'") if it in "".join(talk.seen)]
        saved.write_bytes(before_the_end)
        talk = Talk(framework, ["desk.scoped"], calls, saved)
    assert [guarded.effects(it) for it in orders] == [1, 0]


def test_it_is_resumed_with_an_operators_finding_in_a_folder(desk, suspended, monkeypatch):
    monkeypatch.setenv("PROVIDER_URL", desk.provider.url)
    framework, parent, runs = suspended
    (calls, id), saved, folder = runs["local"], parent / "local", parent / "data"
    with Embedded(mail := own_tool(), data_dir=folder) as onceward:
        talk = Talk(framework, [mail.tool], calls, saved)
        assert [it.state for it in talk()] == ["unknown"]
        found = ["--applied", "--result", "41", "--why", "it is in the dashboard"]
        resolve = ["resolve", id, "--embedded", "--data-dir", str(folder), *found]
        assert CliRunner().invoke(main, resolve).exit_code == 0
        onceward.get(id, wait=60)
        assert (talk(), talk.told[0]["result"]) == ([], 41)
    assert desk.effects(calls[0][1]) == 1


@pytest.fixture
def held(desk, tmp_path, monkeypatch):
    monkeypatch.setenv("ONCEWARD_URL", desk.url)

    def start(framework):
        talk = Talk(framework, ["desk.scoped"], [("desk_scoped", new_order())], tmp_path / "run")
        assert talk("Go.")
        return talk

    return start


def test_what_a_resumer_says_is_no_outcome(held):
    from langgraph.types import Command

    talk, thread = held("LangGraph"), {"configurable": {"thread_id": TICKET}}
    with conversation(scope=CUSTOMER, correlation=TICKET):
        for _ in range(2):
            state = talk.names["graph"].invoke(Command(resume="succeeded"), thread)
    about = state["__interrupt__"][0].value["onceward"]
    assert (about["state"], about["correlationid"], talk.told) == ("awaiting_approval", TICKET, [])


async def test_an_async_subgraph_is_not_resumed_under_another_scope(desk, tmp_path, monkeypatch):
    from langgraph.graph import START, MessagesState, StateGraph

    monkeypatch.setenv("ONCEWARD_URL", desk.url)
    talk = Talk("LangGraph", ["desk.scoped"], [("desk_scoped", new_order())], tmp_path / "run")
    outer = StateGraph(MessagesState).add_node("inner", talk.names["builder"].compile())
    graph = outer.add_edge(START, "inner").compile(talk.names["checkpointer"])
    thread = {"configurable": {"thread_id": TICKET}}
    with conversation(scope=CUSTOMER):
        assert (await graph.ainvoke({"messages": [("user", "Go.")]}, thread))["__interrupt__"]
    with conversation(scope="another") as chat, pytest.raises(SetupError, match="another scope"):
        await graph.ainvoke(None, thread)
    assert chat.waiting == []


def test_a_task_of_an_entrypoint_is_not_resumed_under_another_scope(desk, monkeypatch):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.func import entrypoint, task

    from onceward.client.langgraph import tools

    monkeypatch.setenv("ONCEWARD_URL", desk.url)
    (tool,), order = tools(["desk.scoped"], hide_scope=True, suspend=True), new_order()
    call, thread = task(lambda: tool.invoke(order)), {"configurable": {"thread_id": TICKET}}
    graph = entrypoint(InMemorySaver())(lambda _: call().result())
    with conversation(scope=CUSTOMER):
        for start in ("Go.", None):
            assert graph.invoke(start, thread)["__interrupt__"]
    with conversation(scope="another") as chat, pytest.raises(SetupError, match="another scope"):
        graph.invoke(None, thread)
    assert chat.waiting == []


def test_the_branches_of_a_graph_keep_their_own_scopes(desk, monkeypatch):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph

    from onceward.client.langgraph import tools

    monkeypatch.setenv("ONCEWARD_URL", desk.url)
    (tool,), order = tools(["desk.scoped"], hide_scope=True, suspend=True), new_order()
    builder, thread = StateGraph(MessagesState), {"configurable": {"thread_id": TICKET}}
    for name in ("one", "other"):
        node = conversation(scope=name)(lambda _: tool.invoke(order))
        builder.add_node(name, node).add_edge(START, name)
    graph = builder.compile(InMemorySaver())
    for start in ({"messages": []}, None):
        waiting = graph.invoke(start, thread)["__interrupt__"]
        assert {it.value["onceward"]["scope"] for it in waiting} == {"one", "other"}


def test_a_resumer_cannot_change_the_arguments(held):
    from pydantic_ai import DeferredToolResults, ModelMessagesTypeAdapter, ToolApproved

    talk = held("Pydantic AI")
    messages = ModelMessagesTypeAdapter.validate_json(talk.names["saved"][TICKET][0])
    edit = DeferredToolResults(approvals={"0": ToolApproved(override_args=new_order())})
    with conversation(scope=CUSTOMER) as chat, pytest.raises(SetupError, match="second action"):
        talk.names["agent"].run_sync(message_history=messages, deferred_tool_results=edit)
    assert chat.waiting == []


def test_a_streamed_run_that_also_asks_for_an_approval_keeps_its_scope(tmp_path):
    from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, Tool
    from pydantic_ai.models.test import TestModel

    from onceward.client.pydantic_ai import tools

    ledger = []

    @action("mail", key="order", scope="customer")
    def mail(order: str, customer: str) -> None:
        ledger.append(customer)
        raise ConnectionResetError

    ask = Tool(lambda: "Yes.", name="ask", requires_approval=True)
    offered = [*tools([mail.tool], suspend=True), ask]
    agent = Agent(TestModel(), tools=offered, output_type=[str, DeferredToolRequests])

    async def stream():
        async with agent.run_stream("Go.") as run:
            return await run.get_output(), run.all_messages()

    with Embedded(mail, data_dir=tmp_path):
        with conversation(scope=CUSTOMER):
            asked, messages = asyncio.run(stream())
        approvals = {it.tool_call_id: True for it in asked.approvals}
        results = DeferredToolResults(approvals=approvals, metadata=asked.metadata)
        with conversation(scope="another"), pytest.raises(SetupError, match="another scope"):
            agent.run_sync(message_history=messages, deferred_tool_results=results)
    assert ledger == [CUSTOMER]


def test_an_agents_tool_timeout_does_not_tell_the_model_to_try_again(tmp_path):
    from pydantic_ai import Agent
    from pydantic_ai.models.test import TestModel

    from onceward.client.pydantic_ai import tools

    ledger = []
    note = action("note", key="n")(lambda n: ledger.append(n))
    agent = Agent(TestModel(), tools=tools([note.tool]), tool_timeout=1e-9)
    with Embedded(note, data_dir=tmp_path):
        (told,) = json.loads(agent.run_sync("Go.").output).values()
    assert (json.loads(told)["message"], len(ledger)) == ("It is done.", 1)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_an_action_that_ends_in_time_suspends_nothing(framework, tmp_path):
    note = action("note", key="n")(lambda n: n)
    with Embedded(note, data_dir=tmp_path / "data"):
        talk = Talk(framework, [note.tool], [("_lambda_", {"n": 1})], tmp_path / "run")
        assert (talk("Go."), talk.told[0]["message"]) == ([], "It is done.")


def test_a_call_that_repeats_an_argument_is_not_told_that_it_did_nothing(tmp_path):
    ledger = []
    note = action("note", key="n")(lambda n: ledger.append(n))
    with Embedded(note, data_dir=tmp_path / "data"):
        talk = Talk(FRAMEWORKS[2], [note.tool], [("_lambda_", '{"n": 1, "n": 1}')], tmp_path / "r")
        talk("Go.")
    assert (talk.told[0]["state"], ledger) == ("succeeded", [1])


def test_a_call_that_the_sdk_cannot_read_is_resumed_and_corrected(desk, tmp_path, monkeypatch):
    monkeypatch.setenv("ONCEWARD_URL", desk.url)
    calls = [("desk_scoped", json.dumps(order := new_order(cents=float("nan"))))]
    talk = Talk(FRAMEWORKS[2], ["desk.scoped"], calls, tmp_path / "run")
    talk("Go.")
    talk()
    assert (talk.told[0]["state"], desk.effects(order)) == ("invalid", 0)


def test_no_action_is_submitted_ahead_of_a_guardrail(tmp_path):
    from agents import UserError

    ledger = []
    note = action("note", key="n")(lambda n: ledger.append(n))
    with Embedded(note, data_dir=tmp_path / "data"):
        talk = Talk(FRAMEWORKS[2], [note.tool], [("_lambda_", {"n": 1})], tmp_path / "run")
        talk.names["agent"].tools[0].tool_input_guardrails = [object()]
        with pytest.raises(UserError, match="guardrails"):
            talk("Go.")
    assert ledger == []


def test_the_first_example_refunds_in_the_applications_scope(desk, monkeypatch):
    from pydantic_ai.models.test import TestModel

    monkeypatch.setenv("ONCEWARD_URL", desk.url)
    example = blocks(ROOT / "docs/agents.md", "python")[0].replace("shop.refund", "desk.scoped")
    exec(example, {"model": TestModel()})
    with Client() as client:
        assert client.find("desk.scoped", "a", "acme").correlation == "ticket-7"
