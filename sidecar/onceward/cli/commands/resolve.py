import click

from onceward.cli.actions import parse_json, revision_option
from onceward.cli.decisions import all_option, deciding
from onceward.core.rules.operator import Finding, Resolve
from onceward.runtime.operations import resolution

_FINDINGS: tuple[Finding, ...] = ("applied", "not_applied", "unverifiable", "recheck")


@click.command("resolve")
@click.option("--applied", is_flag=True, help="The provider has the effect. Give its --result.")
@click.option("--not-applied", is_flag=True, help="The provider does not. Name the last --send.")
@click.option("--unverifiable", is_flag=True, help="Nobody can tell. End the action as it is.")
@click.option("--recheck", is_flag=True, help="Run the lookup, or the replay, again.")
@click.option("--result", metavar="JSON", help="What the effect would have returned.")
@click.option("--send", type=int, help="The number of the last send, as `show` gives it.")
@click.option("--step", help="The step that you looked up, if the action has several.")
@all_option("With --recheck: every unknown action")
@revision_option
@deciding
def command(result: str | None, send: int | None, step: str | None, **findings: bool) -> Resolve:
    """Settle an unknown action with what you found at the provider.

    After --not-applied the effect is sent again, so that is refused while the last send could
    still take effect. On a stalled action, --applied corrects a result that an operator gave, and
    retries it. With --all, an action that changes meanwhile is left as it is, and then the exit
    status is 1.
    """
    chosen = [it for it in _FINDINGS if findings[it]]
    if len(chosen) != 1:
        raise click.UsageError("choose one of --applied, --not-applied, --unverifiable, --recheck")
    (finding,) = chosen
    if (finding == "applied") != (result is not None):
        raise click.UsageError("--applied and --result go together; the handler goes on with it")
    return resolution(finding, parse_json(result, "--result"), send, step)
