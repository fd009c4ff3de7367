"""What a sidecar answers. Fields that a newer sidecar adds are ignored."""

from typing import Any, Literal

from msgspec import Struct, field

from onceward.errors import BadInput, OncewardError

State = Literal[
    "pending",
    "awaiting_approval",
    "quarantined",
    "running",
    "reconciling",
    "unknown",
    "stalled",
    "succeeded",
    "failed",
    "canceled",
    "superseded",
    "expired",
    "unverifiable",
]

_ENDINGS = ("succeeded", "failed", "canceled", "superseded", "expired", "unverifiable")


class Effect(Struct, frozen=True, kw_only=True):
    step: str
    provider: str
    key: str
    """The external key, under which the provider knows it."""
    state: Literal["open", "applied", "not_applied", "duplicate"]
    sends: int
    result: Any


class Explanation(Struct, frozen=True, kw_only=True):
    summary: str
    owner: str
    """Who moves the action on."""
    next: str = ""


class Link(Struct, frozen=True):
    relation: str
    id: str


class Action(Struct, frozen=True, kw_only=True):
    id: str
    type: str
    key: str
    scope: str
    version: int
    state: State
    result: Any = None
    """The handler's result, once it has succeeded, and until it is `retired` or `erased`.

    A number that no float holds is a Decimal.
    """
    reason: str
    partial: bool | None
    """It did not succeed, although some effects were applied. None if that is not known."""
    attempts: int
    effects: list[Effect]
    explanation: Explanation
    retired: bool = False
    """Its retention has passed: its result, attempts and effects are not kept."""
    imported: bool = False
    """It was done before Onceward, and is not done again."""
    answer: Literal["accepted", "duplicate", "replaced", "stale"] | None = None
    """From `submit` only: what became of this delivery."""
    links: list[Link] = []
    """With `repeats`, it sent nothing because that other action has its key."""
    correlation: str = field(default="", name="correlationid")
    """The action's. `submit` gives its own back, if it had one."""
    duplicates: int = 0
    """The objects that providers hold beyond the first of each effect."""
    undos: dict[str, State] = {}
    """By step, the state of the undo of an applied effect."""
    erased: bool = False
    """Its key, scope, results, reason and belief were erased."""

    @property
    def ended(self) -> bool:
        return self.state in _ENDINGS

    @property
    def blocked(self) -> bool:
        """It waits for a person."""
        return self.state in ("unknown", "stalled", "awaiting_approval")


class ActionType(Struct, frozen=True, kw_only=True):
    type: str
    description: str
    schema: dict[str, Any]
    key: list[str]
    scope: list[str]
    ordered: bool
    consequence: Literal["high", "low"]
    scoped: bool = False
    supplied_scope: list[Any] = []


class ActionError(OncewardError):
    """A call of an `@action` has no result. Its text is meant for the model."""

    def __init__(
        self, state: str, advice: str, detail: str, id: str | None, action: Action | None
    ) -> None:
        super().__init__(state, advice, detail, id, action)
        self.state = state
        """An action's state, or `conflict`, `invalid`, `refused` or `unconfirmed`."""
        self.advice = advice
        self.detail = detail
        self.id = id
        """Of the action that has this key, if that is known."""
        self.action = action
        """None if this call was not admitted, or got no answer."""

    def __str__(self) -> str:
        return f"{self.state}: {self.advice} ({self.detail})"


class Refused(BadInput):
    """The sidecar will not do this, and sending it again will not help."""

    def __init__(self, code: str, reason: str, status: int) -> None:
        super().__init__(code, reason)
        self.status = status


class Conflict(Refused):
    """The action `id` has this key and another payload. It stands, and nothing was changed."""

    def __init__(self, reason: str, id: str, fields: list[str]) -> None:
        super().__init__("conflict", reason, 409)
        self.id = id
        self.fields = fields
