import click
import msgspec

from onceward.app.backend import Backend
from onceward.cli.actions import on_backend, parse_json, with_decision
from onceward.cli.output import json_option, print_json, print_table, say
from onceward.core import indexes
from onceward.core.control import IncidentData
from onceward.core.rules.operator import Decision, require_author
from onceward.core.times import iso

command = click.Group("incident", help="Hold the actions that depend on something uncertain.")


def _report_command(verb: str, status: str, help: str) -> None:
    @command.command(verb, help=help)
    @click.argument("dependency")
    @click.argument("incident")
    @click.option("--repair", metavar="TYPE", help="The type of the action that repairs it.")
    @click.option("--repair-data", metavar="JSON", help="The payload of that action.")
    @click.option("--owner", default="", help="Who must act if repair or verification fails.")
    @with_decision
    @on_backend
    async def report(
        backend: Backend,
        decision: Decision,
        repair: str | None,
        repair_data: str | None,
        **names: str,
    ) -> None:
        require_author(decision)
        if repair_data and not repair:
            raise click.UsageError("--repair-data needs --repair")
        data = parse_json(repair_data, "--repair-data")
        fields = {
            **names,
            "status": status,
            "reason": decision.why,
            "repair": {"type": repair, "data": data} if repair else None,
        }
        try:
            reported = msgspec.convert(fields, IncidentData)
        except msgspec.ValidationError as error:
            raise click.UsageError(str(error)) from None
        if status == "closed":
            await _require_open(backend, reported)
        await backend.operations.report_incident(reported, decision.by)
        say(f"The incident {reported.incident} on {reported.dependency} is {status}.")


async def _require_open(backend: Backend, data: IncidentData) -> None:
    """A mistyped name must not look like a closed incident."""
    for dependency in await backend.operations.dependencies():
        if dependency.name == data.dependency and data.incident in dependency.incidents:
            return
    raise click.UsageError(f"{data.dependency} has no incident {data.incident}")


_report_command("open", "open", "Open an incident on a dependency.")
_report_command("reopen", "reopened", "Begin a new generation of an incident, with a new repair.")
_report_command(
    "close", "closed", "Close an incident. What it holds is verified before it goes on."
)


@command.command("list")
@click.option("--all", "closed_too", is_flag=True, help="Closed incidents too.")
@json_option
@on_backend
async def list_incidents(backend: Backend, closed_too: bool, as_json: bool) -> None:
    """List incidents, and how many actions are held on each one's dependency."""
    dependencies = await backend.operations.dependencies()
    held = await backend.engine.store.count([indexes.held_on(it.name) for it in dependencies])
    rows = [
        {
            "dependency": dependency.name,
            "incident": it.id,
            "generation": it.generation,
            "status": "open" if it.open else "closed",
            "held": count,
            "time": iso(it.at_ms),
            "by": it.by,
            "reason": it.reason,
        }
        for dependency, count in zip(dependencies, held, strict=True)
        for it in dependency.incidents.values()
        if it.open or closed_too
    ]
    if as_json:
        for row in rows:
            print_json(row)
    elif rows:
        print_table(list(rows[0]), [list(row.values()) for row in rows])
    else:
        say("No incident is open.")
