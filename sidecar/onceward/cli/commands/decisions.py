"""The operator's decisions, on one action or on many."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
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
    revision_option,
    stored_text,
    with_decision,
)
from onceward.cli.output import confirm, json_option, print_json, progress, say
from onceward.core.record import Record
from onceward.core.rules.approvals import awaited
from onceward.core.rules.operator import (
    Acknowledge,
    Answer,
    Cancel,
    Command,
    Decision,
    Finding,
    Override,
    Resolve,
    Retry,
    require_author,
    step_meant,
)
from onceward.core.states import State
from onceward.errors import BadInput, before_writing
from onceward.outline import Outline
from onceward.runtime import results
from onceward.runtime.causes import cause_id
from onceward.runtime.operations import NO_LOOKUP, Operations, stored_json
from onceward.runtime.paging import MAX_PAGE
from onceward.runtime.search import Query, Search

_FINDINGS: tuple[Finding, ...] = ("applied", "not_applied", "unverifiable", "recheck")
_IN_BULK: dict[Command, tuple[State, str]] = {
    Resolve("recheck"): (State.UNKNOWN, "rechecked"),
    Retry(): (State.STALLED, "retried"),
}


def _all_option(help: str) -> Callable[[Any], Any]:
    return click.option(
        "--all", "every", is_flag=True, help=f"{help}, or those of --type and --scope."
    )


def _deciding(parse: Callable[..., Command]) -> Callable[..., Any]:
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
        if (cause := flags.pop("cause", None)) is not None and not every:
            raise click.UsageError("--cause goes with --all")
        command, operations = parse(**flags), backend.operations
        if every:
            if command not in _IN_BULK:
                raise click.UsageError("--all goes with --recheck, and at most --type and --scope")
            if action or key or decision.revision is not None:
                raise click.UsageError("--all takes at most --type and --scope")
            query = Query(type=type or "", scope=stored_text(scope, "scope"))
            await _decide_all(backend, query, cause, decision, command, as_json)
            return
        with before_writing():
            record = await named_action(backend, action, type, key, scope)
            if isinstance(command, Resolve) and command.finding == "applied":
                operations = Operations(backend.engine, catalog_at_hand(backend.settings))
                step = record.step(command.step or "") or step_meant(record, None)
                # A repeat finds the step settled, and must read its result in the same way.
                step = step or next(reversed(record.applied), None)
                outline = await operations.result_outline(record, step)
                command = replace(command, result=_result(outline, flags["result"]))
        if isinstance(command, Answer) and not command.digest:
            command = _confirmed(record, command)
        await print_action(backend, await operations.decide(record.id, decision, command), as_json)

    return run


def _result(outline: Outline | None, text: str) -> bytes:
    try:
        return stored_json(results.read(results.Field((), outline), text), "the result")
    except BadInput as error:
        raise click.BadParameter(str(error), param_hint="--result") from None


async def _decide_all(
    backend: Backend,
    query: Query,
    cause: str | None,
    decision: Decision,
    command: Command,
    as_json: bool,
) -> None:
    require_author(decision)
    (state, done), met, refused = _IN_BULK[command], 0, dict[str, str]()
    # Newest first, so that one which is back in this state at once is not met a second time.
    search, cursor = Search(backend.engine), ""
    with progress(done.capitalize()) as advance:
        while True:
            with before_writing(lambda: met):  # noqa: B023
                page = await search.find(replace(query, state=state), cursor=cursor, limit=MAX_PAGE)
            records = [it for it in page.records if cause is None or cause == cause_id(it)]
            as_read = {it.id: replace(decision, revision=it.entries) for it in records}
            with before_writing(lambda: True) if met else nullcontext():
                errors = await backend.operations.decide_each(as_read, command)
            refused |= {id: str(error) for id, error in errors.items()}
            refused |= dict.fromkeys(page.unreadable, "it is damaged, or from a newer Onceward")
            met += len(records) + len(page.unreadable)
            advance(len(records))
            if not (cursor := page.cursor):
                break
    if skipped := [id for id, reason in refused.items() if reason == NO_LOOKUP]:
        say(f"Left out {len(skipped)} whose effect has no lookup.", err=True)
        refused = {id: reason for id, reason in refused.items() if reason != NO_LOOKUP}
        met -= len(skipped)
    if as_json:
        print_json({done: met - len(refused), "refused": refused})
    else:
        for id, reason in refused.items():
            say(f"{id}: {reason}", err=True)
        say(f"{done.capitalize()} {met - len(refused)} of {met}.")
    if refused:
        raise SystemExit(status.REFUSED)


def _answer_command(verb: str, help: str) -> click.Command:
    @click.command(verb, help=help)
    @click.option("--digest", help="Of the request that you read. Without it, you are shown it.")
    @revision_option
    @_deciding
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


@click.command("acknowledge")
@revision_option
@_deciding
def acknowledge() -> Acknowledge:
    """Record that an action's alarms have been dealt with."""
    return Acknowledge()


@click.command("cancel")
@revision_option
@_deciding
def cancel() -> Cancel:
    """Stop an action from sending anything more.

    It ends once no effect is open. To cancel an action that has not arrived, `send` an
    onceward.cancel event.
    """
    return Cancel()


@click.command("retry")
@_all_option("Every stalled action")
@click.option("--cause", metavar="ID", help="With --all: one of those that `stalled` lists.")
@revision_option
@_deciding
def retry() -> Retry:
    """Have a stalled action go on from its stored steps.

    Mend the cause first. What was applied is not sent again. With --all, an action that changes
    meanwhile is left as it is, and then the exit status is 1.
    """
    return Retry()


@click.command("override")
@click.option("--dependency", multiple=True, required=True, help="Each one that holds the action.")
@revision_option
@_deciding
def override(dependency: tuple[str, ...]) -> Override:
    """Release one held send without verification, in your name."""
    return Override(dependency)


@click.command("resolve")
@click.option("--applied", is_flag=True, help="The provider has the effect. Give its --result.")
@click.option("--not-applied", is_flag=True, help="The provider does not. Name the last --send.")
@click.option("--unverifiable", is_flag=True, help="Nobody can tell. End the action as it is.")
@click.option("--recheck", is_flag=True, help="Run the lookup, or the replay, again.")
@click.option(
    "--result", metavar="JSON", help="What the effect would have returned, or plain text."
)
@click.option("--send", type=int, help="The number of the last send, as `show` gives it.")
@click.option("--step", help="The step that you looked up, if the action has several.")
@_all_option("With --recheck: every unknown action")
@revision_option
@_deciding
def resolve(result: str | None, send: int | None, step: str | None, **findings: bool) -> Resolve:
    """Settle an unknown action with what you found at the provider.

    After --not-applied the effect is sent again, so that is refused while the last send could
    still take effect. On a stalled action, --applied corrects a result that an operator gave, and
    retries it. With --all, an action that changes meanwhile is left as it is, and then the exit
    status is 1.
    """
    chosen = [it for it in _FINDINGS if findings[it]]
    if len(chosen) != 1:
        raise click.UsageError("choose one of --applied, --not-applied, --unverifiable, --recheck")
    (finding,) = chosen
    if (finding == "applied") != (result is not None):
        raise click.UsageError("--applied and --result go together; the handler goes on with it")
    return Resolve(finding, send=send, step=step)


approve = _answer_command("approve", "Approve the request that an action waits on.")
deny = _answer_command("deny", "Deny the request that an action waits on, which cancels it.")
