import click

from onceward.app.backend import Backend
from onceward.cli.actions import on_backend, with_decision
from onceward.cli.output import say
from onceward.cli.targets import with_target
from onceward.core.rules.operator import Decision


@click.command("pause")
@with_target
@with_decision
@on_backend
async def command(backend: Backend, target: str, decision: Decision) -> None:
    """Stop new sends across the fleet. Intake and lookups go on."""
    await backend.operations.pause(target, decision)
    say(f"Paused: {', '.join((await backend.operations.halts()).pauses)}")
