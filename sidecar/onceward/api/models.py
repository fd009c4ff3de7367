"""What the HTTP API reads and writes, beside `ActionView` and the control events' data."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from onceward.core.budgets import Usage
from onceward.core.control import Name, Text
from onceward.core.identity import MAX_KEY_CHARS
from onceward.core.rules.operator import Finding

MAX_WAIT_S = 300

ActionId = Annotated[str, Meta(pattern="^[0-9a-f]{24}$")]
Seconds = Annotated[float, Meta(ge=0, le=MAX_WAIT_S)]
Key = Annotated[str, Meta(min_length=1, max_length=MAX_KEY_CHARS)]
Filled = Annotated[str, Meta(min_length=1)]
Time = Annotated[str, Meta(extra_json_schema={"format": "date-time"})]
Reason = Annotated[str, Meta(min_length=1, max_length=1000)]
Version = Annotated[int, Meta(ge=0, le=2**31 - 1)] | Annotated[str, Meta(pattern="^[0-9]{1,10}$")]


class _Attributes(Struct, kw_only=True):
    type: Filled
    """The type of the handler that is to run."""
    data: Any = None
    """The payload. `GET /v1/types` gives each type's schema."""
    actionkey: Key | int | None = None
    """Says which action this is, where the handler has no `key=`."""
    actionscope: str | int | None = None
    """The customer, where the handler has no `scope=`."""
    actionversion: Version | None = None
    """A higher one replaces the payload while no effect is open or applied. The default is 0."""
    supersedes: Key | int | None = None
    """The key of an action of the same type and scope, which is stopped."""
    notbefore: Time | None = None
    """Nothing is sent before this."""
    expirytime: Time | None = None
    """Nothing is sent after this."""
    correlationid: str | int | None = None
    """Ties together the actions of one run or conversation. It comes back in answers and events."""
    actionbelief: str | None = None
    """What the caller thinks has happened. It is kept as a claim, and settles nothing."""
    traceparent: str | None = None
    """W3C Trace Context. A malformed one is ignored."""
    time: Time | None = None
    """When it was proposed. A low-consequence event older than `retention` is refused."""


class ActionEvent(_Attributes, kw_only=True):
    """A CloudEvent that proposes an action."""

    specversion: Literal["1.0", "0.3"]
    id: Filled | int
    """Names this delivery. It is the key only for a low-consequence type that has no other."""
    source: Filled


class ShortEvent(_Attributes, kw_only=True, forbid_unknown_fields=True):
    """An action event without its envelope."""

    id: Filled | None = None
    """The default is a digest of this object."""
    source: Filled | None = None


class Waiting(Struct, kw_only=True, forbid_unknown_fields=True):
    wait: Seconds = 0
    """Seconds to wait for the ending."""
    until: Literal["ended", "blocked"] = "ended"
    """With `blocked`, the wait also ends at `unknown`, `stalled` and `awaiting_approval`."""


class BudgetQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    name: str = ""
    """Without it, the 100 that were used last are listed."""


class BudgetList(Struct):
    budgets: list[Usage]


class ByKey(Waiting, kw_only=True, forbid_unknown_fields=True):
    type: Name
    key: Annotated[list[Key], Meta(min_length=1)]
    """Once for each of the handler's key fields, in their order."""
    scope: list[str] = []
    """Once for each of the handler's scope fields, in their order."""


class Following(Struct, kw_only=True, forbid_unknown_fields=True):
    id: ActionId | None = None
    """Follow one action, from its present state to its ending."""
    type: Name | None = None
    """Only actions of this type."""
    wait: Seconds | None = None
    """Close the stream after so many seconds."""


class Cancellation(Struct, forbid_unknown_fields=True):
    reason: Text = ""
    """An operator must give one."""
    revision: int | None = None
    """For an operator, as in a retry."""


class Grounds(Struct, kw_only=True, forbid_unknown_fields=True):
    reason: Reason
    revision: int | None = None
    """The revision that was read. A later change that matters refuses this, and a repeat counts
    once."""


class ApprovalAnswer(Grounds, kw_only=True, forbid_unknown_fields=True):
    decision: Literal["approve", "deny"]
    digest: Name
    """From `explanation.approval`, so that the answer is to what was shown."""


class Resolution(Grounds, kw_only=True, forbid_unknown_fields=True):
    finding: Finding
    result: Any = None
    """With `applied`: the effect's result."""
    send: Annotated[int, Meta(ge=1)] | None = None
    """With `not_applied`: the number of the last send."""
    step: str | None = None
    """The step that was looked up. With several steps, give this or `revision`."""


class TypeView(Struct, kw_only=True):
    type: str
    description: str
    schema: dict[str, Any]
    """The JSON Schema of the payload."""
    key: list[str]
    """The payload fields that say which action it is. With none, the caller gives `actionkey`."""
    scope: list[str]
    scoped: bool
    """Every action has a scope. With no `scope` fields, the caller gives `actionscope`."""
    supplied_scope: list[Any] = []
    """The credential's only scope, with a value for each field. The caller can leave it out."""
    ordered: bool
    consequence: Literal["high", "low"]


class Types(Struct):
    types: list[TypeView]
    tools: dict[str, dict[str, Any]]
    """The definitions of wrapped MCP tools, by name. One that is no type only reads."""


class Reading(Struct, forbid_unknown_fields=True):
    tool: Name
    arguments: dict[str, Any] = {}


class Problem(Struct, kw_only=True, omit_defaults=True):
    """An error, after RFC 9457."""

    type: str
    title: str
    status: int
    detail: str
    """The cause and the remedy."""
    code: str
    """A stable word for programs."""
    id: str | None = None
    """Of a conflict: the action that has this key."""
    fields: list[str] | None = None
    """Of a conflict: the fields that are new or differ."""
    correlationid: str = ""
    """That of the event which was refused."""
