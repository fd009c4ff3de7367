"""What a handler is given to act with."""

from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar, overload

from onceward.plugins.effects import Effect, Request, Result
from onceward.plugins.signals import Duration

Value = TypeVar("Value")


class Context(Protocol):
    """One attempt at one action.

    A handler may run many times. Each run must perform the same steps with the same requests,
    so anything that varies (a time, a random id, a model's draft) goes through `remember`.
    """

    @property
    def action_id(self) -> str: ...

    @property
    def key(self) -> str:
        """The action's logical key."""

    @property
    def scope(self) -> str: ...

    async def perform(
        self, effect: Effect[Request, Result], request: Request, *, step: str | None = None
    ) -> Result:
        """Apply an effect once, or return what it gave when it was applied.

        Raises `Rejected` if the provider refused for good. Any other failure ends the attempt and
        cannot be handled. Steps run one at a time; name them with `step` to perform one effect
        several times.
        """

    @overload
    async def remember(self, name: str, compute: Callable[[], Awaitable[Value]]) -> Value: ...
    @overload
    async def remember(self, name: str, compute: Callable[[], Value]) -> Value: ...
    async def remember(self, name: str, compute: Callable[[], object]) -> object:
        """Compute a value once, and get the same one on every replay.

        It passes through JSON, as the return annotation of `compute` if there is one. `compute`
        must change nothing: it may run again until the next send has been recorded.
        """

    async def approval(self, summary: str, *, expires: Duration) -> str:
        """Wait, without holding a worker, until a person approves the next step. Returns who.

        A denial ends the action as `canceled`. If the step has not been sent within `expires`
        of the request, the action ends as `expired`.
        """
