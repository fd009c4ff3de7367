"""Actions as tools for the OpenAI Agents SDK. Needs the extra `openai-agents`."""

import json
from typing import Any, Unpack

from agents import FunctionTool, RunState, Tool
from agents.tool_context import ToolContext

from onceward.client import context, wording
from onceward.client.connection import Address, Options
from onceward.client.toolbox import DEFAULT_WAIT_S, ActionTool, Offered, load_tools
from onceward.core import jsonvalue
from onceward.errors import BadInput, SetupError

__all__ = ["resume", "tools"]

_MAX_ANSWERS = 1000


def tools(
    types: Offered = None,
    *,
    hide_scope: bool = False,
    suspend: bool = False,
    wait: float = DEFAULT_WAIT_S,
    url: Address = None,
    **options: Unpack[Options],
) -> list[Tool]:
    """A tool for each of these types or `.tool`s, or for every type.

    Args:
        hide_scope: Take the scope from `conversation`, and keep it from the model.
        suspend: Interrupt the run while the action has not ended.
        wait: Seconds that a call waits for the ending.
    """
    return [_adapt(it, suspend) for it in load_tools(types, wait, url, hide_scope, **options)]


async def resume(state: RunState[Any, Any]) -> RunState[Any, Any]:
    """Let each suspended call whose action has ended go on. Other interruptions are left alone.

    Raises:
        SetupError: In this conversation, a suspended call would be a new action.
        Unavailable: The sidecar gave no answer. Resume it later.
    """
    for call in state.get_interruptions():
        tool = next((it for it in call.agent.tools if it.name == call.name), None)
        must_wait: Any = getattr(tool, "needs_approval", None)
        if getattr(must_wait, "__module__", "") == __name__:
            arguments = _as_asked(call.arguments or "")
            await must_wait.require_submitted(arguments)
            if not await must_wait(None, arguments, call.call_id):
                state.approve(call)
    return state


def _as_asked(text: str) -> Any:
    """The arguments as the SDK gives them to `needs_approval`, with rounded numbers.

    None where it interrupts without asking. The model is then told to correct them.
    """
    try:
        return json.loads(text, parse_constant=int)  # No integer is NaN or infinite.
    except ValueError:
        return None


def _adapt(tool: ActionTool, suspend: bool) -> FunctionTool:
    answers: dict[str, wording.Outcome] = {}
    """Between the SDK's question whether a call must wait, and its call of the tool."""

    def name_of(call_id: str, arguments: object) -> str:
        conversation = context.current()
        return repr((call_id, arguments, conversation._scope, conversation._correlation))

    async def must_wait(_: object, arguments: dict[str, Any], call_id: str) -> bool:
        """Only this can interrupt a run, so the action is submitted here."""
        if made.tool_input_guardrails:
            raise SetupError(
                f"with suspend=True, {tool.name} would run before its input guardrails"
            )
        outcome = await tool.call_async(arguments)
        if not outcome.waiting:
            answers[name_of(call_id, arguments)] = outcome
            for old in list(answers)[:-_MAX_ANSWERS]:  # Of runs that were cancelled.
                answers.pop(old, None)
        return bool(outcome.waiting)

    vars(must_wait)["require_submitted"] = tool.require_submitted

    async def invoke(call: ToolContext[Any], text: str) -> str:
        if suspend:  # The action may be done already, so nothing is refused here.
            arguments = _as_asked(text)
            if answer := answers.pop(name_of(call.tool_call_id, arguments), None):
                return answer.as_json()
        else:
            try:
                arguments = jsonvalue.loads(text or "{}", keep_scale=True)
            except BadInput as error:
                return wording.of_error(error).as_json()
        return (await tool.call_async(arguments)).as_json()

    # Strict mode refuses a schema that has a free-form object. The sidecar validates instead.
    made = FunctionTool(
        tool.name,
        tool.description,
        tool.schema,
        invoke,
        strict_json_schema=False,
        needs_approval=must_wait if suspend else False,
    )
    return made
