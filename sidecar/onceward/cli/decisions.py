"""Making a command of the operator's table from the command line, on one action or on many."""

import functools
from collections.abc import Callable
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
    print_action,
    stored_text,
    with_decision,
)
from onceward.cli.output import confirm, json_option, print_json, progress, say
from onceward.core.record import Record
from onceward.core.rules.approvals import awaited
from onceward.core.rules.operator import Answer, Command, Decision, Resolve, Retry, require_author
from onceward.core.states import State
from onceward.errors import Unavailable
from onceward.runtime.operations import Operations
from onceward.runtime.paging import MAX_PAGE
from onceward.runtime.search import Query, Search

_IN_BULK: dict[Command, tuple[State, str]] = {
    Resolve("recheck"): (State.UNKNOWN, "rechecked"),
    Retry(): (State.STALLED, "retried"),
}


def all_option(help: str) -> Callable[[Any], Any]:
    return click.option(
        "--all", "every", is_flag=True, help=f"{help}, or those of --type and --scope."
    )


def deciding(parse: Callable[..., Command]) -> Callable[..., Any]:
    """Make a command of a function from its own flags to what is decided."""

    @with_decision
    @naming_an_action
    @json_option
    @on_backend
    @functools.wraps(parse)
    async def run(
        backend: Backend, decision: Decision, as_json: bool, every: bool = False, **flags: Any
    ) -> None:
        action, type, key, scope = [flags.pop(it) for it in ("action", "type", "key", "scope")]
        command, operations = parse(**flags), backend.operations
        if every:
            if command not in _IN_BULK:
                raise click.UsageError("--all goes with --recheck, and at most --type and --scope")
            if action or key or decision.revision is not None:
                raise click.UsageError("--all takes at most --type and --scope")
            query = Query(type=type or "", scope=stored_text(scope, "scope"))
            await _decide_all(backend, query, decision, command, as_json)
            return
        record = await named_action(backend, action, type, key, scope)
        if isinstance(command, Answer) and not command.digest:
            command = _confirmed(record, command)
        if isinstance(command, Resolve) and command.finding == "applied":
            operations = Operations(backend.engine, catalog_at_hand(backend.settings))
        print_action(backend, await operations.decide(record.id, decision, command), as_json)

    return run


async def _decide_all(
    backend: Backend, query: Query, decision: Decision, command: Command, as_json: bool
) -> None:
    require_author(decision)
    (state, done), met, refused = _IN_BULK[command], 0, dict[str, str]()
    # Newest first, so that one which is back in this state at once is not met a second time.
    search, cursor = Search(backend.engine), ""
    with progress(done.capitalize()) as advance:
        while True:
            page = await search.find(replace(query, state=state), cursor=cursor, limit=MAX_PAGE)
            as_read = {it.id: replace(decision, revision=it.entries) for it in page.records}
            for id, error in (await backend.operations.decide_each(as_read, command)).items():
                if isinstance(error, Unavailable):
                    raise error
                refused[id] = str(error)
            refused |= dict.fromkeys(page.unreadable, "it is damaged, or from a newer Onceward")
            met += len(page.records) + len(page.unreadable)
            advance(len(page.records))
            if not (cursor := page.cursor):
                break
    if as_json:
        print_json({done: met - len(refused), "refused": refused})
    else:
        for id, reason in refused.items():
            say(f"{id}: {reason}", err=True)
        say(f"{done.capitalize()} {met - len(refused)} of {met}.")
    if refused:
        raise SystemExit(status.REFUSED)


def answer_command(verb: str, help: str) -> click.Command:
    @click.command(verb, help=help)
    @click.option("--digest", help="Of the request that you read. Without it, you are shown it.")
    @deciding
    def command(digest: str | None) -> Answer:
        return Answer(verb == "approve", digest or "")

    return command


def _confirmed(record: Record, answer: Answer) -> Answer:
    if (request := awaited(record)) is None:
        return answer
    verb = "approve" if answer.approve else "deny"
    say(f"{record.type} {record.key}, version {record.version}: {request.summary}", err=True)
    confirm(f"{verb.capitalize()} this?", f"to {verb} exactly this, pass --digest {request.digest}")
    return replace(answer, digest=request.digest)
