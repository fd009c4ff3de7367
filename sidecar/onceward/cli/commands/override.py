import click

from onceward.app.backend import Backend
from onceward.cli.actions import on_action, revision_option, with_decision
from onceward.core.record import Record
from onceward.core.rules.operator import Decision


@click.command("override")
@click.option("--dependency", multiple=True, required=True, help="Each one that holds the action.")
@revision_option
@with_decision
@on_action
async def command(
    backend: Backend, record: Record, decision: Decision, dependency: tuple[str, ...]
) -> Record:
    """Release one held send without verification, in your name."""
    return await backend.operations.override(record.id, decision, dependency)
