from typing import Any

import click

from onceward.app import status
from onceward.app.backend import Backend
from onceward.cli.actions import key_option, on_backend, scope_option, stored_text
from onceward.cli.output import json_option, print_json, print_table, say
from onceward.core.explanation import explain, since_of
from onceward.core.states import State
from onceward.core.view import view_of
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
async def command(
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
