"""Naming what a pause stops."""

import functools
from typing import Any

import click

from onceward.cli.options import Command
from onceward.runtime import pauses


def with_target(command: Command) -> Command:
    @click.option("--type", "type_", metavar="TYPE", help="The sends of one type of action.")
    @click.option("--provider", metavar="NAME", help="The sends to one provider.")
    @click.option("--all", "everything", is_flag=True, help="Every send.")
    @functools.wraps(command)
    def run(type_: str | None, provider: str | None, everything: bool, **arguments: Any) -> Any:
        if sum(map(bool, (type_, provider, everything))) != 1:
            raise click.UsageError("choose one of --type, --provider and --all")
        return command(target=pauses.target(type=type_, provider=provider), **arguments)

    return run
