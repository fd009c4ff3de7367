"""However a LangGraph thread is taken up again, another scope gets no second effect."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from onceward import action, conversation
from onceward.embedded import Embedded
from onceward.errors import SetupError

pytestmark = pytest.mark.slow

THREAD = {"configurable": {"thread_id": "ticket-7"}}
START_WITH = {"messages": [("user", "Go.")]}


@pytest.fixture
def shop(tmp_path):
    """The provider loses each reply, so every call has its effect and then suspends its run."""
    from onceward.client.langgraph import tools

    ledger, sent = [], threading.Event()

    @action("shop.refund", key="order", scope="customer", timeout=30)
    def refund(order: str, customer: str, note: str = "") -> None:
        ledger.append((customer, order))
        sent.set()
        if order != "answered":
            raise ConnectionResetError

    with Embedded(refund, data_dir=tmp_path):
        yield SimpleNamespace(ledger=ledger, sent=sent, tool=tools([refund.tool], suspend=True)[0])


def agent(tools, orders=("A-1",), nested=False):
    """Its model words each call anew, under a new id."""
    from langchain_core.messages import AIMessage
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode

    turns = []

    def model(_):
        turns.append(turn := str(len(turns)))
        calls = [
            {"name": tool.name, "args": {"order": it, "note": turn}, "id": turn + tool.name + it}
            for tool in tools
            for it in orders
        ]
        return {"messages": [AIMessage("", tool_calls=calls)]}

    builder = StateGraph(MessagesState).add_sequence([("model", model), ("tools", ToolNode(tools))])
    builder.add_edge(START, "model")
    if nested:
        inner = builder.compile()
        builder = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner")
    return builder.compile(InMemorySaver())


def updated(graph):
    graph.update_state(THREAD, {"messages": []})
    return THREAD


def updated_twice(graph):
    return graph.update_state(updated(graph), {"messages": []})


def updated_inside(graph):
    state = graph.get_state(THREAD, subgraphs=True)
    graph.update_state((state.tasks[0].state or state).config, {"messages": []})
    return THREAD


def copied(graph):
    return graph.update_state(THREAD, None, as_node="__copy__")


def at_its_checkpoint(graph):
    return graph.get_state(THREAD).config


def at_the_first_checkpoint(graph):
    return list(graph.get_state_history(THREAD))[-1].config


@pytest.mark.parametrize("nested", [False, True], ids=["flat", "nested"])
@pytest.mark.parametrize("how", ["invoke", "ainvoke"])
@pytest.mark.parametrize(
    "fork",
    [updated, updated_twice, updated_inside, copied, at_its_checkpoint, at_the_first_checkpoint],
)
def test_a_fork_is_resumed_only_under_the_same_scope(shop, fork, how, nested):
    graph = agent([shop.tool], ["answered", "A-1", "A-2"], nested)

    def run(scope, start, config):
        with conversation(scope=scope):
            state = getattr(graph, how)(start, config)
            return asyncio.run(state) if how == "ainvoke" else state

    assert run("acme", START_WITH, THREAD)["__interrupt__"]
    once, config = sorted(shop.ledger), fork(graph)
    for _ in range(2):
        with pytest.raises(SetupError, match="another scope"):
            run("another", None, config)
    run("acme", None, config)
    assert sorted(shop.ledger) == once


def test_a_run_that_is_saved_only_at_its_exit_keeps_its_scope(shop):
    graph = agent([shop.tool])
    with conversation(scope="acme"):
        graph.invoke(START_WITH, THREAD, durability="exit")
    with conversation(scope="another"), pytest.raises(SetupError, match="another scope"):
        graph.invoke(None, at_its_checkpoint(graph), durability="exit")
    assert shop.ledger == [("acme", "A-1")]


def test_a_call_keeps_its_scope_when_only_another_tools_interrupt_is_saved(shop):
    from langchain_core.tools import tool
    from langgraph.types import Command, interrupt

    @tool
    def ask(order: str, note: str) -> str:
        """Ask a person."""
        assert shop.sent.wait(60)
        return interrupt("Really?")

    graph = agent([ask, shop.tool])
    with conversation(scope="acme"):
        assert [it.value for it in graph.invoke(START_WITH, THREAD)["__interrupt__"]] == ["Really?"]
    with conversation(scope="another"), pytest.raises(SetupError, match="another scope"):
        graph.invoke(Command(resume="Yes."), THREAD)
    assert shop.ledger == [("acme", "A-1")]


def test_a_thread_is_bound_only_for_the_keys_that_it_asked_for(shop):
    orders = ["A-1"]
    graph = agent([shop.tool], orders)
    with conversation(scope=["too", "many"]), pytest.raises(SetupError, match="one value"):
        graph.invoke(START_WITH, THREAD)
    with conversation(scope="acme"):
        graph.invoke(None, THREAD)
    assert [it.metadata["step"] for it in graph.get_state_history(THREAD)] == [1, 0, -1]
    with conversation(scope="another"):
        with pytest.raises(SetupError, match="another scope"):
            graph.invoke(START_WITH, THREAD)
        graph.invoke(START_WITH, {"configurable": {"thread_id": "ticket-8"}})
        orders[0] = "A-2"
        graph.invoke(START_WITH, THREAD)
    assert shop.ledger == [("acme", "A-1"), ("another", "A-1"), ("another", "A-2")]


@pytest.mark.parametrize("nested", [False, True], ids=["flat", "nested"])
def test_branches_that_share_a_key_keep_their_scopes_in_a_fork(shop, nested):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import Send

    customers, inner = ["one", "other", "third"], agent([shop.tool]).builder.compile()

    def refund(place):
        with conversation(scope=customers[place]):
            inner.invoke(START_WITH) if nested else shop.tool.invoke({"order": "A-1"})

    builder = StateGraph(MessagesState).add_node("refund", refund)
    builder.add_conditional_edges(START, lambda _: [Send("refund", it) for it in range(3)])
    graph = builder.compile(InMemorySaver())
    graph.invoke(START_WITH, THREAD)
    graph.invoke(None, at_its_checkpoint(graph))
    customers[1] = "another"
    with pytest.raises(SetupError, match="another scope"):
        graph.invoke(None, at_the_first_checkpoint(graph))
    assert sorted(shop.ledger) == [("one", "A-1"), ("other", "A-1"), ("third", "A-1")]


@pytest.mark.parametrize("changed", [0, 1])
def test_a_branch_keeps_its_scope_beside_another_with_the_same_key(shop, changed):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import Send

    customers = ["one", "other"]

    def refund(place):
        with conversation(scope=customers[place]):
            shop.tool.invoke({"order": "A-1"})

    builder = StateGraph(MessagesState).add_node("refund", refund)
    builder.add_conditional_edges(START, lambda _: [Send("refund", it) for it in range(2)])
    graph = builder.compile(InMemorySaver())
    graph.invoke(START_WITH, THREAD)
    customers[changed] = "another"
    with pytest.raises(SetupError, match="another scope"):
        graph.invoke(None, THREAD)
    assert sorted(shop.ledger) == [("one", "A-1"), ("other", "A-1")]


def test_a_claim_is_never_listed_as_the_newest_checkpoint(shop):
    graph = agent([shop.tool], orders=[f"A-{n}" for n in range(5)])
    with conversation(scope="acme"):
        graph.invoke(START_WITH, THREAD)
    saved = sorted(graph.checkpointer.list(THREAD), key=lambda it: it.checkpoint["id"])
    claims = [it.config["configurable"]["checkpoint_ns"].startswith("onceward:") for it in saved]
    assert claims[:5] == [True] * 5
