import click
import msgspec

from onceward.app import status
from onceward.app.backend import Backend
from onceward.app.folder import DEAD_FILE, OUTBOX_FILE
from onceward.app.purge import Purge
from onceward.audit.erasing import erase_scope
from onceward.cli.actions import on_backend, with_decision
from onceward.cli.output import confirm, json_option, print_json, progress, say
from onceward.core import indexes
from onceward.core.identity import key_text
from onceward.core.rules.operator import Decision
from onceward.settings.model import Settings


@click.command("erase")
@click.option("--scope", metavar="SCOPE", multiple=True, required=True, help="Once a field.")
@click.option("--cancel", is_flag=True, help="Cancel the scope's unfinished actions.")
@click.option(
    "--wait",
    type=click.IntRange(0, 86400),
    default=60,
    show_default=True,
    help="Seconds to wait for unfinished actions and open effects.",
)
@click.option("--yes", is_flag=True, help="Do not ask first.")
@json_option
@with_decision
@on_backend
async def command(
    backend: Backend,
    decision: Decision,
    scope: tuple[str, ...],
    cancel: bool,
    wait: int,
    yes: bool,
    as_json: bool,
) -> None:
    """Remove one scope's keys, results and texts from the store, for good.

    With --embedded, its events and dead letters leave the folder's files too. Its actions still
    deduplicate, and their histories still verify. --why is kept, so cite a ticket and not a
    person. The exit status is 3 if some actions have to be erased later.
    """
    engine, name = backend.engine, key_text(scope, "the scope")
    spellings = await engine.key_rules.scope_spellings(name)
    total = sum(await engine.store.count([indexes.by_scope(it) for it in spellings.texts]))
    purge = Purge(backend, spellings, scope) if backend.settings.embedded else None
    if not yes and (total or (purge and await purge.finds_any())):
        what = f"{total} actions of {name}" + (", and its events in the folder," if purge else "")
        confirm(f"Erase {what} for good?", f"this erases {what} for good; pass --yes to go on")
    with progress("Erasing", total) as done:
        outcome = await erase_scope(
            engine, backend.notary.secret, name, decision, cancel=cancel, wait_s=wait, done=done
        )
    purged = await purge.run() if purge else None
    remains = _remains(backend.settings)
    namings = await engine.key_rules.namings()
    if types := [type for type, it in namings.items() if it.had_another_scope]:
        remains.append(
            f"any actions of {', '.join(types)} from before their type had its present scope; "
            "erase those by their old scope, or wait until retention passes"
        )
    if outcome.repairs:
        remains.append(f"the shared repairs {', '.join(outcome.repairs)}, until retention passes")

    if as_json:
        print_json(msgspec.structs.asdict(outcome) | {"remains": remains})
    else:
        nothing = f"The store has nothing of {name}{' under that scope' if types else ''}."
        say(f"Actions erased: {outcome.erased}." if total else nothing)
        if purged:
            say(f"Events removed from {OUTBOX_FILE}: {purged.events}.")
            say(f"Dead letters removed from {DEAD_FILE}: {purged.letters}.")
        for id, reason in outcome.waiting.items():
            say(f"Not erased: {id}, since {reason}. Run this again once that has changed.")
        say("This does not reach:")
        for place in remains:
            say(f"  - {place}")
    raise SystemExit(status.UNFINISHED if outcome.waiting else 0)


def _remains(settings: Settings) -> list[str]:
    if settings.embedded:
        places = ["your files of events, and dead letters that do not name the scope"]
    else:
        topics = settings.topics
        held = {
            f"{topics.actions} and {topics.control}": "the original events",
            topics.outbox: "receipts and notices",
            topics.dead: "refused events",
            topics.history: "history, if it is relayed",
        }
        if settings.durability == "journal":
            held[topics.journal] = "earlier copies of the records"
        places = [f"{topic} in Kafka: {what}, while retained" for topic, what in held.items()]
        places.append("Redis's append-only file and snapshots, until they are rewritten")
    return [*places, "logs, earlier exports, backups, and what the providers hold"]
