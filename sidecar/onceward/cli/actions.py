"""What the commands that name one action, or decide something, have in common."""

import asyncio
import functools
import getpass
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, nullcontext, suppress
from typing import Any

import click

from onceward.app.backend import Backend, connect, load_catalog
from onceward.cli.options import CONNECTION, Command, with_settings
from onceward.cli.output import print_json, say
from onceward.core import jsonvalue
from onceward.core.identity import action_of, key_text
from onceward.core.record import Record
from onceward.core.rules.operator import Decision
from onceward.core.view import explain, view_of
from onceward.errors import BadInput, SetupError, before_writing
from onceward.plugins.catalog import Catalog
from onceward.runtime.operations import as_name
from onceward.runtime.paging import undos_at_hand
from onceward.settings.model import Settings


def on_backend(work: Callable[..., Awaitable[None]]) -> Command:
    """Make a command of `async (backend, ...)`, with the flags that find the store."""

    @with_settings(*CONNECTION)
    @functools.wraps(work)
    def run(settings: Settings, **arguments: Any) -> None:
        async def main() -> None:
            async with AsyncExitStack() as stack:
                with before_writing() if "decision" in arguments else nullcontext():
                    backend = await stack.enter_async_context(connect(settings))
                await work(backend, **arguments)

        asyncio.run(main())

    return run


def _fields_option(name: str) -> Callable[[Command], Command]:
    help = f"Once for each of the handler's {name} fields."
    return click.option(f"--{name}", metavar=name.upper(), multiple=True, help=help)


key_option, scope_option = _fields_option("key"), _fields_option("scope")


def stored_text(fields: tuple[str, ...], what: str) -> str:
    """A --key or --scope as records and indexes spell it."""
    return key_text(fields, f"the {what}") if fields else ""


def naming_an_action(command: Command) -> Command:
    """Give a command the arguments of `named_action`."""
    type_option = click.option("--type", metavar="TYPE", help="With --key, instead of ACTION.")
    action = click.argument("action", required=False)
    return action(type_option(key_option(scope_option(command))))


async def named_action(
    backend: Backend,
    action: str | None,
    type: str | None,
    key: tuple[str, ...],
    scope: tuple[str, ...],
) -> Record:
    if action and not (type or key or scope):
        action = action.strip().lower()
        return await backend.engine.record(action_of(action) or action)
    if type and key and not action:
        return await backend.operations.find(type, as_name(key), as_name(scope))
    raise click.UsageError("name the action by its id or external key, or by --type and --key")


async def print_action(backend: Backend, record: Record, as_json: bool) -> None:
    if as_json:
        linked = await undos_at_hand(backend.engine.store, [record])
        print_json(view_of(record, backend.engine.policy, linked))
    else:
        say(f"{record.id} is {record.state}. {explain(record, backend.engine.policy).summary}")


def _author(_context: click.Context, _option: click.Parameter, given: str | None) -> str:
    if name := given or user_name():
        return name
    raise click.UsageError("this process has no user name; pass --by NAME")


by_option = click.option(
    "--by", metavar="NAME", callback=_author, help="Who decides this.  [default: your user name]"
)


def with_decision(command: Command) -> Command:
    """Give a command a `decision` argument, from --by and --why."""

    @by_option
    @click.option("--why", metavar="TEXT", required=True, help="The reason, for the history.")
    @functools.wraps(command)
    def run(by: str, why: str, **arguments: Any) -> Any:
        decision = Decision(by, why, arguments.pop("revision", None))
        return command(decision=decision, **arguments)

    return run


force_option = click.option(
    "--force", is_flag=True, help="Take a name that no deployed handler is known to use."
)

revision_option = click.option(
    "--revision",
    type=int,
    help="The revision that you read. A later change that matters refuses this, "
    "and a repeat counts once.",
)


def catalog_at_hand(settings: Settings) -> Catalog:
    """An operator's shell may lack a plugin's code or secrets, and must still be able to decide."""
    try:
        return load_catalog(settings)
    except SetupError as error:
        say(f"Warning: results are checked only against their stored types: {error}", err=True)
        return Catalog()


def parse_json(text: str | None, flag: str) -> Any:
    try:
        return None if text is None else jsonvalue.loads(text, keep_scale=True)
    except BadInput as error:
        raise click.BadParameter(str(error), param_hint=flag) from None


def user_name() -> str:
    """Empty in a container whose user has none."""
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return ""
