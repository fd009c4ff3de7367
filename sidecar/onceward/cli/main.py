"""The `onceward` command."""

import sys
from importlib import import_module
from typing import Any

import click

from onceward.app import status
from onceward.core.text import printable
from onceward.errors import BadInput, OncewardError, SetupError

_MODULE_OF = {
    **dict.fromkeys(("run", "check"), "sidecar"),
    "import": "importing",
    "migrate": "migrate",
    **dict.fromkeys(("list", "show"), "reading"),
    **dict.fromkeys(("mcp", "wrap"), "mcp"),
    "stalled": "stalled",
    **dict.fromkeys(("pause", "resume", "breakers"), "pauses"),
    **dict.fromkeys(("approve", "deny", "override", "resolve"), "decisions"),
    **dict.fromkeys(("acknowledge", "cancel", "retry"), "decisions"),
    **{it: it for it in ("console", "dead", "demo", "drill", "erase", "export", "incident")},
    **{it: it for it in ("budgets", "reconcile", "scorecard")},
    **{it: it for it in ("keygen", "lookup", "probe", "rekey", "reopen", "send", "verify")},
}
"""Each command, and the module of `cli/commands/` that holds it."""


class _Commands(click.Group):
    """Imports only the module of the command that is run, so that each starts quickly."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULE_OF)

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
