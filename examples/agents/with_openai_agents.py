"""An OpenAI Agents run is resumed twice from one saved state, and plans its refund again."""

import asyncio

from agents import Agent, Runner, RunState, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call
from local_shop import local_shop

from onceward.client.openai_agents import tools

set_tracing_disabled(True)


def refund(call_id: str) -> list:
    return [function_call("shop_refund", {"order": "A-1042", "cents": 1999}, call_id=call_id)]


async def main(url: str) -> None:
    done = [assistant_message("Done.")]
    model = ScriptedModel([refund("call-1"), done, refund("call-2"), done])
    (tool,) = tools(url=url)
    agent = Agent(name="Support", model=model, tools=[tool])

    tool.needs_approval = True  # Only to stop the run where its state can be saved.
    saved = (await Runner.run(agent, "Refund order A-1042.")).to_state().to_string()
    tool.needs_approval = False

    for _ in range(2):  # As if the process died before it could record the first run's end.
        state = await RunState.from_string(agent, saved)
        state.approve(state.get_interruptions()[0])
        for item in (await Runner.run(agent, state)).new_items:
            if item.type == "tool_call_output_item":
                print(item.raw_item["call_id"], item.output)


with local_shop() as url:
    asyncio.run(main(url))
