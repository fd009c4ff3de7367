"""Seeing why actions have stalled."""

import click

from onceward.app.backend import Backend
from onceward.cli.actions import on_backend
from onceward.cli.output import json_option, print_rows
from onceward.core.text import iso
from onceward.runtime.causes import causes
from onceward.runtime.search import Search


@click.command("stalled")
@json_option
@on_backend
async def stalled(backend: Backend, as_json: bool) -> None:
    """Group the stalled actions by cause. `retry --all --cause` retries those of one."""
    found, _ = await causes(Search(backend.engine))
    rows = [
        {
            "cause": it.id,
            "actions": len(it.actions),
            "type": it.type,
            "since": iso(it.oldest_ms),
            "oldest": next(iter(it.actions)),
            "error": it.error,
        }
        for it in found
    ]
    print_rows(rows, as_json, "No action is stalled.")
