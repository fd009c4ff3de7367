"""Listing actions, and showing one."""

from typing import Any

import click
import msgspec

from onceward.app import status
from onceward.app.backend import Backend
from onceward.cli.actions import (
    key_option,
    named_action,
    naming_an_action,
    on_backend,
    scope_option,
    stored_text,
)
from onceward.cli.output import json_option, print_json, print_table, say
from onceward.core.history import history_of
from onceward.core.narration import narrate
from onceward.core.record import Record
from onceward.core.states import State
from onceward.core.text import iso
from onceward.core.view import ActionView, explain, since_of, view_of
from onceward.runtime.paging import MAX_PAGE, Page
from onceward.runtime.search import Query, Search


@click.command("list")
@click.argument("text", required=False, default="")
@click.option("--type", default="", metavar="TYPE", help="Only actions of this type.")
@key_option
@scope_option
@click.option("--state", type=click.Choice([it.value for it in State]))
@click.option("--dependency", "held_on", default="", help="Only actions that are held on it.")
@click.option("--oldest-first", is_flag=True)
@click.option(
    "--needs-person",
    is_flag=True,
    help="Only what waits for a person, oldest first.",
)
@click.option("--counts", is_flag=True, help="How many there are of each type and state.")
@click.option("--limit", type=click.IntRange(0), default=50, show_default=True, help="0 for all.")
@click.option("--cursor", default="", help="Go on where the same search stopped.")
@json_option
@on_backend
async def list_actions(
    backend: Backend,
    needs_person: bool,
    counts: bool,
    limit: int,
    cursor: str,
    as_json: bool,
    state: str | None,
    key: tuple[str, ...],
    scope: tuple[str, ...],
    **terms: Any,
) -> None:
    """List actions, newest first. Every term must match a whole value.

    TEXT is an id, an external key, a key, a scope or a correlation. With --json, each action is
    one line. If there are more, standard error gives the --cursor that goes on.
    """
    search = Search(backend.engine)
    terms |= {"key": stored_text(key, "key"), "scope": stored_text(scope, "scope")}
    query = Query(state=State(state) if state else None, **terms)
    if needs_person + counts + (query != Query()) > 1:
        raise click.UsageError("--needs-person and --counts each go without search terms")
    if counts:
        await _print_counts(search, as_json)
        return

    async def next_page(size: int) -> Page:
        if needs_person:
            return await search.needing_a_person(cursor=cursor, limit=size)
        return await search.find(query, cursor=cursor, limit=size)

    policy, listed = backend.engine.policy, 0
    rows: list[tuple[str, ...]] = []
    unreadable: list[str] = []
    while not limit or listed < limit:
        page = await next_page(min(limit - listed, MAX_PAGE) if limit else MAX_PAGE)
        listed, cursor = listed + len(page.records), page.cursor
        unreadable += page.unreadable
        for it in page.records:
            if as_json:
                print_json(view_of(it, policy))
            else:
                why = f"Alarm: {', '.join(it.alarms)}." if it.alarms else ""
                why = why or explain(it, policy).summary
                rows.append((it.id, it.state, since_of(it), it.type, it.scope, it.key, why))
        if not cursor:
            break
    if rows:
        print_table(["id", "state", "since", "type", "scope", "key", "why"], rows)
    elif not as_json:
        say("No action needs a person." if needs_person else "No action matches.")
    if cursor:
        say(f"There may be more: add --cursor {cursor}", err=True)
    if unreadable:
        say(f"Left out as damaged or too new: {', '.join(unreadable)}", err=True)
        raise SystemExit(status.UNFINISHED)


async def _print_counts(search: Search, as_json: bool) -> None:
    counts = await search.counts()
    if as_json:
        print_json(counts)
        return
    states = [state for state in State if counts.of(state)]
    rows = [(type, *(row[state] for state in states)) for type, row in counts.by_type.items()]
    print_table(["type", *states], rows)


@click.command("show")
@naming_an_action
@json_option
@on_backend
async def show(backend: Backend, as_json: bool, **name: Any) -> None:
    """Show where an action stands, and its history in plain words.

    ACTION is an action's id, or the external key of one of its effects.
    """
    record = await named_action(backend, **name)
    view, history = view_of(record, backend.engine.policy), history_of(record)
    if as_json:
        fields = msgspec.json.decode(msgspec.json.encode(view), type=dict[str, msgspec.Raw])
        entries = [msgspec.structs.asdict(it) | {"text": narrate(it)} for it in history]
        print_json({**fields, "history": entries})
        return
    for label, text in _facts(view, record):
        if text:
            say(f"{label:<10}{text}")
    if view.effects:
        say()
        rows = [(it.step, it.state, it.sends, it.provider, it.key) for it in view.effects]
        print_table(["step", "state", "sends", "provider", "external key"], rows)
    if history:
        say()
        rows_ = [(iso(entry.at_ms), entry.where, narrate(entry)) for entry in history]
        print_table(["time", "where", "what happened"], rows_)


def _facts(view: ActionView, record: Record) -> list[tuple[str, str]]:
    told, step = view.explanation, record.open_step
    facts = [
        ("Action", view.id if view.retired else f"{view.id} (revision {view.revision})"),
        ("Type", view.type),
        ("Key", view.key),
        ("Scope", view.scope),
        ("State", f"{view.state}. {told.summary}"),
        ("Result", bytes(view.result).decode()),
        ("Owner", "" if told.owner == "nobody" else told.owner),
        ("Needed", told.next),
        ("Alarms", ", ".join(view.alarms)),
        ("Belief", view.belief),
        ("Released", told.released_by),
    ]
    if told.approval:
        facts.append(("Approve", f"{told.approval.summary} (digest {told.approval.digest})"))
    if (it := told.look_up) and step:
        facts += [
            ("Request", step.request.decode()),
            ("Sent", f"{', '.join(it.sent_at)} (the last is send {it.last_send})"),
            ("Quiet at", f"{it.quiet_at}; finding nothing before then proves nothing"),
            ("Lookup", it.last_error),
        ]
    return facts + [("Related", f"{link.relation} {link.id}") for link in view.links]
