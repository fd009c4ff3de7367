"""A notice as its receiver gets it: as data, or as text for Slack, Mattermost and Discord."""

from html import escape
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace

from onceward.core.change import Policy
from onceward.core.notices import kinds, needs_of
from onceward.core.outbox import state_event_of
from onceward.core.record import Record
from onceward.core.text import printable

_MOST_LINES = 8
"""With this and the lengths below, a text stays within Discord's 2,000 characters."""
_INERT = (("`", "'"), ("@", "@\u200b"), ("://", ":\u200b//"))


def about(record: Record, policy: Policy) -> dict[str, Any]:
    """The action as it is now, with no more than its published events show."""
    if "key" in record.conceal:
        record = replace(record, key="", scope="")
    event = state_event_of(record, policy, 0, "")
    return {
        "action": to_builtins(event.data.action),
        "state": record.state.value,
        "alarms": record.alarms,
        "needs_now": kinds(needs_of(record)),
        "explanation": to_builtins(event.data.explanation),
        "correlationid": event.correlationid,
    }


def chat_text(event: str, data: dict[str, Any], may_have_it: bool) -> str:
    """A chat cannot drop a repeat, so one that may have the notice gets only its link."""
    lines = _digest(data) if event == "digest" else _single(event, data)
    if may_have_it:
        lines = ["This chat did not confirm a notice. If it is not above, see:"]
    return "\n".join([*lines, f"<{escape(data['url'], quote=False)}>"])


def _single(event: str, data: dict[str, Any]) -> list[str]:
    action, told = data["action"], data["explanation"]
    opening = "Needs a person" if set(data["needs"]) & set(data["needs_now"]) else "Needed a person"
    name = " ".join([_quoted(it) for it in (action["type"], action["key"] or action["id"]) if it])
    details = (
        ("Status", told["summary"], 500),
        ("Alarms", ", ".join(data["alarms"]), 100),
        ("Request", told.get("approval", {}).get("summary"), 300),
        ("Needed", told.get("next"), 300),
        ("Scope", action["scope"], 100),
        ("Correlation", data["correlationid"], 100),
    )
    return [
        f"{'Over' if event == 'over' else opening} ({_words(data['needs'])}): {name}",
        *[f"{label}: {_quoted(text, most)}" for label, text, most in details if text],
    ]


def _digest(data: dict[str, Any]) -> list[str]:
    counts, lines = data["counts"], []
    for it in counts[:_MOST_LINES]:
        opening = "Over" if it["event"] == "over" else "Need a person"
        lines.append(f"{opening} ({_words(it['needs'])}): {it['count']:,} of {_quoted(it['type'])}")
    if rest := sum([it["count"] for it in counts[_MOST_LINES:]]):
        lines.append(f"And {rest:,} more")
    return [f"Digest of {sum([it['count'] for it in counts]):,} actions", *lines]


def _words(needs: list[str]) -> str:
    return ", ".join(needs).replace("_", " ")


def _quoted(text: str, most: int = 100) -> str:
    """A code span on one line, which is the only quoting that all three chats share.

    Slack reads `&`, `<` and `>` even there, and links URLs. Mattermost and Discord have no escape
    for `@`, so a zero-width space breaks a mention.
    """
    text = escape(printable(text), quote=False)
    for live, inert in _INERT:
        text = text.replace(live, inert)
    return f"`{text if len(text) <= most else text[: most - 1] + '…'}`"
