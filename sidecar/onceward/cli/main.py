"""The `onceward` command."""

import pkgutil
import sys
from importlib import import_module
from typing import Any

import click

from onceward.cli import commands
from onceward.errors import BadInput, OncewardError, SetupError

REFUSED, WRONG_SETUP, UNAVAILABLE = 1, 2, 4


class _Commands(click.Group):
    """Imports only the command that is run, so that a sidecar loads nothing of the others."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(commands.__path__)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        if cmd_name == "run":
            _import_structlog_alone()
        command: click.Command = import_module(f"{commands.__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except OncewardError as error:
            click.echo(f"onceward: {error}", err=True)
            refused, wrong = isinstance(error, BadInput), isinstance(error, SetupError)
            ctx.exit(REFUSED if refused else WRONG_SETUP if wrong else UNAVAILABLE)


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
