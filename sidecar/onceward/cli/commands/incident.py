import click
import msgspec

from onceward.app.backend import Backend
from onceward.cli.actions import force_option, on_backend, parse_json, with_decision
from onceward.cli.output import json_option, print_rows, say
from onceward.core.control import IncidentData
from onceward.core.rules.operator import Decision, require_author
from onceward.core.text import iso
from onceward.runtime.search import Search

command = click.Group("incident", help="Hold the actions that depend on something uncertain.")


def _report_command(verb: str, status: str, help: str) -> click.Command:
    @click.command(verb, help=help)
    @click.argument("dependency")
    @click.argument("incident")
    @click.option("--repair", metavar="TYPE", help="The type of the action that repairs it.")
    @click.option("--repair-data", metavar="JSON", help="The payload of that action.")
    @click.option("--owner", default="", help="Who must act if repair or verification fails.")
    @force_option
    @with_decision
    @on_backend
    async def report(
        backend: Backend,
        decision: Decision,
        repair: str | None,
        repair_data: str | None,
        **fields: object,
    ) -> None:
        if repair_data and not repair:
            raise click.UsageError("--repair-data needs --repair")
        data = parse_json(repair_data, "--repair-data")
        asked = {"type": repair, "data": data} if repair else None
        await _report(backend, decision, status=status, repair=asked, **fields)

    return report


command.add_command(_report_command("open", "open", "Open an incident on a dependency."))
command.add_command(
    _report_command("reopen", "reopened", "Begin a new generation, with a new repair.")
)


@command.command("close")
@click.argument("dependency")
@click.argument("incident")
@with_decision
@on_backend
async def close(backend: Backend, decision: Decision, dependency: str, incident: str) -> None:
    """Close an incident. What it holds is verified before it goes on."""
    known = await backend.operations.dependencies()
    # A mistyped name must not look like a closed incident.
    if not any(it.name == dependency and incident in it.incidents for it in known):
        raise click.UsageError(f"{dependency!r} has no incident {incident!r}")
    await _report(backend, decision, status="closed", dependency=dependency, incident=incident)


async def _report(backend: Backend, decision: Decision, **fields: object) -> None:
    require_author(decision)
    try:
        data = msgspec.convert({**fields, "reason": decision.why}, IncidentData)
    except msgspec.ValidationError as error:
        raise click.UsageError(str(error)) from None
    await backend.operations.report_incident(data, decision.by)
    say(f"The incident {data.incident} on {data.dependency} is {data.status}.")


@command.command("list")
@click.option("--all", "closed_too", is_flag=True, help="Closed incidents too.")
@json_option
@on_backend
async def list_incidents(backend: Backend, closed_too: bool, as_json: bool) -> None:
    """List incidents, and how many actions are held on each one's dependency."""
    dependencies = await backend.operations.dependencies()
    held = await Search(backend.engine).held([it.name for it in dependencies])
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
            "opened": iso(it.opening.at_ms) if it.opening else "",
            "opened_for": it.opening.reason if it.opening else "",
        }
        for dependency, count in zip(dependencies, held, strict=True)
        for it in dependency.incidents.values()
        if it.open or closed_too
    ]
    print_rows(rows, as_json, "No incident is open.")
