from typing import Any

import click

from onceward.app.backend import Backend
from onceward.cli.actions import on_action, parse_json, revision_option, with_decision
from onceward.core.record import Record
from onceward.core.rules.operator import Decision


@click.command("resolve")
@click.option("--applied", is_flag=True, help="The provider has the effect. Give its --result.")
@click.option("--not-applied", is_flag=True, help="The provider does not. Name the last --send.")
@click.option("--unverifiable", is_flag=True, help="Nobody can tell. End the action as it is.")
@click.option("--recheck", is_flag=True, help="Run the lookup, or the replay, again.")
@click.option("--result", metavar="JSON", help="What the effect would have returned.")
@click.option("--send", type=int, help="The number of the last send, as `show` gives it.")
@click.option("--step", help="The step that you looked up, if the action has several.")
@revision_option
@with_decision
@on_action
async def command(
    backend: Backend,
    record: Record,
    decision: Decision,
    result: str | None,
    send: int | None,
    step: str | None,
    as_json: bool,
    **findings: bool,
) -> Record:
    """Settle an unknown action with what you found at the provider.

    After --not-applied the effect is sent again, so that is refused while the last send could
    still take effect.
    """
    chosen: list[Any] = [name for name, given in findings.items() if given]
    if len(chosen) != 1:
        raise click.UsageError("choose one of --applied, --not-applied, --unverifiable, --recheck")
    if findings["applied"] != (result is not None):
        raise click.UsageError("--applied and --result go together; the handler goes on with it")
    return await backend.operations.resolve(
        record.id, decision, chosen[0], result=parse_json(result, "--result"), send=send, step=step
    )
