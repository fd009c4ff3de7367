"""Answering a request for approval, either way."""

import click

from onceward.app.backend import Backend
from onceward.cli.actions import on_action, with_decision
from onceward.cli.output import confirm, say
from onceward.core.record import Record
from onceward.core.rules.approvals import awaited
from onceward.core.rules.operator import Decision


def answer_command(verb: str, help: str) -> click.Command:
    @click.command(verb, help=help)
    @click.option("--digest", help="Of the request that you read. Without it, you are shown it.")
    @with_decision
    @on_action
    async def command(
        backend: Backend, record: Record, decision: Decision, digest: str | None
    ) -> Record:
        if digest is None and (request := awaited(record)):
            say(
                f"{record.type} {record.key}, version {record.version}: {request.summary}", err=True
            )
            instead = f"to {verb} exactly this, pass --digest {request.digest}"
            confirm(f"{verb.capitalize()} this?", instead)
            digest = request.digest
        return await backend.operations.answer_approval(
            record.id, decision, approve=verb == "approve", digest=digest or ""
        )

    return command
