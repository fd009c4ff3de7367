import asyncio
from collections import Counter
from pathlib import Path

import click

from onceward.app import status
from onceward.app.importing import Imported, importer_for
from onceward.cli.actions import with_decision
from onceward.cli.options import CONNECTION, with_settings
from onceward.cli.output import json_option, print_json, progress, say
from onceward.core.rules.imports import Taken
from onceward.core.rules.operator import Decision
from onceward.settings.model import Settings
from onceward.transport.keyfile import KeyColumns, read_keys

_BAD = "bad"
_COUNTED = {
    Taken.IMPORTED: "Imported",
    Taken.IMPORTED_BEFORE: "Imported already",
    Taken.STOPPED: "Waiting actions stopped",
    Taken.EXISTS: "Keys that exist as actions",
    _BAD: "Bad rows",
}


@click.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--type", metavar="TYPE", required=True, help="The type whose keys these are.")
@click.option("--pattern", default="", help="How a key is made up, as in 'charged:{order}'.")
@click.option(
    "--column", "columns", metavar="FIELD=NAME", multiple=True, help="A column with another name."
)
@click.option("--sheet", "sheets", metavar="NAME", multiple=True, help="Of an xlsx file.")
@click.option("--dry-run", is_flag=True, help="Say what would happen, and import nothing.")
@json_option
@with_decision
@with_settings(*CONNECTION, "handlers")
def command(
    settings: Settings,
    decision: Decision,
    file: Path,
    type: str,
    pattern: str,
    columns: tuple[str, ...],
    sheets: tuple[str, ...],
    dry_run: bool,
    as_json: bool,
) -> None:
    """Take over the keys that were used before Onceward, so that none is acted on again.

    FILE is CSV, JSON Lines, xlsx or one key a line. Its columns are named as the handler's key and
    scope fields, and `result` is optional. It can be interrupted and run again. The exit status is
    1 if a row is bad, and the other rows are then imported all the same.
    """
    if not all("=" in it.strip("=") for it in columns):
        raise click.BadParameter("write FIELD=NAME", param_hint="--column")
    renamed = dict(it.split("=", 1) for it in columns)
    counts, sample = Counter[str](), ""

    async def run() -> None:
        nonlocal sample
        async with importer_for(settings, type, dry=dry_run) as importer:
            layout = KeyColumns(importer.fields, importer.optional, renamed, pattern, sheets)
            with progress("Importing", file.stat().st_size or None) as done:
                async for it in importer.run(read_keys(file, layout, done), decision, dry=dry_run):
                    counts[it.taken or _BAD] += 1
                    if it.taken and not sample:
                        values = ", ".join(f"{k} = {v}" for k, v in it.row.values.items())
                        sample = f"The first key, in {it.row.place}, is read as: {values}"
                    if it.taken not in (Taken.IMPORTED, Taken.IMPORTED_BEFORE):
                        _report(it, as_json)

    asyncio.run(run())
    if as_json:
        print_json({"dry_run": dry_run} | {str(name): counts[name] for name in _COUNTED})
    else:
        say(sample or "The file has no key.")
        if dry_run:
            say("This was a dry run, which changed nothing. A real run would give:")
        for name, label in _COUNTED.items():
            if counts[name] or name is Taken.IMPORTED:
                say(f"{label}: {counts[name]:,}")
    raise SystemExit(status.REFUSED if counts[_BAD] or not sample else 0)


def _report(it: Imported, as_json: bool) -> None:
    detail, record = it.fault, it.record
    if record and it.taken is Taken.STOPPED:
        detail = f"the action {record.id} had this key and had sent nothing, so it is stopped"
    elif record:
        detail = f"the key exists, as the action {record.id}, which is {record.state}"
        if record.applied or record.had_effects or record.open_step:
            detail += " and has sent; check the provider for a duplicate"
        elif record.imported:
            detail += "; it had no effect, and is marked as done before Onceward"
    if as_json:
        id = record.id if record else None
        print_json({"row": it.row.place, "outcome": it.taken or _BAD, "id": id, "detail": detail})
    else:
        say(f"{it.row.place}: {detail}")
