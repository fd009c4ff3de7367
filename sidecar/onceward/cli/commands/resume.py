import click

from onceward.app.backend import Backend
from onceward.cli.actions import on_backend, with_decision
from onceward.cli.output import say
from onceward.cli.targets import with_target
from onceward.core.rules.operator import Decision


@click.command("resume")
@with_target
@with_decision
@on_backend
async def command(backend: Backend, target: str, decision: Decision) -> None:
    """Lift a pause."""
    await backend.operations.resume(target, decision)
    still = ", ".join((await backend.operations.halts()).pauses)
    say(f"Resumed {target}." + (f" Still paused: {still}" if still else ""))
