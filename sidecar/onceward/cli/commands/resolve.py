import asyncio
from typing import Any

import click
from msgspec.structs import replace

from onceward.app import status
from onceward.app.backend import Backend
from onceward.cli.actions import (
    catalog_at_hand,
    named_action,
    naming_an_action,
    on_backend,
    parse_json,
    print_action,
    revision_option,
    stored_text,
    with_decision,
)
from onceward.cli.output import json_option, print_json, progress, say
from onceward.core.record import Record
from onceward.core.rules.operator import Decision, Finding, require_author
from onceward.core.states import State
from onceward.errors import BadInput
from onceward.runtime.operations import Operations
from onceward.runtime.paging import MAX_PAGE
from onceward.runtime.search import Query, Search

_FINDINGS: tuple[Finding, ...] = ("applied", "not_applied", "unverifiable", "recheck")


@click.command("resolve")
@click.option("--applied", is_flag=True, help="The provider has the effect. Give its --result.")
@click.option("--not-applied", is_flag=True, help="The provider does not. Name the last --send.")
@click.option("--unverifiable", is_flag=True, help="Nobody can tell. End the action as it is.")
@click.option("--recheck", is_flag=True, help="Run the lookup, or the replay, again.")
@click.option("--result", metavar="JSON", help="What the effect would have returned.")
@click.option("--send", type=int, help="The number of the last send, as `show` gives it.")
@click.option("--step", help="The step that you looked up, if the action has several.")
@click.option(
    "--all",
    "every",
    is_flag=True,
    help="With --recheck: every unknown action, or those of --type and --scope.",
)
@revision_option
@with_decision
@naming_an_action
@json_option
@on_backend
async def command(
    backend: Backend,
    decision: Decision,
    result: str | None,
    send: int | None,
    step: str | None,
    every: bool,
    as_json: bool,
    **name: Any,
) -> None:
    """Settle an unknown action with what you found at the provider.

    After --not-applied the effect is sent again, so that is refused while the last send could
    still take effect. With --all, an action that changes meanwhile is left as it is, and then
    the exit status is 1.
    """
    chosen = [it for it in _FINDINGS if name.pop(it)]
    if len(chosen) != 1:
        raise click.UsageError("choose one of --applied, --not-applied, --unverifiable, --recheck")
    (finding,) = chosen
    if (finding == "applied") != (result is not None):
        raise click.UsageError("--applied and --result go together; the handler goes on with it")
    if every:
        of_one = name["action"], name["key"], send, step, decision.revision
        if finding != "recheck" or any(of_one):
            raise click.UsageError("--all goes with --recheck, and at most --type and --scope")
        scope = stored_text(name["scope"], "scope")
        query = Query(type=name["type"] or "", scope=scope, state=State.UNKNOWN)
        await _recheck(backend, query, decision, as_json)
        return
    value, record = parse_json(result, "--result"), await named_action(backend, **name)
    catalog = catalog_at_hand(backend.settings) if finding == "applied" else None
    record = await Operations(backend.engine, catalog).resolve(
        record.id, decision, finding, result=value, send=send, step=step
    )
    print_action(backend, record, as_json)


async def _recheck(backend: Backend, query: Query, decision: Decision, as_json: bool) -> None:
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
        raise SystemExit(status.REFUSED)
