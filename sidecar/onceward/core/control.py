"""The `data` of control events, and how a signed one or a person's decision counts once (R14).

A mistyped field is refused, so it cannot turn a no to a yes.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from onceward.errors import BadInput

Name = Annotated[str, Meta(min_length=1, max_length=200)]
Text = Annotated[str, Meta(max_length=1000)]


class Named(Struct, kw_only=True, forbid_unknown_fields=True):
    type: Name
    key: Any
    """The key field's value, or a list of the values of several."""
    scope: Any = None


class Cancel(Named, kw_only=True):
    """Stop an action, also one that has not arrived yet."""

    reason: Text = ""


class Approve(Named, kw_only=True):
    """Answer a request for approval. Signed by an approver."""

    digest: Name
    """From the request that was shown."""
    version: int | None = None
    decision: Literal["approve", "deny"] = "approve"
    reason: Text = ""


class CallbackData(Struct, kw_only=True, forbid_unknown_fields=True):
    """Report the outcome of an effect. Signed by a provider."""

    key: Annotated[str, Meta(pattern="^[0-9a-f]{32}$")]
    outcome: Literal["applied", "not_applied", "rejected", "accepted"]
    send: Annotated[int, Meta(ge=1)] | None = None
    result: Any = None
    reason: Text = ""
    reference: Annotated[str, Meta(max_length=200)] = ""
    """With `accepted`: the provider's own name for the request, by which it can be polled."""


class RepairData(Struct, forbid_unknown_fields=True):
    type: Name
    data: Any = None


class IncidentData(Struct, kw_only=True, forbid_unknown_fields=True):
    """Open, reopen or close an incident on a dependency. Signed by a monitor or an operator."""

    dependency: Name
    incident: Name
    status: Literal["open", "reopened", "closed"]
    reason: Text = ""
    owner: Annotated[str, Meta(max_length=200)] = ""
    repair: RepairData | None = None
    force: bool = False
    """Take it although no handler is known to have this dependency."""


CONTROL_EVENTS: dict[str, type[Struct]] = {
    "onceward.cancel": Cancel,
    "onceward.approve": Approve,
    "onceward.callback": CallbackData,
    "onceward.incident": IncidentData,
}


Taken = tuple[tuple[str, str], ...]

DECISION = "decision"
"""Stands for the delivery where the nonce is the digest of a decision."""
_KEPT = 200


def take_once(taken: Taken, nonce: str, via: str) -> Taken | None:
    """Add a signature to those taken. None means that this very delivery was already taken."""
    for seen, seen_via in taken:
        if seen == nonce:
            if seen_via == via:
                return None
            raise BadInput("unauthorized", f"replayed: this signed event was taken at {seen_via}")
    return (*taken[-_KEPT:], (nonce, via))
