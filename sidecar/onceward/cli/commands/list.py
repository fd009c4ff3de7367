from typing import Any

import click

from onceward.app.backend import Backend
from onceward.cli.actions import on_backend
from onceward.cli.output import json_option, print_json, print_table, say
from onceward.core.explanation import explain
from onceward.core.states import State
from onceward.core.times import iso
from onceward.core.view import view_of
from onceward.errors import OncewardError
from onceward.runtime.search import MAX_PAGE, Page, Query, Search


@click.command("list")
@click.argument("text", required=False, default="")
@click.option("--key", default="", help="A key of several fields is a JSON array of texts.")
@click.option("--scope", default="")
@click.option("--type", default="")
@click.option("--state", type=click.Choice([it.value for it in State]))
@click.option("--external-key", default="")
@click.option("--correlation", default="")
@click.option("--held-on", default="", metavar="DEPENDENCY")
@click.option("--oldest-first", is_flag=True)
@click.option("--needs-person", is_flag=True, help="Unknowns, approvals, alarms and owned holds.")
@click.option("--counts", is_flag=True, help="How many there are of each type and state.")
@click.option("--limit", type=click.IntRange(0), default=50, show_default=True, help="0 for all.")
@click.option("--cursor", default="", help="Go on where the same search stopped.")
@json_option
@on_backend
async def command(
    backend: Backend,
    needs_person: bool,
    counts: bool,
    limit: int,
    cursor: str,
    as_json: bool,
    state: str | None,
    **terms: Any,
) -> None:
    """List actions, newest first. Every term must match a whole value.

    TEXT is an id, an external key, a key, a scope or a correlation. With --json, each action is
    one line. If there are more, standard error gives the --cursor that goes on.
    """
    search = Search(backend.engine)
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
                since = "" if it.tombstone else iso(it.since_ms)
                why = f"Alarm: {', '.join(it.alarms)}." if it.alarms else ""
                why = why or explain(it, policy).summary
                rows.append((it.id, it.state, since, it.type, it.scope, it.key, why))
        if not cursor:
            break
    if rows:
        print_table(["id", "state", "since", "type", "scope", "key", "why"], rows)
    elif not as_json:
        say("No action needs a person." if needs_person else "No action matches.")
    if cursor:
        say(f"There may be more: add --cursor {cursor}", err=True)
    if unreadable:
        raise OncewardError(f"left out as damaged or too new: {', '.join(unreadable)}")


async def _print_counts(search: Search, as_json: bool) -> None:
    counts = await search.counts()
    if as_json:
        print_json(counts)
        return
    states = [state for state in State if counts.of(state)]
    rows = [(type, *(row[state] for state in states)) for type, row in counts.by_type.items()]
    print_table(["type", *states], rows)
