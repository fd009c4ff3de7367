import asyncio

import click
from msgspec.structs import replace

from onceward.app.backend import Backend
from onceward.cli.actions import on_backend, with_decision
from onceward.cli.main import REFUSED
from onceward.cli.output import json_option, print_json, progress, say
from onceward.core.record import Record
from onceward.core.rules.operator import Decision, require_author
from onceward.core.states import State
from onceward.errors import BadInput
from onceward.runtime.search import MAX_PAGE, Query, Search


@click.command("recheck")
@click.option("--type", "type_", metavar="TYPE", default="", help="Those of this type.")
@click.option("--scope", default="", help="Those of this scope.")
@click.option("--all", "everything", is_flag=True, help="Every one.")
@json_option
@with_decision
@on_backend
async def command(
    backend: Backend, type_: str, scope: str, everything: bool, decision: Decision, as_json: bool
) -> None:
    """Let the lookups of many unknown actions try again, as after an outage.

    One that changes meanwhile is left as it is, and then the exit status is 1.
    """
    if everything == bool(type_ or scope):
        raise click.UsageError("choose either --all, or --type and --scope as needed")
    require_author(decision)
    done, refused = 0, dict[str, str]()

    async def recheck(record: Record) -> bool:
        try:
            as_read = replace(decision, revision=record.entries)
            await backend.operations.resolve(record.id, as_read, "recheck")
        except BadInput as error:
            refused[record.id] = str(error)
        return record.id not in refused

    # Newest first, so that one which is unknown again at once is not met a second time.
    search, cursor = Search(backend.engine), ""
    query = Query(type=type_, scope=scope, state=State.UNKNOWN)
    with progress("Rechecking") as advance:
        while True:
            page = await search.find(query, cursor=cursor, limit=MAX_PAGE)
            done += sum(await asyncio.gather(*map(recheck, page.records)))
            refused |= dict.fromkeys(page.unreadable, "it is damaged, or from a newer Onceward")
            advance(len(page.records))
            if not (cursor := page.cursor):
                break
    if as_json:
        print_json({"rechecked": done, "refused": refused})
    else:
        for id, reason in refused.items():
            say(f"{id}: {reason}", err=True)
        say(f"Rechecked {done} of {done + len(refused)}.")
    if refused:
        raise click.exceptions.Exit(REFUSED)
