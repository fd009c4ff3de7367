import click

from onceward.cli.actions import revision_option
from onceward.cli.decisions import deciding
from onceward.core.rules.operator import Override


@click.command("override")
@click.option("--dependency", multiple=True, required=True, help="Each one that holds the action.")
@revision_option
@deciding
def command(dependency: tuple[str, ...]) -> Override:
    """Release one held send without verification, in your name."""
    return Override(dependency)
