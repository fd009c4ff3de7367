"""A Pydantic AI agent is resumed from messages saved before its refund, and plans it again."""

from local_shop import local_shop
from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

from onceward.client.pydantic_ai import tools


def refund(call_id: str) -> ToolCallPart:
    return ToolCallPart("shop_refund", {"order": "A-1042", "cents": 1999}, call_id)


script = iter([refund("call-1"), TextPart("Done."), refund("call-2"), TextPart("Done.")])
model = FunctionModel(lambda messages, info: ModelResponse([next(script)]))

with local_shop() as url:
    agent = Agent(model, tools=tools(url=url))
    agent.instrument = False
    first = agent.run_sync("Refund order A-1042.")
    up_to_the_call = first.all_messages()[:2]
    resumed = agent.run_sync(message_history=up_to_the_call)

    for message in [*first.all_messages(), *resumed.all_messages()]:
        for part in message.parts:
            if isinstance(part, ToolReturnPart):
                print(part.tool_call_id, part.content)
