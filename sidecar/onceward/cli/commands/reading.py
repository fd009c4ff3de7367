"""Listing actions, and showing one."""

from collections.abc import Iterator
from datetime import tzinfo
from typing import Any

import click
import msgspec

from onceward.app import status
from onceward.app.backend import Backend
from onceward.app.letters import letters_named
from onceward.cli.actions import (
    key_option,
    named_action,
    naming_an_action,
    on_backend,
    scope_option,
    stored_text,
)
from onceward.cli.output import json_option, print_json, print_table, say
from onceward.cli.periods import period_of, period_options
from onceward.core.change import Policy
from onceward.core.history import history_of
from onceward.core.identity import MAX_KEY_CHARS
from onceward.core.indexes import MARKS
from onceward.core.ledger import Linked, lines_of, title_of
from onceward.core.narration import narrate
from onceward.core.record import Record
from onceward.core.states import State
from onceward.core.text import iso
from onceward.core.view import ActionView, belief_was_erased, explain, since_of, view_of
from onceward.errors import BadInput
from onceward.runtime.counts import Counts
from onceward.runtime.nearsearch import near
from onceward.runtime.paging import MAX_PAGE, Page, load_linked
from onceward.runtime.search import Query, Search

_COLUMNS = ("id", "state", "since", "type", "scope", "key", "effects", "why")


@click.command("list")
@click.argument("text", required=False, default="")
@click.option("--type", default="", metavar="TYPE", help="Only actions of this type.")
@key_option
@scope_option
@click.option("--state", type=click.Choice([it.value for it in State]))
@click.option("--dependency", "held_on", default="", help="Only actions that are held on it.")
@click.option(
    "--only",
    type=click.Choice(MARKS),
    help="Only one kind, or only what was partly applied or duplicated.",
)
@period_options("Of --since and --until.  [default: UTC]")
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
    since: str | None,
    until: str | None,
    zone: tzinfo | None,
    **terms: Any,
) -> None:
    """List actions, newest first. Every term must match a whole value.

    TEXT is an id, an external key, a key, a scope or a correlation. With --json, each action is
    one line. Standard error gives the total, near misses if nothing matches, and the --cursor that
    goes on if there are more.
    """
    search = Search(backend.engine)
    terms |= {"key": stored_text(key, "key"), "scope": stored_text(scope, "scope")}
    period_ms = period_of(since, until, zone).edges_ms
    query = Query(state=State(state) if state else None, period_ms=period_ms, **terms)
    if needs_person and (counts or query != Query()):
        raise click.UsageError("--needs-person goes without --counts and search terms")
    if counts:
        await _print_counts(search, query, as_json)
        return

    async def next_page(size: int) -> Page:
        if needs_person:
            return await search.needing_a_person(cursor=cursor, limit=size)
        return await search.find(query, cursor=cursor, limit=size)

    policy, listed = backend.engine.policy, 0
    rows: list[tuple[str, ...]] = []
    unreadable: list[str] = []
    total = None if cursor or needs_person or as_json else Counts([])
    while not limit or listed < limit:
        page = await next_page(min(limit - listed, MAX_PAGE) if limit else MAX_PAGE)
        page = await search.to_show(page)
        listed, cursor = listed + len(page.records), page.cursor
        unreadable += page.unreadable
        if as_json:
            for it in page.records:
                print_json(view_of(it, policy, page.linked))
        else:
            rows += _rows(page, policy)
        if total:
            total.add(page.records)
        if not cursor:
            break
    if rows:
        print_table(_COLUMNS, rows)
    elif not as_json:
        say("No action needs a person." if needs_person else "No action matches.")
    if total:
        total = await search.counts(query) if cursor else total
        for _, text in total.in_words():
            say(f"{text}.", err=True)
        if not rows:
            await _offer(backend, query)
        say(search.coverage(query, total), err=True)
    if cursor:
        say(f"There may be more: add --cursor {cursor}", err=True)
    if unreadable:
        say(f"Left out as damaged or too new: {', '.join(unreadable)}", err=True)
        raise SystemExit(status.UNFINISHED)


def _rows(page: Page, policy: Policy) -> Iterator[tuple[str, ...]]:
    for it in page.records:
        why = f"Alarm: {', '.join(it.alarms)}." if it.alarms else explain(it, policy).summary
        key = it.key if it.kind == "action" else title_of(it, page.linked)
        effects = "; ".join(line.text for line in lines_of(it, page.linked))
        yield it.id, it.state, since_of(it), it.type, it.scope, key, effects, why


async def _offer(backend: Backend, query: Query) -> None:
    """Never on standard output, where a script could take a near miss for a match."""
    missed = await near(Search(backend.engine), query)
    if missed is None:
        return
    if not missed.records:
        say(missed.account(), err=True)
    opening = "Found without the other terms:" if missed.filtered else "Did you mean:"
    for it in missed.records:
        say(" ".join(filter(None, [opening, it.id, it.state, it.type, it.scope, it.key])), err=True)
    if not missed.filtered:
        letters, told = await letters_named(backend, query.text or query.key or query.scope)
        if told:
            say(told, err=True)
        for letter in (it.letter for it in letters):
            say(f"Dead letter {letter.id}: {letter.reason}", err=True)


async def _print_counts(search: Search, query: Query, as_json: bool) -> None:
    counts = await search.counts(None if query == Query() else query)
    if as_json:
        others = {mark: counts.table(mark) for mark in MARKS[1:] if counts.of(mark=mark)}
        by_type = counts.table("action")
        print_json(
            {"by_type": by_type, "apart": others, "needs": counts.needs, "partial": counts.partial}
        )
        return
    states = [state for state in State if any(counts.of(state, mark) for mark in MARKS)]
    rows = [
        (type, mark, *(row[state] for state in states))
        for mark in MARKS
        for type, row in counts.table(mark).items()
        if any(row.values()) or (mark == "action" and not query.only)
    ]
    print_table(["type", "of", *states], rows)
    say(search.coverage(query, counts), err=True)


@click.command("show")
@naming_an_action
@json_option
@on_backend
async def show(backend: Backend, as_json: bool, **name: Any) -> None:
    """Show where an action stands, and its history in plain words.

    ACTION is an action's id, or the external key of one of its effects.
    """
    try:
        record = await named_action(backend, **name)
    except BadInput as refusal:
        if refusal.code == "not_found" and not as_json:
            key, scope = (stored_text(name[it], it) for it in ("key", "scope"))
            text = (name["action"] or "")[:MAX_KEY_CHARS]
            await _offer(backend, Query(text=text, key=key, scope=scope))
        raise
    linked = await load_linked(backend.engine.store, [record])
    view, history = view_of(record, backend.engine.policy, linked), history_of(record)
    if as_json:
        fields = msgspec.json.decode(msgspec.json.encode(view), type=dict[str, msgspec.Raw])
        entries = [msgspec.structs.asdict(it) | {"text": narrate(it)} for it in history]
        print_json({**fields, "history": entries})
        return
    for label, text in _facts(view, record, linked):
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


def _facts(view: ActionView, record: Record, linked: Linked) -> list[tuple[str, str]]:
    told, step = view.explanation, record.open_step
    facts = [
        ("Action", view.id if view.retired else f"{view.id} (revision {view.revision})"),
        ("Type", view.type),
        ("Key", view.key),
        ("Is", "" if record.kind == "action" else title_of(record, linked)),
        ("Scope", view.scope),
        ("State", f"{view.state}. {told.summary}"),
        *[("Effect", line.text) for line in lines_of(record, linked)],
        ("Result", "" if record.erased else bytes(view.result).decode()),
        ("Owner", "" if told.owner == "nobody" else told.owner),
        ("Needed", told.next),
        ("Alarms", ", ".join(view.alarms)),
        ("Belief", "It was erased." if belief_was_erased(record) else view.belief),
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
