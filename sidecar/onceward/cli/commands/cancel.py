import click

from onceward.cli.actions import revision_option
from onceward.cli.decisions import deciding
from onceward.core.rules.operator import Cancel


@click.command("cancel")
@revision_option
@deciding
def command() -> Cancel:
    """Stop an action from sending anything more.

    It ends once no effect is open. To cancel an action that has not arrived, `send` an
    onceward.cancel event.
    """
    return Cancel()
