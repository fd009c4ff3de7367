from datetime import tzinfo
from itertools import chain

import click

from onceward.app import status
from onceward.app.backend import Backend
from onceward.audit.scorecard import scorecard, size_of, tables
from onceward.cli.actions import on_backend
from onceward.cli.output import json_option, print_json, print_table, progress, say
from onceward.cli.periods import period_of, period_options
from onceward.runtime.search import Search


@click.command("scorecard")
@period_options("Of --since and --until.  [default: UTC]")
@json_option
@on_backend
async def command(
    backend: Backend, since: str | None, until: str | None, zone: tzinfo | None, as_json: bool
) -> None:
    """Count what came of a period's actions, by type, provider and consequence.

    An action belongs to the period in which it ended or, if it is unfinished, last changed its
    state. Undos and repairs are counted apart.
    """
    engine, period = backend.engine, period_of(since, until, zone)
    types = await Search(engine).types()
    with progress("Counting", await size_of(engine, types, period)) as done:
        card = await scorecard(engine, types, period, done=done)
    if as_json:
        print_json(card)
    else:
        say(f"Period: {period}." + ("" if card.rows else " It has no action."))
        for title, rows in chain(*tables(card)):
            say()
            print_table(
                [title, "provider", "consequence", *rows[0][1]],
                [
                    (it.type or "total", it.provider, it.consequence, *cells.values())
                    for it, cells in rows
                ],
            )
        if card.kept_since:
            say()
            say(f"Retention may have removed actions that ended before {card.kept_since}.")
    if card.unread:
        say(f"Left out as damaged or too new: {card.unread} records.", err=True)
        raise SystemExit(status.UNFINISHED)
