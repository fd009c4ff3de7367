import click

from onceward.app.backend import Backend
from onceward.cli.actions import force_option, on_backend, with_decision
from onceward.cli.output import json_option, print_json, say
from onceward.cli.targets import with_target
from onceward.core.rules.operator import Decision


@click.command("pause")
@with_target
@force_option
@with_decision
@json_option
@on_backend
async def command(
    backend: Backend, target: str, force: bool, decision: Decision, as_json: bool
) -> None:
    """Stop new sends across the fleet. Intake and lookups go on."""
    await backend.operations.pause(target, decision, force=force)
    paused = (await backend.operations.halts()).pauses
    if as_json:
        print_json({"paused": paused})
    else:
        say(f"Paused: {', '.join(paused)}")
