"""A LangGraph agent is resumed from a checkpoint before its refund, and plans it again later."""

from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langsmith import tracing_context
from local_shop import local_shop

from onceward.client.langgraph import tools


def refund(call_id: str) -> AIMessage:
    call = {"name": "shop_refund", "args": {"order": "A-1042", "cents": 1999}, "id": call_id}
    return AIMessage("", tool_calls=[call])


# With a real model: init_chat_model(...).bind_tools(tools())
model = FakeMessagesListChatModel(
    responses=[refund("call-1"), AIMessage("Done."), refund("call-2"), AIMessage("Done.")]
)

with local_shop() as url, tracing_context(enabled=False):
    builder = StateGraph(MessagesState)
    builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("tools", ToolNode(tools(url=url)))
    builder.add_edge(START, "model")
    builder.add_conditional_edges("model", tools_condition)
    builder.add_edge("tools", "model")
    graph = builder.compile(checkpointer=InMemorySaver())

    thread = {"configurable": {"thread_id": "ticket-7"}}
    first = graph.invoke({"messages": [("user", "Refund order A-1042.")]}, thread)
    before_tools = next(it for it in graph.get_state_history(thread) if it.next == ("tools",))
    resumed = graph.invoke(None, before_tools.config)

    for message in [*first["messages"], *resumed["messages"]]:
        if message.type == "tool":
            print(message.tool_call_id, message.content)
