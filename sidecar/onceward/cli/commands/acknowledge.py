import click

from onceward.cli.actions import revision_option
from onceward.cli.decisions import deciding
from onceward.core.rules.operator import Acknowledge


@click.command("acknowledge")
@revision_option
@deciding
def command() -> Acknowledge:
    """Record that an action's alarms have been dealt with."""
    return Acknowledge()
