"""What the commands that name one action, or decide something, have in common."""

import asyncio
import functools
import getpass
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import click

from onceward.app.backend import Backend, connect
from onceward.cli.options import CONNECTION, Command, with_settings
from onceward.cli.output import json_option, print_json, say
from onceward.core import jsonvalue
from onceward.core.explanation import explain
from onceward.core.identity import action_of
from onceward.core.record import Record
from onceward.core.rules.operator import Decision
from onceward.core.view import view_of
from onceward.errors import BadInput
from onceward.settings.model import Settings

T = TypeVar("T")


def on_backend(work: Callable[..., Awaitable[None]]) -> Command:
    """Make a command of `async (backend, ...)`, with the flags that find the store."""

    @with_settings(*CONNECTION)
    @functools.wraps(work)
    def run(settings: Settings, **arguments: Any) -> None:
        async def main() -> None:
            async with connect(settings) as backend:
                await work(backend, **arguments)

        asyncio.run(main())

    return run


def on_action(work: Callable[..., Awaitable[Record | None]]) -> Command:
    """Make a command of `async (backend, record, ...)`. A record that it returns is printed."""

    @click.argument("action", required=False)
    @click.option("--type", "type_", metavar="TYPE", help="With --key, instead of ACTION.")
    @click.option("--key", "key", metavar="KEY", multiple=True, help="Once for each key field.")
    @click.option("--scope", "scope", metavar="SCOPE", multiple=True, help="If it has one.")
    @json_option
    @on_backend
    @functools.wraps(work)
    async def run(
        backend: Backend,
        action: str | None,
        type_: str | None,
        key: tuple[str, ...],
        scope: tuple[str, ...],
        **arguments: Any,
    ) -> None:
        if bool(action) == bool(type_ or key or scope) or not (action or (type_ and key)):
            raise click.UsageError(
                "name the action by its id or external key, or by --type and --key"
            )
        if action:
            action = action.strip().lower()
            id = action_of(action) or action
        else:
            assert type_
            id = backend.operations.id_of(type_, key, scope or None)
        after = await work(backend, await backend.engine.record(id), **arguments)
        if after and arguments["as_json"]:
            print_json(view_of(after, backend.engine.policy))
        elif after:
            say(f"{after.id} is {after.state}. {explain(after, backend.engine.policy).summary}")

    return run


def with_decision(command: Command) -> Command:
    """Give a command a `decision` argument, from --by and --why."""

    @click.option("--by", metavar="NAME", help="Who decides this.  [default: your user name]")
    @click.option("--why", metavar="TEXT", required=True, help="The reason, for the history.")
    @functools.wraps(command)
    def run(by: str | None, why: str, **arguments: Any) -> Any:
        decision = Decision(by or _user(), why, arguments.pop("revision", None))
        return command(decision=decision, **arguments)

    return run


revision_option = click.option(
    "--revision", type=int, help="Refuse if the action's revision is no longer this one."
)


def parse_json(text: str | None, flag: str) -> Any:
    try:
        return None if text is None else jsonvalue.loads(text, keep_scale=True)
    except BadInput as error:
        raise click.BadParameter(str(error), param_hint=flag) from None


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        raise click.UsageError("this process has no user name; pass --by NAME") from None
