"""Actions as tools for Pydantic AI. Needs the extra `pydantic-ai`."""

from math import inf
from typing import Any, Unpack

from pydantic_ai import ApprovalRequired, ModelResponse, RunContext, Tool, ToolCallPart

from onceward.client import context
from onceward.client.connection import Address, Options
from onceward.client.toolbox import DEFAULT_WAIT_S, ActionTool, Offered, load_tools
from onceward.errors import SetupError

__all__ = ["tools"]


def tools(
    types: Offered = None,
    *,
    hide_scope: bool = False,
    suspend: bool = False,
    wait: float = DEFAULT_WAIT_S,
    url: Address = None,
    **options: Unpack[Options],
) -> list[Tool[Any]]:
    """A tool for each of these types or `.tool`s, or for every type.

    Args:
        hide_scope: Take the scope from `conversation`, and keep it from the model.
        suspend: Defer the call while the action has not ended.
        wait: Seconds that a call waits for the ending.
    """
    return [_adapt(it, suspend) for it in load_tools(types, wait, url, hide_scope, **options)]


def _adapt(tool: ActionTool, suspend: bool) -> Tool[Any]:
    async def invoke(run: RunContext[Any], /, **arguments: Any) -> str:
        turn, call = _made(run) if suspend else (None, None)
        if call and run.tool_call_approved and call.args_as_dict() != arguments:
            raise SetupError(f"resume {tool.name} as it was called, or it may be a second action")
        context.require_same_scope(turn and turn.metadata)
        context.require_same_scope(run.tool_call_metadata)  # `run_stream` may not keep the turn's.
        outcome = await tool.call_async(arguments)
        if suspend and (waiting := outcome.waiting):
            if turn:  # It is saved with the messages, and no model is shown it.
                turn.metadata = (turn.metadata or {}) | waiting
            # Not `CallDeferred`, whose result would come from whoever resumes the run.
            raise ApprovalRequired(waiting)
        return outcome.as_json()

    made = Tool.from_schema(
        invoke, tool.name, tool.description, tool.schema, takes_ctx=True, sequential=tool.ordered
    )
    # The call bounds itself. The agent's timeout would ask for a retry while the action goes on.
    made.timeout = inf
    return made


def _made(run: RunContext[Any]) -> tuple[ModelResponse, ToolCallPart] | tuple[None, None]:
    """The model's response that has this call, and the call as it stands there."""
    for turn in reversed(run.messages):
        if isinstance(turn, ModelResponse):
            for call in turn.tool_calls:
                if call.tool_call_id == run.tool_call_id:
                    return turn, call
    return None, None
