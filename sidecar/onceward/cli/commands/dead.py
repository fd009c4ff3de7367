"""The events that could not be taken: listing, redriving and dismissing them."""

from base64 import b64encode
from typing import Any

import click

from onceward.app import letters, status
from onceward.app.backend import Backend
from onceward.cli.actions import on_backend, with_decision
from onceward.cli.output import json_option, print_json, print_table, progress, say
from onceward.core.record import Record
from onceward.core.rules.operator import Decision
from onceward.core.text import iso
from onceward.errors import before_writing
from onceward.runtime.intake import via_of
from onceward.transport.message import MarkKind

command = click.Group("dead", help="List, redrive and dismiss the events that could not be taken.")
_code_option = click.option("--code", help="Only letters with this code, such as unknown_type.")


@command.command("list")
@_code_option
@click.option("--all", "marked", is_flag=True, help="Those that were redriven or dismissed too.")
@click.option("--limit", type=click.IntRange(1), default=100, show_default=True)
@json_option
@on_backend
async def list_letters(
    backend: Backend, code: str | None, marked: bool, limit: int, as_json: bool
) -> None:
    """List dead letters, oldest first. With --json, each has its original bytes."""
    rows, listed = [], 0
    async for page in letters.pages(backend.dead, marked=marked):
        matching = [it for it in page if code in (None, it.code)]
        described = await letters.describe(backend, matching[: limit - listed])
        actions = await letters.actions_of(backend, described)
        for it in described:
            if as_json:
                print_json(_fields(it, actions.get(it.letter.id)))
            else:
                rows.append(_row(it, actions.get(it.letter.id)))
        if (listed := listed + len(matching)) > limit:
            say(f"There are more than {limit}; raise --limit to see them.", err=True)
            break
    if rows:
        print_table(["id", "time", "code", "type", "key", "action", "from", "reason"], rows)
    elif not as_json:
        say("There is no dead letter.")


def _row(it: letters.Described, action: Record | None) -> list[str]:
    letter, mark = it.letter, it.letter.mark
    decided = f" ({mark.kind} by {mark.by} at {iso(mark.at_ms)}: {mark.why})" if mark else ""
    name = [text or "-" for text in (it.type[:200], it.label[:200], action and action.id)]
    where = via_of(letter.message)
    return [letter.id, iso(letter.at_ms), letter.code, *name, where, letter.reason + decided]


def _fields(it: letters.Described, action: Record | None) -> dict[str, Any]:
    letter, value, mark = it.letter, it.letter.message.value, it.letter.mark
    try:
        body = {"value": None if value is None else value.decode()}
    except UnicodeDecodeError:
        body = {"value_base64": b64encode(value or b"").decode()}
    known = {
        "type": it.type,
        "key": it.key,
        "scope": it.scope,
        "action": action and action.id,
        "correlationid": it.event and it.event.attributes.get("correlationid"),
        "decision": mark and {"by": mark.by, "why": mark.why, "time": iso(mark.at_ms)},
    }
    return {
        "id": letter.id,
        "time": iso(letter.at_ms),
        "code": letter.code,
        "reason": letter.reason,
        "from": via_of(letter.message),
        "redriven": bool(mark and mark.kind == "redriven"),
        "dismissed": bool(mark and mark.kind == "dismissed"),
        **{name: given for name, given in known.items() if given},
        **body,
    }


def _add_decision(name: str, kind: MarkKind, doing: str, done: str, help: str) -> None:
    @command.command(name, help=help)
    @click.argument("ids", nargs=-1)
    @click.option("--all", "every", is_flag=True, help="Every letter that waits.")
    @_code_option
    @with_decision
    @on_backend
    async def run(
        backend: Backend, ids: tuple[str, ...], every: bool, code: str | None, decision: Decision
    ) -> None:
        if bool(ids) == bool(every or code):
            raise click.UsageError("name the letters by id, or pass --all or --code")
        # Listed first, so that a letter that fails again is not met again.
        with before_writing():
            chosen = list(dict.fromkeys(ids)) or [
                it.id
                async for page in letters.pages(backend.dead)
                for it in page
                if code in (None, it.code)
            ]
        refused = 0
        with progress(doing, len(chosen)) as advance:
            async for id, refusal in letters.decide(backend, chosen, kind, decision):
                if refusal:
                    refused += 1
                    say(f"{id}: {refusal}", err=True)
                advance(1)
        say(f"{done} {len(chosen) - refused} of {len(chosen)}.")
        if refused:
            raise SystemExit(status.REFUSED)


_add_decision(
    "redrive",
    "redriven",
    "Redriving",
    "Redrove",
    "Try dead letters again, once their cause is mended. A repeat is deduplicated as ever.",
)
_add_decision(
    "dismiss",
    "dismissed",
    "Dismissing",
    "Dismissed",
    "Take dead letters off the list. They are kept, and can still be redriven by their ids.",
)
