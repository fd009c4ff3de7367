import asyncio
from contextlib import AsyncExitStack
from pathlib import Path

import click

from onceward.app import status
from onceward.app.backend import load_catalog
from onceward.audit.inquiry import Inquiry, inquire
from onceward.cli.options import with_settings
from onceward.cli.output import json_option, print_json, print_table, say
from onceward.errors import BadInput
from onceward.plugins import resources
from onceward.settings.model import Settings
from onceward.transport.cloudevents import decode
from onceward.transport.files import BadLine, read_events


@click.command("lookup")
@click.argument(
    "events", type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
)
@json_option
@with_settings("config", "namespace", "handlers", "plugins")
def command(settings: Settings, events: Path, as_json: bool) -> None:
    """Print each event's external keys, and run its lookups.

    It uses neither the store nor Kafka, and never sends. The keys depend on the namespace, so
    give the sidecar's. The exit status is 1 after a bad line, and otherwise 3 if a provider could
    not be asked.
    """
    raise SystemExit(asyncio.run(_look_up(settings, events, as_json)))


async def _look_up(settings: Settings, events: Path, as_json: bool) -> int:
    catalog, bad, unanswered = load_catalog(settings), False, False
    say(f"These keys are those of the namespace {settings.namespace}.", err=True)
    async with AsyncExitStack() as stack:
        resources.opened.set(await catalog.open(stack))
        for entry in read_events(events):
            if isinstance(entry, BadLine):
                say(str(entry), err=True)
                bad = True
                continue
            try:
                async with asyncio.timeout(settings.handler_timeout):
                    found = await inquire(catalog, settings.namespace, decode(entry))
            except (BadInput, TimeoutError) as error:
                cause = str(error) or "the handler ran for longer than handler_timeout"
                say(f"{entry.topic}, line {entry.offset}: {cause}", err=True)
                bad = True
                continue
            unanswered |= any(it.outcome in ("error", "no_lookup") for it in found.effects)
            (print_json if as_json else _print)(found)
    return status.REFUSED if bad else status.UNFINISHED if unanswered else 0


def _print(found: Inquiry) -> None:
    scope = f" of {found.scope}" if found.scope else ""
    say(f"{found.type} {found.key}{scope} is the action {found.id}")
    print_table(
        ["step", "provider", "external key", "outcome", "detail"],
        [
            (it.step, it.provider, it.key, it.outcome, it.note or b" ".join(it.matches).decode())
            for it in found.effects
        ],
    )
    for note in found.notes:
        say(f"Note: {note}.")
    say()
