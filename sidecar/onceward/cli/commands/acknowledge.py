import click

from onceward.app.backend import Backend
from onceward.cli.actions import on_action, revision_option, with_decision
from onceward.core.record import Record
from onceward.core.rules.operator import Decision


@click.command("acknowledge")
@revision_option
@with_decision
@on_action
async def command(backend: Backend, record: Record, decision: Decision) -> Record:
    """Record that an action's alarms have been dealt with."""
    return await backend.operations.acknowledge(record.id, decision)
