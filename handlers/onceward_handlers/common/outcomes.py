"""What an HTTP answer proves about a write. Anything that is not listed proves nothing."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from onceward import Accepted, NotApplied, Rejected

Meaning = Literal["applied", "accepted", "not_applied", "rejected", "ambiguous"]

USUAL: Mapping[int, Meaning] = {
    200: "applied",
    201: "applied",
    202: "accepted",
    204: "applied",
    401: "not_applied",
    429: "not_applied",
}
"""No status is `rejected` unless declared: some servers answer 400 or 409 after a success."""

_MAX_RETRY_AFTER_S = 3600


class Ambiguous(Exception):
    """The answer does not show whether the request was applied."""


def _provable(statuses: dict[int, Meaning]) -> dict[int, Meaning]:
    for status in (500, 502, 504):
        if statuses.get(status, "ambiguous") != "ambiguous":
            raise ValueError(f"{status} can come before or after the work is done; leave it out")
    return statuses


Statuses = Annotated[
    dict[Annotated[int, Field(ge=200, le=599)], Meaning], AfterValidator(_provable)
]


def require_applied(
    status: int, headers: Mapping[str, str], reason: str, declared: Mapping[int, Meaning]
) -> None:
    """Return if the status means `applied`, and else raise what it does mean."""
    match declared.get(status) or USUAL.get(status):
        case "applied":
            return
        case "accepted":
            raise Accepted(reason)
        case "not_applied":
            raise NotApplied(reason, retry_after=_wait_s(headers.get("retry-after", "")))
        case "rejected":
            raise Rejected(reason)
    raise Ambiguous(reason)


def reports_failure(document: Any) -> bool:
    """Whether a JSON answer says, in one of the usual ways, that the request did not work."""
    if not isinstance(document, dict):
        return False
    members = {name.lower(): value for name, value in document.items()}
    verdict = members.get("ok", members.get("success"))
    if isinstance(verdict, bool):
        return not verdict
    has_failed = str(members.get("status")).lower() in ("error", "fail", "failed", "failure")
    return has_failed or bool(members.get("error") or members.get("errors"))


def _wait_s(retry_after: str) -> float:
    wait_s = 0.0
    with suppress(ValueError, TypeError, OverflowError):
        if retry_after.isdigit():
            wait_s = int(retry_after)
        else:
            wait_s = (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds()
    return min(max(wait_s, 0), _MAX_RETRY_AFTER_S)
