"""Stopping sends across the fleet, letting them go on, and seeing which breakers hold them back."""

import functools
from typing import Any

import click

from onceward.app.backend import Backend
from onceward.cli.actions import force_option, on_backend, with_decision
from onceward.cli.options import Command
from onceward.cli.output import json_option, print_json, print_table, say
from onceward.core import pauses
from onceward.core.rules.operator import Decision
from onceward.core.text import iso


def _with_target(command: Command) -> Command:
    @click.option("--type", "type_", metavar="TYPE", help="The sends of one type of action.")
    @click.option("--provider", metavar="NAME", help="The sends to one provider.")
    @click.option("--all", "everything", is_flag=True, help="Every send.")
    @functools.wraps(command)
    def run(type_: str | None, provider: str | None, everything: bool, **arguments: Any) -> Any:
        if sum(map(bool, (type_, provider, everything))) != 1:
            raise click.UsageError("choose one of --type, --provider and --all")
        return command(target=pauses.target(type=type_, provider=provider), **arguments)

    return run


@click.command("pause")
@_with_target
@force_option
@with_decision
@json_option
@on_backend
async def pause(
    backend: Backend, target: str, force: bool, decision: Decision, as_json: bool
) -> None:
    """Stop new sends across the fleet. Intake and lookups go on, and other pauses stay."""
    await backend.operations.pause(target, decision, force=force)
    await _print_pauses(backend, as_json, f"Paused {target}.")


@click.command("resume")
@_with_target
@click.option("--pause", "revision", type=int, metavar="ID", help="Which of several to lift.")
@with_decision
@json_option
@on_backend
async def resume(backend: Backend, target: str, decision: Decision, as_json: bool) -> None:
    """Lift one pause: the only one, or else your own. Sends go on once none is left."""
    await backend.operations.resume(target, decision)
    stands = target in (await backend.operations.halts()).pauses
    done = f"Lifted one pause, but {target} is still paused." if stands else f"Resumed {target}."
    await _print_pauses(backend, as_json, done)


async def _print_pauses(backend: Backend, as_json: bool, done: str) -> None:
    paused = (await backend.operations.halts()).pauses
    if as_json:
        print_json({"paused": paused})
        return
    say(done)
    rows = [(name, it.at_ms, it.by, it.why) for name, first in paused.items() for it in first.each]
    if rows:
        print_table(["paused", "id", "by", "why"], rows)


@click.command("breakers")
@json_option
@on_backend
async def breakers(backend: Backend, as_json: bool) -> None:
    """List the open breakers of providers and of scopes."""
    rows = [
        {
            "provider": it.provider,
            "holds": it.holds,
            "scope": it.failed and it.failed.scope,
            "action": it.failed and it.failed.id,
            "probe_at": iso(it.probe_at_ms),
        }
        for it in await backend.operations.open_breakers()
    ]
    if as_json:
        for row in rows:
            print_json(row)
    elif rows:
        headers = ["provider", "holds", "scope", "failed action", "next probe"]
        print_table(headers, [[it or "-" for it in row.values()] for row in rows])
    else:
        say("No breaker is open.")
