"""The `onceward` command."""

import sys
from importlib import import_module
from typing import Any

import click

from onceward.app import status
from onceward.core.text import printable
from onceward.errors import BadInput, OncewardError, SetupError

_BY_JOB = {
    "Try it, and test a handler": ("demo", "drill", "probe", "lookup"),
    "Run": ("run", "check", "send", "mcp", "wrap", "console"),
    "See what happened": ("list", "show", "stalled", "breakers", "budgets"),
    "Decide on an action": (
        "approve",
        "deny",
        "resolve",
        "retry",
        "cancel",
        "override",
        "acknowledge",
    ),
    "Handle an incident": ("pause", "resume", "incident", "dead", "reopen"),
    "Audit": ("scorecard", "reconcile", "export", "verify", "erase"),
    "Look after the store and its keys": ("import", "migrate", "rekey", "keygen"),
}
_MODULE_OF = {name: name for names in _BY_JOB.values() for name in names} | {
    "import": "importing",
    "wrap": "mcp",
    **dict.fromkeys(("run", "check"), "sidecar"),
    **dict.fromkeys(("list", "show"), "reading"),
    **dict.fromkeys(("pause", "resume", "breakers"), "pauses"),
    **dict.fromkeys(_BY_JOB["Decide on an action"], "decisions"),
}
"""Each command, and the module of `cli/commands/` that holds it."""


class _Commands(click.Group):
    """Imports only the module of the command that is run, so that each starts quickly."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULE_OF)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _MODULE_OF))
        for job, names in _BY_JOB.items():
            commands = {name: self.get_command(ctx, name) for name in names}
            with formatter.section(job):
                formatter.write_dl(
                    (name.ljust(width), it.get_short_help_str(limit=200))
                    for name, it in commands.items()
                    if it
                )

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULE_OF:
            return None
        if cmd_name == "run":
            _import_structlog_alone()
        found = vars(import_module(f"onceward.cli.commands.{_MODULE_OF[cmd_name]}")).values()
        return next(it for it in found if isinstance(it, click.Command) and it.name == cmd_name)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for argument in args:
            try:
                argument.encode()
            except UnicodeEncodeError:
                ctx.fail(f"the argument {argument[:60]!a} is not UTF-8; check the shell's locale")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except OncewardError as error:
            click.echo(printable(f"onceward: {error}", keep="\n"), err=True)
            if isinstance(error, BadInput):
                ctx.exit(status.REFUSED)
            ctx.exit(status.WRONG_SETUP if isinstance(error, SetupError) else status.UNAVAILABLE)


def _import_structlog_alone() -> None:
    """It would load Rich and Pygments, 5 MB in every pod, for tracebacks that we never render."""
    if "rich" not in sys.modules:
        sys.modules["rich"] = None  # type: ignore[assignment]  # Importing it now fails.
        try:
            import_module("structlog")
        finally:
            del sys.modules["rich"]


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="onceward", prog_name="onceward")
def main() -> None:
    """One intended action, one effect, one receipt."""
