"""What each framework's model is told, with the real frameworks and their scripted models."""

import asyncio
import json
import socket

import jsonschema
import pytest

from onceward.client import ActionType
from onceward.client.toolbox import load_tools, tools_for
from onceward.errors import SetupError
from tests.api.desk import new_order, open_desk

# Each runner scripts a model that makes these calls, one a turn and each under a new id. It
# returns the results that the model was given, and fails on any that is marked for a retry.


def langgraph(url, calls, run_async=False):
    from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
    from langchain_core.messages import AIMessage
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    from onceward.client.langgraph import tools

    turns = [
        AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": f"call-{n}"}])
        for n, (name, arguments) in enumerate(calls)
    ]
    model = FakeMessagesListChatModel(responses=[*turns, AIMessage("Done.")])
    builder = StateGraph(MessagesState)
    builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("tools", ToolNode(tools(url=url, wait=60)))
    builder.add_edge(START, "model").add_edge("tools", "model")
    graph = builder.add_conditional_edges("model", tools_condition).compile()
    start, config = {"messages": [("user", "Go.")]}, {"recursion_limit": 100}
    state = asyncio.run(graph.ainvoke(start, config)) if run_async else graph.invoke(start, config)
    results = [it for it in state["messages"] if it.type == "tool"]
    assert {it.status for it in results} == {"success"}
    return [it.content for it in results]


def async_langgraph(url, calls):
    return langgraph(url, calls, run_async=True)


def openai_agents(url, calls):
    from agents import Agent, RunConfig, Runner
    from agents.testing import ScriptedModel, assistant_message, function_call

    from onceward.client.openai_agents import tools

    turns = [[function_call(*call, call_id=f"call-{n}")] for n, call in enumerate(calls)]
    model = ScriptedModel([*turns, [assistant_message("Done.")]])
    agent = Agent(name="Support", model=model, tools=tools(url=url, wait=60))
    asyncio.run(Runner.run(agent, "Go.", max_turns=50, run_config=RunConfig(tracing_disabled=True)))
    return [it["output"] for it in model.last_call.input if "output" in it]


def pydantic_ai(url, calls):
    from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from onceward.client.pydantic_ai import tools

    turns = [ToolCallPart(*call, f"call-{n}") for n, call in enumerate(calls)]
    script = iter([*turns, TextPart("Done.")])
    model = FunctionModel(lambda *_: ModelResponse([next(script)]))
    agent = Agent(model, tools=tools(url=url, wait=60), retries=0)
    parts = [part for it in asyncio.run(agent.run("Go.")).all_messages() for part in it.parts]
    return [it.content for it in parts if it.part_kind == "tool-return"]


@pytest.mark.slow
@pytest.mark.parametrize("run", [langgraph, async_langgraph, openai_agents, pydantic_ai])
def test_every_outcome_is_a_result_and_no_replanning_sends_twice(desk, run):
    paid, lost, held, declined = new_order(), new_order("lose"), new_order(), new_order("decline")
    keyless = new_order()
    line = {"order": paid["order"], "line": 1, "config": "c", "self": "s", "parts": []}
    script = [
        ("shop_lookup", paid, "succeeded"),
        ("shop_lookup", dict(reversed(paid.items())), "succeeded"),
        ("shop_lookup", paid | {"cents": 2}, "conflict"),
        ("shop_writeonly", lost, "unknown"),
        ("shop_writeonly", lost, "unknown"),
        ("desk_approved", held, "awaiting_approval"),
        ("shop_lookup", declined, "failed"),
        ("shop_lookup", new_order(cents="many"), "invalid"),
        ("desk_low", keyless, "invalid"),
        ("desk_low", keyless | {"actionkey": keyless["order"]}, "succeeded"),
        ("desk_low", keyless | {"actionkey": keyless["order"]}, "succeeded"),
        ("desk_line", line, "succeeded"),
    ]
    results = [json.loads(it) for it in run(desk.url, [step[:2] for step in script])]

    assert [it["state"] for it in results] == [step[2] for step in script]
    for result in results:
        if result["state"] not in ("succeeded", "invalid"):
            assert "Do not try again" in result["message"]
            assert "new key" not in json.dumps(result)
    assert results[0]["result"] == results[1]["result"]
    assert "asked for before" in results[1]["message"]
    assert results[-1]["result"] == line
    assert [desk.effects(it) for it in (paid, lost, keyless, held, declined)] == [1, 1, 1, 0, 0]


def test_an_action_that_outlasts_the_wait_is_not_to_be_tried_again(desk):
    (tool,) = load_tools(["shop.lookup"], 0.05, desk.url)
    outcome = tool.call(order := new_order("hold"))
    desk.release(order)
    assert outcome.state in ("pending", "running")
    assert "Do not try again" in outcome.message


def test_a_sidecar_that_is_down_is_a_result_too():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        (tool,) = tools_for([a_type("a")], None, 1, url, {"retry_for": 0})
        outcome = tool.call({"actionkey": "k"})
    assert outcome.state == "unconfirmed"
    assert "Do not change the arguments" in outcome.message


def test_every_tool_takes_an_object_that_holds_its_key(desk):
    tools = {it.name: it for it in load_tools(None, 60, desk.url)}
    assert {it.schema["type"] for it in tools.values()} == {"object"}
    assert tools["shop_lookup"].schema["required"] == ["order", "customer"]
    assert tools["desk_echo"].schema["required"] == ["data", "actionkey"]
    assert tools["desk_echo"].call({"data": [1], "actionkey": "list"}).more["result"] == [1]
    with pytest.raises(jsonschema.ValidationError, match="'line' is a required"):
        nested = {"order": "a", "line": 1, "parts": [{"order": "b"}]}
        jsonschema.validate(nested, tools["desk_line"].schema)
    with pytest.raises(SetupError, match=r"no type 'shop\.lokup'"):
        load_tools(["shop.lokup"], 60, desk.url)


def test_the_tool_of_a_type_that_was_made_scoped_asks_for_the_scope(tmp_path):
    with open_desk(tmp_path, scoped="desk.low") as desk:
        (tool,) = load_tools(["desk.low"], 60, desk.url)
        assert "actionscope" in tool.schema["required"]
        order = new_order()
        for _ in range(2):
            outcome = tool.call(order | {"actionkey": "k", "actionscope": "acme"})
        assert (outcome.state, desk.effects(order)) == ("succeeded", 1)


def test_types_that_read_alike_get_distinct_names():
    types = [a_type(it) for it in ("a.b", "a:b", "a_b", "x" * 100 + "1", "x" * 100 + "2")]
    names = {it.name for it in tools_for(types, None, 1, None, {})}
    assert len(names) == 5
    assert max(map(len, names)) == 64


def a_type(name):
    return ActionType(
        type=name, description="", schema={}, key=[], scope=[], ordered=False, consequence="high"
    )
