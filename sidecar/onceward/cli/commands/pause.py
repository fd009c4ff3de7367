import click

from onceward.app.backend import Backend
from onceward.cli.actions import on_backend, with_decision
from onceward.cli.output import json_option, print_json, say
from onceward.cli.targets import with_target
from onceward.core.rules.operator import Decision


@click.command("pause")
@with_target
@with_decision
@json_option
@on_backend
async def command(backend: Backend, target: str, decision: Decision, as_json: bool) -> None:
    """Stop new sends across the fleet. Intake and lookups go on."""
    await backend.operations.pause(target, decision)
    paused = (await backend.operations.halts()).pauses
    if as_json:
        print_json({"paused": paused})
    else:
        say(f"Paused: {', '.join(paused)}")
    # The pause stands even so: its handler may be about to be deployed.
    if target not in (known := await backend.operations.pause_targets()):
        listed = ", ".join(sorted(known))
        say(f"Warning: no handler is known to match {target}, so it may stop nothing.", err=True)
        say(f"If it is misspelt, resume it and pause one of: {listed}", err=True)
