import asyncio
import sqlite3
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from datetime import tzinfo
from pathlib import Path
from typing import Any

import click

from onceward.app import status
from onceward.app.backend import Backend
from onceward.audit.matching import Subject
from onceward.audit.periods import Period
from onceward.audit.reconciliation import Evidence, Finding, Reconciliation
from onceward.audit.scorecard import size_of
from onceward.audit.statement import Layout, Statement
from onceward.cli.actions import catalog_at_hand, on_backend, parse_json, user_name
from onceward.cli.options import Command
from onceward.cli.output import json_option, print_json, progress, say
from onceward.cli.periods import period_of, period_options
from onceward.core.rules.operator import Decision, require_author
from onceward.errors import BadInput, SetupError
from onceward.runtime.operations import Operations
from onceward.runtime.search import Search
from onceward.transport.tables import column_name

_RECORDED_AT_ONCE = 16


def _column(name: str, help: str, **more: Any) -> Callable[[Command], Command]:
    return click.option(f"--{name}-column", metavar="COLUMN", help=help, **more)


@click.command("reconcile")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--provider", metavar="NAME", required=True, help="Whose export it is.")
@_column("key", "Holds the external key, or else the business key.", required=True)
@_column("business-key", "For rows with no external key. Once a key field.", multiple=True)
@_column("scope", "Goes with a business key. Once a scope field.", multiple=True)
@_column("id", "Holds the provider's own id of an object.")
@_column("time", "Holds when the provider made the object.")
@period_options("Of times without an offset, in the file and in --since and --until.")
@click.option("--date-order", type=click.Choice(["dmy", "mdy", "ymd"]), help="For 01/02/2026.")
@click.option("--where", metavar="COLUMN=VALUE", multiple=True, help="Read only such rows.")
@click.option("--sheet", metavar="NAME", multiple=True, help="Read this sheet of an xlsx file.")
@click.option("--type", "types", metavar="TYPE", multiple=True, help="It lists only this type.")
@click.option("--effect", metavar="NAME", multiple=True, help="It lists only this effect.")
@click.option("--record", is_flag=True, help="Record what the export shows as evidence.")
@click.option("--why", metavar="TEXT", help="With --record: the reason, for the history.")
@click.option("--by", metavar="NAME", help="With --record: who.  [default: your user name]")
@click.option(
    "--result",
    metavar="JSON",
    help='With --record: what a settled effect returned, such as \'{"id": "${Charge ID}"}\'.',
)
@json_option
@on_backend
async def command(
    backend: Backend,
    file: Path,
    provider: str,
    types: tuple[str, ...],
    effect: tuple[str, ...],
    since: str | None,
    until: str | None,
    record: bool,
    why: str | None,
    by: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Check a provider's export, as CSV, JSON Lines or xlsx, against the store.

    Each finding is one line: duplicate, missing, foreign or contradicted. The exit status is 1 if
    there is any, 2 if the file cannot be used, and 3 if there are only doubts.
    """
    if record != bool(why):
        raise click.UsageError("--record and --why go together")
    decision = Decision(by or user_name(), why) if why else None
    if decision:
        require_author(decision)
    engine, layout = backend.engine, _layout(**flags)
    period = period_of(since, until, layout.zone)
    with closing(sqlite3.connect("")) as db:  # A temporary file that no other process can open.
        statement = Statement(db, layout)
        work = Reconciliation(db, engine, statement, Subject(provider, types, effect), period)
        try:
            with progress("Reading bytes", file.stat().st_size) as done:
                statement.read(file, done)
            stored = await size_of(engine, await Search(engine).types(), Period())
            with progress("Reading actions", stored) as done:
                await work.matcher.index(done)
            with progress("Matching rows", statement.size) as done:
                await work.match(done)
        except (BadInput, OSError, sqlite3.OperationalError) as error:
            raise SetupError(f"cannot reconcile {file}: {error}") from None
        found, recorded = await _report(backend, work, file, decision, as_json)

    counts = ", ".join(f"{count:,} {name}" for name, count in found.items()) or "none"
    say(f"Rows: {statement.size:,}, of which {work.matched:,} match. Findings: {counts}.", err=True)
    if work.covered.since_ms < work.covered.until_ms:
        say(f"Looked for missing effects within retention, {work.covered}.", err=True)
    else:
        work.doubts.add("The rows cover no time for certain; pass --since and --until", file.name)
    if decision:
        say(f"Effects recorded: {recorded:,}.", err=True)
    for label, remarks in (("Note", work.notes), ("Doubt", work.doubts)):
        for sentence in remarks.sentences():
            say(f"{label}: {sentence}", err=True)
    raise SystemExit(status.REFUSED if found else status.UNFINISHED if work.doubts else 0)


def _layout(zone: tzinfo | None, where: tuple[str, ...], **flags: Any) -> Layout:
    wanted: dict[str, set[str]] = {}
    for condition in where:
        name, equals, value = condition.partition("=")
        if not (name.strip() and equals):
            raise click.BadParameter(f"{condition!r} is not COLUMN=VALUE", param_hint="--where")
        wanted.setdefault(column_name(name), set()).add(value.strip().casefold())
    if not (key := column_name(flags["key_column"])):
        raise click.BadParameter("it is empty", param_hint="--key-column")
    return Layout(
        key=key,
        business_key=tuple(map(column_name, flags["business_key_column"])),
        scope=tuple(map(column_name, flags["scope_column"])),
        id=column_name(flags["id_column"] or ""),
        time=column_name(flags["time_column"] or ""),
        zone=zone,
        date_order=flags["date_order"],
        where=wanted,
        sheets=flags["sheet"],
        result=parse_json(flags["result"], "--result"),
    )


async def _report(
    backend: Backend, work: Reconciliation, file: Path, decision: Decision | None, as_json: bool
) -> tuple[Counter[str], int]:
    """Print the findings, and record the evidence. Returns how much there was of each."""
    operations = Operations(backend.engine, catalog_at_hand(backend.settings) if decision else None)

    async def record(it: Evidence) -> bool:
        assert decision
        why = f"{decision.why} ({file.name}, {it.place})"
        try:
            await operations.decide(it.action, Decision(decision.by, why), it.listed)
        except BadInput as error:
            hint = "; pass --result" if error.code == "invalid_payload" else ""
            work.doubts.add(f"Not recorded, since {error}{hint}", it.place)
            return False
        return True

    found, recorded, batch = Counter[str](), 0, list[Evidence]()
    async for it in work.results():
        if isinstance(it, Finding):
            found[it.finding] += 1
            print_json(it) if as_json else say(_in_words(it))
        elif decision:
            batch.append(it)
        else:
            work.notes.add("It shows an effect that is not recorded; --record adds it", it.place)
        if len(batch) == _RECORDED_AT_ONCE:
            recorded += sum(await asyncio.gather(*map(record, batch)))
            batch.clear()
    return found, recorded + sum(await asyncio.gather(*map(record, batch)))


def _in_words(it: Finding) -> str:
    name = " ".join(filter(None, (it.action, it.type, it.scope, it.key, it.step)))
    places = f" ({', '.join(it.rows)})" if it.rows else ""
    return f"{it.finding:<12}  {name + ': ' if name else ''}{it.reason}{places}"
