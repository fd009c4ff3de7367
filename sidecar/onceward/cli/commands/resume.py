import click

from onceward.app.backend import Backend
from onceward.cli.actions import on_backend, with_decision
from onceward.cli.output import json_option, print_json, say
from onceward.cli.targets import with_target
from onceward.core.rules.operator import Decision


@click.command("resume")
@with_target
@with_decision
@json_option
@on_backend
async def command(backend: Backend, target: str, decision: Decision, as_json: bool) -> None:
    """Lift a pause."""
    await backend.operations.resume(target, decision)
    paused = (await backend.operations.halts()).pauses
    if as_json:
        print_json({"paused": paused})
    else:
        say(f"Resumed {target}." + (f" Still paused: {', '.join(paused)}" if paused else ""))
