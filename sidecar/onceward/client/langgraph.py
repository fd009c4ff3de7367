"""Actions as tools for LangGraph and LangChain. Needs the extra `langgraph`."""

import asyncio
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from typing import Any, Unpack
from uuid import NAMESPACE_OID, uuid5

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, empty_checkpoint
from langgraph.constants import CONFIG_KEY_CHECKPOINTER
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Interrupt, interrupt
from pydantic import PrivateAttr

from onceward.client import context
from onceward.client.connection import Address, Options
from onceward.client.toolbox import DEFAULT_WAIT_S, ActionTool, Offered, load_tools
from onceward.core.identity import key_text
from onceward.errors import BadInput, SetupError, Unavailable

__all__ = ["tools"]

_START_S = 2
"""How long an earlier call of the turn may take to start. Middleware may never let it."""
_ABSENT: Any = None
"""A parameter that is annotated as optional would be traced, with all of the graph's state."""
_MAX_PLACES = 10_000
_lock = threading.Lock()
_ordered: set[str] = set()
_places: dict[Hashable, futures.Future[None]] = {}
"""By turn and call: done once that call has its place in line."""


def tools(
    types: Offered = None,
    *,
    hide_scope: bool = False,
    suspend: bool = False,
    wait: float = DEFAULT_WAIT_S,
    url: Address = None,
    **options: Unpack[Options],
) -> list[BaseTool]:
    """A tool for each of these types or `.tool`s, or for every type.

    Args:
        hide_scope: Take the scope from `conversation`, and keep it from the model.
        suspend: Interrupt the graph while the action has not ended.
        wait: Seconds that a call waits for the ending.
    """
    return [_Tool.of(it, suspend) for it in load_tools(types, wait, url, hide_scope, **options)]


class _Tool(BaseTool):
    """Not a `StructuredTool`, which takes a payload's `config` or `run_manager` for its own."""

    _tool: ActionTool = PrivateAttr()
    _suspend: bool = PrivateAttr()

    @classmethod
    def of(cls, tool: ActionTool, suspend: bool) -> "_Tool":
        made = cls(name=tool.name, description=tool.description, args_schema=tool.schema)
        made._tool, made._suspend = tool, suspend
        if tool.ordered:
            _ordered.add(tool.name)
        return made

    @property
    def func(self) -> Callable[..., str] | None:
        """`ToolNode` reads here what to inject."""
        return self._run if self._tool.ordered else None

    def _run(self, /, onceward_turn: ToolRuntime = _ABSENT, **arguments: Any) -> str:
        with _turn(onceward_turn) as (earlier, patience_s, on_queued):
            if self._suspend and (saved := _checkpoint()):
                saver, step = saved
                _require_same_scope(saver.get_tuple(step))
                if claim := _Claim.of(self._tool, arguments):
                    found = saver.get_tuple(claim.mine) or saver.get_tuple(claim.anyones)
                    if claim.is_new(found):
                        saver.put(claim.anyones, claim.checkpoint, claim.metadata, {})
            futures.wait(earlier, patience_s)
            outcome = self._tool.call(arguments, on_queued)
        while self._suspend and (waiting := outcome.waiting):
            interrupt(waiting)  # It returns what a resumer said, which settles nothing.
            outcome = self._tool.call(arguments)
        return outcome.as_json()

    async def _arun(self, /, onceward_turn: ToolRuntime = _ABSENT, **arguments: Any) -> str:
        with _turn(onceward_turn) as (earlier, patience_s, on_queued):
            if self._suspend and (saved := _checkpoint()):
                saver, step = saved
                _require_same_scope(await saver.aget_tuple(step))
                if claim := _Claim.of(self._tool, arguments):
                    found = await saver.aget_tuple(claim.mine)
                    if claim.is_new(found or await saver.aget_tuple(claim.anyones)):
                        await saver.aput(claim.anyones, claim.checkpoint, claim.metadata, {})
            if earlier:
                await asyncio.wait(map(asyncio.wrap_future, earlier), timeout=patience_s)
            outcome = await self._tool.call_async(arguments, on_queued)
        while self._suspend and (waiting := outcome.waiting):
            interrupt(waiting)
            outcome = await self._tool.call_async(arguments)
        return outcome.as_json()


def _checkpoint() -> tuple[BaseCheckpointSaver[Any], RunnableConfig] | None:
    """Where the running step is saved, with the interrupts of its earlier tries."""
    given = ensure_config()["configurable"]
    if not isinstance(saver := given.get(CONFIG_KEY_CHECKPOINTER), BaseCheckpointSaver):
        return None
    id = list(given["checkpoint_map"].values())[-1]  # The innermost.
    # The caller of a `@task` is listed too, after its graph and with that graph's checkpoint.
    graph = next(name for name, it in given["checkpoint_map"].items() if it == id)
    place = {"checkpoint_ns": graph, "checkpoint_id": id}
    return saver, {"configurable": given | place}


def _require_same_scope(saved: CheckpointTuple | None) -> None:
    """Another task of the step may be another customer's."""
    mine = ensure_config()["configurable"]["checkpoint_ns"].rpartition(":")[2]
    for task, _, written in (saved and saved.pending_writes) or ():
        for it in written if isinstance(written, list | tuple) else [written]:
            if task == mine and isinstance(it, Interrupt):
                context.require_same_scope(it.value)


class _Claim:
    """An empty checkpoint, which says that a node of this thread asked for a key under a scope.

    A fork gives every task a new id and leaves its interrupts behind. So a claim is saved before
    the call, in a namespace that is named after the node and the key, with the scope as its id.
    """

    def __init__(self, tool: str, key: str, scope: str) -> None:
        given = ensure_config()["configurable"]
        nodes = [it.partition(":")[0] for it in given["checkpoint_ns"].split("|")]
        name = uuid5(NAMESPACE_OID, repr((nodes, tool, key)))
        place = given | {"checkpoint_ns": f"onceward:{name}", "checkpoint_id": None}
        self.checkpoint = empty_checkpoint()
        # Checkpoints are listed by id, and the zeros make this one older than any real one.
        self.checkpoint["id"] = id = "0" * 8 + str(uuid5(name, scope))[8:]
        self.mine: RunnableConfig = {"configurable": place | {"checkpoint_id": id}}
        self.anyones: RunnableConfig = {"configurable": place}
        self._task, self._steps = given["checkpoint_ns"], given["checkpoint_map"]
        self.metadata: Any = {"source": "update", "step": -1, "parents": self._steps}
        self.metadata["task"] = self._task

    @classmethod
    def of(cls, tool: ActionTool, arguments: Any) -> "_Claim | None":
        """None if the application gives the call no scope, or if it cannot be submitted."""
        with suppress(BadInput, Unavailable, ValueError):
            key, scope = tool.key_and_scope(arguments)
            if scope and context.scope_text():
                return cls(tool.name, key_text(key, "key"), key_text(scope, "scope"))
        return None

    def is_new(self, found: CheckpointTuple | None) -> bool:
        """Raises if another scope has the key, unless that is a parallel branch of this step."""
        if found and found.checkpoint["id"] == self.checkpoint["id"]:
            return False
        if found and (
            found.metadata.get("task") == self._task
            or any(self._steps.get(it, id) != id for it, id in found.metadata["parents"].items())
        ):
            raise SetupError(
                "this thread asked for the same key under another scope, so this call would be a "
                "second action; use the same `conversation(scope=...)`, or a thread for each scope"
            )
        return True


@contextmanager
def _turn(
    runtime: object,
) -> Iterator[tuple[list[futures.Future[None]], float, Callable[[], None]]]:
    """A turn's calls start at once, on threads. So each lets the one before it get in line first.

    It gives what to wait for, for how long, and what to call once this call is in line.
    """
    calls, at = _calls_of(runtime) if isinstance(runtime, ToolRuntime) else ([], 0)
    earlier, mine = calls[:at][-1:], calls[:-1][at : at + 1]
    with _lock:
        before, after = (
            [_places.setdefault(it, futures.Future()) for it in each] for each in (earlier, mine)
        )
        for old in list(_places)[:-_MAX_PLACES] if len(_places) > _MAX_PLACES else ():
            del _places[old]

    def on_queued() -> None:
        with _lock:
            for it in earlier:
                _places.pop(it, None)
        for place in after:
            with suppress(futures.InvalidStateError):
                place.set_result(None)

    try:
        yield before, at * _START_S, on_queued
    finally:
        on_queued()


def _calls_of(runtime: ToolRuntime[Any, Any]) -> tuple[list[Hashable], int]:
    """The unanswered calls of ordered types in this call's turn, and its place among them."""
    state, answered = runtime.state, set()
    fields = state if isinstance(state, dict) else getattr(state, "__dict__", {"": state})
    for messages in fields.values():
        for message in reversed(messages) if isinstance(messages, list) else ():
            if isinstance(message, ToolMessage):
                answered.add(message.tool_call_id)
            elif isinstance(message, AIMessage):
                ids = [it["id"] for it in message.tool_calls if it["name"] in _ordered]
                ids = [it for it in dict.fromkeys(ids) if it not in answered]
                if runtime.tool_call_id in ids:
                    thread = runtime.config.get("configurable", {}).get("thread_id")
                    turn = thread, message.id or id(message)
                    return [(turn, it) for it in ids], ids.index(runtime.tool_call_id)
                break
    return [], 0
