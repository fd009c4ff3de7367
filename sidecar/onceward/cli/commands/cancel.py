import click

from onceward.app.backend import Backend
from onceward.cli.actions import on_action, revision_option, with_decision
from onceward.core.record import Record
from onceward.core.rules.operator import Decision


@click.command("cancel")
@revision_option
@with_decision
@on_action
async def command(backend: Backend, record: Record, decision: Decision) -> Record:
    """Stop an action from sending anything more.

    It ends once no effect is open. To cancel an action that has not arrived, `send` an
    onceward.cancel event.
    """
    return await backend.operations.cancel(record.id, decision)
