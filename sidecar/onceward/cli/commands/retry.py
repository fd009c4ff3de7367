import click

from onceward.cli.actions import revision_option
from onceward.cli.decisions import all_option, deciding
from onceward.core.rules.operator import Retry


@click.command("retry")
@all_option("Every stalled action")
@revision_option
@deciding
def command() -> Retry:
    """Have a stalled action go on from its stored steps.

    Mend the cause first. What was applied is not sent again. With --all, an action that changes
    meanwhile is left as it is, and then the exit status is 1.
    """
    return Retry()
